"""Casts and products in plain torch ops. These define the bytes that every back end gives."""

import math

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.cast import Cast
from float8_scalar.formats import FORMATS, scale_dtype
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.scales import reduce_blocks, spread

_EXPONENT_FIELD = {
    torch.float32: (torch.int32, 0x7F80_0000),
    torch.float64: (torch.int64, 0x7FF0_0000_0000_0000),
}


def amax(x: Tensor, grid: Grid) -> Tensor:
    """Each block's largest finite magnitude; 0 for a block that has none."""
    magnitude = x.abs()
    finite = torch.where(magnitude < math.inf, magnitude, 0.0)
    return reduce_blocks(finite, grid).to(scale_dtype(x.dtype))


def floor_pow2(x: Tensor) -> Tensor:
    """The largest power of two not above `x`; 0 for a subnormal."""
    integer, mask = _EXPONENT_FIELD[x.dtype]
    return (x.view(integer) & mask).view(x.dtype)


def ceil_pow2(x: Tensor) -> Tensor:
    floor = floor_pow2(x)
    return torch.where(floor < x, floor * 2, floor)


def scale_from_amax(largest: Tensor, dtype: torch.dtype, rule: str = "amax") -> Tensor:
    """The scale for blocks whose largest magnitude is `largest`.

    "amax" maps it to the format's maximum. "pow2" rounds that scale up to a power of two. "mx"
    follows the OCP MX specification, 2 ** (floor(log2(largest)) - emax), under which the top of
    a block may saturate. "speculative" rounds up to a power of 4, or of 16 in e5m2, so that most
    steps have the scale of the step before. No scale is below the smallest normal number.
    """
    limit, tiny = FORMATS[dtype].max, torch.finfo(largest.dtype).tiny
    if rule == "mx":
        return (floor_pow2(largest) * 2.0 ** -math.floor(math.log2(limit))).clamp(min=tiny)
    # CUDA turns division by a Python number into a multiplication, which rounds differently.
    scale = (largest / largest.new_full((), limit)).clamp(min=tiny)
    if rule == "speculative":
        return _ceil_exponent(scale, 4 if FORMATS[dtype].mantissa_bits == 2 else 2)
    return ceil_pow2(scale) if rule == "pow2" else scale


def _ceil_exponent(x: Tensor, step: int) -> Tensor:
    """Rounds up to a power of `2 ** step`. Both exponent biases are one short of a multiple."""
    integer, _ = _EXPONENT_FIELD[x.dtype]
    one = 2**23 if integer == torch.int32 else 2**52
    return (((x.view(integer) + (one * (step + 1) - 1)) & -(one * step)) - one).view(x.dtype)


def delayed_scale(past: Tensor | None, present: Tensor, margin: int, dtype: torch.dtype) -> Tensor:
    """With no history, as on the first step, the present amax stands in for it."""
    largest = present if past is None else torch.where(past > 0, past.to(present.dtype), present)
    return scale_from_amax((largest * 2.0**margin).clamp(max=torch.finfo(present.dtype).max), dtype)


def encode(x: Tensor, scale: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    """Round `x / scale` to nearest, ties to even.

    Finite overflow saturates. An inf stays one in e5m2 and becomes NaN elsewhere. Every NaN
    becomes `Format.nan_code`. A zero scale divides by 1, so that its block dequantizes to zeros.
    """
    limits = FORMATS[dtype]
    x = x.to(scale.dtype)
    quotient = x / spread(torch.where(scale == 0, 1.0, scale), x.shape, grid)
    # Not `clamp`: Triton 3.8 miscompiles a NaN-propagating min beside a transposed float8 store.
    saturated = torch.where(quotient < -limits.max, -limits.max, quotient)
    saturated = torch.where(quotient > limits.max, limits.max, saturated)
    infinite = quotient if limits.has_inf else quotient.new_full((), math.nan)
    result = torch.where(x.abs() < math.inf, saturated, infinite)
    return torch.where(result != result, math.nan, result).to(dtype)


def quantize(x: Tensor, cast: Cast) -> Scaled:
    dtype, grid, scale = cast.dtype, cast.grid, cast.scale
    if not isinstance(scale, Tensor):
        scale = scale_from_amax(amax(x, grid), dtype, cast.scaling)
    return Scaled(encode(x, scale, grid, dtype), scale, grid)


def dequantize(scaled: Scaled, dtype: torch.dtype) -> Tensor:
    qdata, scale, grid = scaled
    return (qdata.to(scale.dtype) * spread(scale, qdata.shape, grid)).to(dtype)


def matmul(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, dequantized and accumulated in at least float32, rounded once to `dtype`."""
    wide = scale_dtype(dtype)
    left, right = (dequantize(x, wide) if isinstance(x, Scaled) else x.to(wide) for x in (a, b))
    product = left @ right if bias is None else torch.addmm(bias.to(wide), left, right)
    return product.to(dtype)


def encode_stochastically(
    values: Tensor,
    scale: Tensor,
    grid: Grid,
    dtype: torch.dtype,
    threshold: Tensor | float,
    positive: bool = False,
) -> Tensor:
    """Round up if the distance from the value below and `threshold` add up to a whole step.

    Rounding to nearest would undo any change under 3%. With `positive`, a value above zero stays
    above zero.
    """
    limits = FORMATS[dtype]
    quotient = values * spread(scale.reciprocal(), values.shape, grid)
    binade = floor_pow2(quotient.abs().clamp(2.0 ** (1 - limits.bias), limits.max))
    spacing = binade * 2.0**-limits.mantissa_bits
    steps = (quotient / spacing + threshold).floor()
    if positive:
        steps = torch.where(values > 0, steps.clamp(min=1), steps)
    return encode(steps * spacing, scale.new_ones(()), None, dtype)
