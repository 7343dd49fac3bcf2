"""The Triton cast with one scale for a whole matrix. `tensor_casts.py` explains its stages."""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    DELAYED,
    GIVEN,
    INF_BITS,
    Int,
    bits_of,
    encode,
    finite_magnitude,
    float_of,
    scale_from_amax,
)
from float8_scalar.kernels.cuda.triton_inputs import corner, half_of, read, store_codes, tile_count

MEASURE, CAST, CAST_AND_MEASURE, RECAST = (tl.constexpr(i) for i in range(4))


@triton.jit
def _delayed_scale(amax: tl.tensor, FORMAT: tl.constexpr, MARGIN: tl.constexpr) -> tl.tensor:
    return scale_from_amax(tl.minimum(bits_of(amax * 2.0**MARGIN), INF_BITS - 1), FORMAT, 0)


@triton.jit
def _measure(x: tl.tensor, work: tl.tensor, RULE: tl.constexpr) -> None:
    """Raises `work[0]` to the finite amax. For a delayed scale, `work[1]` counts the rest too."""
    maxima = work.to(tl.pointer_type(tl.int32))
    tl.atomic_max(maxima, tl.max(finite_magnitude(x)), sem="relaxed")
    if RULE == DELAYED:
        tl.atomic_max(maxima + 1, tl.max(bits_of(x) & 0x7FFFFFFF), sem="relaxed")


@triton.jit
def _cast_tile(
    index: Int, source: tl.tuple, sizes: tl.tuple, q_rows: tl.tensor, q_columns: tl.tensor,
    scale: tl.tensor, work: tl.tensor,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr, STAGE: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    top, left = corner(index, sizes, OP, TILE_R, TILE_C)
    tiles = read(source, top, left, sizes, OP, ACTIVATION, INPUT_FORMAT, TILE_R, TILE_C)
    for i in tl.static_range(len(tiles)):
        if STAGE != MEASURE:
            codes = encode(tiles[i], scale, TILE_R, TILE_C, FORMAT, NATIVE, RULE)
            if ROWS:
                store_codes(q_rows, codes, top, left + i * half_of(sizes[3]), sizes, False)
            if COLUMNS:
                store_codes(q_columns, codes, top, left + i * half_of(sizes[3]), sizes, True)
        if STAGE != CAST and STAGE != RECAST:
            _measure(tiles[i], work, RULE)


@triton.jit
def cast_tensor(
    source: tl.tuple, sizes: tl.tuple, q_rows: tl.tensor, q_columns: tl.tensor,
    scale_out: tl.tensor, work: tl.tensor, known: tl.tensor, amax_out: tl.tensor,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr, STAGE: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr, MARGIN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    """`known` is the history's amax, or the guess, of which `work` is then a copy."""
    program = tl.program_id(0)
    scale = tl.full((), 1.0, tl.float32)
    if RULE == GIVEN:
        scale = tl.load(scale_out)
    elif STAGE == CAST_AND_MEASURE:
        if RULE == DELAYED:
            scale = _delayed_scale(tl.load(known), FORMAT, MARGIN)
        else:
            scale = tl.maximum(tl.load(work + 2), 2.0**-126)
    elif STAGE != MEASURE:
        if RULE == DELAYED:
            past = tl.load(known)
            scale = _delayed_scale(tl.where(past > 0, past, tl.load(work)), FORMAT, MARGIN)
        else:
            scale = scale_from_amax(bits_of(tl.load(work)), FORMAT, RULE)
        tl.store(scale_out, scale, program == 0)

    if STAGE == RECAST:
        if RULE == DELAYED:
            largest = tl.minimum(bits_of(tl.load(work + 1)), INF_BITS)
            tl.store(amax_out, float_of(largest), program == 0)
            is_done = tl.load(known) > 0
        else:
            tl.store(known + 2, scale, program == 0)
            is_done = scale == tl.load(work + 2)
        count = tl.where(is_done, 0, tile_count(sizes, OP, TILE_R, TILE_C))
        for index in range(program, count, tl.num_programs(0)):
            _cast_tile(
                index, source, sizes, q_rows, q_columns, scale, work, OP, ACTIVATION, INPUT_FORMAT,
                STAGE, FORMAT, NATIVE, RULE, ROWS, COLUMNS, TILE_R, TILE_C,
            )  # fmt: skip
    else:
        _cast_tile(
            program, source, sizes, q_rows, q_columns, scale, work, OP, ACTIVATION, INPUT_FORMAT,
            STAGE, FORMAT, NATIVE, RULE, ROWS, COLUMNS, TILE_R, TILE_C,
        )  # fmt: skip
