"""The Triton cast with one scale for a whole matrix. `tensor_casts.py` explains its stages.

Each matrix that the source stands for has a target: its row-major and column-major codes, its
scale, the memory to measure in, what is known of it, and its amax. What is known is the history's
amax, or the guess, of which the memory to measure in is then a copy.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    DELAYED,
    GIVEN,
    INF_BITS,
    Int,
    amax_bits,
    bits_of,
    encode,
    float_of,
    magnitudes,
    scale_from_amax,
    without_inf,
)
from float8_scalar.kernels.cuda.triton_inputs import (
    GATED_BACKWARD,
    corner,
    read,
    store_codes,
    tile_count,
)

MEASURE, CAST, CAST_AND_MEASURE, RECAST = (tl.constexpr(i) for i in range(4))
Q_ROWS, Q_COLUMNS, SCALE, WORK, KNOWN, AMAX = (tl.constexpr(i) for i in range(6))


@triton.jit
def _delayed_scale(amax: tl.tensor, FORMAT: tl.constexpr, MARGIN: tl.constexpr) -> tl.tensor:
    return scale_from_amax(tl.minimum(bits_of(amax * 2.0**MARGIN), INF_BITS - 1), FORMAT, 0)


@triton.jit
def _measure(x: tl.tensor, work: tl.tensor, RULE: tl.constexpr) -> None:
    """Raises `work[0]` to the finite amax. For a delayed scale, `work[1]` counts the rest too."""
    maxima = work.to(tl.pointer_type(tl.int32))
    largest = amax_bits(tl.max(magnitudes(x)))
    tl.atomic_max(maxima, largest, sem="relaxed")
    if RULE == DELAYED:  # this sum may overflow, but only an inf or a NaN makes it a NaN
        total = tl.sum(tl.abs(without_inf(x)))
        tl.atomic_max(maxima + 1, tl.where(total == total, largest, INF_BITS), sem="relaxed")


@triton.jit
def _cast_tile(
    index: Int, source: tl.tuple, sizes: tl.tuple, targets: tl.tuple, scales: tl.tuple,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr, STAGE: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    top, left = corner(index, sizes, TILE_R, TILE_C)
    tiles = read(source, top, left, sizes, OP, ACTIVATION, INPUT_FORMAT, TILE_R, TILE_C)
    for i in tl.static_range(len(tiles)):
        if STAGE != MEASURE:
            codes = encode(tiles[i], scales[i], TILE_R, TILE_C, FORMAT, NATIVE, RULE)
            if ROWS:
                store_codes(targets[i][Q_ROWS], codes, top, left, sizes, False)
            if COLUMNS:
                store_codes(targets[i][Q_COLUMNS], codes, top, left, sizes, True)
        if STAGE != CAST and STAGE != RECAST:
            _measure(tiles[i], targets[i][WORK], RULE)


@triton.jit
def _scale(
    target: tl.tuple, STAGE: tl.constexpr, FORMAT: tl.constexpr, RULE: tl.constexpr,
    MARGIN: tl.constexpr,
) -> tuple:  # fmt: skip
    """The scale of this stage, and whether the stage before had the same."""
    is_first, work = tl.program_id(0) == 0, target[WORK]
    scale, is_done = tl.full((), 1.0, tl.float32), tl.full((), 0, tl.int1)
    if RULE == GIVEN:
        scale = tl.load(target[SCALE])
    elif STAGE == CAST_AND_MEASURE:
        if RULE == DELAYED:
            scale = _delayed_scale(tl.load(target[KNOWN]), FORMAT, MARGIN)
        else:
            scale = tl.maximum(tl.load(work + 2), 2.0**-126)
    elif STAGE != MEASURE:
        if RULE == DELAYED:
            past = tl.load(target[KNOWN])
            scale = _delayed_scale(tl.where(past > 0, past, tl.load(work)), FORMAT, MARGIN)
        else:
            scale = scale_from_amax(bits_of(tl.load(work)), FORMAT, RULE)
        tl.store(target[SCALE], scale, is_first)
    if STAGE == RECAST:
        if RULE == DELAYED:
            largest = tl.minimum(bits_of(tl.load(work + 1)), INF_BITS)
            tl.store(target[AMAX], float_of(largest), is_first)
            is_done = tl.load(target[KNOWN]) > 0
        else:
            tl.store(target[KNOWN] + 2, scale, is_first)
            is_done = scale == tl.load(work + 2)
    return scale, is_done


@triton.jit
def cast_tensor(
    source: tl.tuple, sizes: tl.tuple, targets: tl.tuple,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr, STAGE: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr, MARGIN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    first, is_done = _scale(targets[0], STAGE, FORMAT, RULE, MARGIN)
    second = first
    if OP == GATED_BACKWARD:
        second, is_second_done = _scale(targets[1], STAGE, FORMAT, RULE, MARGIN)
        is_done = is_done & is_second_done
    if STAGE == RECAST:
        count = tl.where(is_done, 0, tile_count(sizes, TILE_R, TILE_C))
        for index in range(tl.program_id(0), count, tl.num_programs(0)):
            _cast_tile(
                index, source, sizes, targets, (first, second), OP, ACTIVATION, INPUT_FORMAT,
                STAGE, FORMAT, NATIVE, RULE, ROWS, COLUMNS, TILE_R, TILE_C,
            )  # fmt: skip
    else:
        _cast_tile(
            tl.program_id(0), source, sizes, targets, (first, second), OP, ACTIVATION, INPUT_FORMAT,
            STAGE, FORMAT, NATIVE, RULE, ROWS, COLUMNS, TILE_R, TILE_C,
        )  # fmt: skip
