"""The Triton cast of a few tokens in one launch. `token_cast.py` explains it."""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    Int,
    amax_bits,
    encode,
    magnitudes,
    scale_from_amax,
)


@triton.jit(do_not_specialize=["rows"])
def cast_tokens(
    x: tl.tensor, q: tl.tensor, scale_out: tl.tensor,
    rows: Int, columns: Int, stride: Int, padded_columns: Int,
    PER_ROW: tl.constexpr, FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> None:  # fmt: skip
    """A program writes one row. Those of the padding read nothing."""
    row, steps = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_C)[None, :]
    largest = tl.zeros((TILE_R, TILE_C), tl.float32)
    first = row if PER_ROW else row * 0
    last = tl.where(row < rows, row + 1 if PER_ROW else row * 0 + rows, first)
    for top in range(first, last, TILE_R):
        down = top + tl.arange(0, TILE_R)[:, None]
        for left in range(0, columns, TILE_C):
            inside = (down < last) & (left + steps < columns)
            tile = tl.load(x + down * stride + left + steps, inside, other=0.0)
            largest = tl.maximum(largest, magnitudes(tile.to(tl.float32)))
    scale = scale_from_amax(amax_bits(tl.max(largest)), FORMAT, RULE)
    tl.store(scale_out + first, scale, first == row)
    for left in range(0, padded_columns, TILE_C):
        inside = (row < rows) & (left + steps < columns)
        values = tl.load(x + row * stride + left + steps, inside, other=0.0).to(tl.float32)
        codes = encode(values, scale, 1, TILE_C, FORMAT, NATIVE, RULE)
        places = q + row * padded_columns + left + steps
        tl.store(places, codes.to(q.dtype.element_ty, bitcast=True), left + steps < padded_columns)
