"""Casts on the C extension. What it does not cover, such as float64, goes to the reference."""

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.kernels import reference
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS, RULE_GIVEN, RULE_IDS
from float8_scalar.kernels.layout import Folded, fold
from float8_scalar.kernels.scaled import Encoding, Scaled


def _covers(x: Tensor, dtype: torch.dtype, scale: Tensor | str) -> bool:
    return (
        extension.native is not None
        and dtype in DTYPE_IDS
        and (isinstance(scale, str) or scale.dtype == torch.float32)
        and x.numel() > 0
    )


def _run(
    kind: int,
    source: Tensor,
    result: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    float8: torch.dtype,
    rule: int,
    folded: Folded,
) -> None:
    batch, rows, columns = folded[:3]
    extension.native.cast(
        *(kind, source.data_ptr(), result.data_ptr(), scale.data_ptr()),
        *(DTYPE_IDS[dtype], FORMAT_IDS[float8], rule, torch.get_num_threads()),
        *(batch.size, batch.stride, rows.stride, *rows[:3], *columns[:3]),
    )


def amax(x: Tensor, grid: Grid) -> Tensor:
    if _covers(x, x.dtype, "amax"):
        x, folded = fold(x, x, grid)
        if folded is not None:
            largest = x.new_empty(folded.scale_shape, dtype=torch.float32)
            unused = torch.float8_e4m3fn
            _run(extension.AMAX, x, largest, largest, x.dtype, unused, RULE_GIVEN, folded)
            return largest if folded.order is None else folded.restored(largest)
    return reference.amax(x, grid)


def quantize(x: Tensor, encoding: Encoding) -> Scaled:
    dtype, grid, scale = encoding
    if not _covers(x, x.dtype, scale):
        return reference.quantize(x, encoding)
    qdata = torch.empty_like(x, dtype=dtype)
    x, folded = fold(x, qdata, grid)
    if folded is None:
        return reference.quantize(x, encoding)
    if isinstance(scale, Tensor):
        ordered = folded.ordered(scale)
        _run(extension.QUANTIZE, x, qdata, ordered, x.dtype, dtype, RULE_GIVEN, folded)
        return Scaled(qdata, scale, grid)
    found = x.new_empty(folded.scale_shape, dtype=torch.float32)
    _run(extension.QUANTIZE, x, qdata, found, x.dtype, dtype, RULE_IDS[scale], folded)
    return Scaled(qdata, found if folded.order is None else folded.restored(found), grid)


def dequantize(scaled: Scaled, dtype: torch.dtype) -> Tensor:
    qdata, scale, grid = scaled
    if not _covers(qdata, dtype, scale) or qdata.dtype not in FORMAT_IDS:
        return reference.dequantize(scaled, dtype)
    result = torch.empty_like(qdata, dtype=dtype)
    qdata, folded = fold(qdata, result, grid)
    if folded is None:
        return reference.dequantize(scaled, dtype)
    ordered = folded.ordered(scale)
    _run(extension.DEQUANTIZE, qdata, result, ordered, dtype, qdata.dtype, RULE_GIVEN, folded)
    return result
