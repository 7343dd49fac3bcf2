"""What kernels take and return: bytes with their scales."""

from typing import NamedTuple

from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.cast import Cast


class Scaled(NamedTuple):
    """`value = qdata * scale`, on plain tensors. The scale has `scale_shape(qdata.shape, grid)`."""

    qdata: Tensor
    scale: Tensor
    grid: Grid

    def t(self) -> "Scaled":
        """The transpose of a matrix, or of each in a stack."""
        qdata, scale, grid = self
        if grid is None:
            return Scaled(qdata.mT, scale, None)
        return Scaled(qdata.mT, scale.mT, (*grid[:-2], grid[-1], grid[-2]))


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


def as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 2 else x.unsqueeze(0)


def data_of(operand: Operand) -> Tensor:
    return operand.qdata if isinstance(operand, Scaled) else operand


def tensors_of(*things: Operand | Cast | None) -> list[Tensor]:
    tensors: list[Tensor] = []
    for thing in things:
        if isinstance(thing, Scaled):
            tensors += thing[:2]
        elif isinstance(thing, Cast):
            tensors += (thing.scale,) if isinstance(thing.scale, Tensor) else ()
        elif thing is not None:
            tensors.append(thing)
    return tensors
