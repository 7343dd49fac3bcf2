"""Operand casts in stages: compute the matrix, find its scale, cast it, and lay the bytes out."""

import math
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import scale_shape
from float8_scalar.cast import Cast, cast_on
from float8_scalar.kernels import reference
from float8_scalar.kernels.computed import Matrix, evaluate
from float8_scalar.kernels.padding import pad, padded_shape
from float8_scalar.kernels.scaled import CastState, Prepared, Scaled
from float8_scalar.kernels.signatures import UNSUITED, OperandSignature
from float8_scalar.kernels.works import casts


def refusal(signature: OperandSignature) -> str | None:
    """On a GPU, a tracer would record the reference's ops for each stage anyway."""
    return UNSUITED if signature.gpu is not None and signature.tracer else None


def run(signature: OperandSignature, x: Matrix, *arguments: Any) -> Prepared:
    """Each stage takes the best kernel for it."""
    if signature.gpu is None or isinstance(x, Tensor):
        return _cast(casts, signature, evaluate(x), *arguments)
    from float8_scalar.kernels.selection import run
    from float8_scalar.kernels.works.operands import OPERAND_CAST, fields_of

    x = evaluate(x)
    return run(OPERAND_CAST, fields_of(x, *arguments), x, *arguments)


def run_reference(signature: OperandSignature, x: Matrix, *arguments: Any) -> Prepared:
    return _cast(reference, signature, evaluate(x), *arguments)


def amax_or_inf(x: Tensor, finite_amax: Tensor) -> Tensor:
    """What a delayed cast records: the largest magnitude, or inf if any value is not finite."""
    if compat.is_zero(x.numel()):
        return finite_amax.clone()
    return torch.where(torch.stack(torch.aminmax(x)).isfinite().all(), finite_amax, math.inf)


def _cast(
    stages: Any,
    signature: OperandSignature,
    x: Tensor,
    along_rows: Cast | None,
    along_columns: Cast | None,
    state: CastState,
) -> Prepared:
    is_delayed = any(cast.scaling == "delayed" for cast in signature.casts)
    present = stages.amax(x, None) if is_delayed else None
    padded = x if signature.gpu is None else pad(x, padded_shape(x.shape))

    def rounded(cast: Cast) -> Scaled:
        dtype, grid, scale = cast.dtype, cast.grid, cast.scale
        if isinstance(scale, Tensor):
            scale = pad(scale, scale_shape(padded.shape, grid), 1)
        elif present is not None and scale == "delayed":
            scale = reference.delayed_scale(state.past, present, state.margin, dtype)
        return stages.quantize(padded, cast_on(dtype, grid, scale))

    rows: Any = along_rows and rounded(along_rows)
    columns: Any = rows if signature.same else along_columns and rounded(along_columns)
    if signature.gpu is not None:  # its products need the summed dimension adjacent
        rows = rows and rows._replace(qdata=rows.qdata.contiguous())
        columns = columns and columns._replace(qdata=columns.qdata.t().contiguous().t())
    return Prepared(rows, columns, None if present is None else amax_or_inf(x, present))
