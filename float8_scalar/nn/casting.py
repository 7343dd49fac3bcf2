"""Casting the input, weight and gradient of a linear layer as a plan says."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import Cast, with_scale
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import CastState, Operand, Scaled, reference
from float8_scalar.kernels.computed import Matrix, evaluate
from float8_scalar.kernels.generic import staged
from float8_scalar.kernels.scaled import NO_STATE
from float8_scalar.nn.plans import MatrixCasts, Plan
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad, scaled


class LayerState(NamedTuple):
    """What a call knows from earlier steps, with a row for each matrix. Backward gets it too."""

    past: Tensor | None = None  # the largest magnitude in the history
    guesses: Tensor | None = None  # where kernels keep the last speculative scale


def stored_scale(scale: Any, like: Tensor | Matrix) -> Tensor:
    """A fixed scale as the cast of `like` keeps it: a copy, which later changes cannot reach."""
    if isinstance(scale, Tensor):
        return scale.detach().to(like.device, scale_dtype(like.dtype), copy=True).reshape(())
    return torch.full((), scale, dtype=scale_dtype(like.dtype), device=like.device)


def resolved(plan: Plan, state: LayerState, matrix: MatrixCasts, cast: Any, x: Any) -> Cast | None:
    """`cast`, with its scale worked out if it is fixed or spans ranks."""
    if cast is None:
        return None
    if cast.scaling == "fixed":
        return with_scale(cast, stored_scale(cast.scale, x))
    if groups := matrix.groups(cast.grid):
        largest = compat.all_max(kernels.amax(x, cast.grid), groups)
        return with_scale(cast, scale_for(plan, state, matrix, cast, largest))
    return cast


def scale_for(plan: Plan, state: LayerState, matrix: MatrixCasts, cast: Cast, amax: Any) -> Tensor:
    if cast.scaling != "delayed":
        return kernels.scale_from_amax(amax, cast.dtype, cast.scaling)
    past = None if state.past is None else state.past[matrix.row]
    return reference.delayed_scale(past, amax, plan.margin, cast.dtype)


def cast_matrix(
    plan: Plan, state: LayerState, matrix: MatrixCasts, x: Matrix, rows: bool, columns: bool
) -> tuple[Any, Any, Tensor | None]:
    """`x` for each of its two products that is asked for, and the amax that a history needs."""
    first = matrix.along_rows if rows else None
    second = matrix.along_columns if columns else None
    if isinstance(x, Float8Tensor):
        # Already rounded: use it as it is wherever the recipe would not round it another way.
        ready = scaled(x)
        if second is None or second is matrix.along_rows:
            return ready, ready, None
        return ready, *cast_matrix(plan, state, matrix, dequantize_no_grad(x), False, True)[1:]
    if plan.has_fixed or matrix.shards:
        is_one, first = first is second, resolved(plan, state, matrix, first, x)
        second = first if is_one else resolved(plan, state, matrix, second, x)
    guess = None if state.guesses is None else state.guesses[matrix.row]
    past = state.past[matrix.row] if state.past is not None and matrix.is_delayed else None
    own = NO_STATE if guess is None and past is None else CastState(guess, past, plan.margin)
    a, b, amax = kernels.prepare(x, first, second, own)
    if amax is None and matrix.is_delayed:
        amax = staged.amax_or_inf(value := evaluate(x), kernels.amax(value, None))
        amax = compat.all_max(amax, matrix.groups(None))
    if (rows and a is None) or (columns and b is None):
        unrounded = evaluate(x).to(x.dtype)
        return a or unrounded, b or unrounded, amax
    return a, b, amax


def weight_for_backward(
    plan: Plan, state: LayerState, weight: Matrix, scale: Tensor | None = None
) -> tuple[Operand, Tensor | None]:
    """`scale` is the one that forward found, if the plan keeps it. That saves a pass."""
    casts = plan.weight
    if scale is not None:
        return kernels.prepare(weight, None, with_scale(casts.along_columns, scale))[1:]  # type: ignore[return-value,arg-type]
    if plan.recast_weight and not isinstance(weight, Float8Tensor):
        used, _, amax = cast_matrix(plan, state, casts, weight, True, False)
        if isinstance(used, Scaled):
            rounded = kernels.dequantize(used, weight.dtype)[: weight.shape[0], : weight.shape[1]]
            return cast_matrix(plan, state, casts, rounded, False, True)[1], amax
    return cast_matrix(plan, state, casts, weight, False, True)[1:]
