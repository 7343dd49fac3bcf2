"""A grouped product as one product for each group. It reads the offsets on the host."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.kernels import reference
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.product import matmul
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import GroupedSignature

BLOCK = 128
BAD_OFFSETS = "offsets must be each expert's end: a running total of tokens, at most the rows of x"


def result_shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    return (a.shape[0], b.shape[1]) if b.ndim == 3 else (ends.shape[0], a.shape[0], b.shape[0])


def _operands(blockwise: bool, group: int, span: slice, *tensors: Tensor) -> list[Scaled]:
    """One group's two matrices."""
    a, a_scale, b, b_scale = tensors
    strips, tiles = (EACH, (BLOCK, 0)), ((BLOCK, 0), (BLOCK, 0))
    if blockwise and b.ndim == 3:
        return [Scaled(a[span], a_scale[span], strips), Scaled(b[group], b_scale[group], tiles)]
    if blockwise:
        blocks = slice(span.start // BLOCK, span.stop // BLOCK)
        return [Scaled(q[:, span], s[:, blocks], strips) for q, s in ((a, a_scale), (b, b_scale))]
    if b.ndim == 3:
        pairs = (a[span], a_scale[span]), (b[group], b_scale[group])
    else:
        pairs = (a[:, span], a_scale[group]), (b[:, span], b_scale[group])
    return [Scaled(qdata, scale[:, None], (EACH, WHOLE)) for qdata, scale in pairs]


def _run(multiply: Callable[..., Tensor], signature: GroupedSignature, *tensors: Tensor) -> Tensor:
    (a, a_scale, b, b_scale, ends), dtype = tensors, signature.dtype
    if gpus.is_capturing(a.device):
        raise RuntimeError(
            "grouped_mm can be captured in a CUDA graph only rowwise in bfloat16 on SM 9.0, after "
            "one uncaptured step; otherwise it reads the offsets on the host, so call it outside"
        )
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > a.shape[0 if b.ndim == 3 else 1]:
        raise ValueError(f"{BAD_OFFSETS}, {a.shape[0]}; got {bounds[1:]}")
    out = a.new_zeros(result_shape(a, b, ends), dtype=dtype)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        if span.start < span.stop:
            left, right = _operands(signature.blockwise, group, span, a, a_scale, b, b_scale)
            out[group if b.ndim == 2 else span] = multiply(left, right.t(), dtype)
    return out


run, run_reference = partial(_run, matmul), partial(_run, reference.matmul)
