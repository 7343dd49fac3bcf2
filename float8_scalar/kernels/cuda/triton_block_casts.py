"""Triton casts with a scale for each block, one tile of TILE_R by TILE_C elements per program.

A block is BLOCK_R by BLOCK_C, where 0 stands for a whole dimension. A tile is cut into subtiles
that share a scale. Where a subtile is a whole block (LOCAL), one pass does everything. Otherwise
`measure_blocks` first gathers each block's maximum. Scales are row-major.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    GIVEN,
    Int,
    amax_bits,
    encode,
    magnitudes,
    scale_from_amax,
    spread,
    to_float32,
)
from float8_scalar.kernels.cuda.triton_inputs import corner, places, read, store_codes


@triton.jit
def _subtile_starts(start: Int, BLOCK: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    SUBTILE: tl.constexpr = BLOCK if BLOCK > 0 and BLOCK < TILE else TILE
    return start + tl.arange(0, TILE // SUBTILE) * SUBTILE


@triton.jit
def _scale_places(
    top: Int, left: Int, sizes: tl.tuple, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> tuple:  # fmt: skip
    """Each subtile's scale index, whether it is in the matrix, and whether it opens its block."""
    r = _subtile_starts(top, BLOCK_R, TILE_R)[:, None]
    c = _subtile_starts(left, BLOCK_C, TILE_C)[None, :]
    i = r // BLOCK_R if BLOCK_R else r * 0
    j = c // BLOCK_C if BLOCK_C else c * 0
    across = (sizes[3] - 1) // BLOCK_C + 1 if BLOCK_C else 1
    opens = (i * BLOCK_R == r) & (j * BLOCK_C == c)
    return i * across + j, (r < sizes[2]) & (c < sizes[3]), opens


@triton.jit
def _subtile_maxima(x: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    largest = magnitudes(x)
    if ACROSS == 1:
        largest = tl.max(largest, axis=1, keep_dims=True)
    elif ACROSS < COLUMNS:
        largest = tl.max(tl.reshape(largest, (ROWS, ACROSS, COLUMNS // ACROSS)), axis=2)
    if DOWN == 1:
        largest = tl.max(largest, axis=0, keep_dims=True)
    elif DOWN < ROWS:
        largest = tl.max(tl.reshape(largest, (DOWN, ROWS // DOWN, ACROSS)), axis=1)
    return amax_bits(largest)


@triton.jit
def _raise_maxima(
    x: tl.tensor, amax: tl.tensor, top: Int, left: Int, sizes: tl.tuple,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    index, inside, _ = _scale_places(top, left, sizes, BLOCK_R, BLOCK_C, x.shape[0], x.shape[1])
    largest = _subtile_maxima(x, index.shape[0], index.shape[1])
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)) + index, largest, inside, sem="relaxed")


@triton.jit
def measure_blocks(
    source: tl.tuple, sizes: tl.tuple, maxima: tl.tuple,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr, COUNT: tl.constexpr,
    BLOCK_R0: tl.constexpr, BLOCK_C0: tl.constexpr, BLOCK_R1: tl.constexpr, BLOCK_C1: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    """Raises the zeroed maxima of one or two grids for each matrix, reading the source once."""
    top, left = corner(tl.program_id(0), sizes, TILE_R, TILE_C)
    tiles = read(source, top, left, sizes, OP, ACTIVATION, INPUT_FORMAT, TILE_R, TILE_C)
    for i in tl.static_range(len(tiles)):
        _raise_maxima(tiles[i], maxima[i][0], top, left, sizes, BLOCK_R0, BLOCK_C0)
        if COUNT == 2:
            _raise_maxima(tiles[i], maxima[i][1], top, left, sizes, BLOCK_R1, BLOCK_C1)


@triton.jit
def _tile_scales(
    x: tl.tensor, top: Int, left: Int, sizes: tl.tuple, scale: tl.tensor, amax: tl.tensor,
    FORMAT: tl.constexpr, RULE: tl.constexpr, LOCAL: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    index, inside, opens = _scale_places(top, left, sizes, BLOCK_R, BLOCK_C, x.shape[0], x.shape[1])
    if RULE == GIVEN:
        scales = tl.load(scale + index, inside, other=1.0)
    else:
        if LOCAL:
            largest = _subtile_maxima(x, index.shape[0], index.shape[1])
        else:
            largest = tl.load(amax + index, inside, other=0.0).to(tl.int32, bitcast=True)
        scales = scale_from_amax(largest, FORMAT, RULE)
        tl.store(scale + index, scales, inside if LOCAL else inside & opens)
    return scales


@triton.jit
def cast_blocks(
    source: tl.tuple, sizes: tl.tuple, targets: tl.tuple,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr, COUNT: tl.constexpr,
    SAME: tl.constexpr, COLUMN_MAJOR0: tl.constexpr,
    FORMAT0: tl.constexpr, NATIVE0: tl.constexpr, RULE0: tl.constexpr, LOCAL0: tl.constexpr,
    BLOCK_R0: tl.constexpr, BLOCK_C0: tl.constexpr,
    FORMAT1: tl.constexpr, NATIVE1: tl.constexpr, RULE1: tl.constexpr, LOCAL1: tl.constexpr,
    BLOCK_R1: tl.constexpr, BLOCK_C1: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one or two padded casts of each matrix, reading the source once. A second one is
    column-major. A matrix's target has the codes, scales and measured maxima of each cast."""
    top, left = corner(tl.program_id(0), sizes, TILE_R, TILE_C)
    tiles = read(source, top, left, sizes, OP, ACTIVATION, INPUT_FORMAT, TILE_R, TILE_C)
    for i in tl.static_range(len(tiles)):
        # Both sets of scales come first, or the magnitudes would stay in registers and spill.
        first = _tile_scales(
            tiles[i], top, left, sizes, targets[i][1], targets[i][2],
            FORMAT0, RULE0, LOCAL0, BLOCK_R0, BLOCK_C0,
        )  # fmt: skip
        if COUNT == 2 and not SAME:
            second = _tile_scales(
                tiles[i], top, left, sizes, targets[i][4], targets[i][5],
                FORMAT1, RULE1, LOCAL1, BLOCK_R1, BLOCK_C1,
            )  # fmt: skip
        codes = encode(tiles[i], first, TILE_R, TILE_C, FORMAT0, NATIVE0, RULE0)
        store_codes(targets[i][0], codes, top, left, sizes, COLUMN_MAJOR0)
        if COUNT == 2:
            if not SAME:
                codes = encode(tiles[i], second, TILE_R, TILE_C, FORMAT1, NATIVE1, RULE1)
            store_codes(targets[i][3], codes, top, left, sizes, True)


@triton.jit
def dequantize_blocks(
    q: tl.tensor, stride: Int, sizes: tl.tuple, out: tl.tensor, scale: tl.tensor,
    FORMAT: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    """Upcasting bytes keeps e5m2's inf, and is hidden by the wide writes."""
    top, left = corner(tl.program_id(0), sizes, TILE_R, TILE_C)
    offsets, inside = places(top, left, sizes[0], sizes[1], stride, 1, TILE_R, TILE_C)
    index, has_scale, _ = _scale_places(top, left, sizes, BLOCK_R, BLOCK_C, TILE_R, TILE_C)
    scales = spread(tl.load(scale + index, has_scale), TILE_R, TILE_C)
    values = to_float32(tl.load(q + offsets, inside), FORMAT) * scales
    offsets, _ = places(top, left, sizes[0], sizes[1], sizes[1], 1, TILE_R, TILE_C)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)
