"""`linear`, and the op that stands for it in graphs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.nn import checks, sharded
from float8_scalar.nn.casting import LayerState
from float8_scalar.nn.in_flight import past_of
from float8_scalar.nn.linear_function import Call, Float8Linear
from float8_scalar.nn.plans import Plan, plan_of
from float8_scalar.nn.recipe_args import recipe_args, recipe_from
from float8_scalar.nn.recipes import Recipe, as_recipe
from float8_scalar.nn.sharing import Sibling
from float8_scalar.tensor import LIBRARY
from float8_scalar.tensor.dtensors import is_dtensor

_apply = compat.bare_apply(Float8Linear)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: Recipe | str = "tensorwise"
) -> Tensor:
    """`torch.nn.functional.linear`, with the products of forward and backward in float8.

    An operand that is a `Float8Tensor` already enters the forward product as it is.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features).
        bias: (out_features,), or None.
        recipe: A `Recipe`, or a name that `Recipe.named` lists.

    Returns:
        (..., out_features), in the dtype that `torch.nn.functional.linear` would give.

    Raises:
        ValueError: The recipe is unknown, or is delayed, which needs a layer to hold its history.

    Example:
        >>> f8.linear(torch.ones(2, 8), torch.ones(1, 8), recipe="rowwise")
        tensor([[8.],
                [8.]])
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
        state = history, guesses, probe, place, *recipe_args(recipe, x.device)
        return torch.ops.float8_scalar.linear(x, weight, bias, *state, kernels.compile_key())
    plan = plan_of(recipe, x.device)
    sibling = place and Sibling(*place, id(recipe) if plan.has_fixed else plan)
    return _linear(x, weight, bias, history, guesses, probe, plan, sibling)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    guesses: Tensor | None,
    probe: Tensor | None,
    plan: Plan,
    sibling: Sibling | None = None,
) -> Tensor:
    dtype = checks.check_linear(x, weight, bias)
    if is_dtensor(x) or is_dtensor(weight):
        local_linear = partial(_linear, history=history, guesses=guesses, probe=probe)
        return sharded.linear(x.to(dtype), weight, bias, plan, local_linear)
    if history is not None:
        sibling = None  # each layer's scale comes from the inputs that it alone has seen
    weight, enabled = as_plain(weight), torch.is_grad_enabled()
    keep_input = enabled and weight.requires_grad
    if not (keep_input or (enabled and x.requires_grad)):
        probe = None
    state = LayerState(None if history is None else past_of(history), usable(guesses, x))
    call = Call(plan, state, dtype, keep_input, sibling)
    with compat.no_autocast(x.device):
        return _apply(x, weight, bias, probe, call)


def as_plain(weight: Any) -> Tensor:
    """A weight that is marked for an all-gather, but not sharded, computes as a plain one."""
    return weight.as_plain() if hasattr(type(weight), "as_plain") else weight


def usable(guesses: Tensor | None, x: Tensor) -> Tensor | None:
    """Guesses only save time, so those that were left on another device are just not used."""
    return guesses if guesses is not None and guesses.device == x.device else None


def _linear_op(*arguments: Any) -> Tensor:
    x, weight, bias, history, guesses, probe, place, recipe, scales, _ = arguments
    plan = plan_of(recipe_from(recipe, scales), x.device)
    sibling = None if place is None or plan.has_fixed else Sibling(place[0], place[1], plan)
    return _linear(x, weight, bias, history, guesses, probe, plan, sibling)


LIBRARY.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? history, Tensor? guesses, "
    "Tensor? probe, int[]? place, str recipe, Tensor[] scales, str code) -> Tensor"
)
LIBRARY.impl("linear", _linear_op, "CompositeImplicitAutograd")
