"""Where a strided view lies in the tensor that it was taken from. Plain integers only."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from float8_scalar.blocks import EACH, WHOLE, Axes, Axis, count, merge_axes
from float8_scalar.kernels.signatures import is_dense


class Geometry(NamedTuple):
    size: Sequence[int]
    stride: Sequence[int]
    offset: int

    def reach(self) -> int:
        """The distance in memory from the first element to the last."""
        return sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))

    def outer_to_inner(self) -> list[int]:
        """The dimensions that are longer than 1, by falling stride."""
        dims = (dim for dim, n in enumerate(self.size) if n != 1)
        return sorted(dims, key=lambda dim: -self.stride[dim])


class Placement(NamedTuple):
    """A view, in the coordinates of its base."""

    first: list[int]  # per base dimension, the lowest and the highest index that it covers
    last: list[int]
    moves: dict[int, tuple[int, int]]  # view dimension -> (base dimension, step along it)


def place(view: Geometry, base: Geometry) -> Placement | None:
    """None unless each dimension of the view runs along one dimension of the base."""
    order = base.outer_to_inner()
    if any(base.stride[dim] == 0 for dim in order):
        return None
    first, rest = [0] * len(base.size), view.offset - base.offset
    for dim in order:
        first[dim], rest = divmod(rest, base.stride[dim])
    last, moves = list(first), {}
    for dim, (n, stride) in enumerate(zip(view.size, view.stride, strict=True)):
        if n != 1 and stride != 0:
            along = next((d for d in order if base.stride[d] <= stride), None)
            if along is None or stride % base.stride[along]:
                return None
            moves[dim] = along, stride // base.stride[along]
            last[along] += (n - 1) * moves[dim][1]
    inside = all(lo >= 0 and hi < n for lo, hi, n in zip(first, last, base.size, strict=True))
    return Placement(first, last, moves) if inside and rest == 0 else None


def view_grid(view: Geometry, base: Geometry, grid: Axes) -> Axes | None:
    """A coarse grid for `view` whose blocks each lie in one block of `base`; None if the view
    reaches outside the base."""
    placement = place(view, base)
    if placement is None:
        if not is_dense(base.size, base.stride):
            return None
        axis, length = WHOLE, 1
        for dim in reversed(base.outer_to_inner()):
            own = WHOLE if count(base.size[dim], grid[dim]) == 1 else grid[dim]
            axis = merge_axes(base.size[dim], own, length, axis)
            length *= base.size[dim]
        grid, placement = (axis,), place(view, Geometry([length], [1], base.offset))
        if placement is None:
            return None
    return tuple(_view_axis(dim, view, placement, grid) for dim in range(len(view.size)))


def _view_axis(dim: int, view: Geometry, placement: Placement, grid: Axes) -> Axis:
    if dim not in placement.moves:
        return EACH if view.size[dim] == 1 else WHOLE
    along, step = placement.moves[dim]
    block, offset = grid[along]
    if block is None:
        return WHOLE
    start = offset + placement.first[along]
    # Other dimensions may run along the same one. Longer steps shift the block boundaries, and
    # shorter ones must fit between two steps of this dimension.
    others = {d: s for d, (a, s) in placement.moves.items() if a == along and d != dim}
    if others and start // block == (offset + placement.last[along]) // block:
        return WHOLE
    block = math.gcd(block, *(s for s in others.values() if s > step))
    inner_reach = sum((view.size[d] - 1) * s for d, s in others.items() if s <= step)
    if block % step or start % step + inner_reach >= step:
        return EACH
    block, offset = block // step, start % block // step
    return WHOLE if others and offset + view.size[dim] <= block else (block, offset)
