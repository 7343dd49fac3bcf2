"""Random ops. The distribution is eager's; the stream of draws is not."""

import torch
from torch import Tensor

from .op import Op, Operand
from .table import rule


def _uniform(op: Op, like: Tensor) -> Tensor:
    return torch.rand_like(like, dtype=op.compute)


@rule("F.dropout", floats="p")
def dropout(
    op: Op, input: Tensor, p: Operand, training: bool = True, inplace: bool = False
) -> Tensor:
    op.require(lambda p: 0 <= p <= 1, p)
    if not training:
        return input
    scale = op.wide(torch.where(p < 1, 1 / (1 - p), 0.0))
    return op.wide(input) * (_uniform(op, input) >= op.wide(p)) * scale


@rule("dropout", floats="p")
def native_dropout(op: Op, input: Tensor, p: Operand, train: bool) -> Tensor:
    return dropout(op, input, p, train)


@rule("bernoulli", floats="p")
def bernoulli(op: Op, input: Tensor, p: Operand) -> Tensor:
    op.require(lambda p: 0 <= p <= 1, p)
    return _uniform(op, input) < op.wide(p)


@rule("uniform", floats="low high")
def uniform(op: Op, input: Tensor, low: Operand = 0.0, high: Operand = 1.0) -> Tensor:
    op.require(lambda low, high: low <= high, low, high)
    if not input.is_floating_point():
        raise NotImplementedError("the input is not a real floating tensor")
    return op.wide(low) + _uniform(op, input) * op.wide(high - low)


@rule("Tensor.normal", floats="mean std")
def normal(op: Op, input: Tensor, mean: Operand = 0.0, std: Operand = 1.0) -> Tensor:
    op.require(lambda std: std >= 0, std)
    return op.wide(mean) + op.wide(torch.randn_like(input)) * op.wide(std)
