"""Measuring, casting and dequantizing at any rank on Triton, with the tensor folded to a matrix."""

from functools import lru_cache

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, scale_shape
from float8_scalar.cast import Cast, cast_on
from float8_scalar.kernels.cuda import block_casts
from float8_scalar.kernels.cuda.cast_inputs import FUSES_IN_INDUCTOR
from float8_scalar.kernels.cuda.launching import Launcher, triton_kernel, triton_refusal
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS
from float8_scalar.kernels.layout import FoldedMatrix, as_matrix, folded_input
from float8_scalar.kernels.scaled import NO_STATE, Scaled
from float8_scalar.kernels.signatures import CastSignature, OperandSignature


def refusal(signature: CastSignature) -> str | None:
    if refusal := triton_refusal(signature):
        return refusal
    if signature.tracer:
        return FUSES_IN_INDUCTOR
    if signature.dtype not in DTYPE_IDS or signature.format not in FORMAT_IDS:
        return "it has no float64"
    if not isinstance(signature.rule, str) and signature.rule != torch.float32:
        return "it takes only float32 scales"
    if 0 in signature.shape:
        return "the tensor is empty"
    matrix = as_matrix(signature.shape, signature.strides, signature.grid)
    if matrix is None:
        return "its blocks need more than two dimensions"
    nests = block_casts.tiles_for(matrix.shape, [matrix.grid], False)
    return None if nests else block_casts.DO_NOT_NEST


def _matrix(signature: CastSignature) -> FoldedMatrix:
    matrix = as_matrix(signature.shape, signature.strides, signature.grid)
    assert matrix is not None
    return matrix


@lru_cache(maxsize=1024)
def _launcher(signature: CastSignature, dequantizes: bool) -> Launcher:
    shape, _, grid, _ = _matrix(signature)
    tiles = block_casts.tiles_for(shape, [grid], False)
    if not dequantizes:
        plain = {"OP": 0, "ACTIVATION": 0, "INPUT_FORMAT": -1}
        return block_casts.measurer(signature, shape, tiles[-1], [grid], **plain)
    constants = block_casts.block_constants(grid) | {"FORMAT": FORMAT_IDS[signature.format]}
    kernel = triton_kernel("triton_block_casts", "dequantize_blocks")
    return Launcher(kernel, signature, shape, tiles, **constants)


def amax(signature: CastSignature, x: Tensor, _: Grid) -> Tensor:
    shape, stride, grid, folded = _matrix(signature)
    largest = x.new_zeros(scale_shape(shape, grid), dtype=torch.float32)
    _launcher(signature, False)((folded_input(x, folded), stride, 1), shape * 2, ((largest,),))
    return folded.restored(largest)


def quantize(signature: CastSignature, x: Tensor, cast: Cast) -> Scaled:
    shape, stride, grid, folded = _matrix(signature)
    dtype, scale = cast.dtype, cast.scale
    if isinstance(scale, Tensor):
        scale = folded.ordered(scale).view(scale_shape(shape, grid))
    described = cast_on(dtype, grid, cast.scaling)
    as_operand = OperandSignature(
        *signature[:4], described, None, False, False, 0, shape, ((stride, 1),)
    )
    arguments = folded_input(x, folded), cast_on(dtype, grid, scale), None, NO_STATE
    made = block_casts.bind(as_operand, padded=False)(*arguments)[0].rows
    assert made is not None
    found = cast.scale if isinstance(cast.scale, Tensor) else folded.restored(made.scale)
    # In place, as autograd must not take the result for a view.
    return Scaled(made.qdata.as_strided_(x.shape, folded.result_strides), found, cast.grid)


def dequantize(signature: CastSignature, scaled: Scaled, dtype: torch.dtype) -> Tensor:
    shape, stride, _, folded = _matrix(signature)
    out = torch.empty_like(scaled.qdata, dtype=dtype)
    codes = folded_input(scaled.qdata, folded).view(torch.uint8)
    _launcher(signature, True)(codes, stride, shape * 2, out, folded.ordered(scaled.scale))
    return out
