"""Casting the input, weight and gradient of a linear layer as a plan says."""

from typing import Any

from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.kernels import Encoding, Operand, Scaled
from float8_scalar.nn import delayed
from float8_scalar.nn.plans import SLOTS, WEIGHT, Plan, Scales, stored_scale
from float8_scalar.tensor import Float8Tensor, decode, scaled


def resolve(plan: Plan, given: Scales, matrix: int, side: int, x: Tensor, seen: Any) -> Any:
    """The encoding, with its scale worked out unless the cast kernel can do that alone.

    `seen` is what `delayed.observe` gave for `x`, if the scale is delayed.
    """
    encoding = plan.encoding(matrix, side)
    if encoding is None:
        return None
    dtype, grid, scaling = encoding
    groups = plan.groups(matrix, grid)
    if scaling == "fixed":
        fixed = given.fixed[SLOTS[matrix][side]]
        assert fixed is not None
        scale = stored_scale(fixed, x)
    elif scaling == "delayed":
        past = seen[0] if given.past is None else given.past[matrix]
        scale = kernels.scale_from_amax(delayed.expected_amax(past, seen[0], plan.margin), dtype)
    elif groups:
        assert isinstance(scaling, str)
        largest = compat.all_max(kernels.amax(x, grid), groups)
        scale = kernels.scale_from_amax(largest, dtype, scaling)
    else:
        return encoding
    return Encoding(dtype, grid, scale)


def _same_cast(plan: Plan, given: Scales, matrix: int) -> bool:
    first, second = SLOTS[matrix]
    return (
        plan.encoding(matrix, 0) == plan.encoding(matrix, 1)
        and given.fixed[first] is given.fixed[second]
    )


def cast(
    plan: Plan, given: Scales, matrix: int, x: Tensor, rows: bool, columns: bool
) -> tuple[Operand, Operand, Tensor | None]:
    """`x` for each of its two products, and what delayed scaling has to learn from it."""
    if isinstance(x, Float8Tensor):
        # Already rounded: use it as it is wherever the recipe would not round it another way.
        ready, report = scaled(x), None
        other: Operand = ready
        if columns and plan.encoding(matrix, 1) is not None and not _same_cast(plan, given, matrix):
            _, other, report = cast(plan, given, matrix, decode(x), False, True)
        return ready, other, report
    seen = None
    if plan.delays(matrix):
        seen = compat.all_max(delayed.observe(x), plan.groups(matrix, None))
    first = resolve(plan, given, matrix, 0, x, seen) if rows else None
    if rows and columns and _same_cast(plan, given, matrix):
        second = first
    else:
        second = resolve(plan, given, matrix, 1, x, seen) if columns else None
    a, b = kernels.prepare(x, first, second) if first or second else (None, None)
    return a or x, b or x, seen


def weight_for_backward(plan: Plan, given: Scales, weight: Tensor) -> tuple[Operand, Any]:
    if plan.recast_weight and not isinstance(weight, Float8Tensor):
        used, _, seen = cast(plan, given, WEIGHT, weight, True, False)
        if isinstance(used, Scaled):
            rounded = kernels.dequantize(used, weight.dtype)[: weight.shape[0], : weight.shape[1]]
            return cast(plan, given, WEIGHT, rounded, False, True)[1], seen
    return cast(plan, given, WEIGHT, weight, False, True)[1:]
