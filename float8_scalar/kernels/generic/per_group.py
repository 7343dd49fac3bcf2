"""A grouped product as one product for each group. It reads the offsets on the host."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from float8_scalar.blocks import WHOLE, count, replace
from float8_scalar.kernels import reference
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.scaled import Operand, Scaled, data_of
from float8_scalar.kernels.signatures import GroupedSignature
from float8_scalar.kernels.works.product import matmul

BAD_OFFSETS = "offsets must be each expert's end: a running total of tokens, at most the rows of x"


def result_shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    return (a.shape[0], b.shape[1]) if b.ndim == 3 else (ends.shape[0], a.shape[0], b.shape[0])


def _sliced(x: Operand, dim: int, span: slice) -> Operand:
    if isinstance(x, Tensor):
        return x.narrow(dim, span.start, span.stop - span.start)
    qdata, scale, grid = x
    qdata = qdata.narrow(dim, span.start, span.stop - span.start)
    if grid is None or grid[dim] == WHOLE:
        return Scaled(qdata, scale, grid)
    first, offset = divmod(span.start + grid[dim][1], grid[dim][0])
    axis = grid[dim][0], offset
    scale = scale.narrow(dim, first, count(qdata.shape[dim], axis))
    return Scaled(qdata, scale, replace(grid, dim, axis))


def _operands(group: int, span: slice, a: Operand, b: Operand) -> list[Operand]:
    """One group's two matrices."""
    if data_of(b).ndim == 2:
        return [_sliced(_with_own_scales(x, group), 1, span) for x in (a, b)]
    b = _sliced(b, 0, slice(group, group + 1))
    if isinstance(b, Scaled):
        b = Scaled(b.qdata[0], b.scale[0] if b.grid else b.scale, b.grid and b.grid[1:])
    return [_sliced(a, 0, span), b if isinstance(b, Scaled) else b[0]]


def _with_own_scales(x: Operand, group: int) -> Operand:
    is_per_group = isinstance(x, Scaled) and x.grid is not None and x.grid[1] == WHOLE
    return x._replace(scale=x.scale[:, group, None]) if is_per_group else x  # type: ignore[union-attr]


def _run(
    multiply: Callable[..., Tensor],
    signature: GroupedSignature,
    a: Operand,
    b: Operand,
    ends: Tensor,
) -> Tensor:
    if gpus.is_capturing(signature.device):
        raise RuntimeError(
            "grouped_mm can be captured in a CUDA graph only with Triton on SM 8.0 or later, after "
            "one uncaptured step; otherwise it reads the offsets on the host, so call it outside"
        )
    bounds, tokens = [0, *ends.tolist()], signature.a.shape[signature.sums_tokens]
    if bounds != sorted(bounds) or bounds[-1] > tokens:
        raise ValueError(f"{BAD_OFFSETS}, {tokens}; got {bounds[1:]}")
    out = ends.new_zeros(result_shape(data_of(a), data_of(b), ends), dtype=signature.dtype)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        if span.start < span.stop:
            left, right = _operands(group, span, a, b)
            out[group if signature.sums_tokens else span] = multiply(left, right.t(), out.dtype)
    return out


run, run_reference = partial(_run, matmul), partial(_run, reference.matmul)
