"""Calls in which a graph would easily depart from eager's result, or lose its error."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from float8_scalar import passes
from tests.passes.support import Graphs, check, syncs
from tests.support import assert_close, assert_same


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_inductor_rounds_a_float_that_half_precision_is_compared_with(dtype):
    def program(x, s, box):
        tests = [
            (x >= v, x == v, v < x, torch.le(x, v), x.clone().ne_(v)) for v in (s, box[0], 0.7)
        ]
        return tests, x.clamp(max=s) == x, F.hardshrink(x, s), F.threshold(x, s, 2.0), x - s

    x, compiled = torch.tensor([0.3, 0.5, 0.7, 0.9], dtype=dtype), passes.compile(program)
    for s in (0.3, 0.7, 0.9):
        assert_same(compiled(x, s, [0.9]), program(x, s, [0.9]))


TAKE_NO_OVERFLOW = {
    "clamp": lambda x, s: x.clamp(max=s),
    "masked_fill": lambda x, s: x.masked_fill(x > 0, -s),
    "alpha": lambda x, s: torch.add(x, x, alpha=s),
    "pad": lambda x, s: F.pad(x, (1, 0), value=s),
    "hardtanh": lambda x, s: F.hardtanh(x, -1.0, s),
}


@pytest.mark.parametrize("program", TAKE_NO_OVERFLOW.values(), ids=TAKE_NO_OVERFLOW)
def test_a_float_too_large_for_the_dtype_raises_as_in_eager(program):
    x, compiled = torch.ones(3).half(), passes.compile(program, backend="aot_eager")
    for s in (2.0, 65504.0, math.inf):
        assert_same(compiled(x, s), program(x, s))
    for function in (program, compiled):
        with pytest.raises(RuntimeError, match="overflow"):
            function(x, 1e9)


FROM_DATA = {
    "division": (lambda x, v: x * (1 / v), 0.0),
    "logarithm": (lambda x, v: x * math.log(v), -1.0),
    "exponential": (lambda x, v: x * math.exp(v), 1e3),
    "rounding": (lambda x, v: x * math.floor(v), math.nan),
    "probability": (lambda x, v: F.dropout(x, v) * 0, 1.5),
    "nan": (lambda x, v: F.huber_loss(x, x * 2, delta=v), math.nan),
    "overflow": (lambda x, v: x.clamp(max=v), 1e300),
}


@pytest.mark.parametrize(("use", "bad"), FROM_DATA.values(), ids=FROM_DATA)
def test_an_item_that_eager_refuses_raises_with_no_sync(use, bad):
    def program(x, held):
        return use(x, (held * 1).sum().item())

    x, graphs = torch.ones(3), Graphs()
    compiled = passes.compile(program, backend=graphs, fullgraph=True)
    good, bad = (torch.tensor([v], dtype=torch.float64) for v in (0.5, bad))
    assert_close(compiled(x, good), program(x, good))
    with pytest.raises((ArithmeticError, ValueError, RuntimeError)):
        program(x, bad)
    with pytest.raises(RuntimeError, match=r"comes from \.item\(\)"):
        compiled(x, bad)
    assert len(graphs) == 1 and not syncs(graphs.targets())


def test_elus_gradient_at_zero_with_an_infinite_alpha_from_data():
    x = torch.tensor([-1.0, 0.0, 2.0], requires_grad=True)
    check(lambda x, s: F.elu(x, (x[2].detach() * s).item()), x, (0.5, math.inf, -math.inf))


def test_max_of_an_int_and_a_float_keeps_its_type():
    def program(x, s):
        return x * s, max(1, s), torch.scalar_tensor(min(1, s), dtype=torch.float64)

    compiled = passes.compile(program, backend="aot_eager")
    for s in (0.5, 1.5, 0.25):
        assert repr(compiled(torch.ones(1), s)) == repr(program(torch.ones(1), s))


@torch.library.custom_op("like_eager::noisy", mutates_args=())
def noisy(x: torch.Tensor, s: float) -> torch.Tensor:
    return x * (torch.rand_like(x) + s)


noisy.register_fake(lambda x, s: torch.empty_like(x))
noisy.register_autograd(
    lambda ctx, grad: (grad / torch.div(*ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0], output),
)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_checkpoint_replays_the_draws_of_a_custom_op(backend):
    def program(x, s):
        return checkpoint(lambda y: noisy(y, s) * noisy(y, 0.5), x, use_reentrant=False)

    compiled, results = passes.compile(program, backend=backend), []
    for s in (0.1, 0.2, 0.2):
        x = torch.ones(8, requires_grad=True)
        results.append(compiled(x, s))
        assert_close(torch.autograd.grad(results[-1].sum(), x)[0], 2 * results[-1])
    assert not torch.equal(results[1], results[2])


def test_a_numpy_float_needs_one_graph_and_has_its_name():
    def program(x, rate):
        return x * math.exp(rate)

    assert len(check(program, values=np.linspace(0.1, 0.9, 4))) == 1
    report = passes.explain(program, torch.ones(2), np.float64(0.5))
    assert (report.findings, report.dynamic) == ((), ("rate",))


@pytest.mark.parametrize(
    "program",
    [lambda x, rate: x[: math.floor(rate * 1)], lambda x, rate: x * math.frexp(rate)[0],
     lambda x, rate: torch.histc(x, max=rate), lambda x, rate: F.softplus(x, rate),
     lambda x, rate: F.dropout(x, rate, False), lambda x, rate: F.layer_norm(x, (4,), eps=rate)],
)  # fmt: skip
def test_explain_names_a_numpy_float_that_recompiles(program):
    graphs = Graphs()
    compiled = passes.compile(program, backend=graphs)
    for rate in np.linspace(0.1, 0.9, 5):
        assert_close(compiled(torch.ones(4), rate), program(torch.ones(4), rate))
    named = [each.name for each in passes.explain(program, torch.ones(4), np.float64(0.5)).findings]
    assert len(graphs) <= 2 or "rate" in named
