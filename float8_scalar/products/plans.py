"""A recipe's casts, sorted by the matrix that they round.

A recipe lists casts by product. With the input (M, K), the weight (N, K) and the gradient (M, N),
each matrix enters two products: one sums along its rows, and one along its columns.
"""

import copy
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.cast import Cast, cast_on, for_transpose, round_alike
from float8_scalar.kernels.cuda import gpus
from float8_scalar.recipe import Recipe

Groups = tuple[str, ...]  # the names of the process groups that a dimension is sharded over


class MatrixCasts(NamedTuple):
    """Both are oriented as the matrix is. They are one object if they round alike."""

    along_rows: Cast | None
    along_columns: Cast | None
    row: int  # the matrix's, in a layer's history and guesses
    is_delayed: bool
    is_given: bool  # a scale is fixed or spans ranks, and so is settled before the cast
    shards: tuple[Groups, Groups] = ((), ())  # of its rows, and of its columns

    def groups(self, grid: Grid) -> Groups:
        """Those over which the blocks of `grid` extend."""
        dims = enumerate(self.shards)
        return tuple(g for d, groups in dims if grid is None or grid[d][0] is None for g in groups)


class Plan(NamedTuple):
    """What a call takes from its recipe."""

    input: MatrixCasts
    weight: MatrixCasts
    grad: MatrixCasts
    recipe: Recipe
    serves: bool
    keeps_weight_scale: bool  # backward's cast of the weight has the one scale that forward found

    def sharded(self, m: Groups, n: Groups, k: Groups) -> "Plan":
        x, weight, grad = (
            matrix._replace(shards=shards, is_given=True)
            for matrix, shards in ((self.input, (m, k)), (self.weight, (n, k)), (self.grad, (m, n)))
        )
        return self._replace(input=x, weight=weight, grad=grad)


class Call(NamedTuple):
    """What a product knows beside its operands. Its backward knows the same."""

    plan: Plan
    dtype: torch.dtype  # of the activations. The weight's gradient has it too, as under autocast
    past: Tensor | None = None  # for each matrix, the largest magnitude in the history
    guesses: Tensor | None = None  # for each, where kernels keep the last speculative scale
    offsets: Tensor | None = None  # where each expert's tokens end


def plan_for(recipe: Recipe, gpu: gpus.Gpu | None) -> Plan:
    """Each format becomes the variant that `gpu` multiplies. A fixed scale was chosen for its
    format's range, so a recipe that has one keeps its formats. A scale tensor is copied, so that
    backward has the value that forward had."""
    has_fixed = any(cast is not None and cast.scaling == "fixed" for cast in recipe.casts)

    def for_call(cast: Cast | None) -> Cast | None:
        if cast is None:
            return None
        scale = cast.scale
        if isinstance(scale, Tensor) and torch.is_grad_enabled():
            scale = scale.detach().clone()
        return cast_on(gpus.native_format(cast.dtype, None if has_fixed else gpu), cast.grid, scale)

    def matrix(row: int, along_rows: Cast | None, along_columns: Cast | None) -> MatrixCasts:
        first, second = along_rows, for_transpose(along_columns)
        rules = {cast.scaling for cast in (first, second) if cast is not None}
        is_one = first is second or (round_alike(first, second) and "fixed" not in rules)
        first = for_call(first)
        second = first if is_one else for_call(second)
        return MatrixCasts(first, second, row, "delayed" in rules, "fixed" in rules)

    x, w, grad_for_x, w_for_x, grad_for_w, x_for_w = recipe.casts
    weight = matrix(1, w, w_for_x)
    keeps = w is not None and w.block is None and w.scaling != "fixed"
    matrices = matrix(0, x, x_for_w), weight, matrix(2, grad_for_x, grad_for_w)
    is_one = weight.along_rows is weight.along_columns
    return Plan(*matrices, copy.copy(recipe), recipe.serves, keeps and is_one)


# By the recipe's `id`, as hashing a recipe takes longer than a small layer's call. A plan holds a
# copy of its recipe, so that the recipe's end can remove it.
_plans: dict[Hashable, tuple[Plan, bool]] = {}


def plan_of(recipe: Recipe, device: torch.device | None = None) -> Plan:
    key = id(recipe), None if device is None else gpus.gpu_at(device)
    if key not in _plans:
        scales = (cast.scale for cast in recipe.casts if cast is not None)
        with torch.no_grad():
            _plans[key] = plan_for(recipe, key[1]), any(isinstance(x, Tensor) for x in scales)
        weakref.finalize(recipe, _plans.pop, key, None)
    plan, has_tensors = _plans[key]
    return plan_for(recipe, key[1]) if has_tensors and torch.is_grad_enabled() else plan
