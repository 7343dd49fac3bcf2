"""Every spelling of a transpose, in and out of compiled graphs."""

import pytest
import torch

import float8_scalar as f8
from tests.support import assert_close, assert_same, quantized, varied


def spellings(t):
    return t.T, t.mT, t.H, t.mH, t.t(), t.transpose(0, 1), t.permute(1, 0), t.T.T.adjoint()


@pytest.mark.parametrize("compile_", [torch.compile, f8.compile])
@pytest.mark.parametrize("granularity", ["tensorwise", "ragged"])
def test_outputs_are_views_of_the_input(compile_, granularity):
    t = quantized(varied(6, 8), granularity)
    function = compile_(lambda t, x: (spellings(t), x + 1), backend="aot_eager", fullgraph=True)
    views, _ = function(t, torch.ones(1))
    views[0][2] = 500.0
    assert t[1, 2].item() == pytest.approx(500, rel=0.07)
    for view in views:
        assert isinstance(view, f8.Float8Tensor)
        assert_same(view, t.dequantize().T)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_input_that_is_a_transpose_can_be_written(dynamic):
    def write(v):
        v[1:3].mul_(40)
        return v.T

    t, twin = (quantized(varied(6, 8), "ragged") for _ in range(2))
    result = torch.compile(write, backend="aot_eager", dynamic=dynamic, fullgraph=True)(t.T)
    assert_same(result, write(twin.T))
    assert_same(t, twin)


def test_a_transpose_crosses_graph_breaks_without_its_base():
    def function(t, x):
        views = t.T, f8.quantize(x, block=(3, 5)).mT
        torch._dynamo.graph_break()
        views[1].add_(views[0])
        torch._dynamo.graph_break()
        return views[1].T

    t, x = quantized(varied(6, 8), "rowwise"), varied(6, 8, seed=1)
    results = f8.compile(function, "aot_eager")(t, x), function(t, x)
    for result in results:
        result[0] = 70.0
    assert_same(*results)


def test_the_scale_of_a_transpose_never_misses_a_write():
    def function(t):
        t.add_(100)
        return t.T.scale + 0

    t, twin = (quantized(varied(6, 8), "rowwise") for _ in range(2))
    try:
        actual = f8.compile(function, "aot_eager")(t)
    except Exception as error:  # where Dynamo makes `t.T.scale` an input of its own
        assert "taken from the input itself" in str(error)
    else:
        assert_close(actual, function(twin))
