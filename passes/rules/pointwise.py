"""Arithmetic, comparisons and selection."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..compat import dispatcher, private
from . import scalar_ops
from .op import HALF, Op, Operand, is_constant
from .table import rule


def _term(op: Op, value: Operand) -> Operand:
    # Eager's CPU kernels round a summand to the result's dtype; its GPU kernels do not.
    if op.is_scalar(value) and op.device.type == "cpu" and op.dtype.is_floating_point:
        return op.tensor(value).to(op.compute)
    return op.wide(value)


def _scaled_term(op: Op, value: Operand, alpha: Operand) -> Operand:
    return _term(op, value) if is_constant(alpha, 1) else _term(op, value) * _term(op, alpha)


@rule("add", floats="input other alpha", nonfinite=True)
def add(op: Op, input: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    _check_alpha(op, alpha)
    return _term(op, input) + _scaled_term(op, other, alpha)


@rule("sub", "subtract", floats="input other alpha", nonfinite=True)
def sub(op: Op, input: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    _check_alpha(op, alpha)
    return _term(op, input) - _scaled_term(op, other, alpha)


@rule("rsub", floats="input other alpha", nonfinite=True)
def rsub(op: Op, input: Operand, other: Operand, alpha: Operand = 1) -> Tensor:
    return sub(op, other, input, alpha)


def _check_alpha(op: Op, alpha: Operand) -> None:
    if not op.is_scalar(alpha):
        raise NotImplementedError("this is the deprecated form add(input, alpha, other)")
    op.require_fits(alpha, op.dtype)


def _is_subclass(value: Operand) -> bool:
    return private.is_traceable_wrapper_subclass(value) and value.is_floating_point()


@rule("mul", "multiply", floats="input other", writes=True, nonfinite=True)
def mul(op: Op, input: Operand, other: Operand) -> Tensor:
    # A subclass may have a cheap way to scale itself, which an upcast would lose.
    if _is_subclass(input):
        return input.mul_(op.wide(other)) if op.in_place else input * op.wide(other)
    if _is_subclass(other):
        return other * op.wide(input)
    return op.wide(input) * op.wide(other)


@rule("div", "divide", "true_divide", "truediv", floats="input other", nonfinite=True)
def div(op: Op, input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor" and op.dtype == op.compute:
        # Inductor would floor the rounded quotient. The second form only carries the gradient.
        a, b = op.tensor(input), op.tensor(other)
        exact = scalar_ops.floor_divide(a.detach(), b.detach())
        if not op.differentiable:
            return exact
        return torch.where(exact.isnan(), torch.div(a, b, rounding_mode="floor"), exact)
    if rounding_mode is not None:
        if op.is_dynamic(input):  # eager rounds a dividend to the result's dtype, but not a divisor
            return torch.div(op.tensor(input), op.tensor(other), rounding_mode=rounding_mode)
        return torch.div(op.wide(input), op.wide(other), rounding_mode=rounding_mode)
    return (input if _is_subclass(input) else op.wide(input)) / op.wide(other)


@rule("floor_divide", "floordiv", floats="input other", nonfinite=True)
def floor_divide(op: Op, input: Operand, other: Operand) -> Tensor:
    return div(op, input, other, rounding_mode="floor")


@rule("pow", floats="input exponent", nonfinite=True)
def power(op: Op, input: Operand, exponent: Operand) -> Tensor:
    if op.dtype in HALF:
        op.require_fits(exponent, op.dtype)
    return torch.pow(_term(op, input), _term(op, exponent))


def _at_result_dtype(function: Callable[..., Tensor], *names: str) -> None:
    @rule(*names, floats="input other", nonfinite=True)
    def binary(op: Op, input: Operand, other: Operand) -> Tensor:
        return function(op.tensor(input), op.tensor(other))


_at_result_dtype(scalar_ops.remainder, "remainder", "mod")
_at_result_dtype(torch.fmod, "fmod")
_at_result_dtype(torch.copysign, "copysign")
_at_result_dtype(torch.float_power, "float_power")
_at_result_dtype(torch.xlogy, "xlogy", "special_xlogy")
_at_result_dtype(torch.special.xlog1py, "special_xlog1py")


def _comparison(function: Callable[[Any, Any], Any], *names: str) -> None:
    @rule(*names, floats="input other", integers=True, nonfinite=True)
    def compare(op: Op, input: Operand, other: Operand) -> Tensor:
        tensor = other if op.is_scalar(input) else input
        inexact = tensor.is_floating_point() or tensor.is_complex()
        dtype = tensor.dtype if inexact else torch.get_default_dtype()
        return function(op.tensor(input, dtype), op.tensor(other, dtype))


_comparison(operator.eq, "eq")
_comparison(operator.ne, "ne", "not_equal")
_comparison(operator.lt, "lt", "less")
_comparison(operator.le, "le", "less_equal")
_comparison(operator.gt, "gt", "greater")
_comparison(operator.ge, "ge", "greater_equal")


@rule("clamp", "clip", floats="min max", nonfinite=True)
def clamp(op: Op, input: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    clamped, bound = _clamp(op, input, min, max), max if min is None else min
    is_lone = (min is None or max is None) and op.is_scalar(bound)
    if is_lone and dispatcher.clamp_ignores_a_lone_nan():
        return torch.where(op.tensor(bound, op.compute).isnan(), op.tensor(input).detach(), clamped)
    return clamped


def _clamp(op: Op, input: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    low: Operand = None if min is None else op.fitted(min)
    high: Operand = None if max is None else op.fitted(max)
    x = op.tensor(input)
    if dispatcher.clamp_passes_ties() or not op.differentiable:
        return torch.clamp(x, low, high)
    inside = x < high if low is None else x > low if high is None else (x > low) & (x < high)
    return torch.where(inside, x, torch.clamp(x.detach(), low, high))


@rule("clamp_min", floats="min", nonfinite=True)
def clamp_min(op: Op, input: Tensor, min: Operand) -> Tensor:
    return _clamp(op, input, min=min)


@rule("clamp_max", floats="max", nonfinite=True)
def clamp_max(op: Op, input: Tensor, max: Operand) -> Tensor:
    return _clamp(op, input, max=max)


@rule("lerp", floats="weight")
def lerp(op: Op, input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return torch.lerp(op.wide(input), op.wide(end), op.wide(weight))


@rule("addcmul", floats="value", nonfinite=True)
def addcmul(op: Op, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand) -> Tensor:
    op.require_fits(value, op.compute)
    return op.wide(input) + op.wide(value) * op.wide(tensor1) * op.wide(tensor2)


@rule("addcdiv", floats="value", nonfinite=True)
def addcdiv(op: Op, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand) -> Tensor:
    op.require_fits(value, op.compute)
    return op.wide(input) + op.wide(value) * op.wide(tensor1) / op.wide(tensor2)


@rule("prims.fma", floats="a b c", nonfinite=True)
def fma(op: Op, a: Operand, b: Operand, c: Operand) -> Tensor:
    """Dynamo's spelling of `addcmul_` and `addcdiv_`."""
    return op.wide(a) * op.wide(b) + op.wide(c)


