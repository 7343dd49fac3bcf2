"""The table, the user's restriction, and what is found out on a kernel's first use."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.cast import cast_on
from float8_scalar.kernels import reference, table
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.selection import Kernel
from tests.kernels import cuda_rules
from tests.support import E4M3, assert_close, assert_same

X, CAST = probes.normal((8, 32)), cast_on(E4M3, None)


def test_each_work_ends_in_a_reference_and_names_are_unique():
    groups = [list(group) for _, group in itertools.groupby(table.KERNELS, lambda k: k.work)]
    assert [group[-1].name for group in groups] == ["reference"] * len(
        {k.work for k in table.KERNELS}
    )
    others = [kernel.name for group in groups for kernel in group[:-1]]
    assert len(set(others)) == len(others)


def step(layer):
    layer(X).sum().backward()


@pytest.mark.parametrize(
    ("names", "cast", "product"),
    [
        (("-*avx512",), "cpu_cast", "cpu_fused"),
        (("reference",), "reference", "reference"),
        (("-cpu_fused*",), "cpu_cast", "dequantize"),
        (("-cpu_*",), "reference", "dequantize"),
        (("cpu_*", "staged", "-cpu_fused*"), "cpu_cast", "reference"),
    ],
    ids=str,
)
def test_a_restriction_changes_the_kernels_and_not_the_result(names, cast, product):
    expected = f8.quantize(X), X @ f8.quantize(X).t()
    with f8.use_kernels(*names) as ran:
        t = f8.quantize(X)
        assert_same(t, expected[0]), assert_close(X @ t.t(), expected[1])
        assert f" {product} " in f8.describe(f8.nn.Linear(32, 8), tokens=8)
    assert (ran["cast"], ran["product"]) == ({cast}, {product})
    with f8.use_kernels() as after:
        f8.quantize(X)
    assert after == {"cast": {"cpu_cast"}}


@pytest.mark.parametrize("what", ["layer", "quantize", "tensor"])
def test_compiled_code_follows_a_change_of_restriction(what, monkeypatch):
    """Its graph holds torch's scaled kernel, so only compiling again can take that out."""
    cuda_rules.pretend(monkeypatch, gpus.nvidia(90, triton=False))
    cuda_rules.assume_sound(monkeypatch)
    monkeypatch.setattr(kernels.compat, "scaled_mm", torch._scaled_mm)
    layer, t, graphs = f8.nn.Linear(32, 16, bias=False), f8.quantize(X), []
    function = {
        "layer": layer,
        "quantize": lambda x: f8.quantize(x) @ f8.quantize(x).t(),
        "tensor": lambda x: t @ t.t(),
    }[what]

    def note(graph, _):
        graphs.append("_scaled_mm" in graph.code)
        return graph

    backend = aot_autograd(fw_compiler=note)
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with torch.no_grad():
        for names in ((), ("reference",), (), ("reference",)):
            with f8.use_kernels(*names):
                compiled(X)
    assert graphs == [True, False]


def test_a_restriction_inside_compiled_code():
    def function(x):
        with f8.use_kernels("reference") as ran:
            f8.quantize(x)
        return ran

    assert f8.compile(function, backend="aot_eager")(X)["cast"] == {"reference"}


def test_bad_names_are_refused():
    with pytest.raises(
        ValueError, match=r"'tritn', which names no kernel; accepted are .*cpu_cast"
    ):
        f8.use_kernels("tritn")
    with pytest.raises(ValueError, match="no other kernel takes every call"):
        f8.use_kernels("-reference")
    with pytest.raises(TypeError, match="a string of its own"):
        f8.use_kernels(["reference"])


def test_the_environment_variable():
    program = """
import torch, float8_scalar as f8
with f8.use_kernels() as ran:
    f8.quantize(torch.ones(2)).dequantize()
print(ran)
f8.kernels.restriction.current = "cpu_kast"
f8.quantize(torch.ones(2))
"""
    environment = os.environ | {"FLOAT8_SCALAR_KERNELS": "-cpu_cast, -cpu_fused*"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == "{'cast': {'reference'}, 'dequantize': {'cpu_dequantize'}}"
    assert "FLOAT8_SCALAR_KERNELS has 'cpu_kast'" in done.stderr


@pytest.fixture
def candidates(monkeypatch):
    """Two more casts on a GPU, each one entry, and the calls and timings that they got."""
    cuda_rules.pretend(monkeypatch, gpus.nvidia(90, triton=False))
    calls, seconds = [], {"first": 2.0, "second": 1.0, "reference": 3.0}

    def entry(name):
        def run(signature, x, cast):
            calls.append(name)
            return reference.quantize(x, cast)

        return Kernel(name, "cast", lambda signature: calls.append("asked"), run)

    def time_of(device, call):
        before = len(calls)
        call()
        calls.append("timed")
        return seconds[calls[before] if calls[before] in seconds else "reference"]

    monkeypatch.setattr(
        kernels.selection, "KERNELS", (entry("first"), entry("second"), *table.KERNELS)
    )
    monkeypatch.setattr(self_check, "time_of", time_of)
    return calls, seconds


def cast_by(x=X):
    with f8.use_kernels() as ran:
        kernels.quantize(x, CAST)
    return ran["cast"].pop()


@pytest.mark.parametrize("fastest", ["first", "second", "reference"])
def test_kernels_with_the_same_bytes_are_timed_once(candidates, fastest):
    calls, seconds = candidates
    seconds[fastest] = 0.5
    assert cast_by() == fastest and calls.count("timed") == 3
    calls.clear()
    assert cast_by() == fastest and "asked" not in calls
    assert cast_by(X[:7]) == fastest and "timed" not in calls  # another shape of its class


def test_nothing_is_compared_or_timed_during_a_capture(candidates, monkeypatch):
    calls, _ = candidates
    with monkeypatch.context() as patch:
        patch.setattr(gpus, "is_capturing", lambda device: True)
        with pytest.warns(RuntimeWarning, match="capture.*run each size once before"):
            assert cast_by() == "reference" and set(calls) == {"asked"}
    assert cast_by() == "second"
    monkeypatch.setattr(gpus, "is_capturing", lambda device: True)
    assert cast_by(X[:7]) == "second"
