"""A recipe as a call uses it: a static plan, and the scales that do not follow from the data.

With x (M, K), weight (N, K) and gradient (M, N), each matrix is cast twice: for a product that
sums along its rows, and for one that sums along its columns.
"""

import ast
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, grid_of
from float8_scalar.dtensors import local
from float8_scalar.formats import FORMATS, scale_dtype
from float8_scalar.kernels import Encoding
from float8_scalar.nn.recipes import Recipe

Groups = tuple[str, ...]  # the names of the process groups that a dimension is sharded over
Fixed = Sequence[Tensor | None]  # the given scales, as `Recipe.casts`
X, WEIGHT, GRAD = range(3)
# Per matrix, the places in `Recipe.casts` of its cast along rows and of that along columns.
SLOTS = {X: (0, 5), WEIGHT: (1, 3), GRAD: (2, 4)}

_FORMAT_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FORMATS}


class Plan(NamedTuple):
    """All that is static about a call."""

    casts: tuple[tuple[str, Any, str] | None, ...]  # format, block and scaling, as `Recipe.casts`
    margin: int
    recast_weight: bool
    fast_accum: bool
    shards: tuple[Groups, Groups, Groups] = ((), (), ())  # of M, N and K

    def encoding(self, matrix: int, side: int) -> Encoding | None:
        """The cast of `matrix` along rows (side 0) or columns (1), oriented as the matrix is."""
        cast = self.casts[SLOTS[matrix][side]]
        if cast is None:
            return None
        name, block, scaling = cast
        grid = grid_of(block and (block[::-1] if side else block), 2)
        return Encoding(getattr(torch, name), grid, scaling)

    def delays(self, matrix: int) -> bool:
        """Whether either cast of `matrix` takes its scale from the history."""
        casts = [self.casts[slot] for slot in SLOTS[matrix]]
        return any(cast is not None and cast[2] == "delayed" for cast in casts)

    def groups(self, matrix: int, grid: Grid) -> Groups:
        """The groups over which the blocks of `matrix` extend."""
        m, n, k = self.shards
        dims = {X: (m, k), WEIGHT: (n, k), GRAD: (m, n)}[matrix]
        return tuple(g for d in (0, 1) if grid is None or grid[d][0] is None for g in dims[d])


def _fields(recipe: Recipe) -> tuple[Any, ...]:
    casts = tuple(
        None if c is None else (_FORMAT_NAMES[c.dtype], c.block, c.scaling) for c in recipe.casts
    )
    return casts, recipe.margin, recipe.recast_weight, recipe.fast_accum


def plan_of(recipe: Recipe) -> Plan:
    return Plan(*_fields(recipe))


def plan_text(recipe: Recipe) -> str:
    """The plan as a literal, which can stand in a graph."""
    return f"{_fields(recipe)}"


@cache
def parse_plan(text: str) -> Plan:
    return Plan(*ast.literal_eval(text))


class Scales(NamedTuple):
    fixed: Fixed
    past: Tensor | None  # per matrix, the largest magnitude in the history


def given_scales(fixed: Fixed, history: Tensor | None) -> Scales:
    return Scales(fixed, None if history is None else local(history).amax(1))


def fixed_scales(recipe: Recipe, make: Callable[[int, Any], Any]) -> list[Any]:
    """`make(place, scale)` for each given scale in `recipe.casts`, and None for the other casts.

    A `Cast` object gets one result, so that a matrix which one Cast rounds twice is cast once.
    """
    casts = recipe.casts
    scales: list[Any] = []
    for place, cast in enumerate(casts):
        scale = None
        if cast is not None and not isinstance(cast.scale, str):
            for earlier, made in zip(casts, scales, strict=False):
                scale = made if earlier is cast else scale
            if scale is None:
                scale = make(place, cast.scale)
        scales.append(scale)
    return scales


def stored_scale(scale: Tensor | float, like: Tensor) -> Tensor:
    """A given scale as the cast of `like` keeps it: a copy, which later changes cannot reach."""
    if isinstance(scale, Tensor):
        return scale.detach().to(like.device, scale_dtype(like.dtype), copy=True).reshape(())
    return torch.full((), scale, dtype=scale_dtype(like.dtype), device=like.device)
