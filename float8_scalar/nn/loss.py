"""The cross-entropy of a linear layer's output, a slice of the vocabulary at a time."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar import compat
from float8_scalar.products import checks
from float8_scalar.products.product import left_alone

_SLICES = 32


class Squash(NamedTuple):
    """What follows the layer: `z * inner`, or with an `outer`, `tanh(z * inner) * outer`."""

    inner: float = 1.0
    outer: float | None = None


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), targets)`, which never holds all the logits.

    Backward computes them again, so it takes one more product than the plain way.

    Args:
        hidden: (..., features).
        weight: (classes, features), plain or float8.
        targets: Class indices, with the shape of `hidden` but for its last dimension.
        bias: (classes,), or None.
        ignore_index: Tokens with this target add nothing to the loss or its gradients.
        reduction: "mean" over the other tokens, "sum", or "none".
        label_smoothing: The share of each target that is spread over all classes.
        softcap: Logits become `softcap * tanh(logits / softcap)` first.

    Returns:
        The loss, in float32 or wider.

    Raises:
        ValueError: The shapes do not fit, or an option is out of range.
        RuntimeError: A target is no class, and not `ignore_index`.

    Example:
        >>> hidden, weight = torch.zeros(2, 8), torch.randn(1000, 8)
        >>> round(f8.nn.linear_cross_entropy(hidden, weight, torch.tensor([5, -100])).item(), 3)
        6.908
    """
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap!r}; accepted are None and a positive number")
    checks.check_linear(hidden, weight, bias)
    hidden = hidden.to(checks.output_dtype(hidden, weight, bias))
    squash = Squash() if softcap is None else Squash(1 / softcap, softcap)
    return loss_of(hidden, weight, bias, targets, squash, ignore_index, reduction, label_smoothing)


def loss_of(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    squash: Squash,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    """The products have the dtype of `hidden`."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}; accepted are "mean", "sum" and "none"')
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is {smoothing!r}; accepted is a number from 0 to 1")
    if targets.shape != hidden.shape[:-1] or targets.is_floating_point():
        raise ValueError(
            f"targets is {targets.dtype} of shape {tuple(targets.shape)}; accepted are class "
            f"indices of shape {tuple(hidden.shape[:-1])}"
        )
    checks.refuse_transform()
    classes = targets.reshape(-1).long()
    counts = classes != ignore_index
    is_class = (classes >= 0) & (classes < weight.shape[0])
    compat.require((is_class | ~counts).all(), "a target is neither a class nor ignore_index")
    rows = hidden.reshape(-1, hidden.shape[-1])
    losses = _Losses.apply(rows, weight, bias, classes, squash, smoothing).where(counts, 0)
    if reduction == "none":
        return losses.view(targets.shape)
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _slices(
    rows: Tensor, weight: Tensor, bias: Tensor | None, squash: Squash
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each one's classes, weights and logits. The logits are the caller's to overwrite."""
    count, wide = weight.shape[0], torch.promote_types(rows.dtype, torch.float32)
    width = -(-count // (16 * _SLICES)) * 16
    for start in range(0, count, width):
        part = slice(start, min(start + width, count))
        own = weight[part].to(rows.dtype)
        with nullcontext() if torch.compiler.is_compiling() else left_alone():
            logits = F.linear(rows, own, None if bias is None else bias[part].to(rows.dtype))
        logits = logits.to(wide)
        logits = logits if squash.inner == 1 else logits.mul_(squash.inner)
        yield part, own, logits if squash.outer is None else logits.tanh_().mul_(squash.outer)


def _within(part: slice, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Columns that say where each target is in a slice, and whether it is there."""
    index = classes[:, None] - part.start
    clamped = index.clamp(0, part.stop - part.start - 1)
    return clamped, clamped == index


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: compat.Context,
        rows: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        classes: Tensor,
        squash: Squash,
        smoothing: float,
    ) -> Tensor:
        wanted = rows.new_zeros(len(rows), dtype=torch.promote_types(rows.dtype, torch.float32))
        normalizer = torch.full_like(wanted, -math.inf)
        with torch.autocast(rows.device.type, enabled=False):
            for part, _, logits in _slices(rows, weight, bias, squash):
                index, is_here = _within(part, classes)
                wanted = wanted + (1 - smoothing) * logits.gather(1, index).where(is_here, 0)[:, 0]
                if smoothing:
                    wanted = wanted + smoothing / weight.shape[0] * logits.sum(1)
                normalizer = torch.logaddexp(normalizer, logits.logsumexp(1))
        ctx.save_for_backward(rows, weight, bias, classes, normalizer)
        ctx.squash, ctx.smoothing = squash, smoothing
        return normalizer - wanted

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError(
                "linear_cross_entropy has no second derivative; for create_graph=True, use "
                "F.cross_entropy on the logits"
            )
        (rows, weight, bias, classes, normalizer), (inner, outer) = ctx.saved_tensors, ctx.squash
        of_rows, of_weight, of_bias = ctx.needs_input_grad[:3]
        grad_rows = torch.zeros_like(rows, dtype=grad.dtype) if of_rows else None
        grad_weight = rows.new_empty(weight.shape, dtype=weight.dtype) if of_weight else None
        grad_bias = grad.new_empty(weight.shape[0]) if of_bias else None
        with torch.autocast(rows.device.type, enabled=False):
            for part, own, logits in _slices(rows, weight, bias, ctx.squash):
                index, is_here = _within(part, classes)
                slope = grad[:, None] * inner
                if outer is not None:
                    slope = slope * (outer - logits.square() / outer)
                change = logits.sub_(normalizer[:, None]).exp_().sub_(ctx.smoothing / len(weight))
                change = change.scatter_add_(1, index, is_here.to(grad.dtype) * (ctx.smoothing - 1))
                change = change.mul_(slope).to(rows.dtype)
                if grad_rows is not None:
                    grad_rows += change @ own
                if grad_weight is not None:
                    grad_weight[part] = change.t() @ rows
                if grad_bias is not None:
                    grad_bias[part] = change.sum(0, dtype=grad.dtype)
        return grad_rows, grad_weight, grad_bias, None, None, None
