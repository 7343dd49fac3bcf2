"""Triton casts of a matrix, one tile of TILE_R by TILE_C elements per program.

A tile is cut into parts of PART_R by PART_C that share a scale. A part is a whole block where
that fits in the tile (LOCAL), and then one pass does everything. Otherwise `measure_tiles` first
gathers each block's maximum. Scales are row-major. Indices are 64-bit.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    Int,
    decode,
    encode,
    finite_magnitude,
    scale_from_amax,
)


@triton.jit
def _corner(columns: Int, TILE_R: tl.constexpr, TILE_C: tl.constexpr) -> tuple:
    program = tl.program_id(0).to(tl.int64)
    across = (columns - 1) // TILE_C + 1
    return program // across * TILE_R, program % across * TILE_C


@triton.jit
def _places(
    top: Int, left: Int, rows: Int, columns: Int, stride_r: Int, stride_c: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> tuple:  # fmt: skip
    r = top + tl.arange(0, TILE_R)[:, None]
    c = left + tl.arange(0, TILE_C)[None, :]
    return r * stride_r + c * stride_c, (r < rows) & (c < columns)


@triton.jit
def _store(
    out: tl.tensor, tile: tl.tensor, top: Int, left: Int,
    rows: Int, columns: Int, stride_r: Int, stride_c: Int,
) -> None:  # fmt: skip
    TILE_R: tl.constexpr = tile.shape[0]
    TILE_C: tl.constexpr = tile.shape[1]
    places, inside = _places(top, left, rows, columns, stride_r, stride_c, TILE_R, TILE_C)
    tl.store(out + places, tile.to(out.dtype.element_ty), inside)


@triton.jit
def _scale_places(
    top: Int, left: Int, rows: Int, columns: Int, block_r: Int, block_c: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, PART_R: tl.constexpr, PART_C: tl.constexpr,
) -> tuple:  # fmt: skip
    """Each part's scale index, whether it is inside the matrix, and whether it opens its block."""
    i = tl.arange(0, TILE_R // PART_R)[:, None]
    j = tl.arange(0, TILE_C // PART_C)[None, :]
    index = (top // block_r + i) * ((columns - 1) // block_c + 1) + left // block_c + j
    inside = (top + i * PART_R < rows) & (left + j * PART_C < columns)
    return index, inside, (top % block_r == 0) & (left % block_c == 0)


@triton.jit
def _part_maxima(x: tl.tensor, PART_R: tl.constexpr, PART_C: tl.constexpr) -> tl.tensor:
    DOWN: tl.constexpr = x.shape[0] // PART_R
    ACROSS: tl.constexpr = x.shape[1] // PART_C
    parts = tl.reshape(finite_magnitude(x), (DOWN, PART_R, ACROSS, PART_C))
    return tl.max(tl.max(parts, axis=3), axis=1)


@triton.jit
def _spread(scales: tl.tensor, PART_R: tl.constexpr, PART_C: tl.constexpr) -> tl.tensor:
    DOWN: tl.constexpr = scales.shape[0]
    ACROSS: tl.constexpr = scales.shape[1]
    parts = tl.broadcast_to(scales[:, None, :, None], (DOWN, PART_R, ACROSS, PART_C))
    return tl.reshape(parts, (DOWN * PART_R, ACROSS * PART_C))


@triton.jit
def measure_tiles(
    x: tl.tensor, rows: Int, columns: Int, stride_r: Int, stride_c: Int, out_r: Int, out_c: Int,
    amax0: tl.tensor, block_r0: Int, block_c0: Int, amax1: tl.tensor, block_r1: Int, block_c1: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, COUNT: tl.constexpr,
    PART_R0: tl.constexpr, PART_C0: tl.constexpr, PART_R1: tl.constexpr, PART_C1: tl.constexpr,
) -> None:  # fmt: skip
    """Raises the zeroed maxima of one or two grids, reading the matrix once."""
    top, left = _corner(out_c, TILE_R, TILE_C)
    places, inside = _places(top, left, rows, columns, stride_r, stride_c, TILE_R, TILE_C)
    tile = tl.load(x + places, inside, other=0.0).to(tl.float32)
    index0, inside0, _ = _scale_places(
        top, left, out_r, out_c, block_r0, block_c0, TILE_R, TILE_C, PART_R0, PART_C0
    )
    tl.atomic_max(amax0 + index0, _part_maxima(tile, PART_R0, PART_C0), inside0, sem="relaxed")
    if COUNT == 2:
        index1, inside1, _ = _scale_places(
            top, left, out_r, out_c, block_r1, block_c1, TILE_R, TILE_C, PART_R1, PART_C1
        )
        tl.atomic_max(amax1 + index1, _part_maxima(tile, PART_R1, PART_C1), inside1, sem="relaxed")


@triton.jit
def _encode_tile(
    tile: tl.tensor, top: Int, left: Int, out_r: Int, out_c: Int,
    scale: tl.tensor, amax: tl.tensor, block_r: Int, block_c: Int,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr, LOCAL: tl.constexpr,
    PART_R: tl.constexpr, PART_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    index, inside, opens = _scale_places(
        top, left, out_r, out_c, block_r, block_c, tile.shape[0], tile.shape[1], PART_R, PART_C
    )
    if RULE == 3:
        scales = tl.load(scale + index, inside, other=1.0)
    else:
        if LOCAL:
            largest = _part_maxima(tile, PART_R, PART_C)
        else:
            largest = tl.load(amax + index, inside, other=0)
        scales = scale_from_amax(largest, FORMAT, RULE)
        tl.store(scale + index, scales, inside & opens)
    return encode(tile, _spread(scales, PART_R, PART_C), FORMAT, NATIVE)


@triton.jit
def encode_tiles(
    x: tl.tensor, rows: Int, columns: Int, stride_r: Int, stride_c: Int, out_r: Int, out_c: Int,
    q0: tl.tensor, q_stride_r0: Int, q_stride_c0: Int,
    scale0: tl.tensor, amax0: tl.tensor, block_r0: Int, block_c0: Int,
    q1: tl.tensor, q_stride_r1: Int, q_stride_c1: Int,
    scale1: tl.tensor, amax1: tl.tensor, block_r1: Int, block_c1: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, COUNT: tl.constexpr, SAME: tl.constexpr,
    FORMAT0: tl.constexpr, NATIVE0: tl.constexpr, RULE0: tl.constexpr, LOCAL0: tl.constexpr,
    PART_R0: tl.constexpr, PART_C0: tl.constexpr,
    FORMAT1: tl.constexpr, NATIVE1: tl.constexpr, RULE1: tl.constexpr, LOCAL1: tl.constexpr,
    PART_R1: tl.constexpr, PART_C1: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one or two casts, padded with zeros to out_r by out_c, reading the matrix once."""
    top, left = _corner(out_c, TILE_R, TILE_C)
    places, inside = _places(top, left, rows, columns, stride_r, stride_c, TILE_R, TILE_C)
    tile = tl.load(x + places, inside, other=0.0).to(tl.float32)
    codes = _encode_tile(
        tile, top, left, out_r, out_c, scale0, amax0, block_r0, block_c0,
        FORMAT0, NATIVE0, RULE0, LOCAL0, PART_R0, PART_C0,
    )  # fmt: skip
    _store(q0, codes, top, left, out_r, out_c, q_stride_r0, q_stride_c0)
    if COUNT == 2:
        if not SAME:
            codes = _encode_tile(
                tile, top, left, out_r, out_c, scale1, amax1, block_r1, block_c1,
                FORMAT1, NATIVE1, RULE1, LOCAL1, PART_R1, PART_C1,
            )  # fmt: skip
        _store(q1, codes, top, left, out_r, out_c, q_stride_r1, q_stride_c1)


@triton.jit
def decode_tiles(
    q: tl.tensor, rows: Int, columns: Int, stride_r: Int, stride_c: Int,
    out: tl.tensor, scale: tl.tensor, block_r: Int, block_c: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, FORMAT: tl.constexpr,
    PART_R: tl.constexpr, PART_C: tl.constexpr,
) -> None:  # fmt: skip
    top, left = _corner(columns, TILE_R, TILE_C)
    places, inside = _places(top, left, rows, columns, stride_r, stride_c, TILE_R, TILE_C)
    values = decode(tl.load(q + places, inside), FORMAT)
    index, has_scale, _ = _scale_places(
        top, left, rows, columns, block_r, block_c, TILE_R, TILE_C, PART_R, PART_C
    )
    scales = _spread(tl.load(scale + index, has_scale), PART_R, PART_C)
    _store(out, values * scales, top, left, rows, columns, columns, 1)
