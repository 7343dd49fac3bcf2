"""A write lands or raises, and changes nothing outside the blocks it touches."""

import math

import pytest
import torch
import torch.nn.functional as F

import float8_scalar as f8
from tests.support import E4M3, E5M2, GRANULARITIES, assert_close, assert_same, quantized, varied

granularities = pytest.mark.parametrize("granularity", GRANULARITIES)
ROUNDED = {"rtol": 1 / 16, "atol": 0}


def test_a_large_shard_leaves_the_other_rows_alone():
    w = f8.quantize(1 + torch.rand(64, 32))
    before, shard = w.dequantize(), 100 * (1 + torch.rand(16, 32))
    w[:16].copy_(shard)
    assert_close(w[:16], shard, **ROUNDED)
    assert_same(w[16:], before[16:])


def test_untouched_blocks_keep_their_bytes_and_scales():
    t = f8.quantize(varied(9, 10), block=(3, 5), scale=torch.full((3, 2), 0.37))
    qdata, scale = t.qdata.float(), t.scale.clone()
    t.index_put_((torch.tensor([4]), torch.tensor([7])), torch.tensor(1e4))
    assert t[4, 7].item() == pytest.approx(1e4, rel=1 / 16)
    qdata[3:6, 5:], scale[1, 1] = t.qdata[3:6, 5:].float(), t.scale[1, 1]
    assert_same(t.qdata.float(), qdata)
    assert_same(t.scale, scale)


@granularities
def test_fill_sets_the_value(granularity):
    t = quantized(varied(6, 8) * 1000, granularity)
    assert_close(t.fill_(1), torch.ones(6, 8))
    assert_same(t.zero_(), torch.zeros(6, 8))
    t[2] = 1e-12
    assert_close(t[2], torch.full((8,), 1e-12), **ROUNDED)


@granularities
def test_results_do_not_share_bytes(granularity):
    t = quantized(varied(6, 8), granularity)
    results = [t * 2, t.abs(), t.clone(), t.double(), t[[0]], torch.cat([t]), t.dequantize()]
    expected = [r + 0 for r in results]
    t.fill_(77)
    for pair in zip(results, expected, strict=True):
        assert_same(*pair)


@granularities
def test_writes_under_inference_mode_and_through_detach(granularity):
    outside = quantized(varied(6, 8), granularity)
    with torch.inference_mode():
        inside = outside.clone()
        for t in (outside, inside):
            t.detach().t()[3].fill_(900)
    assert_same(inside[1:].t(), outside[1:].t())
    assert_close(outside[:, 3], torch.full((6,), 900.0), **ROUNDED)


def test_mx_scales_stay_powers_of_two():
    t = quantized(varied(6, 8), "mx")
    expected = t.dequantize() * 3
    assert_close(t.mul_(3), expected, **ROUNDED)
    t[1, 1] = 1234.5
    t.copy_(f8.quantize(varied(6, 8)))
    assert (torch.frexp(t.scale).mantissa == 0.5).all()


@pytest.mark.parametrize(("dtype", "value"), [(E4M3, math.nan), (E5M2, math.inf)])
def test_a_non_finite_write_harms_no_neighbour(dtype, value):
    t = f8.quantize(varied(6, 8), dtype)
    before = t.dequantize()
    t[0, 0] = value
    assert_same(t[0, 0], torch.tensor(value))
    assert_same(t[1:], before[1:])


def test_several_targets_and_undeclared_writes():
    t = quantized(1 + torch.rand(4, 8), "tensorwise")
    plain, x = t.dequantize(), varied(5, 8)
    for y in (t, plain):
        torch._foreach_add_([y[0], y[1]], 10)
        F.batch_norm(x, y[2], y[3], training=True, momentum=0.9)
    assert_close(t, plain, **ROUNDED)


def test_in_place_ops_are_differentiable():
    x = varied(6, 8).requires_grad_()
    t = f8.quantize(x, block=(1, None))
    t[1].mul_(3)
    t.sum().backward()
    assert_same(x.grad[:, 0], torch.tensor([1.0, 3, 1, 1, 1, 1]))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda t: t[:1].expand(3, 8).add_(varied(3, 8)), "single memory location"),
        (lambda t: torch.add(varied(9, 8), 1, out=t), "cannot be resized"),
        (lambda t: t.resize_(100), "cannot be resized"),
        (lambda t: t.view(torch.int32).zero_(), "reinterpret"),
        (lambda t: t.set_(torch.ones(3)), "use copy_"),
        (lambda t: t.copy_(varied(5, 5)), "must match"),
    ],
)
def test_a_write_that_cannot_land_raises_and_changes_nothing(write, message):
    t = quantized(varied(6, 8), "ragged")
    with pytest.raises((RuntimeError, TypeError), match=message):
        write(t)
    assert_same(t, quantized(varied(6, 8), "ragged"))
