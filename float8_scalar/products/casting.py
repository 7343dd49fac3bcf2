"""Casting the input, weight and gradient of a product as its plan says."""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import Cast, with_scale
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import CastState, Operand, Scaled, reference
from float8_scalar.kernels.computed import Matrix, evaluate
from float8_scalar.kernels.generic import staged
from float8_scalar.kernels.scaled import NO_STATE, Prepared, as_rows
from float8_scalar.products import groups
from float8_scalar.products.plans import Call, MatrixCasts
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad, scaled


class PartlyCast(NamedTuple):
    """As `Prepared`, where a product may also read the matrix as it is."""

    rows: Operand | None
    columns: Operand | None
    amax: Tensor | None  # for the history


# A matrix as its two products read it. One that was not asked for may be None.
Operands = Prepared | PartlyCast

NOTHING = Prepared(None, None, None)


def stored_scale(scale: str | float | Tensor, like: Matrix) -> Tensor:
    """A fixed scale as the cast of `like` keeps it."""
    assert not isinstance(scale, str)
    wide = scale_dtype(like.dtype)
    if isinstance(scale, Tensor):
        return scale.detach().to(like.device, wide).reshape(())
    return torch.full((), scale, dtype=wide, device=like.device)


def state_of(call: Call, matrix: MatrixCasts) -> CastState:
    guess = None if call.guesses is None else call.guesses[matrix.row]
    past = call.past[matrix.row] if call.past is not None and matrix.is_delayed else None
    if guess is None and past is None:
        return NO_STATE
    return CastState(guess, past, call.plan.recipe.margin)


def settled(call: Call, matrix: MatrixCasts, cast: Cast, x: Matrix) -> Cast:
    """`cast`, with its scale worked out if it is fixed or spans ranks."""
    if cast.scaling == "fixed":
        return with_scale(cast, stored_scale(cast.scale, x))
    if not (ranks := matrix.groups(cast.grid)):
        return cast
    largest = compat.all_max(kernels.amax(_values(x), cast.grid), ranks)
    return with_scale(cast, scale_for(call, matrix, cast, largest))


def scale_for(call: Call, matrix: MatrixCasts, cast: Cast, amax: Tensor) -> Tensor:
    if cast.scaling != "delayed":
        return kernels.scale_from_amax(amax, cast.dtype, cast.scaling)
    past, margin = state_of(call, matrix).past, call.plan.recipe.margin
    return reference.delayed_scale(past, amax, margin, cast.dtype)


def cast_matrix(call: Call, matrix: MatrixCasts, x: Matrix, rows: bool, columns: bool) -> Operands:
    """`x` for each of its two products that is asked for. With no offsets, `x` is its rows."""
    first = matrix.along_rows if rows else None
    second = matrix.along_columns if columns else None
    if isinstance(x, Float8Tensor):
        # Already rounded: use it as it is wherever the recipe would not round it another way.
        x = as_rows(x) if call.offsets is None else x
        ready = scaled(x)  # type: ignore[arg-type]
        again: Operands = NOTHING
        if second is not None and (second is not matrix.along_rows or call.offsets is not None):
            again = cast_matrix(call, matrix, dequantize_no_grad(x), False, True)
        return PartlyCast(ready, again.columns or ready, again.amax)
    if matrix.is_given:
        is_one, first = first is second, first and settled(call, matrix, first, x)
        second = first if is_one else second and settled(call, matrix, second, x)
    if call.offsets is not None:
        stack = x if isinstance(x, Tensor) else _values(x)
        return PartlyCast(*groups.cast_matrix(call, stack, first, second, columns), None)
    made = NOTHING
    if first is not None or second is not None:
        (made,) = kernels.prepare_each(x, first, second, state_of(call, matrix))
    if made.amax is None and matrix.is_delayed:
        amax = staged.amax_or_inf(values := _values(x), kernels.amax(values, None))
        made = made._replace(amax=compat.all_max(amax, matrix.groups(None)))
    if (rows and first is None) or (columns and second is None):
        unrounded = _values(x)
        return PartlyCast(made.rows or unrounded, made.columns or unrounded, made.amax)
    return made


def _values(x: Matrix) -> Tensor:
    return as_rows(x) if isinstance(x, Tensor) else evaluate(x, x.dtype)[0]


def weight_for_backward(call: Call, weight: Tensor, scale: Tensor | None = None) -> Operands:
    """`scale` is the one that forward found, if the plan keeps it. That saves a pass."""
    casts = call.plan.weight
    if scale is not None and casts.along_columns is not None:
        cast = with_scale(casts.along_columns, scale)
        return kernels.prepare_each(weight, None, cast, NO_STATE)[0]
    if call.plan.recipe.recast_weight and not isinstance(weight, Float8Tensor):
        used, _, amax = cast_matrix(call, casts, weight, True, False)
        if isinstance(used, Scaled):
            n, k = weight.shape[-2:]
            rounded = kernels.dequantize(used, weight.dtype)[..., :n, :k]
            return cast_matrix(call, casts, rounded, False, True)._replace(amax=amax)
    return cast_matrix(call, casts, weight, False, True)
