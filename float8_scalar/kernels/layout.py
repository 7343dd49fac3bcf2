"""Folding a tensor of any rank into the batch of matrices that the tuned casts work on."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE, Axis, Grid, count, scale_shape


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

    def ordered(self, scale: Tensor) -> Tensor:
        """The scale as kernels read it: dense, in the data's memory order."""
        return (scale if self.order is None else scale.permute(self.order)).contiguous()

    def restored(self, scale: Tensor) -> Tensor:
        """The inverse of `ordered`, for a dense scale of any shape."""
        if self.order is None:
            return scale.view(self.scale_shape)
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


@lru_cache(maxsize=1024)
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
    return Folded(batch, rows, columns, scales, None if varying == sorted(varying) else order)


def fold(x: Tensor, result: Tensor, grid: Grid) -> tuple[Tensor, Folded | None]:
    """`x` and its folding, which is None for the rare grids that need more than three dimensions.

    `result` is `x` or an `empty_like(x)`. An `x` whose strides do not fold is copied.
    """
    folded = _fold(x.shape, x.stride(), result.stride(), grid)
    if folded is None and (dense := torch.empty_like(x)).stride() != x.stride():
        return dense.copy_(x), _fold(x.shape, dense.stride(), dense.stride(), grid)
    return x, folded
