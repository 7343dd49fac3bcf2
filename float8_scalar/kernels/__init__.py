"""Casts and products on plain tensors, each sent to the best back end for its device.

Nothing here is differentiable or syncs with the host, and all of it traces: with fake, meta and
functional tensors and with symbolic sizes. Callers switch autocast off around products.
"""

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.kernels import reference
from float8_scalar.kernels.reference import scale_from_amax
from float8_scalar.kernels.scaled import SCALE_RULES, Encoding, Operand, Scaled

__all__ = [
    "SCALE_RULES",
    "Encoding",
    "Operand",
    "Scaled",
    "amax",
    "dequantize",
    "matmul",
    "prepare",
    "quantize",
    "scale_from_amax",
]


def amax(x: Tensor, grid: Grid) -> Tensor:
    """Each block's largest finite magnitude, in the shape and dtype of a scale."""
    return reference.amax(x, grid)


def quantize(x: Tensor, encoding: Encoding) -> Scaled:
    """Cast `x`, of any rank and strides. The bytes are laid out as `torch.empty_like(x)` is."""
    return reference.quantize(x, encoding)


def dequantize(scaled: Scaled, dtype: torch.dtype) -> Tensor:
    """Decode any grid, offsets included, into the layout of `torch.empty_like(qdata)`."""
    return reference.dequantize(scaled, dtype)


def prepare(
    x: Tensor, along_rows: Encoding | None, along_columns: Encoding | None
) -> tuple[Scaled | None, Scaled | None]:
    """Cast a matrix for a product that sums along its rows, one that sums along its columns,
    or both at once.

    Both results are oriented as `x` is, in the layout that `matmul` is fastest with on this
    device. They may be padded with zeros, at the end of either dimension, and may be one object.
    """
    first = None if along_rows is None else quantize(x, along_rows)
    if along_columns is None:
        return first, None
    same = along_rows is not None and all(
        a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b)
        for a, b in zip(along_rows, along_columns, strict=True)
    )
    return first, first if same else quantize(x, along_columns)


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
    return reference.matmul(a, b, dtype, bias)
