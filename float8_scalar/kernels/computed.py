"""A matrix that a cast computes as it reads, so that it is never stored in high precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.kernels.scaled import Operand, Scaled, data_of
from float8_scalar.kernels.works import casts

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
COMPACT_GRID = ((1, 0), (128, 0))  # of gate and up, where they are float8

aten = torch.ops.aten


class Computed(NamedTuple):
    """`activation(gate) * up`. With the `grad` of that, it is two matrices: the gradients of gate
    and of up. Only then may gate and up be float8."""

    gate: Operand
    up: Operand
    activation: str
    grad: Tensor | None = None

    @property
    def op(self) -> str:
        return "gated" if self.grad is None else "gated_backward"

    @property
    def shape(self) -> torch.Size:
        return data_of(self.gate).shape

    @property
    def dtype(self) -> torch.dtype:
        return (data_of(self.gate) if self.grad is None else self.grad).dtype

    @property
    def device(self) -> torch.device:
        return data_of(self.gate).device


Matrix = Tensor | Computed


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return aten.silu.default(x)
    return aten.gelu.default(x, approximate="none" if activation == "gelu" else "tanh")


def activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return aten.silu_backward.default(grad, x)
    return aten.gelu_backward.default(
        grad, x, approximate="none" if activation == "gelu" else "tanh"
    )


def values_of(x: Operand, dtype: torch.dtype) -> Tensor:
    return casts.dequantize(x, dtype) if isinstance(x, Scaled) else x.to(dtype)


def evaluate(x: Computed, dtype: torch.dtype) -> list[Tensor]:
    """Its one or two matrices, by the ops that a model and autograd would run in `dtype`."""
    gate, up = values_of(x.gate, dtype), values_of(x.up, dtype)
    if x.grad is None:
        return [activate(gate, x.activation) * up]
    grad = x.grad.to(dtype)
    return [activation_backward(grad * up, gate, x.activation), grad * activate(gate, x.activation)]
