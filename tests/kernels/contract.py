"""What every back end must do. The `quantize` and `dequantize` arguments take CPU tensors."""

import math
import random

import torch

from float8_scalar.blocks import grid_of, scale_shape
from float8_scalar.cast import DYNAMIC_RULES, cast_on, for_transpose
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.works.attention import GRID

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
BLOCKS = (None, (1, None), (None, 1), (1, 128), (128, 1), (128, 128), (1, 32), (32, 1))

# The casts of the operands of a linear layer's products, with the summed dimension last.
RECIPES = {
    "tensorwise": (cast_on(E4M3, None), cast_on(E4M3, None), cast_on(E5M2, None)),
    "rowwise": (cast_on(E4M3, grid_of((1, None), 2), "pow2"),) * 3,
    "blockwise": tuple(cast_on(E4M3, grid_of(b, 2)) for b in ((1, 128), (128, 128), (1, 128))),
    "mxfp8": (cast_on(E4M3, grid_of((1, 32), 2), "mx"),) * 3,
}


def oracle_type(dtype):
    import ml_dtypes  # here, so that the other GPU tests run without it

    return getattr(ml_dtypes, str(dtype).removeprefix("torch."))


def assert_identical(actual, expected):
    if actual.element_size() == 1:
        assert actual.dtype == expected.dtype
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_every_code(dequantize, dtype, wide):
    codes = torch.arange(256, dtype=torch.uint8)
    expected = torch.from_numpy(codes.numpy().view(oracle_type(dtype)).astype("float32"))
    actual = dequantize(Scaled(codes.view(dtype), torch.ones(()), None), wide).cpu()
    assert_identical(actual, expected.to(wide))
    numbers = ~expected.isnan()
    assert torch.equal(actual[numbers].signbit(), expected[numbers].signbit())


def every_input(wide):
    """Every half; for float32, every bfloat16 and its two neighbours, which lie beside each tie."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if wide == torch.float32:
        return torch.cat([(halves << 16) + step for step in (-1, 0, 1)]).view(wide)
    return halves.to(torch.int16).view(wide)


def check_every_input(quantize, dtype, wide):
    x, limits = every_input(wide), FORMATS[dtype]
    in_range = x.float().nan_to_num(0).clamp(-limits.max, limits.max)
    expected = torch.from_numpy(in_range.numpy().astype(oracle_type(dtype)).view("uint8"))
    expected[~x.isfinite()] = limits.nan_code
    if limits.has_inf:
        expected[x == math.inf], expected[x == -math.inf] = 0x7C, 0xFC
    assert_identical(quantize(x, cast_on(dtype, None, torch.ones(()))).qdata, expected.view(dtype))


def check_cast(quantize, dequantize, x, cast):
    actual, expected = quantize(x, cast), reference.quantize(x, cast)
    assert_identical(actual.scale, expected.scale)
    assert_identical(actual.qdata, expected.qdata)
    assert_identical(dequantize(expected, x.dtype), reference.dequantize(expected, x.dtype))


def random_view(rng, make, shape):
    """A tensor of `shape` that may be permuted, sliced, stepped or expanded."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice((1, 1, 1, 1, 1, 1, 2, 0)) for _ in shape]
    starts = [rng.choice((0, 0, 3)) for _ in shape]
    sizes = [
        start + max(1, size * step) for size, step, start in zip(shape, steps, starts, strict=True)
    ]
    x = make([sizes[dim] for dim in order] or [1])
    x = x.permute([order.index(dim) for dim in range(len(shape))]) if shape else x[0]
    return x[
        tuple(slice(s, None, step or 1) for s, step in zip(starts, steps, strict=True))
    ].expand(shape)


def random_grid(rng, rank, offsets=False):
    blocks = [rng.choice((None, None, 1, 1, 3, 16, 32, 40, 128)) for _ in range(rank)]
    grid = tuple((block, rng.randrange(block) if block and offsets else 0) for block in blocks)
    return grid if grid and rng.random() < 0.85 else None


def random_shape(rng):
    rank = rng.choice((0, 1, 2, 2, 2, 3, 4))
    sizes = (1, 2, 7, 32, 50, 129, 300) if rank < 3 else (1, 2, 5, 33)[: 7 - rank]
    return [rng.choice(sizes) for _ in range(rank)]


def random_scale(rng, shape, grid):
    """Mostly ordinary, with zero, negative and extreme entries."""
    choices = torch.tensor([1.0, 0.37, 3.1, -0.02, 0.0, 1e-30, 1e30, 0.11])

    def make(size):
        generator = torch.Generator().manual_seed(rng.randrange(1000))
        return choices[torch.randint(len(choices), size, generator=generator)]

    return random_view(rng, make, scale_shape(shape, grid))


def random_cast(seed, dtypes=DTYPES):
    rng = random.Random(seed)
    shape, wide = random_shape(rng), rng.choice(dtypes)
    size = 1 if wide == torch.float16 else rng.choice((1, 1, 1e-20, 1e-38, 1e34))
    x = random_view(rng, lambda s: (probes.values(s, torch.float32) * size).to(wide), shape)
    grid = random_grid(rng, len(shape))
    scale = rng.choice((*DYNAMIC_RULES, random_scale(rng, shape, grid)))
    return x, cast_on(rng.choice(list(FORMATS)), grid, scale)


