"""Random chains of views, copies, arithmetic and writes, beside a plain tensor."""

import math
import random

import pytest
import torch

import float8_scalar as f8
from float8_scalar.blocks import scale_shape
from tests.support import FORMATS, assert_close, assert_same, varied


def random_shape(rng, numel):
    shape = []
    while numel > 1 and len(shape) < 3:
        size = rng.choice([d for d in range(1, numel + 1) if numel % d == 0])
        shape.append(size)
        numel //= size
    return [*shape, numel]


def random_op(rng, x):
    """An op that needs no rounding, as a function of one tensor shaped like `x`."""
    shape = random_shape(rng, x.numel())
    new_dim = rng.randint(0, x.ndim)
    factor = rng.choice([2.0, -0.5, 4.0])
    ops = [
        lambda t: t.reshape(shape),
        lambda t: t.reshape(shape),
        lambda t: t.unsqueeze(new_dim),
        lambda t: t.squeeze(),
        lambda t: t.expand(2, *t.shape),
        lambda t: t.detach(),
        lambda t: t.clone(),
        lambda t: t * factor,
        lambda t: -t,
        lambda t: t.abs(),
        lambda t: t.relu(),
        lambda t: torch.stack([t, t * 2], new_dim),
        lambda t: t.as_strided(t.shape, t.stride(), t.storage_offset()),
    ]
    if x.ndim:
        dim = rng.randrange(x.ndim)
        size = x.shape[dim]
        order = rng.sample(range(x.ndim), x.ndim)
        start, step = rng.randrange(size), rng.choice([1, 1, 2, 3])
        part = (slice(None),) * dim + (slice(start - size, rng.randint(start + 1, size), step),)
        index = torch.tensor([rng.randrange(size) for _ in range(3)])
        picks = torch.randint(size, x.shape, generator=torch.Generator().manual_seed(start))
        repeats = [rng.choice([1, 2]) for _ in range(x.ndim)]
        window = rng.randint(1, size)
        ops += [
            lambda t: t.permute(order),
            lambda t: t.permute(order),
            lambda t: t[part],
            lambda t: t[part],
            lambda t: t.select(dim, start - size),
            lambda t: t.split(window, dim)[-1],
            lambda t: t.unbind(dim)[start],
            lambda t: t.unfold(dim, window, step),
            lambda t: t.flip(dim),
            lambda t: t.roll(start, dim),
            lambda t: t.repeat(repeats),
            lambda t: t.index_select(dim, index),
            lambda t: t[(slice(None),) * dim + (index[:, None],)],
            lambda t: t.gather(dim, picks),
            lambda t: t[picks >= start],
            lambda t: torch.cat([t[part] * 4, t, t[part]], dim),
        ]
    if x.ndim > 1:
        ops += [lambda t: t.diagonal(0, order[0], order[1]), lambda t: t[[0, 0], ..., [0, -1]]]
    if x.is_contiguous():
        sizes = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
        strides = [rng.choice([0, 1, 2, 3, 4, 6, 8, 12]) for _ in sizes]
        room = x.numel() - 1 - sum((n - 1) * s for n, s in zip(sizes, strides, strict=True))
        if room >= 0:
            skip = rng.randint(0, room)
            ops += [lambda t: t.as_strided(sizes, strides, t.storage_offset() + skip)] * 4
    return rng.choice(ops)


def random_write(rng, x, seed):
    values = varied(*x.shape, seed=seed) * 10.0 ** rng.randint(-2, 2)
    mask = values > 0
    return rng.choice(
        [
            lambda t: t.copy_(values),
            lambda t: t.add_(values),
            lambda t: t.mul_(-3.0),
            lambda t: t.fill_(0.3),
            lambda t: t.zero_(),
            lambda t: t.neg_(),
            lambda t: t.masked_fill_(mask, 70.0),
            lambda t: t.__setitem__(mask, 5.0),
            lambda t: torch.sin(values, out=t),
        ]
    )


def overlaps(x):
    span = sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)) + 1
    return torch.arange(span).as_strided(x.shape, x.stride()).unique().numel() != x.numel()


def whole(x):
    return x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)


@pytest.mark.parametrize("seed", range(120))
def test_a_chain_matches_a_plain_tensor(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 6, 8, 12]) for _ in range(rng.randint(0, 4))]
    block = tuple(rng.choice([None, 1, 2, 3, 4, 5]) for _ in shape) if seed % 8 else None
    dtype = rng.choice(FORMATS)
    t = f8.quantize(varied(*shape, seed=seed), dtype, block, rng.choice([None, "mx"]))
    pairs = [(t, t.dequantize())]
    for step in range(25):
        t, x = rng.choice(pairs[-4:] if rng.random() < 0.7 else pairs)
        if rng.random() < 0.8:
            if math.prod(x.shape) < 3000 and x.ndim < 6:
                op = random_op(rng, x)
                with f8.strict():
                    pair = op(t), op(x)
                assert isinstance(pair[0], f8.Float8Tensor)
                assert pair[0].scale.shape == scale_shape(pair[1].shape, pair[0]._grid)
                if pair[0].numel() and pair[0].stride() == pair[1].stride():
                    pairs.append(pair)
                assert_same(*pair)
        elif not overlaps(x):
            write = random_write(rng, x, step)
            write(t)
            write(x)
            # Everything in the storage is right to within one rounding. The plain twin then takes
            # that rounding over, so that every other view must agree exactly.
            stored, wanted = t.as_strided(whole(x).shape, [1], 0).dequantize(), whole(x)
            info = torch.finfo(dtype)
            half_step = 1 / 16 if "e4m3" in str(dtype) else 1 / 8
            floor = wanted.abs().max().item() / info.max * info.tiny
            assert_close(stored, wanted, rtol=half_step + 1e-3, atol=2 * floor)
            wanted.copy_(stored)
            for pair in pairs:
                assert_same(*pair)
