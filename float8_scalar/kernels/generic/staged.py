"""Operand casts in stages: compute the matrix, find its scale, cast it, and lay the bytes out."""

import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import scale_shape
from float8_scalar.cast import Cast, cast_on
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import reference
from float8_scalar.kernels.computed import Matrix, evaluate
from float8_scalar.kernels.padding import pad, padded_shape
from float8_scalar.kernels.scaled import CastState, Prepared, Scaled
from float8_scalar.kernels.signatures import UNSUITED, OperandSignature
from float8_scalar.kernels.works import casts


def refusal(signature: OperandSignature) -> str | None:
    """On a GPU, a tracer would record the reference's ops for each stage anyway."""
    return UNSUITED if signature.gpu is not None and signature.tracer else None


def run(
    prepare: Callable[..., Prepared],
    signature: OperandSignature,
    x: Matrix,
    rows: Cast | None,
    columns: Cast | None,
    *states: CastState,
) -> list[Prepared]:
    """Each stage takes the best kernel for it. `prepare` is this work's own entry."""
    if isinstance(x, Tensor):
        return [_cast(casts, signature, x, rows, columns, states[0])]
    matrices = zip(evaluate(x, x.dtype), states, strict=True)
    return [prepare(matrix, rows, columns, state) for matrix, state in matrices]


def run_reference(
    signature: OperandSignature,
    x: Matrix,
    rows: Cast | None,
    columns: Cast | None,
    *states: CastState,
) -> list[Prepared]:
    """For a GPU, an activation stays in float32, as it does in its registers."""
    dtype = x.dtype if signature.gpu is None else scale_dtype(x.dtype)
    matrices = [x] if isinstance(x, Tensor) else evaluate(x, dtype)
    pairs = zip(matrices, states, strict=True)
    return [_cast(reference, signature, matrix, rows, columns, state) for matrix, state in pairs]


def amax_or_inf(x: Tensor, finite_amax: Tensor) -> Tensor:
    """What a delayed cast records: the largest magnitude, or inf if any value is not finite."""
    if compat.is_zero(x.numel()):
        return finite_amax.clone()
    return torch.where(torch.stack(torch.aminmax(x)).isfinite().all(), finite_amax, math.inf)


def _cast(
    stages: ModuleType,
    signature: OperandSignature,
    x: Tensor,
    along_rows: Cast | None,
    along_columns: Cast | None,
    state: CastState,
) -> Prepared:
    present = stages.amax(x, None) if signature.is_delayed else None
    padded = x if signature.gpu is None else pad(x, padded_shape(x.shape))

    def rounded(cast: Cast) -> Scaled:
        dtype, grid, scale = cast.dtype, cast.grid, cast.scale
        if isinstance(scale, Tensor) and padded is not x:
            cast = cast_on(dtype, grid, pad(scale, scale_shape(padded.shape, grid), 1))
        elif present is not None and isinstance(scale, str) and scale == "delayed":
            scale = reference.delayed_scale(state.past, present, state.margin, dtype)
            cast = cast_on(dtype, grid, scale)
        return stages.quantize(padded, cast)

    rows = None if along_rows is None else rounded(along_rows)
    columns = rows if signature.same else None if along_columns is None else rounded(along_columns)
    if signature.gpu is not None:  # its products need the summed dimension adjacent
        rows = rows and rows._replace(qdata=rows.qdata.contiguous())
        columns = columns and columns._replace(qdata=columns.qdata.t().contiguous().t())
    return Prepared(rows, columns, None if present is None else amax_or_inf(x, present))
