"""`linear`, and the op that stands for it in graphs."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.casts import LIBRARY
from float8_scalar.dtensors import is_dtensor
from float8_scalar.fingerprint import FINGERPRINT
from float8_scalar.nn import checks, sharded
from float8_scalar.nn.plans import (
    Fixed,
    Plan,
    fixed_scales,
    given_scales,
    parse_plan,
    plan_of,
    plan_text,
)
from float8_scalar.nn.products import Float8Linear
from float8_scalar.nn.recipes import Recipe, as_recipe


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: Recipe | str = "tensorwise"
) -> Tensor:
    """`torch.nn.functional.linear`, with the products of forward and backward in float8.

    An operand that is a `Float8Tensor` already enters the forward product as it is.
    """
    return stateful_linear(x, weight, bias, stateless(recipe), None, None)


def stateless(recipe: Recipe | str) -> Recipe:
    recipe = as_recipe(recipe)
    if recipe.is_delayed:
        raise ValueError(
            "delayed scaling keeps a history, which f8.linear has nowhere to store; use "
            "f8.nn.Linear or f8.convert"
        )
    return recipe


def stateful_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    history: Tensor | None,
    probe: Tensor | None,
) -> Tensor:
    fixed = fixed_scales(recipe, lambda _, scale: _as_argument(scale, x.device))
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        op = torch.ops.float8_scalar.linear
        return op(x, weight, bias, fixed, history, probe, plan_text(recipe), FINGERPRINT)
    return _linear(x, weight, bias, fixed, history, probe, plan_of(recipe))


def _as_argument(scale: Tensor | float, device: torch.device) -> Tensor:
    """A float enters a graph as a tensor, so that it can change."""
    if isinstance(scale, Tensor):
        return scale.detach()
    return torch.full((), scale, dtype=torch.float64, device=device)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    fixed: Fixed,
    history: Tensor | None,
    probe: Tensor | None,
    plan: Plan,
) -> Tensor:
    x = _checked_input(x, weight, bias)
    if is_dtensor(x) or is_dtensor(weight):
        local_linear = partial(_linear, fixed=fixed, history=history, probe=probe)
        return sharded.linear(x, weight, bias, plan, fixed, local_linear)
    if hasattr(weight, "as_plain"):  # marked for an all-gather, but not sharded
        weight = weight.as_plain()
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    given = given_scales(fixed, history)
    with compat.no_autocast(x.device):
        output = Float8Linear.apply(
            x.reshape(math.prod(x.shape[:-1]), x.shape[-1]),
            weight,
            bias,
            probe if needs_grad else None,
            plan,
            given,
            needs_grad and weight.requires_grad,
        )
    return compat.unsafe_view(output, (*x.shape[:-1], weight.shape[0]))


def _checked_input(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    checks.refuse_transforms()
    if mismatch := checks.shape_mismatch(x, weight, bias):
        raise ValueError(mismatch)
    operands = [x, weight] if bias is None else [x, weight, bias]
    checks.check_devices(operands, "input, weight and bias")
    return checks.in_output_dtype(operands, "input, weight and bias")


def _linear_op(*args: Any) -> Tensor:
    x, weight, bias, fixed, history, probe, plan, _ = args
    return _linear(x, weight, bias, fixed, history, probe, parse_plan(plan))


# Dynamo records this op and does not look inside; AOTAutograd then traces through it.
LIBRARY.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor?[] fixed, Tensor? history, "
    "Tensor? probe, str plan, str code) -> Tensor"
)
LIBRARY.impl("linear", _linear_op, "CompositeImplicitAutograd")
