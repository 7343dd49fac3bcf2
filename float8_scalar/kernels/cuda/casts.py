"""Eager casts on a GPU. Each returns None where Triton does not apply or is not trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Axes, Grid, scale_shape
from float8_scalar.kernels import probes, reference
from float8_scalar.kernels.cuda import tiles, trust
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.cuda.tiles import Tiling
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS
from float8_scalar.kernels.layout import Folded, Span, fold
from float8_scalar.kernels.padding import pad
from float8_scalar.kernels.scaled import Encoding, Scaled, same_encoding, tensors_of


def _covers(x: Tensor, dtype: torch.dtype, scales: Sequence[Tensor], card: Card) -> bool:
    float32_scales = all(scale.dtype == torch.float32 for scale in scales)
    return card.triton and dtype in DTYPE_IDS and float32_scales and x.numel() > 0


class _Matrix(NamedTuple):
    """A tensor of any rank, as the row-major matrix that the kernels see."""

    data: Tensor
    grid: Axes
    tiling: Tiling
    folded: Folded


def _as_matrix(x: Tensor, layout: Tensor, grid: Grid) -> _Matrix | None:
    x, folded = fold(x, layout, grid)
    if folded is None or folded.batch.size > 1:
        return None
    rows, columns = folded.rows, folded.columns
    size, block, offset, _ = columns
    joined_rows = rows.size == 1 and 1 < block < size and size % block == 0 and not offset
    if joined_rows and 256 % block:  # tiles nest with such blocks only when each is a row
        rows, columns = Span(size // block, 1, 0, block), Span(block, block, 0, 1)
    axes = tuple((None if s.block == s.size else s.block, s.offset) for s in (rows, columns))
    shape = rows.size, columns.size
    tiling = tiles.tiling_of(shape, (axes,), False)
    # Triton vectorises only if it sees an aligned stride, even that of a single row.
    stride = rows.stride if rows.size > 1 else columns.size
    return tiling and _Matrix(x.as_strided(shape, (stride, 1)), axes, tiling, folded)


def _probe_shape(shape: Sequence[int], tiling: Tiling) -> tuple[int, int]:
    """A few tiles with the same ragged edge, so that Triton specialises the probe alike."""
    rows, columns = (
        min(size, 2 * max(tile, 16) + size % max(tile, 16))
        for size, tile in zip(shape, tiling[:2], strict=True)
    )
    return rows, columns


def _variant(kernel: str, x: Tensor, tiling: Tiling, *details: object) -> trust.Variant:
    aligned = x.shape[0] % 16 == 0, x.shape[1] % 16 == 0
    return trust.Variant(x.device, kernel, (x.dtype, tiling, x.stride(1) == 1, aligned, *details))


def _laid_out_as(probe: Tensor, x: Tensor) -> Tensor:
    return (probe if x.stride(1) == 1 else probe.t().contiguous().t()).to(x.device)


def padded_cast(x: Tensor, shape: Sequence[int], encoding: Encoding) -> Scaled:
    """The reference cast of `x` extended with zeros."""
    if isinstance(encoding.scale, Tensor):
        encoding = encoding._replace(
            scale=pad(encoding.scale, scale_shape(shape, encoding.grid), 1)
        )
    return reference.quantize(pad(x, shape), encoding)


def cast_matrix(
    x: Tensor,
    shape: tuple[int, int],
    encodings: Sequence[Encoding],
    column_major: tuple[bool, ...],
    card: Card,
) -> list[Scaled] | None:
    """One or two casts of `x`, padded to `shape`, in one or two passes over it."""
    if not _covers(x, x.dtype, tensors_of(*encodings), card):
        return None
    square = any(column_major) or x.stride(1) != 1
    tiling = tiles.tiling_of(shape, tuple(each.grid for each in encodings), square)
    if tiling is None:
        return None
    same = same_encoding(encodings[0], encodings[-1])

    def matches() -> bool:
        small = _probe_shape(x.shape, tiling)
        padded = (small[0] + shape[0] - x.shape[0], small[1] + shape[1] - x.shape[1])
        probe = probes.values(small, x.dtype)
        here = [probes.encoding_like(each, small) for each in encodings]
        there = [
            each._replace(scale=each.scale.to(x.device)) if isinstance(each.scale, Tensor) else each
            for each in here
        ]
        there[-1] = there[0] if same else there[-1]
        actual = tiles.encode(_laid_out_as(probe, x), padded, there, column_major, tiling, card)
        return all(map(probes.same_cast, actual, (padded_cast(probe, padded, e) for e in here)))

    rules = tuple((e.dtype, e.scale if isinstance(e.scale, str) else "given") for e in encodings)
    return trust.run_if_trusted(
        _variant("Triton cast", x, tiling, rules, column_major, same),
        matches,
        lambda: tiles.encode(x, shape, encodings, column_major, tiling, card),
    )


def amax(x: Tensor, grid: Grid, card: Card) -> Tensor | None:
    if not _covers(x, x.dtype, (), card) or not (seen := _as_matrix(x, x, grid)):
        return None
    matrix, axes, tiling, folded = seen

    def run(source: Tensor) -> Tensor:
        rows, columns = source.shape
        return tiles.measure(source, (rows, columns), [axes], tiling)[0].view(torch.float32)

    def matches() -> bool:
        probe = probes.values(_probe_shape(matrix.shape, tiling), x.dtype)
        return probes.identical(run(probe.to(x.device)), reference.amax(probe, axes))

    return trust.run_if_trusted(
        _variant("Triton amax", matrix, tiling), matches, lambda: folded.restored(run(matrix))
    )


def quantize(x: Tensor, encoding: Encoding, card: Card) -> Scaled | None:
    dtype, grid, scale = encoding
    if not _covers(x, x.dtype, tensors_of(encoding), card):
        return None
    layout = torch.empty_like(x, device="meta")
    if not (seen := _as_matrix(x, layout, grid)):
        return None
    matrix, axes, _, folded = seen
    if isinstance(scale, Tensor):
        scale = folded.ordered(scale).view(scale_shape(matrix.shape, axes))
    rows, columns = matrix.shape
    casts = cast_matrix(matrix, (rows, columns), [Encoding(dtype, axes, scale)], (False,), card)
    if casts is None:
        return None
    found = folded.restored(casts[0].scale) if isinstance(encoding.scale, str) else encoding.scale
    return Scaled(_unfolded(casts[0].qdata, layout), found, grid)


def _unfolded(matrix: Tensor, layout: Tensor) -> Tensor:
    """A fresh matrix's memory in another shape. Autograd must not take it for a view."""
    return matrix.as_strided_(layout.shape, layout.stride())


def dequantize(scaled: Scaled, dtype: torch.dtype, card: Card) -> Tensor | None:
    qdata, scale, grid = scaled
    if not _covers(qdata, dtype, (scale,), card) or qdata.dtype not in FORMAT_IDS:
        return None
    layout = torch.empty_like(qdata, device="meta")
    if not (seen := _as_matrix(qdata, layout, grid)):
        return None
    matrix, axes, tiling, folded = seen

    def matches() -> bool:
        probe = probes.codes(_probe_shape(matrix.shape, tiling), qdata.dtype, axes)
        there = Scaled(probe.qdata.to(qdata.device), probe.scale.to(qdata.device), axes)
        expected = reference.dequantize(probe, dtype)
        return probes.identical(tiles.decode(there, dtype, tiling), expected)

    def run() -> Tensor:
        return _unfolded(
            tiles.decode(Scaled(matrix, folded.ordered(scale), axes), dtype, tiling), layout
        )

    return trust.run_if_trusted(_variant("Triton decoding", matrix, tiling, dtype), matches, run)
