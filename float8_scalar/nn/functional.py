"""`linear`: argument checks, autocast, and the op that stands for it in graphs."""

import ast
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.casts import LIBRARY
from float8_scalar.dtensors import is_dtensor, local
from float8_scalar.fingerprint import FINGERPRINT
from float8_scalar.formats import FORMATS, check_high_precision
from float8_scalar.nn import sharded
from float8_scalar.nn.products import Float8Linear, Plan, Scales
from float8_scalar.nn.recipes import Cast, Recipe, as_recipe

_FORMAT_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in FORMATS}


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: Recipe | str = "tensorwise"
) -> Tensor:
    """`torch.nn.functional.linear`, with the products of forward and backward in float8.

    An operand that is a `Float8Tensor` already enters the forward product as it is.
    """
    recipe = as_recipe(recipe)
    if recipe.is_delayed:
        raise ValueError(
            "delayed scaling keeps a history, which f8.linear has nowhere to store; use "
            "f8.nn.Linear or f8.convert"
        )
    return stateful_linear(x, weight, bias, recipe, None, None)


def stateful_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    history: Tensor | None,
    probe: Tensor | None,
) -> Tensor:
    casts = recipe.casts
    plan = (
        tuple(None if c is None else (_FORMAT_NAMES[c.dtype], c.block, c.scaling) for c in casts),
        recipe.margin,
        recipe.recast_weight,
        recipe.fast_accum,
    )
    fixed = _fixed_scales(casts, x.device)
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        op = torch.ops.float8_scalar.linear
        return op(x, weight, bias, fixed, history, probe, f"{plan}", FINGERPRINT)
    return _linear(x, weight, bias, fixed, history, probe, Plan(*plan))


def _fixed_scales(casts: Sequence[Cast | None], device: torch.device) -> list[Tensor | None]:
    """One tensor per `Cast` object, so that a matrix which one Cast rounds twice is cast once."""
    scales: list[Tensor | None] = []
    for cast in casts:
        scale = None
        if cast is not None and not isinstance(cast.scale, str):
            for earlier, made in zip(casts, scales, strict=False):
                scale = made if earlier is cast else scale
            if scale is None:
                scale = _as_tensor(cast.scale, device)
        scales.append(scale)
    return scales


def _as_tensor(scale: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.detach()
    return torch.full((), scale, dtype=torch.float64, device=device)


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    fixed: Sequence[Tensor | None],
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
    given = Scales(fixed, None if history is None else local(history).amax(1))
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
    """`x` in the dtype of the output. Under autocast the weight is rounded from its own dtype."""
    check_high_precision(x.dtype, "the dtype of the input")
    check_high_precision(weight.dtype, "the dtype of the weight")
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"the input has shape {tuple(x.shape)} and the weight {tuple(weight.shape)}; accepted "
            "are (..., in_features) and (out_features, in_features)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"the bias has shape {tuple(bias.shape)}; accepted is ({len(weight)},)")
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if any(t.device != x.device for t in tensors):
        devices = ", ".join(str(t.device) for t in tensors)
        raise ValueError(f"input, weight and bias are on {devices}; move them to one device")
    dtypes, kind = [t.dtype for t in tensors], x.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    if autocast and torch.float64 not in dtypes:
        return x.to(torch.get_autocast_dtype(kind))
    if len(set(dtypes)) > 1:
        raise TypeError(
            f"input, weight and bias have dtypes {', '.join(map(str, dtypes))}; give them one "
            "dtype, or run under torch.autocast"
        )
    return x


@cache
def _parse(plan: str) -> Plan:
    return Plan(*ast.literal_eval(plan))


def _linear_op(*args: Any) -> Tensor:
    x, weight, bias, fixed, history, probe, plan, _ = args
    return _linear(x, weight, bias, fixed, history, probe, _parse(plan))


# Dynamo records this op and does not look inside; AOTAutograd then traces through it.
LIBRARY.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor?[] fixed, Tensor? history, "
    "Tensor? probe, str plan, str code) -> Tensor"
)
LIBRARY.impl("linear", _linear_op, "CompositeImplicitAutograd")
