"""`Cast`: the one description of a rounding to float8, from a recipe down to the kernels."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import overload

import torch
from torch import Tensor

from float8_scalar.blocks import Block, Grid, block_of, check_block, grid_of
from float8_scalar.formats import format_of

# How a scale follows from a block's largest finite magnitude; see `reference.scale_from_amax`.
SCALE_RULES = ("amax", "pow2", "mx")
DYNAMIC_RULES = (*SCALE_RULES, "speculative")
SCALINGS = (*DYNAMIC_RULES, "delayed")


@dataclass(frozen=True)
class Cast:
    """How one operand of a `Recipe` is rounded to float8.

    Args:
        dtype: The float8 format.
        block: None for one scale, or the extent that shares a scale: along the dimension that the
            product keeps, then along the one that it sums over. None stands for a whole dimension.
        scale: "amax", "pow2" or "mx" as in `quantize`; "speculative"; "delayed"; or the scale
            itself, as a float or a one-element tensor. Only the first three take a `block`.

    Raises:
        TypeError: `dtype` is not a float8 format.
        ValueError: `block` or `scale` is none of the above.

    Example:
        >>> per_row = f8.Cast(block=(1, None))
        >>> recipe = f8.Recipe(output=(per_row, per_row), grad_weight=None)
        >>> recipe.output[0].block
        (1, None)
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    block: Block = None
    scale: str | float | Tensor = "amax"

    def __post_init__(self) -> None:
        format_of(self.dtype)
        if self.block is not None and (
            check_block(self.block) != self.block or len(self.block) != 2
        ):
            raise ValueError(
                f"block is {self.block!r}; a Cast accepts None or a tuple of two, such as (1, 128)"
            )
        if not _is_scale(self.scale):
            raise ValueError(
                f"scale is {self.scale!r}; accepted are {', '.join(SCALINGS)}, a positive finite "
                "float and a one-element tensor"
            )
        if self.block is not None and self.scaling not in SCALE_RULES:
            raise ValueError(f"a {self.scaling} scale covers a whole tensor; pass block=None")

    @property
    def scaling(self) -> str:
        """The name of the rule in `scale`, or "fixed" if it holds a number or a tensor."""
        return self.scale if isinstance(self.scale, str) else "fixed"

    @cached_property
    def grid(self) -> Grid:
        """`block` as kernels read it: an (extent, offset) pair for each dimension."""
        return grid_of(self.block, 2)

    @cached_property
    def key(self) -> tuple[torch.dtype, Grid, str]:
        """All that the choice of a kernel depends on."""
        return _key_of(self.dtype, self.grid, self.scale)


def _key_of(dtype: torch.dtype, grid: Grid, scale: object) -> tuple[torch.dtype, Grid, str]:
    if isinstance(scale, Tensor):
        return dtype, grid, "fixed" if scale.dtype == torch.float32 else "fixed float64"
    return dtype, grid, scale if isinstance(scale, str) else "fixed"


def _is_scale(scale: object) -> bool:
    if isinstance(scale, str):
        return scale in SCALINGS
    if isinstance(scale, Tensor):
        return scale.numel() == 1
    if torch.compiler.is_compiling():
        return True  # comparing a changing float would tie the graph to it
    return isinstance(scale, (int, float)) and 0 < scale < math.inf


def cast_on(dtype: torch.dtype, grid: Grid, scale: str | float | Tensor = "amax") -> Cast:
    """A `Cast` without the limits of a recipe's: at any rank, and with a scale for each block.
    The kernels check it against their input."""
    cast = object.__new__(Cast)
    fields = {"dtype": dtype, "block": _block_of(grid), "scale": scale, "grid": grid}
    vars(cast).update(fields, key=_key_of(dtype, grid, scale))
    return cast


@lru_cache(maxsize=1024)
def _block_of(grid: Grid) -> Block:
    if any(offset for _, offset in grid or ()):
        raise ValueError(f"the grid {grid} has offsets; a cast starts at the start of a block")
    return block_of(grid)


def with_scale(cast: Cast, scale: str | float | Tensor) -> Cast:
    return cast_on(cast.dtype, cast.grid, scale)


@overload
def for_transpose(cast: Cast) -> Cast: ...
@overload
def for_transpose(cast: Cast | None) -> Cast | None: ...
def for_transpose(cast: Cast | None) -> Cast | None:
    """The cast that rounds a matrix's transpose as `cast` rounds the matrix. None stays None."""
    if cast is None or cast.grid is None:
        return cast
    return cast_on(cast.dtype, cast.grid[::-1], cast.scale)


def round_alike(first: Cast | None, second: Cast | None) -> bool:
    """Fixed scales count as alike only if they are one object, since their values may change."""
    if first is None or second is None or first is second:
        return first is not None and second is not None
    return (first.dtype, first.block) == (second.dtype, second.block) and (
        first.scale is second.scale or first.scaling == second.scaling != "fixed"
    )