@rule("where", floats="input other", nonfinite=True)
def where(op: Op, condition: Tensor, input: Operand, other: Operand) -> Tensor:
    op.require_fits(input, op.operand_limit)
    op.require_fits(other, op.operand_limit)
    return torch.where(condition, op.tensor(input), op.tensor(other))


@rule("Tensor.where", floats="other", nonfinite=True)
def where_method(op: Op, input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    return where(op, condition, input, other)


@rule("masked_fill", floats="value", integers=True, nonfinite=True)
def masked_fill(op: Op, input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    # Unlike `where`, masked_fill returns a contiguous tensor, and `.view` may follow.
    return torch.where(mask, op.fitted(value), input).contiguous()


@rule("nan_to_num", floats="nan posinf neginf", nonfinite=True)
def nan_to_num(
    op: Op, input: Tensor, nan: Operand = None, posinf: Operand = None, neginf: Operand = None
) -> Tensor:
    if not input.is_floating_point():
        raise NotImplementedError("the input is not a real floating tensor")
    largest = torch.finfo(input.dtype).max
    result = input
    for mask, value, default in (
        (input.isnan(), nan, 0.0),
        (input == torch.inf, posinf, largest),
        (input == -torch.inf, neginf, -largest),
    ):
        result = torch.where(mask, op.tensor(default if value is None else value), result)
    return result


@rule("logit", "special_logit", floats="eps")
def logit(op: Op, input: Tensor, eps: Operand) -> Tensor:
    op.cover(lambda eps: 0 <= eps <= 0.5, eps)
    x, low = op.wide(op.compared_with(input, eps)), op.wide(eps)
    # Unlike `clamp`, eager ignores a NaN bound, and prefers the lower one if the two cross.
    return torch.logit(torch.where(x < low, low, torch.where(x > 1 - low, 1 - low, x)))
