"""Views that reorder, add or drop dimensions: the scale and the grid take the same map."""

from collections.abc import Sequence

from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, Axes, replace
from float8_scalar.compat import OpOverload
from float8_scalar.kernels import Scaled
from float8_scalar.ops.common import aten, axes_of, register_view, view_rule
from float8_scalar.tensor import Float8Tensor, view_of


def t(op: OpOverload, x: Float8Tensor) -> Tensor:
    """Every linear layer calls this, so it skips the generality of `view_rule`."""
    scale, grid = x.scale, x._grid
    if scale.ndim:
        scale, grid = scale.t(), grid and grid[::-1]
    return view_of(x, Scaled(x.qdata.t(), scale, grid), x._scale_is_copy)


register_view(t, [aten.t.default])


@view_rule(aten.permute.default)
def permute(data: Scaled, view: Tensor, dims: list[int]) -> tuple[Tensor, Axes]:
    grid = axes_of(data)
    return data.scale.permute(dims), tuple(grid[dim] for dim in dims)


@view_rule(aten.transpose.int)
def transpose(data: Scaled, view: Tensor, dim0: int, dim1: int) -> tuple[Tensor, Axes]:
    dims = list(range(view.ndim))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(data, view, dims)


@view_rule(aten.unsqueeze.default)
def unsqueeze(data: Scaled, view: Tensor, dim: int) -> tuple[Tensor, Axes]:
    grid, dim = axes_of(data), dim % view.ndim
    return data.scale.unsqueeze(dim), (*grid[:dim], EACH, *grid[dim:])


@view_rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def squeeze(
    data: Scaled, view: Tensor, dim: int | Sequence[int] | None = None
) -> tuple[Tensor, Axes]:
    rank = data.qdata.ndim
    asked = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = [d % rank for d in asked if data.qdata.shape[d] == 1]
    grid = tuple(axis for d, axis in enumerate(axes_of(data)) if d not in dropped)
    return data.scale.squeeze(dropped), grid


@view_rule(aten.expand.default)
def expand(data: Scaled, view: Tensor, size: object, implicit: bool = False) -> tuple[Tensor, Axes]:
    added = view.ndim - data.qdata.ndim
    grid = (WHOLE,) * added + axes_of(data)
    for dim, old in enumerate(data.qdata.shape, added):
        if old == 1 and view.shape[dim] != 1:
            grid = replace(grid, dim, WHOLE)
    return data.scale.view([1] * added + list(data.scale.shape)), grid
