"""A recipe as the arguments of an op in a graph, which can be only constants and tensors.

Its fixed scales become a list of tensors, so that they can change without a recompile. The rest
becomes a literal, in which each fixed scale is its index in that list.
"""

import ast
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from float8_scalar.blocks import Block, grid_of
from float8_scalar.cast import Cast, cast_on
from float8_scalar.recipe import Recipe


def fixed_casts(recipe: Recipe) -> list[Cast]:
    """Each object once, so that a matrix which one `Cast` rounds twice is cast once."""
    found: list[Cast] = []
    for cast in recipe.casts:
        if cast is not None and cast.scaling == "fixed" and not any(cast is c for c in found):
            found.append(cast)
    return found


def recipe_text(recipe: Recipe) -> str:
    fixed = fixed_casts(recipe)

    def literal(cast: Cast) -> tuple[str, Block, int | str | float | Tensor]:
        index = [i for i, each in enumerate(fixed) if each is cast]
        return str(cast.dtype).removeprefix("torch."), cast.block, index[0] if index else cast.scale

    casts = tuple(None if cast is None else literal(cast) for cast in recipe.casts)
    return f"{(casts, recipe.margin, recipe.recast_weight, recipe.fast_accum)}"


def recipe_args(recipe: Recipe, device: torch.device) -> tuple[str, list[Tensor]]:
    scales = [
        cast.scale.detach()
        if isinstance(cast.scale, Tensor)
        else torch.full((), cast.scale, dtype=torch.float64, device=device)  # type: ignore[arg-type]
        for cast in fixed_casts(recipe)
    ]
    return recipe_text(recipe), scales


def recipe_from(text: str, scales: Sequence[Tensor]) -> Recipe:
    """The inverse of `recipe_args`, but for the length of the history."""
    return _parsed(text, scales) if scales else _parsed_once(text, ())


def _parsed(text: str, scales: Sequence[Tensor]) -> Recipe:
    literals, margin, recast_weight, fast_accum = _literal(text)
    made: dict[object, Cast | None] = {None: None}
    for name, block, scale in filter(None, literals):
        value = scale if isinstance(scale, str) else scales[scale]
        made[name, block, scale] = cast_on(getattr(torch, name), grid_of(block, 2), value)
    output, grad_input, grad_weight = (
        (made[literals[i]], made[literals[i + 1]]) for i in (0, 2, 4)
    )
    options = {"margin": margin, "recast_weight": recast_weight, "fast_accum": fast_accum}
    return Recipe(output, grad_input, grad_weight, **options)


_literal, _parsed_once = cache(ast.literal_eval), cache(_parsed)
