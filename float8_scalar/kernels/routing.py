"""Sends each cast and product to the best back end for its device.

In eager mode the tuned kernels are called directly. Under a tracer, the CPU's become custom ops,
which are several times faster than Inductor's float8 code; a GPU's casts become torch's own ops,
which Inductor fuses with their neighbours, unless blocks lie along a symbolic size or Triton has no
type for the format on that card.
"""

import math
from types import ModuleType

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.kernels import checks, compat, reference, registered
from float8_scalar.kernels.cpu import casts as cpu_casts
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.cpu import products as cpu_products
from float8_scalar.kernels.cuda import cards, operands
from float8_scalar.kernels.cuda import casts as cuda_casts
from float8_scalar.kernels.cuda import products as cuda_products
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.scaled import (
    Encoding,
    Operand,
    Product,
    Scaled,
    data_of,
    same_encoding,
    tensors_of,
)


def _host_casts(*tensors: Tensor) -> ModuleType:
    """The casts to use when Triton's are not."""
    if not tensors[0].is_cpu or extension.native is None:
        return reference
    if compat.is_direct(*tensors):
        return cpu_casts
    return registered if compat.takes_custom_ops(*tensors) else reference


def _card_casts(card: cards.Card, dtype: torch.dtype, *tensors: Tensor) -> ModuleType:
    """The casts to use on a card when Triton's are not."""
    plain = card.names(dtype) or compat.is_direct(*tensors)
    return registered if not plain and compat.takes_custom_ops(*tensors) else reference


def amax(x: Tensor, grid: Grid) -> Tensor:
    """Each block's largest finite magnitude, in the shape and dtype of a scale."""
    checks.check_grid(x, grid)
    card = cards.card_of(x)
    if card and compat.is_direct(x) and (largest := cuda_casts.amax(x, grid, card)) is not None:
        return largest
    return (reference if card else _host_casts(x)).amax(x, grid)


def quantize(x: Tensor, encoding: Encoding) -> Scaled:
    """Cast `x`, of any rank and strides. The bytes are laid out as `torch.empty_like(x)` is."""
    checks.check_encoding(x, encoding)
    tensors, card = tensors_of(x, encoding), cards.card_of(x)
    if card and compat.is_direct(*tensors) and (scaled := cuda_casts.quantize(x, encoding, card)):
        return scaled
    casts = _card_casts(card, encoding.dtype, *tensors) if card else _host_casts(*tensors)
    return casts.quantize(x, encoding)


def dequantize(scaled: Scaled, dtype: torch.dtype) -> Tensor:
    """Decode any grid, offsets included, into the layout of `torch.empty_like(qdata)`."""
    checks.check_scale(*scaled)
    card = cards.card_of(scaled.qdata)
    if card is None:
        return _host_casts(scaled.qdata, scaled.scale).dequantize(scaled, dtype)
    scaled = operands.with_float_scale(scaled)
    direct = compat.is_direct(scaled.qdata, scaled.scale)
    decoded = cuda_casts.dequantize(scaled, dtype, card) if direct else None
    if decoded is not None:
        return decoded
    return _card_casts(card, scaled.qdata.dtype, *scaled[:2]).dequantize(scaled, dtype)


def prepare(
    x: Tensor, along_rows: Encoding | None, along_columns: Encoding | None
) -> tuple[Scaled | None, Scaled | None]:
    """Cast a matrix for a product that sums along its rows, one that sums along its columns,
    or both at once.

    Both results are oriented as `x` is, in the layout that `matmul` is fastest with on this
    device. They may be padded with zeros, at the end of either dimension, and may be one object.
    On a card with MX kernels their scales may be exponent bytes, which only `matmul` and
    `dequantize` read.
    """
    if card := cards.card_of(x):
        encodings = [each for each in (along_rows, along_columns) if each is not None]
        for encoding in encodings:
            checks.check_encoding(x, encoding)
        guards = any(operands.would_guard(x, encoding) for encoding in encodings)
        opaque = guards and not tensors_of(*encodings) and compat.takes_custom_ops(x)
        opaque |= any(
            _card_casts(card, e.dtype, *tensors_of(x, e)) is registered for e in encodings
        )
        cast = registered.padded_casts if opaque else operands.padded_casts
        return operands.prepare(x, along_rows, along_columns, card, cast)
    first = None if along_rows is None else quantize(x, along_rows)
    if along_columns is None:
        return first, None
    return first, first if same_encoding(along_rows, along_columns) else quantize(x, along_columns)


def matmul(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    shape: tuple[int, int] | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`a @ b + bias` as a contiguous matrix of `dtype`, for any sizes, strides, formats and grids.

    Either operand may be a plain matrix. Scales may be zero, negative or expanded. `bias` is a
    vector. `shape` is the result's, given when the operands come from `prepare` and so may be
    padded. `fast_accum` allows the faster, less exact accumulation of some GPU kernels.
    """
    checks.check_product(a, b, bias, shape)
    tensors = tensors_of(a, b, bias)
    card, direct = cards.card_of(tensors[0]), compat.is_direct(*tensors)
    if card is None and shape is not None:
        a, b = unpadded(a, b, shape)
    if card is None and direct and tensors[0].is_cpu:
        return cpu_products.matmul(a, b, dtype, bias)
    shape = shape or (data_of(a).shape[0], data_of(b).shape[1])
    product = Product(a, b, dtype, bias, shape, fast_accum)
    if card and direct:
        return cuda_products.matmul(product, card)
    if card and (out := cuda_products.as_torch_ops(product, card)) is not None:
        return out
    tuned = card is not None or (tensors[0].is_cpu and extension.native is not None)
    float8 = isinstance(a, Scaled) or isinstance(b, Scaled)
    if tuned and float8 and compat.takes_custom_ops(*tensors):
        return registered.matmul(product)
    a, b = operands.with_float_scale(a), operands.with_float_scale(b)
    return reference.matmul(*unpadded(a, b, shape), dtype, bias)


def linear(x: Tensor, weight: Scaled, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.t() + bias` for an `x` of any rank. On the CPU it costs less per call than
    `matmul`, which matters when decoding one token at a time."""
    qdata, scale, _ = weight
    if (
        x.is_cpu
        and qdata.is_cpu
        and scale.is_cpu
        and compat.is_direct(x, qdata, scale)
        and (bias is None or (bias.is_cpu and compat.is_direct(bias)))
        and (out := cpu_products.fused_linear(x, weight, x.dtype, bias)) is not None
    ):
        return out
    *leading, depth = x.shape
    out = matmul(x.reshape(math.prod(leading), depth), weight.t(), x.dtype, bias)
    return out.view(*leading, qdata.shape[0])
