"""Casting a matrix into the padded layouts that a GPU's products read."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor

from float8_scalar.kernels import compat
from float8_scalar.kernels.cuda import casts, paths
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.padding import round_up
from float8_scalar.kernels.scaled import Encoding, Operand, Scaled, same_encoding, tensors_of
from float8_scalar.kernels.scales import from_exponents, to_exponents

T = TypeVar("T", bound=Operand)


def with_exponent_scale(scaled: Scaled) -> Scaled:
    """Stores scales that are powers of two as their exponent bytes.

    The MX kernel can take no other scale, and the dtype shows that these qualify without a sync.
    """
    return scaled._replace(scale=to_exponents(scaled.scale))


def with_float_scale(operand: T) -> T:
    if isinstance(operand, Scaled) and operand.scale.dtype == torch.uint8:
        return cast(T, operand._replace(scale=from_exponents(operand.scale)))
    return operand


def _plain_casts(
    x: Tensor, shape: tuple[int, int], encodings: list[Encoding], column_major: tuple[bool, ...]
) -> list[Scaled]:
    """Torch's own ops, which Inductor fuses with their neighbours."""
    first = casts.padded_cast(x, shape, encodings[0])
    same = same_encoding(encodings[0], encodings[-1])
    made = [first, first if same else casts.padded_cast(x, shape, encodings[-1])]
    return [
        Scaled(q.t().contiguous().t() if flag else q.contiguous(), scale, grid)
        for (q, scale, grid), flag in zip(made, column_major, strict=False)
    ]


def padded_shape(x: Tensor) -> tuple[int, int]:
    return round_up(x.shape[0], 16), round_up(x.shape[1], 16)


def padded_casts(
    x: Tensor, encodings: list[Encoding], column_major: tuple[bool, ...], card: Card
) -> list[Scaled]:
    shape, made = padded_shape(x), None
    if compat.is_direct(x, *tensors_of(*encodings)):
        made = casts.cast_matrix(x, shape, encodings, column_major, card)
    return made or _plain_casts(x, shape, encodings, column_major)


def would_guard(x: Tensor, encoding: Encoding) -> bool:
    """Whether plain ops would recompile as a symbolic size passes the ends of blocks."""
    if encoding.grid is None:
        return False
    axes = zip(x.shape, encoding.grid, strict=True)
    return any(block not in (None, 1) and not isinstance(size, int) for size, (block, _) in axes)


def prepare(
    x: Tensor,
    along_rows: Encoding | None,
    along_columns: Encoding | None,
    card: Card,
    make: Callable[..., list[Scaled]],
) -> tuple[Scaled | None, Scaled | None]:
    """Each cast is adjacent along its sum, and both sizes are multiples of 16."""
    wanted = {flag: e for flag, e in ((False, along_rows), (True, along_columns)) if e is not None}
    if not wanted:
        return None, None
    made = make(x, list(wanted.values()), tuple(wanted), card)
    results = dict(zip(wanted, made, strict=True))
    for flag, (dtype, grid, scale) in wanted.items():
        summed_last = Encoding(dtype, grid[::-1] if flag and grid else grid, scale)
        if paths.is_mx(summed_last, card) and x.dtype != torch.float64:
            results[flag] = with_exponent_scale(results[flag])
    return results.get(False), results.get(True)
