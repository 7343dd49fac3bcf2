"""Normalisation with a dynamic `eps`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .op import Op, Operand
from .table import rule


def _trailing(shape: int | Sequence[int]) -> list[int]:
    return list(range(-len(shape), 0)) if isinstance(shape, list | tuple) else [-1]


def _standardise(op: Op, x: Tensor, dims: list[int], eps: Operand) -> Tensor:
    centred = x - x.mean(dims, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(dims, keepdim=True) + op.wide(eps))


def _affine(op: Op, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * op.wide(weight)
    return x if bias is None else x + op.wide(bias)


def _per_channel(values: Tensor | None, like: Tensor) -> Tensor | None:
    return None if values is None else values.reshape((-1,) + (1,) * (like.ndim - 2))


@rule("layer_norm", floats="eps")
def layer_norm(
    op: Op,
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Operand = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    x = _standardise(op, op.wide(input), _trailing(normalized_shape), eps)
    return _affine(op, x, weight, bias).contiguous()


@rule("rms_norm", floats="eps")
def rms_norm(
    op: Op,
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: Operand = None,
) -> Tensor:
    x = op.wide(input)
    power = x.square().mean(_trailing(normalized_shape), keepdim=True)
    return _affine(op, x * torch.rsqrt(power + op.wide(eps)), weight, None)


@rule("group_norm", floats="eps")
def group_norm(
    op: Op,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: Operand = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = op.wide(input).unflatten(1, (num_groups, -1))
    x = _standardise(op, groups, list(range(2, groups.ndim)), eps).flatten(1, 2)
    return _affine(op, x, _per_channel(weight, x), _per_channel(bias, x))


@rule("F.batch_norm", floats="momentum eps")
def batch_norm(
    op: Op,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> Tensor:
    op.require(lambda eps: eps > 0, eps, nan=True)
    x, dims = op.wide(input), [0, *range(2, input.ndim)]
    if training and running_mean is not None:
        variance, mean = torch.var_mean(x.detach(), dims)
        for running, batch in ((running_mean, mean), (running_var, variance)):
            running.copy_(torch.lerp(op.wide(running), batch, op.wide(momentum)))
    if training:
        x = _standardise(op, x, dims, eps)
    else:
        mean, variance = (op.wide(_per_channel(t, x)) for t in (running_mean, running_var))
        x = (x - mean) * torch.rsqrt(variance + op.wide(eps))
    return _affine(op, x, _per_channel(weight, x), _per_channel(bias, x))


@rule("F.normalize", floats="eps")
def normalize(
    op: Op, input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: Operand = 1e-12
) -> Tensor:
    norm = input.norm(p, dim, keepdim=True)
    return input / norm.clamp_min(op.tensor(eps))


@rule("pairwise_distance", floats="eps")
def pairwise_distance(
    op: Op, x1: Tensor, x2: Tensor, p: float = 2.0, eps: Operand = 1e-6, keepdim: bool = False
) -> Tensor:
    return torch.linalg.vector_norm(op.wide(x1) - op.wide(x2) + op.wide(eps), p, -1, keepdim)
