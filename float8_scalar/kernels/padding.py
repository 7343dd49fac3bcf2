"""Padding matrices with zeros to the sizes that GPU kernels need, and trimming them again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import scale_shape
from float8_scalar.kernels.compat import is_known
from float8_scalar.kernels.scaled import Operand, Scaled, data_of
from float8_scalar.kernels.scales import with_float_scale


def round_up(size: int, multiple: int) -> int:
    return size if is_known(size % multiple == 0) else (size + multiple - 1) // multiple * multiple


def padded_shape(shape: Sequence[int]) -> tuple[int, int]:
    return round_up(shape[0], 16), round_up(shape[1], 16)


def _has_shape(x: Tensor, shape: Sequence[int]) -> bool:
    return all(is_known(old == new) for old, new in zip(x.shape, shape, strict=True))


def pad(x: Tensor, shape: Sequence[int], value: int = 0) -> Tensor:
    """`x` extended to `shape`. A symbolic size is always padded, because asking costs a guard."""
    if _has_shape(x, shape):
        return x
    amounts = [n for old, new in zip(x.shape, shape, strict=True) for n in (new - old, 0)][::-1]
    if x.element_size() == 1:  # float8 has no padding kernel
        return torch.constant_pad_nd(x.view(torch.uint8), amounts, value).view(x.dtype)
    return torch.constant_pad_nd(x, amounts, value)


def pad_scaled(scaled: Scaled, shape: Sequence[int]) -> Scaled:
    qdata, scale, grid = scaled
    return Scaled(pad(qdata, shape), pad(scale, scale_shape(shape, grid), 1), grid)


def trim(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if _has_shape(x, shape) else x.narrow(0, 0, shape[0]).narrow(1, 0, shape[1])


def trim_operand(operand: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(operand, Tensor):
        return trim(operand, shape)
    qdata, scale, grid = operand
    return Scaled(trim(qdata, shape), trim(scale, scale_shape(shape, grid)), grid)


def _common_k(a: Operand, b: Operand) -> int:
    """The summed size of `a @ b`, when one of the two may have been padded by `prepare`."""
    left, right = data_of(a).shape[1], data_of(b).shape[0]
    if is_known(left == right):
        return left
    if isinstance(a, Scaled) and left == round_up(right, 16):
        return right
    if left == right or (isinstance(b, Scaled) and right == round_up(left, 16)):
        return left
    raise RuntimeError(f"matrices with {left} columns and {right} rows cannot be multiplied")


def at_common_k(a: Operand, b: Operand) -> tuple[Any, Any]:
    k = _common_k(a, b)
    return trim_operand(a, (data_of(a).shape[0], k)), trim_operand(b, (k, data_of(b).shape[1]))


def unpadded(a: Operand, b: Operand, shape: tuple[int, int] | None) -> tuple[Operand, Operand]:
    """Operands with float scales, whose product has exactly `shape`."""
    a, b = with_float_scale(a), with_float_scale(b)
    if shape is None:
        return a, b
    k = _common_k(a, b)
    return trim_operand(a, (shape[0], k)), trim_operand(b, (k, shape[1]))
