import gc
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from float8_scalar import passes
from tests.passes.programs import CASES, make_input
from tests.passes.support import Graphs, check, targets
from tests.passes.test_rules import FORMS


def run_python(code, **env):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1", **env},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_is_lazy():
    run_python("""
        import sys, float8_scalar.passes
        assert not {"torch._dynamo", "sympy"} & set(sys.modules)
    """)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain, self.options = torch.nn.LayerNorm(8), 0.5, {"floor": [0.1]}

    def forward(self, x, shift):
        return self.norm(x * self.gain + shift).clamp(min=self.options["floor"][0])


def test_floats_in_attributes_and_containers_need_two_graphs():
    model, graphs = Model(), Graphs()
    compiled = passes.compile(model, backend=graphs, fullgraph=True)
    for s in (0.2, 0.3, 0.4, 0.6):
        model.gain, model.options["floor"][0] = s, -s
        torch.testing.assert_close(compiled(make_input(), shift=s), model(make_input(), s))
    assert len(graphs) == 2
    # The eps that never changed is still a constant of the fused op.
    assert "aten.native_layer_norm.default" in targets(graphs.aten[-1])


def test_a_decorator_a_closure_and_a_graph_break():
    graphs, s = Graphs(), 0.0

    @passes.compile(backend=graphs)
    def function(x):
        return F.elu(x, (x * s).sum().item())

    for s in (0.2, 0.3, 0.4, 0.6):
        x = make_input()
        torch.testing.assert_close(function(x), F.elu(x, (x * s).sum().item()))
    assert len(graphs) == 3


def test_a_float_kept_on_an_object_is_updated():
    model, graphs = Model(), Graphs()

    @passes.compile(backend=graphs, fullgraph=True)
    def step(x):
        model.gain *= 0.5
        return x * model.gain

    for i in range(2, 6):
        torch.testing.assert_close(step(make_input()), make_input() * 0.5**i)
        assert model.gain == 0.5**i
    assert len(graphs) == 2


def test_dynamic_false_asks_for_constants():
    assert len(check(CASES["mul"], compile_options={"dynamic": False})) == 4


def test_compiling_again_reuses_the_graph():
    graphs = Graphs()
    for s in (0.1, 0.2, 0.3):
        passes.compile(CASES["mul"], backend=graphs)(make_input(), s)
    assert len(graphs) == 1


def test_mode_and_options_reach_the_inner_backend():
    seen = []

    def inner(module, inputs, **kwargs):
        seen.append(kwargs)
        return module.forward

    passes.compile(CASES["mul"], backend=inner, mode="reduce-overhead")(make_input(), 0.1)
    passes.compile(CASES["rsub"], backend=inner, options={"a": 1})(make_input(), 0.1)
    assert seen == [{"mode": "reduce-overhead"}, {"options": {"a": 1}}]


@pytest.mark.parametrize("bad", [{"mode": "fastest"}, {"backend": "fastest"}])
def test_a_bad_keyword_raises_at_once(bad):
    with pytest.raises(Exception, match="fastest"):
        passes.compile(CASES["mul"], **bad)


def stock_graphs(compiler):
    torch.compiler.reset()
    compiled = compiler(CASES["math_exp"], backend=(graphs := Graphs()))
    for s in (0.1, 0.2, 0.3):
        torch.testing.assert_close(compiled(make_input(), s), CASES["math_exp"](make_input(), s))
    return len(graphs)


def test_the_switch_and_stock_in_the_same_process(monkeypatch):
    assert stock_graphs(passes.compile) == 1
    assert stock_graphs(torch.compile) == 3
    monkeypatch.setenv("FLOAT8_SCALAR_PASS", "0")
    assert stock_graphs(passes.compile) == 3


def test_two_threads_at_once():
    # In a process of its own: torch 2.11 can crash in the main thread after others have compiled.
    # No AOTAutograd and no fullgraph: older torch keeps flags for both that threads share.
    run_python("""
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from torch._dynamo.testing import CompileCounter
        from float8_scalar import passes
        from tests.passes.programs import CASES, make_input

        def work(name):
            compiled = passes.compile(CASES[name], backend=(counter := CompileCounter()))
            for i in range(1, 200):
                x = make_input()
                torch.testing.assert_close(compiled(x, i / 200), CASES[name](x, i / 200))
            return counter.frame_count

        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(work, ["clamp", "math_exp", "rms_norm_eps", "ema"])) == [1] * 4
    """)


def test_no_growth_over_2000_steps():
    compiled = passes.compile(CASES["return_float"], backend=(graphs := Graphs()))
    x, blocks = make_input().requires_grad_(), []
    for step in range(2200):
        compiled(x, 1 / (step + 2))[0].sum().backward()
        if step in (199, 2199):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert len(graphs) == 1
    assert blocks[1] - blocks[0] < 500  # a leak of one object a step would add 2,000


STALE_IN_STOCK = """
    import json, os, torch, torch.nn.functional as F
    from torch._dynamo.utils import counters

    def ruled(x, s):
        y = F.rms_norm(x * s, (8,), eps=s + 1e-3)
        return (x * s).clamp(max=s), y, torch.add(x, s, alpha=2)

    def unruled(x, s):
        return torch.linalg.vector_norm(x * s, 1 + s)

    x = torch.linspace(-1, 2, 8)
    for function in (ruled, unruled):
        compiled = torch.compile(function, backend="float8_scalar", mode="reduce-overhead")
        for s in json.loads(os.environ["VALUES"]):
            torch.testing.assert_close(compiled(x, s), function(x, s))
    print(json.dumps(counters["aot_autograd"]))
"""


def test_inductor_with_its_caches_in_two_processes(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    first = json.loads(run_python(STALE_IN_STOCK, VALUES="[0.1, 0.2, 0.3]", **env))
    second = json.loads(run_python(STALE_IN_STOCK, VALUES="[0.3, 0.4, 0.2]", **env))
    assert (first["autograd_cache_miss"], first.get("autograd_cache_bypass", 0)) == (3, 0)
    assert second["autograd_cache_hit"] >= 2
    assert second["autograd_cache_miss"] <= 2


def test_inductor_keeps_half_precision_rounding_and_the_order_of_writes():
    def function(x, s):
        return [
            f(x, s)
            for f in (CASES["item_bf16"], CASES["item_f16"], FORMS["in_place"], FORMS["index"])
        ]

    compiled = passes.compile(function, fullgraph=True)
    x = make_input().requires_grad_()
    for s in (0.11, 0.59):
        torch.testing.assert_close(compiled(x, s), function(x, s))
