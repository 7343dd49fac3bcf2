"""Losses with a float parameter."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .norms import pairwise_distance
from .op import Op, Operand
from .table import rule

Reduction = str | int  # ATen numbers them


def _reduce(loss: Tensor, reduction: Reduction, *legacy: bool | None) -> Tensor:
    if any(flag is not None for flag in legacy):
        raise NotImplementedError("it uses the deprecated size_average or reduce")
    if reduction in ("none", 0):
        return loss
    return loss.sum() if reduction in ("sum", 2) else loss.mean()


@rule("F.cross_entropy", floats="label_smoothing")
def cross_entropy(
    op: Op,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: Operand = 0.0,
) -> Tensor:
    op.require_probability(label_smoothing, nan=True)
    smoothing, classes = op.wide(label_smoothing), min(1, input.ndim - 1)
    log_p = op.wide(input).log_softmax(classes)
    weighted = log_p
    if weight is not None:
        weight = op.wide(weight)
        weighted = log_p * weight.reshape((-1,) + (1,) * (input.ndim - classes - 1))
    # With no smoothing, a masked class at -inf must not make the loss NaN.
    uniform = torch.where(smoothing > 0, -weighted.mean(classes), 0.0)
    if target.is_floating_point():
        loss = (1 - smoothing) * -(weighted * op.wide(target)).sum(classes) + smoothing * uniform
        return _reduce(loss, reduction, size_average, reduce)
    counted = target != ignore_index
    picked = F.nll_loss(log_p, target, weight, ignore_index=ignore_index, reduction="none")
    loss = (1 - smoothing) * picked + smoothing * torch.where(counted, uniform, 0.0)
    if reduction != "mean":
        return _reduce(loss, reduction, size_average, reduce)
    shares = counted if weight is None else torch.take(weight, target * counted) * counted
    return _reduce(loss, "sum", size_average, reduce) / shares.sum()


@rule("huber_loss", floats="delta")
def huber_loss(
    op: Op,
    input: Tensor,
    target: Tensor,
    reduction: Reduction = "mean",
    delta: Operand = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    op.require(lambda delta: delta > 0, delta)
    error, delta = (op.wide(input) - op.wide(target)).abs(), op.wide(delta)
    # Not a choice of two branches: an infinite delta in the unused one makes the gradient NaN.
    slope = torch.where(error < delta, error, delta)
    loss = slope * (error - 0.5 * slope)
    return _reduce(loss if weight is None else loss * weight, reduction)


@rule("aten.smooth_l1_loss", floats="beta")
def native_smooth_l1_loss(
    op: Op, input: Tensor, target: Tensor, reduction: Reduction, beta: Operand
) -> Tensor:
    op.require(lambda beta: beta >= 0, beta)
    error, beta = (op.wide(input) - op.wide(target)).abs(), op.wide(beta)
    quadratic = 0.5 * error * error / torch.where(beta > 0, beta, 1.0)
    return _reduce(torch.where(error < beta, quadratic, error - 0.5 * beta), reduction)


@rule("F.smooth_l1_loss", floats="beta")
def smooth_l1_loss(
    op: Op,
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: Operand = 1.0,
) -> Tensor:
    loss = native_smooth_l1_loss(op, input, target, "none", beta)
    return _reduce(loss, reduction, size_average, reduce)


@rule("F.margin_ranking_loss", floats="margin")
def margin_ranking_loss(
    op: Op,
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: Operand = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    loss = (op.wide(margin) - op.wide(target) * (op.wide(input1) - op.wide(input2))).clamp_min(0)
    return _reduce(loss, reduction, size_average, reduce)


@rule("F.hinge_embedding_loss", floats="margin")
def hinge_embedding_loss(
    op: Op,
    input: Tensor,
    target: Tensor,
    margin: Operand = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    x = op.wide(input)
    apart = torch.where(target != 1, (op.wide(margin) - x).clamp_min(0), 0.0)
    return _reduce(apart + torch.where(target != -1, x, 0.0), reduction, size_average, reduce)


@rule("F.triplet_margin_loss", floats="margin eps")
def triplet_margin_loss(
    op: Op,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: Operand = 1.0,
    p: float = 2.0,
    eps: Operand = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    op.require(lambda margin: margin > 0, margin, nan=True)
    near, far = (pairwise_distance(op, anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = torch.minimum(far, pairwise_distance(op, positive, negative, p, eps))
    return _reduce((op.wide(margin) + near - far).clamp_min(0), reduction, size_average, reduce)
