"""Casting the input, weight and gradient of a linear layer as a plan says."""

from typing import Any

from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.kernels import CastState, Encoding, Operand, Scaled, reference, staged
from float8_scalar.kernels.computed import Matrix, evaluate
from float8_scalar.kernels.scaled import NO_STATE
from float8_scalar.nn.plans import SLOTS, WEIGHT, Plan, Scales, stored_scale
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad, scaled


def resolve(plan: Plan, given: Scales, matrix: int, side: int, x: Any) -> Encoding | None:
    """The encoding, with its scale worked out if it is fixed or spans ranks."""
    encoding = plan.encodings[matrix][side]
    if encoding is None:
        return None
    dtype, grid, rule = encoding.dtype, encoding.grid, encoding.rule
    if rule == "fixed":
        fixed = given.fixed[SLOTS[matrix][side]]
        assert fixed is not None
        return Encoding(dtype, grid, stored_scale(fixed, x))
    if groups := plan.groups(matrix, grid):
        largest = compat.all_max(kernels.amax(x, grid), groups)
        return Encoding(dtype, grid, scale_for(plan, given, matrix, encoding, largest))
    return encoding


def scale_for(plan: Plan, given: Scales, matrix: int, encoding: Encoding, amax: Tensor) -> Tensor:
    if encoding.rule != "delayed":
        return kernels.scale_from_amax(amax, encoding.dtype, encoding.rule)
    past = None if given.past is None else given.past[matrix]
    return reference.delayed_scale(past, amax, plan.margin, encoding.dtype)


def _same_cast(plan: Plan, given: Scales, matrix: int) -> bool:
    (first, second), (rows, columns) = SLOTS[matrix], plan.encodings[matrix]
    return rows is columns and given.fixed[first] is given.fixed[second]


def cast(
    plan: Plan, given: Scales, matrix: int, x: Matrix, rows: bool, columns: bool
) -> tuple[Any, Any, Tensor | None]:
    """`x` for each of its two products that is asked for, and the amax that a history needs."""
    first, second = plan.encodings[matrix]
    if isinstance(x, Float8Tensor):
        # Already rounded: use it as it is wherever the recipe would not round it another way.
        ready, amax = scaled(x), None
        other: Operand = ready
        if columns and second is not None and not _same_cast(plan, given, matrix):
            _, other, amax = cast(plan, given, matrix, dequantize_no_grad(x), False, True)
        return ready, other, amax
    if plan.has_fixed or plan.shards:
        first = resolve(plan, given, matrix, 0, x) if rows else None
        if rows and _same_cast(plan, given, matrix):
            second = first
        elif columns:
            second = resolve(plan, given, matrix, 1, x)
    guess = None if given.guesses is None else given.guesses[matrix]
    past = given.past[matrix] if given.past is not None and plan.delays[matrix] else None
    state = NO_STATE if guess is None and past is None else CastState(guess, past, plan.margin)
    a, b, amax = kernels.prepare(x, first if rows else None, second if columns else None, state)
    if amax is None and plan.delays[matrix]:
        amax = staged.amax_or_inf(value := evaluate(x), kernels.amax(value, None))
        amax = compat.all_max(amax, plan.groups(matrix, None))
    if (rows and a is None) or (columns and b is None):
        plain = evaluate(x).to(x.dtype)
        return a or plain, b or plain, amax
    return a, b, amax


def weight_for_backward(
    plan: Plan, given: Scales, weight: Matrix, scale: Tensor | None = None
) -> tuple[Operand, Tensor | None]:
    """`scale` is the one that forward found, if the plan keeps it. That saves a pass."""
    if scale is not None:
        encoding: Any = plan.encodings[WEIGHT][1]
        return kernels.prepare(weight, None, Encoding(encoding.dtype, None, scale))[1:]  # type: ignore[return-value]
    if plan.recast_weight and not isinstance(weight, Float8Tensor):
        used, _, amax = cast(plan, given, WEIGHT, weight, True, False)
        if isinstance(used, Scaled):
            rounded = kernels.dequantize(used, weight.dtype)[: weight.shape[0], : weight.shape[1]]
            return cast(plan, given, WEIGHT, rounded, False, True)[1], amax
    return cast(plan, given, WEIGHT, weight, False, True)[1:]
