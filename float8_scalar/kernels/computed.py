"""A matrix that a cast computes as it reads, so that it is never stored in high precision."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.scaled import Operand, Scaled, data_of
from float8_scalar.kernels.works import casts

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
COMPACT_GRID = ((1, 0), (128, 0))  # of gate and up, where they are float8


class Computed(NamedTuple):
    """By `op`:

    "join": `first` above `second`.
    "gated": `activation(first) * second`.
    "gated_backward": the gradients of those two, side by side, given the product's `grad`. Only
        here may they be float8.
    """

    op: str
    first: Operand
    second: Operand
    activation: str | None = None
    grad: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = data_of(self.first).shape
        return rows * (1 + (self.op == "join")), columns * (1 + (self.op == "gated_backward"))

    @property
    def dtype(self) -> torch.dtype:
        return (data_of(self.first) if self.grad is None else self.grad).dtype

    @property
    def device(self) -> torch.device:
        return data_of(self.first).device


Matrix = Tensor | Computed


def activate(x: Tensor, activation: str | None) -> Tensor:
    if activation == "silu":
        return F.silu(x)
    return F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def _activation_backward(grad: Tensor, x: Tensor, activation: str | None) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    approximate = "none" if activation == "gelu" else "tanh"
    return torch.ops.aten.gelu_backward(grad, x, approximate=approximate)


def evaluate(x: Matrix) -> Tensor:
    """The matrix, by torch's own ops. An activation is left in float32 or wider."""
    if isinstance(x, Tensor):
        return x
    if x.op == "join":
        return torch.cat([data_of(x.first), data_of(x.second)]).contiguous()
    wide = scale_dtype(x.dtype)
    gate, up = (
        casts.dequantize(each, wide) if isinstance(each, Scaled) else each.to(wide)
        for each in (x.first, x.second)
    )
    if x.grad is None:
        return activate(gate, x.activation) * up
    grad = x.grad.to(wide)
    through_gate = _activation_backward(grad * up, gate, x.activation)
    return torch.cat([through_gate, grad * activate(gate, x.activation)], 1)
