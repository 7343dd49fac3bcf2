"""`view` and `reshape`: flatten each group of dimensions, then split it again.

Blocks are kept where each covers a contiguous run, and refined elsewhere. With symbolic sizes
this adds guards, so that the grid is always the one that eager gives.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import (
    EACH,
    WHOLE,
    Axes,
    Axis,
    common_block,
    count,
    merge_axes,
    scale_shape,
)
from float8_scalar.compat import OpOverload
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import refine_dim
from float8_scalar.ops.common import aten, axes_of, derive, register_view
from float8_scalar.ops.strided import alias
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.dispatch import rule


def view(op: OpOverload, t: Float8Tensor, *args: object) -> Tensor:
    qdata = op(t.qdata, *args)
    if compat.surely_equal((*qdata.shape, *qdata.stride()), (*t.shape, *t.stride())):
        return alias(op, t)  # `view_as(t)`, which autograd functions and DTensor are fond of
    return derive(t, qdata, reshape)


register_view(view, [aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default])


def reshape(data: Scaled, view: Tensor) -> tuple[Tensor, Axes]:
    old = [(n, axis) for n, axis in zip(data.qdata.shape, axes_of(data), strict=True) if n != 1]
    new = [n for n in view.shape if n != 1]
    scale = data.scale.view([count(n, axis) for n, axis in old])
    axes: list[Axis] = []
    for sources, targets in _groups(old, new):
        dim, (size, axis) = len(axes), sources[0]
        for inner_size, inner in sources[1:]:
            scale, axis = _merge(scale, dim, size, axis, inner_size, inner)
            size = size * inner_size
        for i, outer_size in enumerate(targets[:-1]):
            inner_size = math.prod(targets[i + 1 :])
            scale, outer, axis = _split(scale, dim + i, outer_size, inner_size, axis)
            axes.append(outer)
        axes.append(axis)
    grid = tuple(EACH if n == 1 else axes.pop(0) for n in view.shape)
    return scale.reshape(scale_shape(view.shape, grid)), grid


def _groups(
    old: Sequence[tuple[int, Axis]], new: Sequence[int]
) -> Iterator[tuple[list[tuple[int, Axis]], list[int]]]:
    """The shortest runs of old and new dimensions that hold the same elements."""
    sources, targets = list(old), list(new)
    while sources:
        group, sizes = [sources.pop(0)], [targets.pop(0)]
        while (have := math.prod(n for n, _ in group)) != math.prod(sizes):
            if have < math.prod(sizes):
                group.append(sources.pop(0))
            else:
                sizes.append(targets.pop(0))
        yield group, sizes


def _merge(
    scale: Tensor, dim: int, outer_size: int, outer: Axis, inner_size: int, inner: Axis
) -> tuple[Tensor, Axis]:
    axis = merge_axes(outer_size, outer, inner_size, inner)
    if count(inner_size, inner) != 1:
        scale = refine_dim(scale, dim + 1, inner_size, inner, axis)
        scale = refine_dim(scale, dim, outer_size, outer, EACH)
    return scale.flatten(dim, dim + 1), axis


def _split(
    scale: Tensor, dim: int, outer_size: int, inner_size: int, axis: Axis
) -> tuple[Tensor, Axis, Axis]:
    block, offset = axis
    if block is None or scale.shape[dim] == 1:
        return scale.unsqueeze(dim), WHOLE, WHOLE
    if block > 1 and block % inner_size == 0 and offset % inner_size == 0:
        outer = block // int(inner_size), offset // int(inner_size)
        return scale.unsqueeze(dim + 1), outer, WHOLE
    inner = common_block(block, offset, inner_size), 0
    scale = refine_dim(scale, dim, outer_size * inner_size, axis, inner)
    return scale.unflatten(dim, (outer_size, inner_size // inner[0])), EACH, inner


@rule(aten.view.dtype, result="view")
def view_as_dtype(op: OpOverload, t: Float8Tensor, dtype: torch.dtype) -> Tensor:
    return alias(op, t) if dtype == t.dtype else NotImplemented
