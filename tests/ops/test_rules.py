"""Which ops stay float8, and with how large a scale. The fallback would pass any value check."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import float8_scalar as f8
from float8_scalar.tensor.dispatch import rule
from tests.support import (
    E5M2,
    FORMATS,
    GRANULARITIES,
    assert_close,
    assert_same,
    quantized,
    value,
    varied,
)

granularities = pytest.mark.parametrize("granularity", GRANULARITIES)
INDEX = torch.tensor([[5, 0], [2, 2]])
MASK = varied(6, 8, seed=3) > 0

LOSSLESS = [
    lambda t: (t.t(), t.T, t.mT, t.movedim(0, 1), t.swapaxes(0, 1), t[None, :, None].squeeze()),
    lambda t: (
        t.view(2, 3, 8),
        t.t().reshape(4, 12),
        t.flatten(),
        t.unflatten(1, (2, 4)),
        t.ravel(),
    ),
    lambda t: (t[1:5, ::3], t[-1], t[2, 3], t[:0], t.narrow(1, 2, 5), t[..., 7:99]),
    lambda t: (t.split(4), t.split([1, 7], 1), t.chunk(3, 1), t.unbind(1), t.tensor_split(4)),
    lambda t: (t[:1].expand(2, 5, 8), t.diagonal(-1), t.unfold(1, 3, 2), t.broadcast_to(2, 6, 8)),
    lambda t: (t.as_strided((3, 4), (9, 2), 5), t[2:].as_strided((48,), (1,), 0), t.view(t.dtype)),
    lambda t: (t[INDEX], t[:, INDEX], t[INDEX, INDEX], t[MASK], t[MASK[:, 0]], t[[-1]]),
    lambda t: (F.embedding(INDEX, t), t.gather(1, INDEX), t.gather(0, INDEX), t.take(INDEX)),
    lambda t: (t.index_select(1, INDEX[0]), t.masked_select(MASK[0]), t.flip(0, 1), t.fliplr()),
    lambda t: (t.roll(3), t.roll((1, 2), (0, 1)), t.repeat(2, 1, 3), t.tile(2)),
    lambda t: (
        torch.cat([t, t[1:] * 64]),
        torch.stack([t, t / 8], -1),
        torch.hstack([t[:, :0], t]),
    ),
    lambda t: torch.cat([torch.tensor([]), t], 1),
    lambda t: (t.clone(), t.t().contiguous(), t.detach(), t.to("cpu", copy=True), t.bfloat16()),
    lambda t: (-t, t.abs(), (t * -2).abs(), t.relu(), F.relu(t * -2), torch.t_copy(t)),
    lambda t: (t * 2, 2.0 * t, t / 4, t * torch.tensor(-0.5), torch.tensor([[4]]) * t, t * 0),
    lambda t: (t.clone().t_(), t.clone().unsqueeze_(1).transpose_(0, 2), t.clone().resize_(2, 5)),
]


@granularities
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("case", range(len(LOSSLESS)))
def test_lossless_ops_stay_float8(granularity, mode, case):
    t = quantized(varied(6, 8), granularity)
    block, expected = t.block, LOSSLESS[case](t.dequantize())
    with mode(), f8.strict():
        actual = LOSSLESS[case](t)
    for a, e in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert isinstance(a, f8.Float8Tensor)
        assert_same(a, e)
    assert t.block == block


@pytest.mark.parametrize("rank", range(6))
@pytest.mark.parametrize("kind", ["scalar", "1-D", "same rank"])
def test_transposes_at_every_rank(rank, kind):
    shape = (2, 3, 4, 3, 2)[:rank]
    qdata = varied(*shape).to(E5M2)
    if kind == "scalar" or rank == 0:
        t = f8.Float8Tensor(qdata, 0.5)
    elif kind == "1-D":
        t = f8.Float8Tensor(qdata, torch.rand(shape[-1]), block=(*[None] * (rank - 1), 1))
    else:
        t = f8.Float8Tensor(qdata, torch.rand([math.ceil(n / 2) for n in shape]), block=(2,) * rank)
    ops = [lambda x, p=p: x.permute(p) for p in itertools.permutations(range(rank))]
    ops += [lambda x: x.transpose(0, -1), *([torch.t] if rank < 3 else [])]
    for op in ops:
        assert_same(op(t), op(t.dequantize()))
        assert op(t).scale.ndim == t.scale.ndim and op(t).scale.data_ptr() == t.scale.data_ptr()


@pytest.mark.parametrize(
    ("shape", "block", "move", "scales"),
    [
        ((256, 256), (1, None), lambda t: t.view(4, 64, 256), 256),
        ((4, 64, 256), (1, None), lambda t: t.flatten(0, 1), 256),
        ((4, 64, 256), (1, 128), lambda t: t.flatten(0, 1), 512),
        ((4, 64, 256), (1, None), lambda t: t.view(4, 64, 4, 64).transpose(1, 2), 256),
        ((4, 64, 256), (1, 128), lambda t: t.view(4, 64, 4, 64).transpose(1, 2), 512),
        ((256, 256), (128, 128), lambda t: t[32:160], 4),
        ((256, 256), (128, 128), lambda t: torch.cat([t, t]), 8),
        ((256, 256), (128, 128), lambda t: t.flip(0), 4),
        ((256, 256), (128, 128), lambda t: t.as_strided((200, 100), (1, 256), 256 * 50), 4),
        ((256, 256), None, lambda t: torch.cat([t, t[:64] * 2, t[:64] * 4]), 6),
        ((256, 256), (1, None), lambda t: torch.cat([t, t[:64], t[:64]]), 384),
        ((256, 256), (None, 1), lambda t: F.embedding(INDEX, t), 256),
        ((256, 256), (1, None), lambda t: t[0].expand(1000, 256), 1),
    ],
)
def test_common_moves_keep_the_scale_small(shape, block, move, scales):
    t = f8.quantize(varied(*shape), block=block)
    assert move(t).scale.numel() == scales
    assert_same(move(t), move(t.dequantize()))


@pytest.mark.parametrize("dtype", FORMATS)
def test_sign_changes_on_every_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    for scale, op in itertools.product([0.5, -2.0], [torch.neg, torch.abs, torch.relu]):
        t = f8.Float8Tensor(codes, scale)
        assert_same(op(t), op(t.dequantize()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(), (6, 8)])
def test_factors_promote_as_for_a_plain_tensor(dtype, shape):
    t = quantized(varied(*shape, dtype=dtype), "rowwise")
    tensors = [
        torch.full(s, 2, dtype=d)
        for s in ((), (6, 1))
        for d in (torch.half, torch.double, torch.long)
    ]
    for factor in [0.0, -2.0, 2, True, math.inf, math.nan, *tensors]:
        for op in (torch.mul, torch.div):
            result = op(t, factor)
            assert isinstance(result, f8.Float8Tensor) == (result.shape == t.shape)
            assert_close(result, op(t.dequantize(), factor), rtol=torch.finfo(dtype).eps, atol=0)


def test_other_ops_decode_and_strict_names_them():
    t = quantized(varied(6, 8), "rowwise")
    for op, name in [
        (lambda t: t + 1, "aten.add"),
        (lambda t: t * torch.arange(8), "aten.mul"),
        (lambda t: torch.cat([t, torch.ones(1, 8)]), "aten.cat"),
        (lambda t: torch.cat([t, f8.quantize(t, E5M2)]), "aten.cat"),
        (lambda t: t.long(), "aten._to_copy"),
    ]:
        assert type(op(t)) is torch.Tensor
        with f8.strict(), pytest.raises(RuntimeError, match=f"{name}.*dequantize"):
            op(t)


@granularities
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_products(granularity, mode):
    w, x, bias = quantized(varied(6, 8), granularity), varied(2, 5, 8, seed=1), varied(6)
    products = [
        lambda x, w: F.linear(x, w, bias),
        lambda x, w: x.transpose(0, 1) @ w.t(),
        lambda x, w: w @ x[0, 0],
        lambda x, w: torch.bmm(x, x.mT),
        lambda x, w: torch.addmm(bias, x[0], w.t(), beta=0.5, alpha=2),
        lambda x, w: F.linear(x[:0], w),
    ]
    for product, left in itertools.product(products, [x, quantized(x, granularity, E5M2)]):
        with mode(), f8.strict():
            result = product(left, w)
        assert type(result) is torch.Tensor
        assert_close(result, product(value(left), value(w)), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(F.linear(x, w), F.linear(x, value(w)), rtol=0.02, atol=0.5)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        w @ w


def test_an_op_has_one_rule():
    with pytest.raises(ValueError, match="already has a rule"):
        rule(torch.ops.aten.t.default, result="view")(print)


@pytest.mark.parametrize("block", [(4, 6), (1, 8), (12, 1)], ids=str)
def test_any_strided_view_reads_the_right_scales(block):
    t, rng = f8.quantize(varied(24, 48), block=block), random.Random(0)
    for _ in range(300):
        size = [rng.randint(1, 4) for _ in range(3)]
        stride = [rng.choice([0, 1, 2, 3, 4, 6, 8, 12, 48, 96]) for _ in size]
        view = size, stride, rng.randrange(200)
        assert_same(t.as_strided(*view), t.dequantize().as_strided(*view))


@pytest.mark.parametrize(
    "dropout",
    [
        torch.feature_alpha_dropout,
        torch.alpha_dropout,
        F.feature_alpha_dropout,
        torch.ops.aten.feature_alpha_dropout,
        lambda *args: torch.compile(F.feature_alpha_dropout, backend="aot_eager")(*args),
        torch.inference_mode()(torch.feature_alpha_dropout),
    ],
)
@pytest.mark.parametrize("block", [(1, 1, None), (1, 1, 1)], ids=str)
def test_alpha_dropout_rounds_nothing(dropout, block):
    t, results = f8.quantize(varied(4, 8, 16), block=block), []
    for each in (t, t.dequantize()):
        torch.manual_seed(1)
        results.append(dropout(each, 0.3, True))
    assert_same(*results)
    assert isinstance(dropout(t, 0.3, False), f8.Float8Tensor)
