"""An RMSNorm that keeps only its input and one number per row for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar import compat
from float8_scalar.formats import scale_dtype


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    """`x / rms(x) * (weight + offset)` over the last dimension, rounded once to `dtype`."""
    if torch.compiler.is_compiling():  # the partitioner finds the same tensors to keep
        return _normalized(x, weight, eps, offset)[0].to(dtype)
    trains = torch.is_grad_enabled()
    if (x.is_cuda or not trains) and not offset and x.dtype == weight.dtype == dtype:
        with compat.no_autocast(x.device):
            return F.rms_norm(x, weight.shape, weight, eps)  # on a GPU, it keeps the same tensors
    if not trains:
        return _normalized(x, weight, eps, offset)[0].to(dtype)
    return _RMSNorm.apply(x, weight, eps, offset, dtype)


def _gain(weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) + offset if offset else weight.to(dtype)


def _normalized(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    wide = x.to(scale_dtype(x.dtype))
    inverse = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return wide * inverse * _gain(weight, offset, wide.dtype), inverse


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, dtype: Any) -> Any:
        output, inverse = _normalized(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, inverse)
        ctx.eps, ctx.offset = eps, offset
        return output.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs it as a function of the input
            inverse = _normalized(x, weight, ctx.eps, ctx.offset)[1]
        unit, grad = x * inverse, grad.to(inverse.dtype)
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            through = grad * _gain(weight, ctx.offset, grad.dtype)
            grad_x = (through - unit * (through * unit).mean(-1, keepdim=True)) * inverse
        if ctx.needs_input_grad[1]:
            grad_weight = (grad * unit).sum_to_size(weight.shape)
        return grad_x, grad_weight, None, None, None
