"""Folding a tensor of any rank into the batch of matrices that the tuned casts work on."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE, Axes, Axis, Grid, count, scale_shape
from float8_scalar.kernels.signatures import dense_strides, is_dense


class Span(NamedTuple):
    """A dimension. A block that covers all of it has `block == size` and no offset."""

    size: int
    block: int
    offset: int
    stride: int


class Folded(NamedTuple):
    """The dimensions in the result's memory order, merged wherever blocks and strides allow."""

    batch: Span
    rows: Span
    columns: Span
    scale_shape: tuple[int, ...]
    order: tuple[int, ...] | None  # how to permute the scale, if its own order will not do
    result_strides: tuple[int, ...]
    needs_copy: bool = False  # the input's strides do not fold, but the result's do

    def ordered(self, scale: Tensor) -> Tensor:
        """The scale as kernels read it: dense, in the data's memory order."""
        return (scale if self.order is None else scale.permute(self.order)).contiguous()

    def restored(self, scale: Tensor) -> Tensor:
        """The inverse of `ordered`, for a dense scale of any shape."""
        if self.order is None:
            return scale if scale.shape == self.scale_shape else scale.view(self.scale_shape)
        inverse = [self.order.index(dim) for dim in range(len(self.order))]
        permuted = scale.view([self.scale_shape[dim] for dim in self.order])
        return permuted.permute(inverse).contiguous()


_UNIT = Span(1, 1, 0, 1)


def _span(size: int, axis: Axis, stride: int) -> Span:
    block, offset = axis
    if block is None or count(size, axis) == 1:
        return Span(size, size, 0, stride)
    return Span(size, block, offset, stride)


def _merged(outer: Span, inner: Span) -> Span | None:
    if outer.stride != inner.size * inner.stride or inner.offset:
        return None
    size = outer.size * inner.size
    if inner.block == inner.size:
        return Span(size, outer.block * inner.size, outer.offset * inner.size, inner.stride)
    if outer.block == 1 and inner.size % inner.block == 0:
        return Span(size, inner.block, 0, inner.stride)
    return None


def _fold(
    shape: tuple[int, ...], strides: tuple[int, ...], result_strides: tuple[int, ...], grid: Grid
) -> Folded | None:
    order = tuple(sorted(range(len(shape)), key=lambda dim: -result_strides[dim]))
    spans: list[Span] = []
    for dim in order:
        if shape[dim] > 1:
            span = _span(shape[dim], WHOLE if grid is None else grid[dim], strides[dim])
            while spans and (merged := _merged(spans[-1], span)):
                span = merged
                spans.pop()
            spans.append(span)
    *rest, batch, rows, columns = _UNIT, _UNIT, _UNIT, *spans
    if any(span.size > 1 for span in rest) or batch.block != 1 or columns.stride != 1:
        return None
    scales = scale_shape(shape, grid)
    varying = [dim for dim in order if grid is not None and scales[dim] > 1]
    scale_order = None if varying == sorted(varying) else order
    return Folded(batch, rows, columns, scales, scale_order, result_strides)


def _strides_like(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Those of `empty_like`, which on the meta device would take a second to import sympy.

    Its order of dimensions follows from comparisons alone, so a tiny tensor's shows it.
    """
    if is_dense(shape, strides):
        return strides
    sizes, steps = sorted({0, 1, *shape}), sorted({0, *strides})
    tiny = [sizes.index(size) for size in shape], [2 * steps.index(step) for step in strides]
    like = torch.empty_like(torch.empty_strided(*tiny, dtype=torch.uint8, device="cpu")).stride()
    order = sorted(range(len(shape)), key=lambda dim: (-like[dim], shape[dim] == 1))
    dense = dense_strides([shape[dim] for dim in order])
    return tuple(dense[order.index(dim)] for dim in range(len(shape)))


@lru_cache(maxsize=1024)
def fold(shape: tuple[int, ...], strides: tuple[int, ...], grid: Grid) -> Folded | None:
    """For a result in the layout of `empty_like`. None for the rare grids that need more than
    three dimensions."""
    dense = _strides_like(shape, strides)
    if (folded := _fold(shape, strides, dense, grid)) is not None:
        return folded
    folded = _fold(shape, dense, dense, grid)
    return folded and folded._replace(needs_copy=True)


def folded_input(x: Tensor, folded: Folded) -> Tensor:
    return torch.empty_like(x).copy_(x) if folded.needs_copy else x


class FoldedMatrix(NamedTuple):
    """A tensor of any rank, as the row-major matrix that the Triton kernels see."""

    shape: tuple[int, int]
    row_stride: int
    grid: Axes
    folded: Folded


@lru_cache(maxsize=1024)
def as_matrix(shape: tuple[int, ...], strides: tuple[int, ...], grid: Grid) -> FoldedMatrix | None:
    folded = fold(shape, strides, grid)
    if folded is None or folded.batch.size > 1:
        return None
    rows, columns = folded.rows, folded.columns
    size, block, offset, _ = columns
    joined_rows = rows.size == 1 and 1 < block < size and size % block == 0 and not offset
    if joined_rows and 256 % block:  # tiles nest with such blocks only when each is a row
        rows, columns = Span(size // block, 1, 0, block), Span(block, block, 0, 1)
    axes = tuple((None if s.block == s.size else s.block, s.offset) for s in (rows, columns))
    # Triton vectorises only if it sees an aligned stride, even that of a single row.
    stride = rows.stride if rows.size > 1 else columns.size
    return FoldedMatrix((rows.size, columns.size), stride, axes, folded)
