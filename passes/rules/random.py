"""Random ops. The distribution is eager's; the stream of draws is not."""

from collections.abc import Sequence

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
    op.require_probability(p)
    if not training or op.is_zero(p):  # eager then draws nothing
        return input
    scale = op.wide(torch.where(p < 1, 1 / (1 - p), 0.0))
    return op.wide(input) * (_uniform(op, input) >= op.wide(p)) * scale


@rule("dropout", floats="p")
def native_dropout(op: Op, input: Tensor, p: Operand, train: bool) -> Tensor:
    return dropout(op, input, p, train)


def _channel_dropout(name: str, spatial: int) -> None:
    @rule(name, floats="p")
    def channel_dropout(
        op: Op, input: Tensor, p: Operand, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if input.ndim != spatial + 2:
            raise NotImplementedError("the input has no batch dimension")
        channels = input.new_ones((*input.shape[:2], *(1,) * spatial))
        return op.wide(input) * dropout(op, channels, p, training)


_channel_dropout("F.dropout1d", 1)
_channel_dropout("F.dropout2d", 2)
_channel_dropout("F.dropout3d", 3)


@rule("bernoulli", floats="p", integers=True)
def bernoulli(op: Op, input: Tensor, p: Operand) -> Tensor:
    op.require_probability(p)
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
    # AOTAutograd would take two calls of `randn_like` on one tensor for a common subexpression.
    noise = torch.randn(input.shape, dtype=op.dtype, device=op.device)
    return op.wide(mean) + op.wide(noise) * op.wide(std)


@rule("torch.normal", floats="mean std")
def sample_normal(
    op: Op, mean: Operand, std: Operand = 1.0, size: Sequence[int] | None = None, **options: object
) -> Tensor:
    if not op.is_scalar(std) or options.keys() - {"dtype", "device"}:
        raise NotImplementedError("it has a tensor of deviations, or a generator")
    op.require(lambda std: std >= 0, std)
    like = mean if size is None else torch.empty(size, dtype=op.dtype, device=op.device)
    # Eager's samples pass a zero gradient to the mean.
    return normal(op, like, mean if op.is_scalar(mean) else mean.detach() + 0 * mean, std)
