"""`linear`, and the op that stands for it in graphs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn import checks, sharded
from float8_scalar.nn.in_flight import past_of
from float8_scalar.nn.linear_function import Call, Float8Linear
from float8_scalar.nn.plans import (
    Fixed,
    Plan,
    Scales,
    fixed_scales,
    parse_plan,
    plan_of,
    plan_text,
)
from float8_scalar.nn.recipes import Recipe, as_recipe
from float8_scalar.nn.sharing import Sibling
from float8_scalar.tensor import LIBRARY
from float8_scalar.tensor.dtensors import is_dtensor

_NONE_FIXED = (None,) * 6
_apply = compat.bare_apply(Float8Linear)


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


def is_recording() -> bool:
    """Whether Dynamo or export wants one op for a call, which AOTAutograd then traces through."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()


def stateful_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    history: Tensor | None,
    probe: Tensor | None,
    guesses: Tensor | None = None,
    place: tuple[int, int] | None = None,
) -> Tensor:
    """`place` is the layer's among its siblings, and their number; see `sharing.py`."""
    if is_recording():
        state = *fixed_arguments(recipe, x.device), history, guesses, probe
        op, text = torch.ops.float8_scalar.linear, plan_text(recipe)
        return op(x, weight, bias, state, place, text, kernels.compile_key())
    plan = plan_of(recipe, x.device)
    fixed = fixed_arguments(recipe, x.device) if plan.has_fixed else _NONE_FIXED
    sibling = place and Sibling(*place, id(recipe) if plan.has_fixed else plan)
    return _linear(x, weight, bias, fixed, history, guesses, probe, plan, sibling)


def fixed_arguments(recipe: Recipe, device: torch.device) -> list[Tensor | None]:
    """A float enters a graph as a tensor, so that it can change. A tensor is copied, so that
    backward has the value that forward had."""

    def argument(_: int, scale: Any) -> Tensor:
        if isinstance(scale, Tensor):
            return scale.detach().clone()
        return torch.full((), scale, dtype=torch.float64, device=device)

    return fixed_scales(recipe, argument)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    fixed: Fixed,
    history: Tensor | None,
    guesses: Tensor | None,
    probe: Tensor | None,
    plan: Plan,
    sibling: Sibling | None = None,
) -> Tensor:
    dtype = checks.check_linear(x, weight, bias)
    if is_dtensor(x) or is_dtensor(weight):
        local_linear = partial(_linear, fixed=fixed, history=history, guesses=guesses, probe=probe)
        return sharded.linear(x.to(dtype), weight, bias, plan, fixed, local_linear)
    if history is not None:
        sibling = None  # each layer's scale comes from the inputs that it alone has seen
    weight, enabled = as_plain(weight), torch.is_grad_enabled()
    keep_input = enabled and weight.requires_grad
    if not (keep_input or (enabled and x.requires_grad)):
        probe = None
    given = Scales(fixed, None if history is None else past_of(history), usable(guesses, x))
    call = Call(plan, given, dtype, keep_input, sibling)
    with compat.no_autocast(x.device):
        return _apply(x, weight, bias, probe, call)


def as_plain(weight: Any) -> Tensor:
    """A weight that is marked for an all-gather, but not sharded, computes as a plain one."""
    return weight.as_plain() if hasattr(type(weight), "as_plain") else weight


def usable(guesses: Tensor | None, x: Tensor) -> Tensor | None:
    """Guesses only save time, so those that were left on another device are just not used."""
    return guesses if guesses is not None and guesses.device == x.device else None


def _linear_op(*arguments: Any) -> Tensor:
    x, weight, bias, state, place, text, _ = arguments
    plan = parse_plan(text, gpus.gpu_at(x.device))
    sibling = None if place is None or plan.has_fixed else Sibling(place[0], place[1], plan)
    return _linear(x, weight, bias, state[:6], state[6], state[7], state[8], plan, sibling)


LIBRARY.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor?[] state, int[]? place, str plan, "
    "str code) -> Tensor"
)
LIBRARY.impl("linear", _linear_op, "CompositeImplicitAutograd")
