"""Casts on the C extension."""

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.cast import Cast
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS, RULE_IDS
from float8_scalar.kernels.layout import Folded, fold, folded_input
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import UNSUITED, CastSignature


def refusal(signature: CastSignature) -> str | None:
    if signature.gpu is not None or signature.device.type != "cpu":
        return UNSUITED
    if extension.native is None:
        return extension.NOT_BUILT
    if signature.tracer:  # even a call that ends in the reference beats Inductor's float8 code
        return None
    if signature.dtype not in DTYPE_IDS or signature.format not in FORMAT_IDS:
        return "it has no float64"
    if not isinstance(signature.rule, str) and signature.rule != torch.float32:
        return "it takes only float32 scales"
    if 0 in signature.shape or fold(signature.shape, signature.strides, signature.grid) is None:
        return "the tensor is empty, or its blocks need more than three dimensions"
    return None


def _folded(signature: CastSignature, x: Tensor) -> tuple[Tensor, Folded]:
    folded = fold(signature.shape, signature.strides, signature.grid)
    assert folded is not None
    return folded_input(x, folded), folded


def _run(
    kind: int, signature: CastSignature, rule: str, folded: Folded, *source_result_scale: Tensor
) -> None:
    batch, rows, columns = folded[:3]
    extension.native.cast(
        *(kind, *map(Tensor.data_ptr, source_result_scale)),
        *(DTYPE_IDS[signature.dtype], FORMAT_IDS[signature.format], RULE_IDS[rule]),
        *(torch.get_num_threads(), batch.size, batch.stride, rows.stride, *rows[:3], *columns[:3]),
    )


def amax(signature: CastSignature, x: Tensor, grid: Grid) -> Tensor:
    x, folded = _folded(signature, x)
    largest = x.new_empty(folded.scale_shape, dtype=torch.float32)
    _run(extension.AMAX, signature, "fixed", folded, x, largest, largest)
    return folded.restored(largest)


def quantize(signature: CastSignature, x: Tensor, cast: Cast) -> Scaled:
    dtype, grid, scale = cast.dtype, cast.grid, cast.scale
    qdata, (x, folded) = torch.empty_like(x, dtype=dtype), _folded(signature, x)
    if isinstance(scale, Tensor):
        _run(extension.QUANTIZE, signature, "fixed", folded, x, qdata, folded.ordered(scale))
        return Scaled(qdata, scale, grid)
    found = x.new_empty(folded.scale_shape, dtype=torch.float32)
    _run(extension.QUANTIZE, signature, cast.scaling, folded, x, qdata, found)
    return Scaled(qdata, folded.restored(found), grid)


def dequantize(signature: CastSignature, scaled: Scaled, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(scaled.qdata, dtype=dtype)
    qdata, folded = _folded(signature, scaled.qdata)
    scale = folded.ordered(scaled.scale)
    _run(extension.DEQUANTIZE, signature, "fixed", folded, qdata, result, scale)
    return result
