"""Block algebra on plain integers.

An *axis* is a `(block, offset)` pair: element `i` of a dimension uses scale
`(i + offset) // block`, and a block of `None` covers the whole dimension. A *grid* has one axis
per dimension, or is `None` for one 0-dim scale. Sizes may be symbolic; blocks and offsets never
are, because they are part of a compiled graph's key.
"""

import math
from collections.abc import Sequence

Axis = tuple[int | None, int]
Axes = tuple[Axis, ...]
Grid = Axes | None
Block = tuple[int | None, ...] | None

WHOLE: Axis = (None, 0)
EACH: Axis = (1, 0)


def check_block(block: object) -> Block:
    """`block` as a tuple, or an error that says what a block is."""
    if block is None:
        return None
    if not isinstance(block, (tuple, list)) or not all(
        extent is None or (type(extent) is int and extent > 0) for extent in block
    ):
        raise ValueError(
            f"block is {block!r}; accepted are None (one scale) and a tuple of positive integers "
            "or None for the trailing dimensions, such as (1, None) or (128, 128)"
        )
    return tuple(block)


def grid_of(block: object, rank: int) -> Grid:
    """The grid for a user's `block`, which names the trailing dimensions only."""
    extents = check_block(block)
    if extents is None:
        return None
    if len(extents) > rank:
        raise ValueError(
            f"block {extents} has {len(extents)} entries, but the tensor has {rank} dimension(s); "
            "accepted is at most one entry per dimension, or None for one scale"
        )
    return (EACH,) * (rank - len(extents)) + tuple((extent, 0) for extent in extents) or None


def block_of(grid: Grid) -> Block:
    return None if grid is None else tuple(block for block, _ in grid)


def count(size: int, axis: Axis) -> int:
    """How many scales a dimension has."""
    block, offset = axis
    if block is None:
        return 1
    return size if block == 1 else (size + offset + block - 1) // block


def scale_shape(shape: Sequence[int], grid: Grid) -> tuple[int, ...]:
    return () if grid is None else tuple(map(count, shape, grid))


def replace(grid: Axes, dim: int, *axes: Axis) -> Axes:
    """`grid` with the axis at `dim` replaced by any number of axes."""
    return (*grid[:dim], *axes, *grid[dim + 1 :])


def common_block(block: int, *sizes: int) -> int:
    """The largest divisor of `block` that divides every size. Symbolic sizes stay symbolic."""
    for size in sizes:
        if isinstance(size, int):
            block = math.gcd(block, size)
        else:
            divisors = (d for d in range(block, 1, -1) if block % d == 0)
            block = next((d for d in divisors if size % d == 0), 1)
    return block


def common_axis(first: Axis, second: Axis) -> Axis:
    """The coarsest axis that has a boundary wherever either of the two has one."""
    if first[0] is None or second[0] is None:
        return second if first[0] is None else first
    block = math.gcd(first[0], second[0], first[1] - second[1])
    return block, first[1] % block


def merge_axes(outer_size: int, outer: Axis, inner_size: int, inner: Axis) -> Axis:
    """The axis of two neighbouring dimensions, flattened into one."""
    if inner[0] == 1 and inner_size != 1:
        return EACH
    if inner[0] is not None and count(inner_size, inner) != 1:
        return common_block(inner[0], inner[1], inner_size), 0
    if outer[0] is None or outer_size == 1:
        return WHOLE
    return outer[0] * int(inner_size), outer[1] * int(inner_size)


def is_refinement(fine: Grid, coarse: Grid) -> bool:
    """Whether every block of `fine` lies inside one block of `coarse`."""
    if coarse is None:
        return True
    axes = fine or (WHOLE,) * len(coarse)
    return all(common_axis(a, b) == a for a, b in zip(axes, coarse, strict=True))
