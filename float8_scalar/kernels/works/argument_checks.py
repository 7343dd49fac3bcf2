"""What is checked before a kernel is given an address."""

from typing import Protocol

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, scale_shape
from float8_scalar.cast import DYNAMIC_RULES, SCALE_RULES, Cast
from float8_scalar.formats import format_of
from float8_scalar.kernels.scaled import Operand, Scaled, data_of


class Shaped(Protocol):
    """A tensor, or a matrix that is yet to be computed."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def device(self) -> torch.device: ...


def check_grid(data: Shaped, grid: Grid) -> None:
    if grid is not None and len(grid) != len(data.shape):
        raise ValueError(f"grid {grid} needs one axis for each dimension of {tuple(data.shape)}")


def check_scale(data: Shaped, scale: Tensor, grid: Grid) -> None:
    check_grid(data, grid)
    if scale.shape != (expected := scale_shape(data.shape, grid)):
        raise ValueError(
            f"the scale has shape {tuple(scale.shape)}, but data of shape {tuple(data.shape)} "
            f"on the grid {grid} needs {expected}"
        )
    if scale.device != data.device:
        raise ValueError(f"the scale is on {scale.device}; move it to the data's {data.device}")


def check_cast(x: Shaped, cast: Cast) -> None:
    dtype, grid, scale = cast.dtype, cast.grid, cast.scale
    format_of(dtype)
    if isinstance(scale, Tensor):
        check_scale(x, scale, grid)
    elif scale in DYNAMIC_RULES:
        check_grid(x, grid)
    else:
        raise ValueError(f"the scale rule is {scale!r}; accepted are {', '.join(SCALE_RULES)}")


def check_product(
    a: Operand, b: Operand, bias: Tensor | None, shape: tuple[int, int] | None
) -> None:
    left, right = data_of(a), data_of(b)
    sizes = left.shape + right.shape
    if len(sizes) != 4 or left.ndim != 2 or (shape is None and sizes[1] != sizes[2]):
        raise RuntimeError(
            f"matrices of shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied"
        )
    if shape is not None and (shape[0] > sizes[0] or shape[1] > sizes[3]):
        raise RuntimeError(f"the product has shape {sizes[0], sizes[3]}, less than {shape}")
    if left.device != right.device or (bias is not None and bias.device != left.device):
        devices = ", ".join(str(t.device) for t in (left, right, bias) if t is not None)
        raise RuntimeError(f"a product's tensors must be on one device, but are on {devices}")
    if bias is not None and bias.shape != (expected := (shape[1] if shape else sizes[3],)):
        raise RuntimeError(f"the bias has shape {tuple(bias.shape)}; expected {expected}")
    if isinstance(a, Scaled):
        check_scale(*a)
    if isinstance(b, Scaled):
        check_scale(*b)
