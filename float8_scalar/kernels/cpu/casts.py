"""Casts on the C extension."""

from functools import lru_cache

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.cast import Cast
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS, RULE_IDS
from float8_scalar.kernels.layout import Folded, fold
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


@lru_cache(maxsize=1024)
def _plan(signature: CastSignature) -> tuple[Folded, tuple[int, ...], tuple[int, ...]]:
    """The folded tensor, and the extension's arguments before and after the number of threads."""
    folded = fold(signature.shape, signature.strides, signature.grid)
    assert folded is not None
    rule = signature.rule if isinstance(signature.rule, str) else "fixed"
    batch, rows, columns = folded[:3]
    ids = DTYPE_IDS[signature.dtype], FORMAT_IDS[signature.format], RULE_IDS[rule]
    return folded, ids, (batch.size, batch.stride, rows.stride, *rows[:3], *columns[:3])


def _run(
    kind: int, signature: CastSignature, x: Tensor, result: Tensor | None, given: Tensor | None
) -> Tensor:
    """Returns the scale that is `given`, or else the scales or maxima that it finds."""
    folded, ids, sizes = _plan(signature)
    if given is None:
        scale = x.new_empty(folded.scale_shape, dtype=torch.float32)
    else:
        scale = given.contiguous() if folded.order is None else folded.ordered(given)
    x = torch.empty_like(x).copy_(x) if folded.needs_copy else x
    addresses = x.data_ptr(), (scale if result is None else result).data_ptr(), scale.data_ptr()
    extension.native.cast(kind, *addresses, *ids, torch.get_num_threads(), *sizes)
    return given if given is not None else scale if folded.order is None else folded.restored(scale)


def amax(signature: CastSignature, x: Tensor, grid: Grid) -> Tensor:
    return _run(extension.AMAX, signature._replace(rule="fixed"), x, None, None)


def quantize(signature: CastSignature, x: Tensor, cast: Cast) -> Scaled:
    qdata = torch.empty_like(x, dtype=cast.dtype)
    given = cast.scale if isinstance(cast.scale, Tensor) else None
    return Scaled(qdata, _run(extension.QUANTIZE, signature, x, qdata, given), cast.grid)


def dequantize(signature: CastSignature, scaled: Scaled, dtype: torch.dtype) -> Tensor:
    result = torch.empty_like(scaled.qdata, dtype=dtype)
    _run(extension.DEQUANTIZE, signature, scaled.qdata, result, scaled.scale)
    return result
