"""`grouped_mm`: the product of a mixture of experts in e4m3, with backward."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE, Axes
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.works.grouped import grouped_matmul
from float8_scalar.nn import checks
from float8_scalar.nn.functional import is_recording
from float8_scalar.tensor import LIBRARY
from float8_scalar.tensor.dtensors import is_dtensor

_BLOCK = 128
_RUN = 16  # the CUDA kernel sums over groups of a multiple of this many tokens


def grouped_mm(
    x: Tensor, weights: Tensor, offsets: Tensor, recipe: str = "rowwise", *, fast_accum: bool = True
) -> Tensor:
    """Rows `offsets[e - 1]:offsets[e]` of `x` times `weights[e].t()`, for each expert `e`.

    Args:
        x: (tokens, in_features), sorted by expert.
        weights: (experts, out_features, in_features).
        offsets: The running total of the experts' tokens. An expert may have none.
        recipe: "rowwise" or "blockwise". Each expert rounds as a linear layer with that recipe.
        fast_accum: As in `Recipe`, for the forward product. "blockwise" never has it.

    Returns:
        (tokens, out_features). Rows after the last offset are zeros.

    Raises:
        ValueError: The shapes do not fit, the offsets do not rise, or the recipe is another.

    Example:
        >>> x, weights = torch.randn(6, 16), torch.randn(3, 4, 16)
        >>> f8.nn.grouped_mm(x, weights, torch.tensor([2, 2, 6])).shape  # expert 1 has no token
        torch.Size([6, 4])
    """
    if recipe not in ("rowwise", "blockwise"):
        raise ValueError(f"recipe is {recipe!r}; grouped_mm accepts rowwise and blockwise")
    arguments = x, weights, offsets, recipe == "blockwise", fast_accum and recipe == "rowwise"
    if is_recording():
        return torch.ops.float8_scalar.grouped_mm(*arguments, kernels.compile_key())
    return _grouped_mm(*arguments)


def _check(x: Tensor, weights: Tensor, offsets: Tensor) -> None:
    checks.refuse_transforms()
    if is_dtensor(x) or is_dtensor(weights):
        raise TypeError(
            "grouped_mm got a DTensor; pass each rank's own experts with to_local(), or leave "
            "tensor-parallel experts in high precision with the filter of f8.convert"
        )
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


def _grouped_mm(
    x: Tensor, weights: Tensor, offsets: Tensor, blockwise: bool, fast_accum: bool
) -> Tensor:
    _check(x, weights, offsets)
    x = x.to(checks.output_dtype([x, weights], "x and weights"))
    keep_input = torch.is_grad_enabled() and weights.requires_grad
    with compat.no_autocast(x.device):
        return _Grouped.apply(x, weights, offsets, blockwise, fast_accum, keep_input)


def _format(t: Tensor) -> torch.dtype:
    return gpus.native_format(torch.float8_e4m3fn, gpus.gpu_at(t.device))


def grid_for(rank: int, blockwise: bool) -> Axes:
    """Of the tokens, at rank 2, or of the weights, at rank 3. The sum is along the last axis."""
    if blockwise:
        return EACH, *[(_BLOCK, 0)] * (rank - 1)
    return *[EACH] * (rank - 1), WHOLE


def _for_tensor_cores(scaled: Scaled) -> Scaled:
    """They need the summed dimension adjacent. Inductor fuses this copy into the cast."""
    is_on_gpu = gpus.gpu_at(scaled.qdata.device) is not None
    return scaled._replace(qdata=scaled.qdata.contiguous()) if is_on_gpu else scaled


def _along_last(t: Tensor, blockwise: bool) -> Scaled:
    """For a product that sums along the last dimension."""
    cast = cast_on(_format(t), grid_for(t.ndim, blockwise), "amax" if blockwise else "pow2")
    return _for_tensor_cores(kernels.quantize(t, cast))


def _regrouped(t: Tensor, offsets: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """`t` with zero rows after each expert's tokens, to fill at least one whole run of `length`.

    Also gives each run's expert and the new offsets. No size depends on data, so nothing syncs.
    """
    counts = offsets.diff(prepend=offsets.new_zeros(1))
    runs = counts // length + 1
    ends = runs.cumsum(0)
    run = torch.arange(t.shape[0] // length + offsets.shape[0], device=t.device)
    expert = (run[:, None] >= ends[:-1]).sum(1)
    place = (run - (ends - runs)[expert])[:, None] * length + torch.arange(length, device=t.device)
    source = ((offsets - counts)[expert][:, None] + place).clamp(0, t.shape[0] - 1)
    is_token = place < counts[expert][:, None]
    rows = torch.where(is_token.view(-1, 1), t.index_select(0, source.view(-1)), 0)
    return rows, expert, ends * length


def _along_tokens(t: Tensor, offsets: Tensor, blockwise: bool) -> tuple[Scaled, Tensor]:
    """The transpose, with scales that span no two experts, and offsets, for the weight gradient."""
    rows, expert, ends = _regrouped(t, offsets, _BLOCK if blockwise else _RUN)
    if blockwise:
        return _along_last(rows.t(), True), ends
    grid = ((_RUN, 0), EACH)
    per_run = kernels.amax(rows, grid)
    largest = per_run.new_zeros(offsets.shape[0], t.shape[1])
    largest = largest.scatter_reduce(0, expert[:, None].expand_as(per_run), per_run, "amax")
    scale = kernels.scale_from_amax(largest, _format(t), "pow2")
    qdata = kernels.quantize(rows, cast_on(_format(t), grid, scale[expert])).qdata
    return _for_tensor_cores(Scaled(qdata.t(), scale.t(), grid_for(2, False))), ends


class _Grouped(torch.autograd.Function):
    jvp = staticmethod(checks.refuse_forward_mode)

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        offsets: Tensor,
        blockwise: bool,
        fast_accum: bool,
        keep_input: bool,
    ) -> Tensor:
        operands = _along_last(x, blockwise), _along_last(weights, blockwise)
        out, ctx.blockwise = grouped_matmul(*operands, offsets, x.dtype, fast_accum), blockwise
        kept = _along_tokens(x, offsets, blockwise)[0][:2] if keep_input and x.shape[0] > 0 else ()
        ctx.save_for_backward(weights, offsets, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        checks.refuse_double_backward()
        weights, offsets, *kept = ctx.saved_tensors
        grad_x = grad_weights = None
        blockwise = ctx.blockwise
        with compat.no_autocast(grad.device):
            if ctx.needs_input_grad[0]:
                operands = _along_last(grad, blockwise), _along_last(weights.mT, blockwise)
                grad_x = grouped_matmul(*operands, offsets, grad.dtype)
            if kept:
                left, ends = _along_tokens(grad, offsets, blockwise)
                right = Scaled(kept[0], kept[1], left.grid)
                grad_weights = grouped_matmul(left, right, ends, grad.dtype).to(weights.dtype)
            elif ctx.needs_input_grad[1]:
                grad_weights = torch.zeros_like(weights)
        return grad_x, grad_weights, None, None, None, None


# Dynamo records this op and does not look inside; AOTAutograd then traces through it.
LIBRARY.define(
    "grouped_mm(Tensor x, Tensor weights, Tensor offsets, bool blockwise, bool fast_accum, "
    "str code) -> Tensor"
)
LIBRARY.impl("grouped_mm", lambda *a: _grouped_mm(*a[:5]), "CompositeImplicitAutograd")
