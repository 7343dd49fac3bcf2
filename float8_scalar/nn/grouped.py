"""`grouped_mm`: the product of a mixture of experts, in rowwise e4m3, with backward."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.casts import LIBRARY
from float8_scalar.kernels import Encoding
from float8_scalar.kernels.grouped import grouped_matmul
from float8_scalar.nn import checks

_E4M3 = torch.float8_e4m3fn
_RUN = 16  # the CUDA kernel sums over groups of a multiple of this many tokens


def grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Rows `offsets[e - 1]:offsets[e]` of `x` times `weights[e].t()`, for each expert `e`.

    `x` is (tokens, in_features), sorted by expert, and `weights` is (experts, out_features,
    in_features). `offsets` is the running total of the experts' tokens. An expert may have no
    tokens. Rows after the last offset give zeros.
    """
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return torch.ops.float8_scalar.grouped_mm(x, weights, offsets, kernels.compile_key())
    return _grouped_mm(x, weights, offsets)


def _check(x: Tensor, weights: Tensor, offsets: Tensor) -> None:
    checks.refuse_transforms()
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        given = getattr(offsets, "dtype", type(offsets).__name__)
        raise TypeError(f"offsets is {given}; accepted is a tensor of torch.int32 or torch.int64")
    fits = x.ndim == 2 and weights.ndim == 3 and x.shape[1] == weights.shape[2]
    if not fits or offsets.shape != weights.shape[:1] or weights.shape[0] == 0:
        shapes = ", ".join(str(tuple(t.shape)) for t in (x, weights, offsets))
        raise ValueError(
            f"x, weights and offsets have shapes {shapes}; accepted are (tokens, in_features), "
            "(experts, out_features, in_features) and (experts,), with at least one expert"
        )
    checks.check_devices([x, weights, offsets], "x, weights and offsets")


def _grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    _check(x, weights, offsets)
    x = x.to(checks.output_dtype([x, weights], "x and weights"))
    keep_input = torch.is_grad_enabled() and weights.requires_grad
    with compat.no_autocast(x.device):
        return _Grouped.apply(x, weights, offsets, keep_input)


def _along_last(t: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes and scales for a product that sums along the last dimension."""
    grid = (*[EACH] * (t.ndim - 1), WHOLE)
    qdata, scale, _ = kernels.quantize(t, Encoding(_E4M3, grid, "pow2"))
    return qdata, scale.squeeze(-1)


def _regrouped(t: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`t` with zero rows after each expert's tokens, to fill at least one whole run.

    Also gives each run's expert and the new offsets. No size depends on data, so nothing syncs.
    """
    counts = offsets.diff(prepend=offsets.new_zeros(1))
    runs = counts // _RUN + 1
    ends = runs.cumsum(0)
    run = torch.arange(t.shape[0] // _RUN + offsets.shape[0], device=t.device)
    expert = (run[:, None] >= ends[:-1]).sum(1)
    place = (run - (ends - runs)[expert])[:, None] * _RUN + torch.arange(_RUN, device=t.device)
    source = ((offsets - counts)[expert][:, None] + place).clamp(0, t.shape[0] - 1)
    is_token = place < counts[expert][:, None]
    rows = torch.where(is_token.view(-1, 1), t.index_select(0, source.view(-1)), 0)
    return rows, expert, ends * _RUN


def _along_tokens(t: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Transposed bytes, a scale per expert and feature, and offsets, for the weight gradient."""
    rows, expert, ends = _regrouped(t, offsets)
    grid = ((_RUN, 0), EACH)
    per_run = kernels.amax(rows, grid)
    largest = per_run.new_zeros(offsets.shape[0], t.shape[1])
    largest = largest.scatter_reduce(0, expert[:, None].expand_as(per_run), per_run, "amax")
    scale = kernels.scale_from_amax(largest, _E4M3, "pow2")
    return kernels.quantize(rows, Encoding(_E4M3, grid, scale[expert])).qdata.t(), scale, ends


class _Grouped(torch.autograd.Function):
    jvp = staticmethod(checks.refuse_forward_mode)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, offsets: Tensor, keep_input: bool) -> Tensor:
        out = grouped_matmul(*_along_last(x), *_along_last(weights), offsets, x.dtype)
        kept = _along_tokens(x, offsets)[:2] if keep_input and x.shape[0] > 0 else ()
        ctx.save_for_backward(weights, offsets, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        checks.refuse_double_backward()
        weights, offsets, *kept = ctx.saved_tensors
        grad_x = grad_weights = None
        with compat.no_autocast(grad.device):
            if ctx.needs_input_grad[0]:
                operands = (*_along_last(grad), *_along_last(weights.mT))
                grad_x = grouped_matmul(*operands, offsets, grad.dtype)
            if kept:
                qdata, scale, ends = _along_tokens(grad, offsets)
                product = grouped_matmul(qdata, scale, kept[0], kept[1], ends, grad.dtype)
                grad_weights = product.to(weights.dtype)
            elif ctx.needs_input_grad[1]:
                grad_weights = torch.zeros_like(weights)
        return grad_x, grad_weights, None, None


# Dynamo records this op and does not look inside; AOTAutograd then traces through it.
LIBRARY.define("grouped_mm(Tensor x, Tensor weights, Tensor offsets, str code) -> Tensor")
LIBRARY.impl("grouped_mm", lambda *a: _grouped_mm(*a[:3]), "CompositeImplicitAutograd")
