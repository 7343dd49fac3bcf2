"""Picking and reordering elements: refine the dimensions touched, then move bytes and scales."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import EACH, WHOLE, Axes, common_block, replace, scale_shape
from float8_scalar.compat import OpOverload
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import refine
from float8_scalar.ops.common import ScaleRule, aten, axes_of, like, per_element, raw
from float8_scalar.tensor import Float8Tensor, scaled
from float8_scalar.tensor.dispatch import H, rule


def picking_rule(*ops: OpOverload) -> Callable[[ScaleRule], ScaleRule]:
    """Register how an op moves a scale that has the data's rank, as `view_rule` does for views."""

    def register(move: H) -> H:
        @rule(*ops, result="float8")
        def handler(op: OpOverload, t: Tensor, *args: object, **kwargs: Any) -> Tensor:
            if not isinstance(t, Float8Tensor):
                return NotImplemented
            picked = op(raw(t), *args, **kwargs)
            if t._scale.ndim == 0:
                return like(t, picked, t.scale, None)
            if compat.is_zero(picked.numel()):
                return like(t, picked, t._scale.new_ones(()), None)
            return like(t, picked, *move(scaled(t), picked, *args, **kwargs))

        return move

    return register


@picking_rule(aten.index_select.default)
def index_select(data: Scaled, result: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Axes]:
    if axes_of(data)[dim] == WHOLE:
        return data.scale, axes_of(data)
    scale, grid = per_element(data, [dim])
    return scale.index_select(dim, index), grid


@picking_rule(aten.embedding.default)
def embedding(data: Scaled, result: Tensor, indices: Tensor, *_: object) -> tuple[Tensor, Axes]:
    return index(data, result, [indices])


@picking_rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(data: Scaled, result: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, Axes]:
    dims: list[int] = []
    dim = 0
    for item in indices:
        is_mask = item is not None and item.dtype in (torch.bool, torch.uint8)
        width = item.ndim if item is not None and is_mask else 1
        if item is not None:
            dims += range(dim, dim + width)
        dim += width
    kept = [axis for d, axis in enumerate(axes_of(data)) if d not in dims]
    added = result.ndim - len(kept)
    # The indexed dimensions' replacement goes first unless they are neighbours.
    at = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    if all(axes_of(data)[d] == WHOLE for d in dims):
        sizes = [n for d, n in enumerate(data.scale.shape) if d not in dims]
        scale = data.scale.reshape(sizes[:at] + [1] * added + sizes[at:])
        return scale, (*kept[:at], *[WHOLE] * added, *kept[at:])
    scale = aten.index(per_element(data, dims)[0], indices)
    return scale, (*kept[:at], *[EACH] * added, *kept[at:])


@picking_rule(aten.gather.default)
def gather(
    data: Scaled, result: Tensor, dim: int, index: Tensor, **_: object
) -> tuple[Tensor, Axes]:
    if axes_of(data)[dim] == WHOLE and result.ndim:
        # The index may be shorter than the source in any dimension.
        grid = axes_of(data)
        return data.scale[tuple(map(slice, scale_shape(result.shape, grid)))], grid
    return per_element(data, range(data.qdata.ndim))[0].gather(dim, index), (EACH,) * result.ndim


@picking_rule(aten.take.default)
def take(data: Scaled, result: Tensor, index: Tensor) -> tuple[Tensor, Axes]:
    return per_element(data, range(data.qdata.ndim))[0].take(index), (EACH,) * result.ndim


@picking_rule(aten.flip.default)
def flip(data: Scaled, result: Tensor, dims: list[int]) -> tuple[Tensor, Axes]:
    grid = axes_of(data)
    for dim in dims:
        block, offset = grid[dim]
        if block is not None and block > 1:
            ragged = int(-(result.shape[dim] + offset) % block)
            grid = replace(grid, dim % result.ndim, (block, ragged))
    return data.scale.flip(dims), grid


@picking_rule(aten.roll.default)
def roll(data: Scaled, result: Tensor, shifts: list[int], dims: Any = ()) -> tuple[Tensor, Axes]:
    moved = [dim for dim in dims if axes_of(data)[dim] != WHOLE] if dims else range(result.ndim)
    scale, grid = per_element(data, moved)
    return scale.roll(shifts, dims), grid


@picking_rule(aten.repeat.default)
def repeat(data: Scaled, result: Tensor, repeats: Sequence[int]) -> tuple[Tensor, Axes]:
    added = result.ndim - data.qdata.ndim
    grid = tuple(
        axis if axis[0] is None or times == 1 else (common_block(axis[0], axis[1], size), 0)
        for axis, size, times in zip(axes_of(data), data.qdata.shape, repeats[added:], strict=True)
    )
    scale = refine(data.scale, data.qdata.shape, data.grid, grid)
    grid = (WHOLE,) * added + grid
    return scale.repeat([1 if a == WHOLE else n for a, n in zip(grid, repeats, strict=True)]), grid


@rule(aten.masked_select.default, result="float8")
def masked_select(op: OpOverload, t: Float8Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return NotImplemented
    shape = torch.broadcast_shapes(t.shape, mask.shape)
    return aten.index(t.expand(shape).unsqueeze(0), [mask.expand(shape).unsqueeze(0)])
