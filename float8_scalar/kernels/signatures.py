"""What the choice of a kernel depends on. A signature is hashable and holds no tensor.

`tracer` is None for real tensors, "graph" where custom ops can be recorded, and "transform" where
only torch's own ops are understood. Under a tracer, strides and symbolic sizes are None.
"""

import typing
from collections.abc import Sequence
from typing import NamedTuple

import torch

from float8_scalar.blocks import Grid
from float8_scalar.cast import Cast
from float8_scalar.kernels.cuda.gpus import Gpu

# The refusal of a kernel that is meant for other devices or scales, which needs no explaining.
UNSUITED = "it is for other calls"

# Kernels run on real sizes. Only their refusals meet the None of a tracer, or of what is absent.
Sizes = tuple[int, ...]
UNKNOWN = typing.cast(Sizes, None)


class CastSignature(NamedTuple):
    """An amax, a cast or a dequantizing, at any rank."""

    device: torch.device
    gpu: Gpu | None
    tracer: str | None
    dtype: torch.dtype  # of the high-precision side
    format: torch.dtype
    grid: Grid
    rule: str | torch.dtype  # the scale rule, or the dtype of a given scale
    shape: Sizes
    strides: Sizes


class OperandSignature(NamedTuple):
    """The casts of a matrix for products. A given scale has the rule "fixed"."""

    device: torch.device
    gpu: Gpu | None
    tracer: str | None
    dtype: torch.dtype
    along_rows: Cast | None
    along_columns: Cast | None
    same: bool  # both have one rounding, in two layouts
    has_guess: bool
    margin: int
    shape: Sizes
    strides: tuple[Sizes, ...]  # of each input
    op: str | None = None  # how the matrix is computed, as in `Computed`
    activation: str | None = None
    input_format: torch.dtype | None = None  # of gate and up, if they are float8
    is_delayed: bool = False

    @property
    def matrices(self) -> int:
        return 2 if self.op == "gated_backward" else 1

    @property
    def casts(self) -> list[Cast]:
        return [each for each in (self.along_rows, self.along_columns) if each is not None]


class OperandMeta(NamedTuple):
    """An operand of a product, without its tensors. A plain one has no `scale_dtype`."""

    dtype: torch.dtype
    shape: Sizes
    strides: Sizes
    grid: Grid = None
    scale_dtype: torch.dtype | None = None
    scale_shape: Sizes = UNKNOWN
    scale_strides: Sizes = UNKNOWN


class ProductSignature(NamedTuple):
    """`a @ b + bias`, where `a` is (M, K) and `b` is (K, N), both perhaps padded."""

    device: torch.device
    gpu: Gpu | None
    tracer: str | None
    a: OperandMeta
    b: OperandMeta
    dtype: torch.dtype
    bias: OperandMeta | None
    shape: Sizes
    fast_accum: bool


class GroupedSignature(NamedTuple):
    """Both operands have K last. They have strides under a tracer too, and no `scale_shape`."""

    device: torch.device
    gpu: Gpu | None
    tracer: str | None
    a: OperandMeta
    b: OperandMeta
    dtype: torch.dtype
    groups: int | None
    fast_accum: bool

    @property
    def sums_tokens(self) -> bool:
        """Whether it has the form of the weights' gradient."""
        return len(self.b.shape) == 2


class AdamWSignature(NamedTuple):
    device: torch.device
    gpu: Gpu | None
    tracer: str | None
    dtype: torch.dtype
    grad_dtype: torch.dtype
    is_regular: bool  # every block has 128 elements of one row, at an aligned address
    # For float8 parameters on a GPU: the elements of a row that share a scale, or 0 for all.
    scale_width: int = 0


class AttentionSignature(NamedTuple):
    """The number of tokens is no part of it, since that changes with every step."""

    device: torch.device
    gpu: Gpu | None
    tracer: str | None
    dtype: torch.dtype
    mask: torch.dtype | None
    has_softcap: bool
    is_regular: bool  # the sizes fit, and each token's e4m3 codes are adjacent and aligned
    group: int  # heads of the query for each head of the keys
    queries: int
    widths: tuple[int, int]  # of a key and of a value


Signature = (
    CastSignature
    | OperandSignature
    | ProductSignature
    | GroupedSignature
    | AdamWSignature
    | AttentionSignature
)


def static(sizes: Sequence[int | torch.SymInt]) -> Sizes:
    return typing.cast(Sizes, tuple(size if isinstance(size, int) else None for size in sizes))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a run of memory, each once."""
    expected = 1
    for stride, size in sorted((s, n) for s, n in zip(strides, shape, strict=True) if n != 1):
        if stride != expected:
            return False
        expected *= size
    return True
