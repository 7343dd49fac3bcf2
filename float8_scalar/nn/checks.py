"""What `linear` and `grouped_mm` ask of their arguments and of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.formats import check_high_precision

_HIGH_PRECISION = "leave this layer in high precision, with f8.revert or the filter of f8.convert"


def shape_mismatch(x: Any, weight: Any, bias: Any) -> str | None:
    """Why these are not the shapes of a linear layer's operands, if they are not."""
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        return (
            f"the input has shape {tuple(x.shape)} and the weight {tuple(weight.shape)}; accepted "
            "are (..., in_features) and (out_features, in_features)"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        return f"the bias has shape {tuple(bias.shape)}; accepted is ({weight.shape[0]},)"
    return None


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Raise if these are not a linear layer's operands. Returns the dtype of its output."""
    refuse_transforms()
    if mismatch := shape_mismatch(x, weight, bias):
        raise ValueError(mismatch)
    operands = (x, weight) if bias is None else (x, weight, bias)
    check_devices(operands, "input, weight and bias")
    return output_dtype(operands, "input, weight and bias")


def check_devices(tensors: Sequence[Tensor], names: str) -> None:
    if len({t.device for t in tensors}) > 1:
        devices = ", ".join(str(t.device) for t in tensors)
        raise ValueError(f"{names} are on {devices}; move them to one device")


def output_dtype(operands: Sequence[Tensor], names: str) -> torch.dtype:
    """The input comes first, and takes this dtype. The weight is rounded from its own."""
    dtypes = [t.dtype for t in operands]
    check_high_precision(dtypes[0], "the dtype of the input")
    check_high_precision(dtypes[1], "the dtype of the weight")
    if compat.is_autocasting(operands[0].device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(operands[0].device.type)
    if len(set(dtypes)) > 1:
        raise TypeError(
            f"{names} have dtypes {', '.join(map(str, dtypes))}; give them one dtype, or run "
            "under torch.autocast"
        )
    return dtypes[0]


def refuse_transforms() -> None:
    if compat.in_func_transform():
        raise RuntimeError(
            "a float8 product has a backward of its own, which torch.func's vmap, grad and jvp "
            "cannot transform; use backward() or torch.autograd.grad on one batch at a time, or "
            f"{_HIGH_PRECISION}"
        )


def refuse_forward_mode(ctx: Any, *grad_inputs: Any) -> Any:
    raise RuntimeError(f"a float8 product has no forward-mode derivative; {_HIGH_PRECISION}")


def refuse_double_backward() -> None:
    """`once_differentiable` would drop second derivatives silently if `grad` is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a float8 product has no second derivative, so create_graph=True cannot pass through "
            f"it; {_HIGH_PRECISION}"
        )
