"""Infinities and the top of each range give the right value or an error."""

import math

import pytest
import torch

import float8_scalar as f8
from float8_scalar.formats import HIGH_PRECISION
from tests.support import E5M2, FORMATS, assert_close, assert_same, quantized, varied

MASK = torch.eye(6, 8, dtype=torch.bool)
MASKINGS = [
    lambda t, v: t.masked_fill_(MASK, v),
    lambda t, v: t.T.__setitem__(MASK.T, v),
    lambda t, v: t.add_(torch.zeros(6, 8).masked_fill(MASK, v)),
    lambda t, v: torch._foreach_add_([t[1], t[0, :2]], [torch.zeros(8), torch.full((2,), v)]),
]


@pytest.mark.parametrize("mask", MASKINGS)
@pytest.mark.parametrize(("value", "cause"), [(-math.inf, "into NaN"), (-1e9, "flushed")])
def test_a_mask_that_does_not_fit_raises_and_changes_nothing(mask, value, cause):
    t = quantized(varied(6, 8), "rowwise")
    with pytest.raises(RuntimeError, match=f"{cause}.*out-of-place"):
        mask(t, value)
    assert_same(t, quantized(varied(6, 8), "rowwise"))


def test_a_compiled_mask_raises_too():
    t = quantized(varied(6, 8), "rowwise")
    with pytest.raises(RuntimeError, match="into NaN"):
        torch.compile(MASKINGS[0], backend="aot_eager")(t, -math.inf)
    assert_same(t, quantized(varied(6, 8), "rowwise"))


def test_e5m2_takes_an_infinite_mask():
    t = quantized(varied(6, 8), "rowwise", E5M2)
    expected = t.masked_fill(MASK, -math.inf)
    assert_same(t.masked_fill_(MASK, -math.inf), expected)


@pytest.mark.parametrize("dtype", HIGH_PRECISION)
@pytest.mark.parametrize("format", FORMATS)
def test_the_largest_value_stays_finite(dtype, format):
    top = torch.finfo(dtype).max
    x, rtol = torch.tensor([top, -top], dtype=dtype), 1 / 16 if "e4m3" in str(format) else 1 / 8
    assert_close(f8.quantize(x, format), x)
    for scale in ("pow2", top / 127):
        assert_close(f8.quantize(x, format, scale=scale), x, rtol=rtol, atol=0)
    written = f8.quantize(x / 3, format, scale="pow2")
    written[0] = top
    assert_close(written[0], x[0], rtol=rtol, atol=0)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "scaled", [lambda t: t * 3e38, lambda t: t / 1e-38, lambda t: t * -math.inf, lambda t: t / 0]
)
def test_a_factor_that_overflows_the_scale(format, scaled):
    t = f8.quantize(torch.tensor([400.0, -400.0, 0.0, 0.5]), format, scale=8.0)
    assert_close(scaled(t), scaled(t.dequantize()))
    assert_close(scaled(t).relu(), scaled(t.dequantize()).relu())


def test_such_a_factor_raises_in_a_graph():
    with pytest.raises(RuntimeError, match="overflows the scale"):
        torch.compile(lambda t: t * 3e38, backend="aot_eager")(f8.quantize(varied(4), scale=8.0))


def test_matrix_rank_sets_out():
    out = torch.zeros((), dtype=torch.int64)
    assert torch.linalg.matrix_rank(f8.quantize(torch.eye(5)), out=out) is out and out == 5


def test_float64_values_beyond_float32_become_infinite():
    t = f8.quantize(torch.tensor([0.0, 1e42, -1e45], dtype=torch.float64))
    assert_same(t.float(), torch.tensor([0.0, torch.inf, -torch.inf]))
    with pytest.raises(RuntimeError, match="overflows float32"):
        torch.compile(lambda t: t.float(), backend="aot_eager")(t)
