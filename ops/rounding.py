"""Rounding the values of a write back into their blocks, or refusing values that do not fit."""

import math

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Grid
from float8_scalar.cast import cast_on
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.compat import is_untraced
from float8_scalar.kernels.scales import reduce_blocks, spread
from float8_scalar.kernels.works.custom_ops import define_with_results, flatten_grid, unflatten_grid
from float8_scalar.tensor.overflow import kept_finite

_REMEDY = "use the op's out-of-place form, such as masked_fill, which returns a plain tensor"
_NO_INFINITY = (
    "a write to a Float8Tensor would turn an infinity into NaN, as only float8_e5m2 has one; "
    + _REMEDY
)
_FLUSHES = (
    "a write to a Float8Tensor is so much larger than the values which share its scale that they "
    "would be flushed towards zero; " + _REMEDY
)


def rounded(old: Scaled, values: Tensor, pow2: bool, replace: bool = False) -> Scaled:
    """`old`, with `values` encoded in each block in which they differ from it.

    With `replace`, such a block gets a fresh scale even if some of its values are the same.
    """
    qdata, scale, grid = old
    static = all(isinstance(size, int) for size in qdata.shape)
    if is_untraced(qdata, scale, values) or (static and not qdata.is_cpu):
        return _rounded(old, values, pow2, replace)
    # One op to a compiler: Inductor's CPU code for these steps is slow, and it has mistaken the
    # blocks of symbolic sizes.
    qdata, scale = _op(qdata, scale, flatten_grid(grid), values, pow2, replace)
    return Scaled(qdata, scale, grid)


def _rounded(old: Scaled, values: Tensor, pow2: bool, replace: bool) -> Scaled:
    qdata, scale, grid = old
    exact = kernels.dequantize(old, scale.dtype)
    before = exact.to(values.dtype)
    same = (before == values) | (before.isnan() & values.isnan())
    touched = _any(~same, grid)
    rule = "pow2" if pow2 else "amax"
    if replace:
        new = _quantize(values, old, rule)
    else:
        merged = torch.where(same, exact, values.to(exact.dtype))
        keeps = _any(same & (exact != 0), grid)
        fresh = reference.scale_from_amax(reference.amax(merged, grid), qdata.dtype, rule)
        new = _quantize(merged, old, _moved(scale, fresh, keeps))
        # Judged by all that the block held, so that no chance small neighbour stops a write.
        smallest_normal = new.scale.abs() * torch.finfo(qdata.dtype).tiny
        largest = reference.amax(exact, grid)
        grows = touched & keeps & (new.scale.abs() > scale.abs())
        compat.require(~(grows & (largest > 0) & (largest < smallest_normal)).any(), _FLUSHES)
    mask = spread(touched, qdata.shape, grid)
    if not FORMATS[qdata.dtype].has_inf:
        stored = values if replace else merged
        compat.require(~(mask & (stored.abs() == math.inf)).any(), _NO_INFINITY)
    raw = kept_finite(new, values).qdata.view(torch.uint8)
    raw = torch.where(mask, raw, qdata.view(torch.uint8))
    return Scaled(raw.view(qdata.dtype), torch.where(touched, new.scale, scale), grid)


def _moved(old: Tensor, fresh: Tensor, keeps_values: Tensor) -> Tensor:
    """A block that keeps some of its values moves its scale by a power of two, which leaves
    those exact unless they become subnormal. Any other block gets the fresh scale."""
    # The slack stops a rounding error in an unchanged maximum from doubling the scale.
    moved = old * reference.ceil_pow2(fresh / old.abs() * (1 - 2.0**-12))
    return torch.where(keeps_values & moved.isfinite() & (moved != 0), moved, fresh)


def _quantize(values: Tensor, like: Scaled, scale: Tensor | str) -> Scaled:
    """Only the reference takes a grid with offsets."""
    dtype, grid = like.qdata.dtype, like.grid
    if not any(offset for _, offset in grid or ()):
        return kernels.quantize(values, cast_on(dtype, grid, scale))
    if isinstance(scale, str):
        scale = reference.scale_from_amax(reference.amax(values, grid), dtype, scale)
    return Scaled(reference.encode(values, scale, grid, dtype), scale, grid)


def _any(mask: Tensor, grid: Grid) -> Tensor:
    return reduce_blocks(mask.to(torch.uint8), grid) != 0


def _buffers(qdata: Tensor, scale: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(qdata), scale.new_empty(scale.shape)


def _kernel(
    qdata: Tensor, scale: Tensor, flat: list[int], values: Tensor, pow2: bool, replace: bool
) -> tuple[Tensor, Tensor]:
    grid = unflatten_grid(flat)
    new, out = _rounded(Scaled(qdata, scale, grid), values, pow2, replace), _buffers(qdata, scale)
    return out[0].copy_(new.qdata), out[1].copy_(new.scale)


_op = define_with_results(
    "rounded(Tensor qdata, Tensor scale, int[] grid, Tensor values, bool pow2, bool replace)"
    " -> (Tensor, Tensor)",
    _kernel,
    _buffers,
)
