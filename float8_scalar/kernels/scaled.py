"""What kernels take and return: bytes with their scales, and how to make them."""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid

# How a scale follows from a block's largest finite magnitude; see `reference.scale_from_amax`.
SCALE_RULES = ("amax", "pow2", "mx")
DYNAMIC_RULES = (*SCALE_RULES, "speculative")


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
    """A cast to make. The grid has no offsets. `scale` is a rule's name, or the scale."""

    dtype: torch.dtype
    grid: Grid
    scale: str | Tensor = "amax"

    @property
    def rule(self) -> str:
        return self.scale if isinstance(self.scale, str) else "given"


Operand = Scaled | Tensor


class CastState(NamedTuple):
    """What a cast knows from earlier steps."""

    guess: Tensor | None = None  # for "speculative": a row of `new_guesses`, which kernels update
    past: Tensor | None = None  # for "delayed": the largest magnitude in the history, or 0
    margin: int = 0


NO_STATE = CastState()


class Prepared(NamedTuple):
    """A matrix, cast for a product that sums along its rows and for one along its columns."""

    rows: Scaled | None
    columns: Scaled | None
    amax: Tensor | None  # of a delayed cast: the largest magnitude, or inf if any is not finite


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
    if first is None or second is None or first is second:
        return first is not None and second is not None
    return first[:2] == second[:2] and (
        first.scale is second.scale or first.rule == second.rule != "given"
    )
