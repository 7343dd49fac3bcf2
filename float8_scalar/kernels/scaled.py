"""What kernels take and return: bytes with their scales, and how to make them."""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid

# How a scale follows from a block's largest finite magnitude; see `reference.scale_from_amax`.
SCALE_RULES = ("amax", "pow2", "mx")


class Scaled(NamedTuple):
    """`value = qdata * scale`, on plain tensors. The scale has `scale_shape(qdata.shape, grid)`."""

    qdata: Tensor
    scale: Tensor
    grid: Grid

    def t(self) -> "Scaled":
        """The transpose of a matrix."""
        if self.grid is None:
            return Scaled(self.qdata.t(), self.scale, None)
        return Scaled(self.qdata.t(), self.scale.t(), self.grid[::-1])


class Encoding(NamedTuple):
    """A cast to make. The grid has no offsets. `scale` is one of `SCALE_RULES`, or the scale."""

    dtype: torch.dtype
    grid: Grid
    scale: str | Tensor = "amax"


Operand = Scaled | Tensor


class Product(NamedTuple):
    """`a @ b + bias`, as `matmul` describes it. The operands may be padded beyond `shape`."""

    a: Operand
    b: Operand
    dtype: torch.dtype
    bias: Tensor | None
    shape: tuple[int, int]
    fast_accum: bool


class Path(NamedTuple):
    """The kernel that a product takes, and why."""

    name: str
    reason: str


def data_of(operand: Operand) -> Tensor:
    return operand.qdata if isinstance(operand, Scaled) else operand


def tensors_of(*things: Operand | Encoding | None) -> list[Tensor]:
    tensors: list[Tensor] = []
    for thing in things:
        if isinstance(thing, Scaled):
            tensors += thing[:2]
        elif isinstance(thing, Encoding):
            tensors += () if isinstance(thing.scale, str) else (thing.scale,)
        elif thing is not None:
            tensors.append(thing)
    return tensors


def same_encoding(first: Encoding | None, second: Encoding | None) -> bool:
    if first is None or second is None or first[:2] != second[:2]:
        return False
    both_rules = isinstance(first.scale, str) and isinstance(second.scale, str)
    return first.scale is second.scale or (both_rules and first.scale == second.scale)
