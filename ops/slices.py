"""Views of part of a dimension: narrow the scale to the blocks covered, and record the offset."""

from collections.abc import Sequence

from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import WHOLE, Axes, count, replace
from float8_scalar.compat import OpOverload
from float8_scalar.kernels import Scaled
from float8_scalar.ops.common import aten, axes_of, derive, per_element, register_view, view_rule
from float8_scalar.tensor import Float8Tensor


@view_rule(aten.slice.Tensor)
def slice_(
    data: Scaled,
    view: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> tuple[Tensor, Axes]:
    scale, grid, dim = data.scale, axes_of(data), dim % view.ndim
    block, offset = grid[dim]
    if block is None:
        return scale, grid
    if block == 1 or block % step != 0:
        scale, grid = per_element(data, [dim])
        scale = aten.slice(scale, dim, start, end, step)
        if not isinstance(view.shape[dim], int):
            # Bounds that depend on data give each of the two slices a size symbol of its own.
            compat.assume(scale.shape[dim] == view.shape[dim])
        return scale, grid
    first = 0 if start is None else start
    if first < 0:
        first = max(first + data.qdata.shape[dim], 0)
    axis = block // int(step), int((first + offset) % block) // int(step)
    scale = scale.narrow(dim, (first + offset) // block, count(view.shape[dim], axis))
    return scale, replace(grid, dim, axis)


@view_rule(aten.select.int)
def select(data: Scaled, view: Tensor, dim: int, index: int) -> tuple[Tensor, Axes]:
    grid, dim = axes_of(data), dim % data.qdata.ndim
    block, offset = grid[dim]
    if block is not None and block > 1:
        index = (index % data.qdata.shape[dim] + offset) // block
    return data.scale.select(dim, 0 if grid[dim] == WHOLE else index), replace(grid, dim)


def split(
    op: OpOverload, t: Float8Tensor, sizes: int | Sequence[int], dim: int = 0
) -> list[Tensor]:
    views, start = [], 0
    for piece in op(t.qdata, sizes, dim):
        end = start + piece.shape[dim]
        views.append(derive(t, piece, slice_, dim, start, end))
        start = end
    return views


def unbind(op: OpOverload, t: Float8Tensor, dim: int = 0) -> list[Tensor]:
    return [derive(t, piece, select, dim, i) for i, piece in enumerate(op(t.qdata, dim))]


register_view(split, [aten.split.Tensor, aten.split_with_sizes.default])
register_view(split, [aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default])
register_view(unbind, [aten.unbind.int])
