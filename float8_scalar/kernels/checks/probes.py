"""Small, hard inputs on which a kernel is compared with the reference.

They are made on the CPU, from a generator of their own, so a check leaves the user's seed alone.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, scale_shape
from float8_scalar.kernels import reference
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.scales import spread, with_exponent_scale
from float8_scalar.kernels.signatures import OperandMeta

LARGE = 2**21  # elements; from here on, a kernel's tile matters more than its launch


def normal(shape: Sequence[int], seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def values(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Many magnitudes, with zeros, infinities and NaNs; the last row is all zeros."""
    x = normal(shape) * (2 * normal(shape, 1)).clamp(max=8).exp()
    for start, special in enumerate((math.inf, -math.inf, math.nan, 0.0, -0.0, 1e-39), 1):
        x.view(-1)[start::1009] = special
    if shape[0] > 1:
        x[-1] = 0
    return x.to(dtype)


def scales(shape: Sequence[int], grid: Grid) -> Tensor:
    return normal(scale_shape(shape, grid), 2).mul(0.5).exp()


def size_class(rows: int, columns: int) -> tuple[int, int]:
    """A shape that takes the tiles of this one, with edges as ragged."""
    width = min(1 << (columns - 1).bit_length(), 32768)
    height = min(1 << (rows - 1).bit_length(), 256)
    if rows * columns >= LARGE:
        height = min(1 << (rows - 1).bit_length(), 4 * LARGE // width)
    return _as_ragged(height, rows), _as_ragged(width, columns)


def _as_ragged(bound: int, size: int) -> int:
    return bound if size % 16 == 0 or size == 1 else max(bound, 16) - 3


def codes(shape: Sequence[int], dtype: torch.dtype, grid: Grid) -> Scaled:
    """Every code of a format, many times over."""
    qdata = (torch.arange(math.prod(shape), device="cpu") % 257).to(torch.uint8).view(dtype)
    return Scaled(qdata.view(tuple(shape)), scales(shape, grid), grid)


def quantized(shape: Sequence[int], dtype: torch.dtype, grid: Grid, seed: int) -> Scaled:
    """A finite operand whose scales are powers of two that differ from block to block."""
    qdata = normal(shape, seed).mul(4).to(dtype)
    return Scaled(qdata, reference.floor_pow2(scales(shape, grid) / 4), grid)


def operand(described: OperandMeta, seed: int, device: torch.device) -> Operand:
    """One with exactly the strides of a signature, since kernels take them from there."""

    def placed(x: Tensor, strides: Sequence[int]) -> Tensor:
        return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=device).copy_(x)

    dtype, shape, strides, grid, scale_dtype, _, scale_strides = described
    if scale_dtype is None:
        return placed(normal(shape, seed).to(dtype), strides)
    made = quantized(shape, dtype, grid, seed)
    scale = with_exponent_scale(made).scale if scale_dtype == torch.uint8 else made.scale
    return Scaled(placed(made.qdata, strides), placed(scale.to(scale_dtype), scale_strides), grid)


def moved(operand: Operand, device: torch.device) -> Operand:
    if isinstance(operand, Tensor):
        return operand.to(device)
    return Scaled(operand.qdata.to(device), operand.scale.to(device), operand.grid)


def identical(actual: Operand, expected: Operand) -> bool:
    """Equal bytes for float8, and equal values, NaN included, for the rest."""
    if isinstance(actual, Scaled) or isinstance(expected, Scaled):
        return identical(actual[0], expected[0]) and identical(actual[1], expected[1])
    actual = actual.to(expected.device)
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return False
    if actual.element_size() == 1:
        return torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
    return torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True)


def within_one_code(actual: Operand, expected: Operand) -> bool:
    """For casts of values that back ends compute a little differently."""
    if not isinstance(actual, Scaled) or not isinstance(expected, Scaled):
        return torch.allclose(actual, expected, rtol=1e-4, atol=0)  # type: ignore[arg-type]
    got, wanted = (reference.dequantize(each, torch.float32) for each in (actual, expected))
    limits = torch.finfo(expected.qdata.dtype)
    smallest = spread(expected.scale, wanted.shape, expected.grid) * limits.smallest_normal
    step = (
        limits.eps * torch.maximum(wanted.abs(), smallest) + 1e-5 * wanted.nan_to_num(0).abs().max()
    )
    close = (got.to(wanted.device) - wanted).abs() <= 1.01 * step
    return bool(torch.where(wanted.isfinite(), close, ~got.isfinite().to(wanted.device)).all())


def same_product(actual: Tensor, expected: Tensor) -> bool:
    """Allows for a bfloat16 result and for tensor cores' short sums, but not for a wrong scale."""
    if actual.shape != expected.shape:
        return False
    error = (actual.to(expected.device).float() - expected.float()).abs().max()
    return bool(error <= expected.float().abs().max() / 64)
