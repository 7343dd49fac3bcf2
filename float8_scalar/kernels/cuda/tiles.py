"""Choosing tiles for the Triton casts of a matrix, and launching them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE, Grid, scale_shape
from float8_scalar.kernels.cuda import trust
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.ids import FORMAT_IDS, RULE_GIVEN, RULE_IDS
from float8_scalar.kernels.padding import pad
from float8_scalar.kernels.scaled import Encoding, Scaled, same_encoding

_TILE_ELEMENTS = 8192
_WIDEST_TILE = 16384
_WARPS = 8


class Part(NamedTuple):
    """The piece of a tile that shares a scale; `local` if it is a whole block."""

    rows: int
    columns: int
    local: bool


class Tiling(NamedTuple):
    rows: int
    columns: int
    parts: tuple[Part, ...]


def _blocks(shape: Sequence[int], grid: Grid) -> list[int]:
    axes = grid or (WHOLE, WHOLE)
    return [min(block or size, size) for size, (block, _) in zip(shape, axes, strict=True)]


def _tile_shape(shape: tuple[int, int], grids: tuple[Grid, ...], square: bool) -> tuple[int, int]:
    blocks = [_blocks(shape, grid) for grid in grids]
    if square or any(1 < down < shape[0] or down > across for down, across in blocks):
        return (128 if any(down == 128 for down, _ in blocks) else 64), 128
    # Wide tiles hold a whole row's block, so a rowwise cast reads its input once.
    down, across = blocks[0]
    wanted = across if down == 1 and across <= _WIDEST_TILE else 1
    width = max(1 << (wanted - 1).bit_length(), _TILE_ELEMENTS if shape[0] == 1 else 128)
    return max(1, _TILE_ELEMENTS // width), width


def _part_size(size: int, block: int, tile: int) -> int | None:
    if block == size > 1 or block % tile == 0:
        return tile
    return block if tile % block == 0 else None


@lru_cache(maxsize=1024)
def tiling_of(shape: tuple[int, int], grids: tuple[Grid, ...], square: bool) -> Tiling | None:
    """None where blocks and tiles do not nest. Column-major reads and writes need `square`."""
    tile = _tile_shape(shape, grids, square)
    parts = []
    for grid in grids:
        blocks = _blocks(shape, grid)
        down, across = map(_part_size, shape, blocks, tile)
        if down is None or across is None or any(offset for _, offset in grid or ()):
            return None
        parts.append(Part(down, across, blocks[0] <= tile[0] and blocks[1] <= tile[1]))
    return Tiling(*tile, tuple(parts))


def _launch(
    kernel: Any, x: Tensor, shape: Sequence[int], tiling: Tiling, *arguments: Any, **constants: Any
) -> None:
    """One program for each tile of `shape`. Each kernel starts with `x`, its sizes and strides."""
    programs = -(-shape[0] // tiling.rows) * -(-shape[1] // tiling.columns)
    constants |= {"TILE_R": tiling.rows, "TILE_C": tiling.columns, "num_warps": _WARPS}
    trust.launch(kernel, programs, x, *x.shape, *x.stride(), *arguments, **constants)


def _numbered(first: dict[str, Any], last: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}{i}": v for i, each in enumerate((first, last)) for name, v in each.items()}


def measure(
    x: Tensor, shape: tuple[int, int], grids: Sequence[Grid], tiling: Tiling
) -> list[Tensor]:
    """For one or two grids, the bits of each block's largest finite magnitude."""
    from float8_scalar.kernels.cuda.triton_casts import measure_tiles

    maxima = [x.new_zeros(scale_shape(shape, grid), dtype=torch.int32) for grid in grids]
    parts = [{"PART_R": part.rows, "PART_C": part.columns} for part in tiling.parts]
    _launch(
        *(measure_tiles, x, shape, tiling, *shape),
        *(maxima[0], *_blocks(shape, grids[0]), maxima[-1], *_blocks(shape, grids[-1])),
        COUNT=len(grids),
        **_numbered(parts[0], parts[-1]),
    )
    return maxima


def _large_block_maxima(
    x: Tensor, shape: tuple[int, int], encodings: Sequence[Encoding], tiling: Tiling
) -> dict[Grid, Tensor]:
    parts = {
        grid: part
        for (_, grid, scale), part in zip(encodings, tiling.parts, strict=True)
        if isinstance(scale, str) and not part.local
    }
    if not parts:
        return {}
    maxima = measure(x, shape, list(parts), tiling._replace(parts=tuple(parts.values())))
    return dict(zip(parts, maxima, strict=True))


def _new_cast(x: Tensor, shape: tuple[int, int], encoding: Encoding, column_major: bool) -> Scaled:
    dtype, grid, scale = encoding
    qdata = x.new_empty_strided(
        shape, (1, shape[0]) if column_major else (shape[1], 1), dtype=dtype
    )
    if isinstance(scale, str):
        return Scaled(qdata, x.new_empty(scale_shape(shape, grid), dtype=torch.float32), grid)
    return Scaled(qdata, pad(scale, scale_shape(shape, grid), 1).contiguous(), grid)


def encode(
    x: Tensor,
    shape: tuple[int, int],
    encodings: Sequence[Encoding],
    column_major: Sequence[bool],
    tiling: Tiling,
    card: Card,
) -> list[Scaled]:
    """One or two casts of `x`, padded to `shape`."""
    from float8_scalar.kernels.cuda.triton_casts import encode_tiles

    maxima = _large_block_maxima(x, shape, encodings, tiling)
    casts = [_new_cast(x, shape, *each) for each in zip(encodings, column_major, strict=True)]
    if same := same_encoding(encodings[0], encodings[-1]):
        casts[-1] = casts[-1]._replace(scale=casts[0].scale)
    arguments = [
        (q.view(torch.uint8), *q.stride(), scale, maxima.get(grid, scale), *_blocks(shape, grid))
        for q, scale, grid in casts
    ]
    constants = [
        {
            "FORMAT": FORMAT_IDS[dtype],
            "NATIVE": card.rounds(dtype),
            "RULE": RULE_IDS[scale] if isinstance(scale, str) else RULE_GIVEN,
            "LOCAL": part.local,
            "PART_R": part.rows,
            "PART_C": part.columns,
        }
        for (dtype, _, scale), part in zip(encodings, tiling.parts, strict=True)
    ]
    _launch(
        *(encode_tiles, x, shape, tiling),
        *(*shape, *arguments[0], *arguments[-1]),
        COUNT=len(casts),
        SAME=same,
        **_numbered(constants[0], constants[-1]),
    )
    return casts


def decode(scaled: Scaled, dtype: torch.dtype, tiling: Tiling) -> Tensor:
    """A row-major matrix. Decoding bytes keeps e5m2's inf, and is hidden by the wide writes."""
    from float8_scalar.kernels.cuda.triton_casts import decode_tiles

    qdata, scale, grid = scaled
    out = qdata.new_empty(qdata.shape, dtype=dtype)
    _launch(
        *(decode_tiles, qdata.view(torch.uint8), out.shape, tiling),
        *(out, scale.contiguous(), *_blocks(out.shape, grid)),
        FORMAT=FORMAT_IDS[qdata.dtype],
        PART_R=tiling.parts[0].rows,
        PART_C=tiling.parts[0].columns,
    )
    return out
