"""Moving scales between grids, and reducing values over blocks."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, Axes, Axis, Grid, count
from float8_scalar.kernels.compat import tracer_of
from float8_scalar.kernels.scaled import Operand, Scaled

T = TypeVar("T", bound=Operand)


def refine_dim(scale: Tensor, dim: int, size: int, old: Axis, new: Axis) -> Tensor:
    """Repeat scales along `dim` so that they describe the same values on the finer axis `new`."""
    if old == new:
        return scale
    shape = list(scale.shape)
    shape[dim] = count(size, new)
    if old[0] is None or new[0] is None or scale.shape[dim] == 1:
        return scale.expand(shape)
    repeats = [-1] * (scale.ndim + 1)
    repeats[dim + 1] = old[0] // new[0]
    # Inductor's CPU code skips the last n % k steps of a loop over n that reads at `i // k`.
    # Repeating in reverse gives the same values by an index that it does not mistreat.
    reverse = scale.is_cpu and tracer_of(scale) is not None
    source = scale.flip(dim) if reverse else scale
    repeated = source.unsqueeze(dim + 1).expand(repeats).flatten(dim, dim + 1)
    repeated = repeated.flip(dim) if reverse else repeated
    return repeated.narrow(dim, (old[1] - new[1]) // new[0], shape[dim])


def refine(scale: Tensor, shape: Sequence[int], old: Grid, new: Axes) -> Tensor:
    """The scale of a tensor of `shape` on the finer grid `new`. Lossless."""
    if old is None:
        scale, old = scale.view([1] * len(shape)), (WHOLE,) * len(shape)
    for dim, size in enumerate(shape):
        scale = refine_dim(scale, dim, size, old[dim], new[dim])
    return scale


def spread(scale: Tensor, shape: Sequence[int], grid: Grid) -> Tensor:
    """One scale per element, in a tensor that broadcasts to `shape`."""
    if grid is None:
        return scale
    return refine(scale, shape, grid, tuple(WHOLE if axis == WHOLE else EACH for axis in grid))


def reduce_blocks(
    values: Tensor, grid: Grid, reduce: Callable[[Tensor, list[int]], Tensor] = torch.amax
) -> Tensor:
    """Reduce each block to one number. Zero must be neutral for `reduce`: it pads ragged blocks."""
    if values.numel() == 0:
        return values.new_zeros([] if grid is None else list(map(count, values.shape, grid)))
    if grid is None:
        return reduce(values, list(range(values.ndim)))
    padding: list[int] = []
    tiles: list[int] = []
    for size, (block, offset) in zip(values.shape, grid, strict=True):
        blocks = count(size, (block, offset))
        if block is None or (block > 1 and blocks == 1):
            # A literal 1: Inductor misindexes a symbolic count that is only guarded to be 1.
            blocks, block, offset = 1, size, 0
        padding = [offset, blocks * block - size - offset, *padding]
        tiles += [blocks, block]
    if any(amount != 0 for amount in padding):
        values = torch.nn.functional.pad(values, padding)
    return reduce(values.reshape(tiles), list(range(1, len(tiles), 2)))


def to_exponents(scale: Tensor) -> Tensor:
    """A float32 power of two as one byte."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def from_exponents(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def with_exponent_scale(scaled: Scaled) -> Scaled:
    """Stores scales that are powers of two as their exponent bytes.

    The MX kernel can take no other scale, and the dtype shows that these qualify without a sync.
    """
    return scaled._replace(scale=to_exponents(scaled.scale))


def with_float_scale(operand: T) -> T:
    if isinstance(operand, Scaled) and operand.scale.dtype == torch.uint8:
        return cast(T, operand._replace(scale=from_exponents(operand.scale)))
    return operand
