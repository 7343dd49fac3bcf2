"""What a product asks of its arguments and of autograd."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.formats import HIGH_PRECISION, check_high_precision
from float8_scalar.products.groups import recipe_fault
from float8_scalar.recipe import Recipe
from float8_scalar.tensor.dtensors import is_dtensor

_HIGH_PRECISION = "leave this layer in high precision, with f8.revert or the filter of f8.convert"


def shape_mismatch(
    x: Sequence[int], weight: Sequence[int], bias: Sequence[int] | None
) -> str | None:
    """Why these are not the shapes of a linear layer's operands, if they are not."""
    if len(weight) != 2 or len(x) == 0 or x[-1] != weight[1]:
        return (
            f"the input has shape {tuple(x)} and the weight {tuple(weight)}; accepted are "
            "(..., in_features) and (out_features, in_features)"
        )
    if bias is not None and tuple(bias) != (weight[0],):
        return f"the bias has shape {tuple(bias)}; accepted is ({weight[0]},)"
    return None


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if x.is_nested or x.layout is not torch.strided:
        raise TypeError(f"the input is nested or sparse; make it dense, or {_HIGH_PRECISION}")
    if mismatch := shape_mismatch(x.shape, weight.shape, None if bias is None else bias.shape):
        raise ValueError(mismatch)


def check_grouped(x: Tensor, weights: Tensor, offsets: Tensor, recipe: Recipe) -> None:
    if is_dtensor(x) or is_dtensor(weights):
        raise TypeError(
            "grouped_mm got a DTensor; pass each rank's own experts with to_local(), or leave "
            "tensor-parallel experts in high precision with the filter of f8.convert"
        )
    fits = x.ndim == 2 and weights.ndim == 3 and x.shape[1] == weights.shape[2]
    if not fits or offsets.shape != weights.shape[:1] or weights.shape[0] == 0:
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, weights, offsets))
        raise ValueError(
            f"x, weights and offsets have shapes {shapes}; accepted are (tokens, in_features), "
            "(experts, out_features, in_features) and (experts,), with at least one expert"
        )
    if offsets.device != x.device:
        raise ValueError(f"x is on {x.device} and offsets on {offsets.device}; use one device")
    check_experts_recipe(recipe)


def check_experts_recipe(recipe: Recipe) -> None:
    if fault := recipe_fault(recipe):
        raise ValueError(
            f'experts cannot follow this recipe: {fault}. Give them another, such as "rowwise", '
            "by a call of f8.convert whose filter chooses them alone"
        )


def output_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The input takes this dtype too. The weight is rounded from its own."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    device, last = x.device, operands[-1]
    if not device == weight.device == last.device:
        devices = ", ".join(str(t.device) for t in operands)
        raise ValueError(f"input, weight and bias are on {devices}; move them to one device")
    dtypes = x.dtype, weight.dtype, last.dtype
    if dtypes[0] not in HIGH_PRECISION or dtypes[1] not in HIGH_PRECISION:
        check_high_precision(dtypes[0], "the dtype of the input")
        check_high_precision(dtypes[1], "the dtype of the weight")
    if compat.any_autocast() and compat.is_autocasting(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device.type)
    if not dtypes[0] is dtypes[1] is dtypes[2]:
        raise TypeError(
            f"input, weight and bias have dtypes {', '.join(str(t.dtype) for t in operands)}; give "
            "them one dtype, or run under torch.autocast"
        )
    return dtypes[0]


def refuse_transform() -> None:
    if compat.in_func_transform():
        raise RuntimeError(
            "torch.func's vmap, grad and jvp cannot transform float8 experts or a fused loss; use "
            f"backward() on one batch at a time, or {_HIGH_PRECISION}"
        )


def refuse_forward_mode(*_: object) -> NoReturn:
    raise RuntimeError(f"float8 experts have no forward-mode derivative; {_HIGH_PRECISION}")


def refuse_double_backward() -> None:
    """`once_differentiable` would drop second derivatives silently if `grad` is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "float8 experts, and what f8.fuse has fused, have no second derivative, so "
            f"create_graph=True cannot pass through them; do not fuse, or {_HIGH_PRECISION}"
        )
