"""A recipe as a call uses it: a static plan, and the scales that do not follow from the data.

With x (M, K), weight (N, K) and gradient (M, N), each matrix is cast twice: for a product that
sums along its rows, and for one that sums along its columns.
"""

import ast
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, grid_of
from float8_scalar.formats import FORMATS, scale_dtype
from float8_scalar.kernels import Encoding
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.scaled import DYNAMIC_RULES
from float8_scalar.nn.recipes import Recipe

Groups = tuple[str, ...]  # the names of the process groups that a dimension is sharded over
Fixed = Sequence[Tensor | None]  # the given scales, as `Recipe.casts`
X, WEIGHT, GRAD = range(3)
# Per matrix, the places in `Recipe.casts` of its cast along rows and of that along columns.
SLOTS = {X: (0, 5), WEIGHT: (1, 3), GRAD: (2, 4)}

_FORMAT_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FORMATS}


class Plan(NamedTuple):
    """All that is static about a call."""

    # Per matrix, its casts along rows and along columns, both oriented as the matrix is.
    encodings: tuple[tuple[Encoding | None, Encoding | None], ...]
    margin: int
    recast_weight: bool
    fast_accum: bool
    has_fixed: bool
    delays: tuple[bool, ...]  # per matrix, whether either cast takes its scale from the history
    keeps_weight_scale: bool  # backward's cast of the weight has the one scale that forward found
    shards: tuple[Groups, Groups, Groups] | None = None  # of M, N and K

    def groups(self, matrix: int, grid: Grid) -> Groups:
        """The groups over which the blocks of `matrix` extend."""
        m, n, k = self.shards or ((), (), ())
        dims = {X: (m, k), WEIGHT: (n, k), GRAD: (m, n)}[matrix]
        return tuple(g for d in (0, 1) if grid is None or grid[d][0] is None for g in dims[d])


def plan_text(recipe: Recipe) -> str:
    """The plan as a literal, which can stand in a graph."""
    casts = tuple(
        None if c is None else (_FORMAT_NAMES[c.dtype], c.block, c.scaling) for c in recipe.casts
    )
    return f"{(casts, recipe.margin, recipe.recast_weight, recipe.fast_accum)}"


@cache
def parse_plan(text: str, gpu: gpus.Gpu | None = None) -> Plan:
    """Each format becomes the variant that `gpu` multiplies. A fixed scale was chosen for its
    format's range, so a recipe that has one keeps its formats."""
    casts, *options = ast.literal_eval(text)
    has_fixed = any(cast is not None and cast[2] == "fixed" for cast in casts)

    def encoding(cast: Any, side: int) -> Encoding | None:
        if cast is None:
            return None
        name, block, scaling = cast
        dtype = gpus.native_format(getattr(torch, name), None if has_fixed else gpu)
        return Encoding(dtype, grid_of(block and (block[::-1] if side else block), 2), scaling)

    pairs = [(encoding(casts[a], 0), encoding(casts[b], 1)) for a, b in SLOTS.values()]
    pairs = [(a, a if a == b else b) for a, b in pairs]
    delays = tuple(any(e is not None and e.scale == "delayed" for e in pair) for pair in pairs)
    forward, backward = pairs[WEIGHT]
    keeps = forward is backward and forward is not None and forward.grid is None
    keeps = keeps and forward is not None and forward.scale in DYNAMIC_RULES
    return Plan(tuple(pairs), options[0], options[1], options[2], has_fixed, delays, keeps)


_texts: dict[int, str] = {}  # by `id`, as hashing a recipe takes longer than a small layer's call


def plan_of(recipe: Recipe, device: torch.device | None = None) -> Plan:
    if (text := _texts.get(id(recipe))) is None:
        text = _texts[id(recipe)] = plan_text(recipe)
        weakref.finalize(recipe, _texts.pop, id(recipe), None)
    return parse_plan(text, device and gpus.gpu_at(device))


class Scales(NamedTuple):
    """What one call knows of its scales before it sees its data. Its backward gets the same."""

    fixed: Fixed
    past: Tensor | None  # per matrix, the largest magnitude in the history
    guesses: Tensor | None = None  # per matrix, the row in which kernels keep the last scale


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
