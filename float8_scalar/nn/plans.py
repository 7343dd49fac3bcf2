"""A recipe's casts, sorted by the matrix that they round.

A recipe lists casts by product. With the input (M, K), the weight (N, K) and the gradient (M, N),
each matrix enters two products: one sums along its rows, and one along its columns.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.cast import DYNAMIC_RULES, Cast, cast_on, for_transpose, round_alike
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn.recipes import Recipe

Groups = tuple[str, ...]  # the names of the process groups that a dimension is sharded over


class MatrixCasts(NamedTuple):
    """Both are oriented as the matrix is. They are one object if they round alike."""

    along_rows: Cast | None
    along_columns: Cast | None
    row: int  # the matrix's, in a layer's history and guesses
    is_delayed: bool
    shards: tuple[Groups, Groups] | None = None  # of its rows, and of its columns

    def groups(self, grid: Grid) -> Groups:
        """Those over which the blocks of `grid` extend."""
        dims = enumerate(self.shards or ())
        return tuple(g for d, groups in dims if grid is None or grid[d][0] is None for g in groups)


class Plan(NamedTuple):
    """What a call takes from its recipe. Its backward gets the same."""

    input: MatrixCasts
    weight: MatrixCasts
    grad: MatrixCasts
    margin: int
    recast_weight: bool
    fast_accum: bool
    has_fixed: bool
    keeps_weight_scale: bool  # backward's cast of the weight has the one scale that forward found

    def sharded(self, m: Groups, n: Groups, k: Groups) -> "Plan":
        return self._replace(
            input=self.input._replace(shards=(m, k)),
            weight=self.weight._replace(shards=(n, k)),
            grad=self.grad._replace(shards=(m, n)),
        )


def plan_for(recipe: Recipe, gpu: gpus.Gpu | None) -> Plan:
    """Each format becomes the variant that `gpu` multiplies. A fixed scale was chosen for its
    format's range, so a recipe that has one keeps its formats. A scale tensor is copied, so that
    backward has the value that forward had."""
    has_fixed = any(cast is not None and cast.scaling == "fixed" for cast in recipe.casts)

    def for_call(cast: Cast | None) -> Cast | None:
        if cast is None:
            return None
        scale = cast.scale.detach().clone() if isinstance(cast.scale, Tensor) else cast.scale
        return cast_on(gpus.native_format(cast.dtype, None if has_fixed else gpu), cast.grid, scale)

    def matrix(row: int, along_rows: Any, along_columns: Any) -> MatrixCasts:
        pair = along_rows, for_transpose(along_columns)
        is_one = pair[0] is pair[1] or (round_alike(*pair) and along_rows.scaling != "fixed")
        first = for_call(pair[0])
        is_delayed = any(cast is not None and cast.scaling == "delayed" for cast in pair)
        return MatrixCasts(first, first if is_one else for_call(pair[1]), row, is_delayed)

    x, w, grad_for_x, w_for_x, grad_for_w, x_for_w = recipe.casts
    weight = matrix(1, w, w_for_x)
    keeps = weight.along_rows is weight.along_columns and w is not None and w.block is None
    return Plan(
        matrix(0, x, x_for_w),
        weight,
        matrix(2, grad_for_x, grad_for_w),
        recipe.margin,
        recipe.recast_weight,
        recipe.fast_accum,
        has_fixed,
        keeps_weight_scale=keeps and w is not None and w.scaling in DYNAMIC_RULES,
    )


# By the recipe's `id`, as hashing a recipe takes longer than a small layer's call.
_plans: dict[Any, Plan] = {}


def plan_of(recipe: Recipe, device: torch.device | None = None) -> Plan:
    key = id(recipe), None if device is None else gpus.gpu_at(device)
    if (plan := _plans.get(key)) is None:
        plan = plan_for(recipe, key[1])
        if all(cast is None or isinstance(cast.scale, str | float | int) for cast in recipe.casts):
            _plans[key] = plan
            weakref.finalize(recipe, _plans.pop, key, None)
    return plan
