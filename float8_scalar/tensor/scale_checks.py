"""Checking the bytes, scale and block that a user hands over."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, Grid, block_of, grid_of, scale_shape
from float8_scalar.formats import scale_dtype


def checked_scale(
    scale: Tensor | float | None, like: Tensor, dtype: torch.dtype, block: object
) -> tuple[Tensor, Grid]:
    """A private copy of `scale` in its stored form, for data shaped `like`, and its grid."""
    grid = grid_of(block, like.ndim)
    wide = scale_dtype(dtype)
    if isinstance(scale, (float, int, torch.SymFloat)) and not isinstance(scale, bool):
        scale = torch.full((), scale, dtype=wide, device=like.device)
    if not isinstance(scale, Tensor) or not scale.is_floating_point():
        given = f"a {scale.dtype} tensor" if isinstance(scale, Tensor) else repr(scale)
        raise TypeError(f"scale is {given}; accepted are a float and a floating-point tensor")
    if block is None and scale.numel() != 1:
        grid = _grid_from_shapes(scale.shape, like.shape)
    expected = scale_shape(like.shape, grid)
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(expected)
    elif _squeezed(scale.shape) == _squeezed(expected) and scale.ndim < max(like.ndim, 2):
        scale = scale.reshape(expected)
    elif tuple(scale.shape) != expected:
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}; data of shape {tuple(like.shape)} with block "
            f"{block_of(grid)} needs {expected}, or one element"
        )
    # A copy from the host need not be waited for; one to the host must be.
    return scale.to(
        like.device,
        wide,
        non_blocking=scale.is_cpu and not scale.is_pinned() if like.is_cuda else False,
        copy=True,
        memory_format=torch.contiguous_format,
    ), grid


def check_usable(scale: object) -> None:
    if isinstance(scale, (int, float)) and not (0 < abs(scale) < math.inf):
        raise ValueError(f"scale is {scale!r}; accepted is a finite number other than 0")


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _grid_from_shapes(scale: Sequence[int], data: Sequence[int]) -> Grid:
    if len(scale) != len(data) or any(s != 1 and s != d for s, d in zip(scale, data, strict=True)):
        raise ValueError(
            f"scale has shape {tuple(scale)} and the data {tuple(data)}, which does not say what "
            "each scale covers; pass block, such as (1, None) per row, (None, 1) per column or "
            "(128, 128). Accepted without it: one element, or the data's shape with some sizes 1"
        )
    return tuple(EACH if s == d else WHOLE for s, d in zip(scale, data, strict=True))
