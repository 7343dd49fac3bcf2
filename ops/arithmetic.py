"""Arithmetic that needs no new rounding: changes of scale, and of sign."""

import math
from typing import Any

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.compat import OpOverload, require
from float8_scalar.formats import FORMATS, HIGH_PRECISION, scale_dtype
from float8_scalar.kernels.scales import spread
from float8_scalar.ops.common import aten, like, raw
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad, scaled
from float8_scalar.tensor.dispatch import rule
from float8_scalar.tensor.overflow import is_on_host

SIGN, MAGNITUDE = 0x80, 0x7F
_LARGE = 0x70  # the code of a finite number above 1, in every format


def block_factor(
    t: Tensor | complex, factor: Tensor | complex
) -> tuple[object, torch.dtype] | None:
    """`factor`, ready to multiply the scale of `t`, and the dtype of the product.

    None unless the factor is real and constant over each block.
    """
    if not isinstance(t, Float8Tensor) or isinstance(factor, complex):
        return None
    if not isinstance(factor, Tensor):
        return factor, t.dtype
    if factor.ndim > t.ndim or factor.is_complex() or factor.layout != torch.strided:
        return None
    if factor.device != t.device and not (factor.is_cpu and factor.ndim == 0):
        return None
    dtype = t.dtype
    if factor.is_floating_point() and (factor.ndim or not t.ndim):
        if factor.dtype not in HIGH_PRECISION:
            return None
        dtype = torch.promote_types(dtype, factor.dtype)
    for dim in range(-factor.ndim, 0):
        if factor.shape[dim] != 1:
            if factor.shape[dim] != t.shape[dim] or t.shape[dim] == 0:
                return None
            if factor.stride(dim) == 0:
                factor = factor.narrow(dim, 0, 1)
            elif t._grid is None or t._grid[dim][0] != 1:
                return None
    if isinstance(factor, Float8Tensor):
        factor = dequantize_no_grad(factor)
    factor = factor.to(scale_dtype(dtype))
    return (factor.reshape(()) if t._grid is None else factor), dtype


def rescaled(op: OpOverload, scale: Tensor, factor: Any) -> Tensor | None:
    """`op(scale, factor)`, or None if that overflows, which would spoil a block's small values.

    Where the scale cannot be read, in a graph or on a GPU, an overflow is an error.
    """
    result = op(scale, factor)
    if type(factor) in (int, float) and (abs(factor) <= 1) == (op is aten.mul.Tensor):
        return result
    if is_on_host(result) and result.abs().sum() < math.inf:
        return result
    # The scale of `t * inf` or `t / 0` is infinite too, and gives the right values.
    overflows = (result.isinf() & op(scale * 0, factor).isfinite()).any()
    if is_on_host(result):
        return None if overflows else result
    require(~overflows, "a factor overflows the scale of a Float8Tensor; call dequantize() first")
    return result


def _rescale(op: OpOverload, t: Any, other: Tensor | complex) -> Tensor:
    found = block_factor(t, other)
    if found is None:
        return NotImplemented
    factor, dtype = found
    scale = rescaled(op, t.scale.to(scale_dtype(dtype)), factor)
    if scale is None:
        return NotImplemented
    # The bytes are copied, or a later write to `t` would change the result too.
    return like(t, t.qdata.clone(), scale, t._grid, dtype, pow2=False)


@rule(aten.mul.Tensor, aten.mul.Scalar, result="float8")
def mul(op: OpOverload, a: Tensor | complex, b: Tensor | complex) -> Tensor:
    result = _rescale(aten.mul.Tensor, a, b)
    return _rescale(aten.mul.Tensor, b, a) if result is NotImplemented else result


@rule(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, result="float8")
def div(
    op: OpOverload, a: Tensor | complex, b: Tensor | complex, rounding_mode: str | None = None
) -> Tensor:
    return _rescale(aten.div.Tensor, a, b) if rounding_mode is None else NotImplemented


def _with_sign(t: Float8Tensor, changed: Tensor) -> Tensor:
    if FORMATS[t.qdata.dtype].unsigned_zero:  # there the sign bit alone tells 0 from NaN
        return torch.where(raw(t) & MAGNITUDE == 0, raw(t), changed)
    return changed


@rule(aten.neg.default, result="float8")
def neg(op: OpOverload, t: Float8Tensor) -> Tensor:
    return like(t, _with_sign(t, raw(t) ^ SIGN), t.scale, t._grid)


@rule(aten.abs.default, result="float8")
def abs_(op: OpOverload, t: Float8Tensor) -> Tensor:
    return like(t, _with_sign(t, raw(t) & MAGNITUDE), t.scale.abs(), t._grid)


@rule(aten.relu.default, result="float8")
def relu(op: OpOverload, t: Float8Tensor) -> Tensor:
    """The sign is that of the value: a scale may be negative, and NaN has none."""
    values = kernels.dequantize(scaled(t), scale_dtype(t.dtype))
    codes, scale = torch.where(values < 0, 0, raw(t)), t.scale
    if not (is_on_host(scale) and scale.abs().sum() < math.inf):
        # An infinite scale has no code for 0. The largest finite one has, and also overflows.
        nan_code = torch.full_like(codes, FORMATS[t.qdata.dtype].nan_code)
        under_largest = torch.where(values > 0, _LARGE, torch.where(values < 0, 0, nan_code))
        codes = torch.where(spread(scale.isinf(), t.shape, t._grid), under_largest, codes)
        scale = torch.where(scale.isinf(), torch.finfo(scale.dtype).max, scale)
    return like(t, codes, scale, t._grid)