def random_scaled(rng, shape, finite=False):
    dtype, grid = rng.choice(list(FORMATS)), random_grid(rng, len(shape), rng.random() < 0.5)
    if finite:
        qdata = random_view(rng, lambda s: probes.normal(s, len(s)).to(dtype), shape)
        return Scaled(qdata, random_view(rng, probes.normal, scale_shape(shape, grid)), grid)
    qdata = random_view(rng, lambda s: probes.codes(s, dtype, None).qdata, shape)
    return Scaled(qdata, random_scale(rng, shape, grid), grid)


def exact(operand):
    return (
        reference.dequantize(operand, torch.float64)
        if isinstance(operand, Scaled)
        else operand.double()
    )


def assert_product(actual, a, b, dtype, bias=None, roundings=1, sum_error=2e-6):
    """Against float64, within the error of the sum and of the result's rounding."""
    a, b = exact(a), exact(b)
    added = torch.zeros(()) if bias is None else bias.double()
    expected = a @ b + added
    assert actual.dtype == dtype and actual.shape == expected.shape and actual.is_contiguous()
    rounded = expected.abs() + (roundings - 1) * added.abs()
    bound = (
        sum_error * (a.abs() @ b.abs() + added.abs()) + roundings * torch.finfo(dtype).eps * rounded
    )
    assert ((actual.cpu().double() - expected).abs() <= bound + torch.finfo(dtype).tiny).all()


def check_linear(kernels, recipe, sizes, dtype, device="cpu", **tolerance):
    """The three products of a linear layer, through `prepare` and `matmul`."""
    m, k, n = sizes
    shapes = ((m, k), (n, k), (m, n))
    plain = [probes.normal(shape, seed).to(dtype) for seed, shape in enumerate(shapes)]
    bias = probes.normal([n], 9).to(dtype)
    pairs = list(zip(plain, RECIPES[recipe], strict=True))
    x, w, g = (kernels.prepare(t.to(device), e, for_transpose(e)) for t, e in pairs)
    rx, rw, rg = ([reference.quantize(t, each) for each in (e, for_transpose(e))] for t, e in pairs)
    out = kernels.matmul(x[0], w[0].t(), dtype, bias.to(device), (m, n), fast_accum=True)
    assert_product(out, rx[0], rw[0].t(), dtype, bias, roundings=2, **tolerance)
    grad_x = kernels.matmul(g[0], w[1], dtype, shape=(m, k))
    assert_product(grad_x, rg[0], rw[1], dtype, **tolerance)
    grad_w = kernels.matmul(g[1].t(), x[1], dtype, shape=(n, k))
    assert_product(grad_w, rg[1].t(), rx[1], dtype, **tolerance)


def random_attention(seed, dtypes=DTYPES, lengths=(1, 31, 70, 600, 1100)):
    """The arguments of `attend`, with keys and values that lie as a cache has them."""
    rng = random.Random(seed)
    batch, key_heads, group, queries = (
        rng.choice(x) for x in ((1, 2), (1, 2), (1, 3, 6), (1, 1, 3))
    )
    tokens, dtype, rows = rng.choice(lengths), rng.choice(dtypes), []
    for width in (first := rng.choice((16, 64, 80)), rng.choice((first, first, 32))):
        made = probes.quantized((batch, key_heads, tokens + 2, width), E4M3, GRID, seed + len(rows))
        packed = torch.cat([made.qdata.view(torch.uint8), (0.9 * made.scale).view(torch.uint8)], 3)
        packed = packed[:, :, 1:-1]
        rows.append(
            Scaled(packed[..., :width].view(E4M3), packed.view(torch.float32)[..., -1:], GRID)
        )
    query = (
        probes.normal((batch, queries, key_heads * group, first), seed).to(dtype).transpose(1, 2)
    )
    shape = rng.choice((1, batch)), rng.choice((1, key_heads * group)), queries, tokens
    seen = probes.normal(shape, seed) > -0.5
    seen[0, ..., rng.choice((0, tokens // 2, tokens)) :] = False
    mask = rng.choice((None, seen, (seen.log() + probes.normal(shape)).to(dtype)))
    return query, *rows, mask, rng.choice((0.05, 0.3)), rng.choice((0.0, 0.0, 3.0))


def assert_attention(actual, query, keys, values, mask, scale, softcap, roundings=1):
    """Against float64, within the error of the sums and of the result's rounding."""
    k, v = (
        exact(x).repeat_interleave(query.shape[1] // x.qdata.shape[1], 1) for x in (keys, values)
    )
    scores = query.double() @ k.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if mask is None else scores + (mask.log() if mask.dtype == torch.bool else mask)
    weights = scores.softmax(-1).nan_to_num(0)
    bound = (5e-6 + roundings * torch.finfo(query.dtype).eps) * (weights @ v.abs()) + 1e-7
    assert actual.dtype == query.dtype and actual.is_contiguous()
    assert ((actual.cpu().transpose(1, 2) - weights @ v).abs() <= bound).all()
