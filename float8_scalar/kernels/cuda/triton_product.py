"""A Triton product for what torch has no kernel for: other blocks, and older GPUs."""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_dot import swizzled, upcast
from float8_scalar.kernels.cuda.triton_formats import Int


@triton.jit
def _load(
    x: tl.tensor, strides: tl.tuple, top: Int, rows: Int, start: Int, k: Int,
    ROWS: tl.constexpr, TILE_K: tl.constexpr, TMA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if TMA:
        tile = x.load([top, start])
    else:
        down = (top + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        along = (start + tl.arange(0, TILE_K)[None, :]).to(tl.int64)
        tile = tl.load(x + down * strides[0] + along * strides[1], (down < rows) & (along < k), 0.0)
    return tile


@triton.jit
def _scales(
    scale: tl.tensor, strides: tl.tuple, block: Int, top: Int,
    ROWS: tl.constexpr, SHARED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One number, if `SHARED` rows have the same. Otherwise a vector, of adjacent ones."""
    scale += block * strides[2]
    if SHARED:
        found = tl.load(scale + top // SHARED * strides[3])
    else:
        found = tl.load(scale + top + tl.arange(0, ROWS))
    return found


@triton.jit
def scaled_tile(
    a: tl.tuple, top: Int, m: Int, b: tl.tuple, left: Int, n: Int, first: Int, last: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr, A_SHARED: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr, B_SHARED: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, TILE_K: tl.constexpr,
    TMA: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`a[top:, first:last] @ b[left:, first:last].t()` in float32. A BLOCK_K of 0 spans all of K.

    An operand is its data, its scales, and their strides: the data's across rows and along K, then
    the scales' along K and across rows. With `TMA` the data is a descriptor, read past `last`.
    """
    total = tl.zeros((TILE_R, TILE_C), tl.float32)
    # Given here, the stages cover the scales' loads too.
    for start in tl.range(first, last, TILE_K, num_stages=4 if TMA else 3):
        x = _load(a[0], a[2], top, m, start, last, TILE_R, TILE_K, TMA)
        w = _load(b[0], b[2], left, n, start, last, TILE_C, TILE_K, TMA)
        if x.dtype == tl.uint8:  # every float8 value is exact in float16
            x, w = upcast(x, tl.float16, A_FORMAT, PTX), upcast(w, tl.float16, B_FORMAT, PTX)
        # Each step's sum joins the total in float32, which the tensor cores' own falls short of.
        partial, factor = tl.dot(x, w.T), tl.full((TILE_R, 1), 1.0, tl.float32)
        if A_BLOCK_K:
            found = _scales(a[1], a[2], start // A_BLOCK_K, top, TILE_R, A_SHARED)
            factor *= found if A_SHARED else found[:, None]
        if B_BLOCK_K:
            other = _scales(b[1], b[2], start // B_BLOCK_K, left, TILE_C, B_SHARED)
            if B_SHARED:
                factor *= other
            else:
                partial *= other[None, :]
        total = tl.fma(partial, factor, total)
    if not A_BLOCK_K:
        of_rows = _scales(a[1], a[2], 0, top, TILE_R, A_SHARED)
        total *= of_rows if A_SHARED else of_rows[:, None]
    if not B_BLOCK_K:
        of_columns = _scales(b[1], b[2], 0, left, TILE_C, B_SHARED)
        total *= of_columns if B_SHARED else of_columns[None, :]
    return total


@triton.jit
def product_tiles(
    a: tl.tensor, a_scale: tl.tensor, a_strides: tl.tuple,
    b: tl.tensor, b_scale: tl.tensor, b_strides: tl.tuple,
    bias: tl.tensor, out: tl.tensor, m: Int, n: Int, k: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr, A_SHARED: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr, B_SHARED: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, TILE_K: tl.constexpr,
    HAS_BIAS: tl.constexpr, TMA: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """`a @ b.t() + bias`."""
    down, across = swizzled(tl.program_id(0), tl.cdiv(m, TILE_R), tl.cdiv(n, TILE_C))
    top, left = down * TILE_R, across * TILE_C
    total = scaled_tile(
        (a, a_scale, a_strides), top, m, (b, b_scale, b_strides), left, n, 0, k,
        A_FORMAT, A_BLOCK_K, A_SHARED, B_FORMAT, B_BLOCK_K, B_SHARED,
        TILE_R, TILE_C, TILE_K, TMA, PTX,
    )  # fmt: skip
    rows, columns = top.to(tl.int64) + tl.arange(0, TILE_R), left + tl.arange(0, TILE_C)
    if HAS_BIAS:
        total += tl.load(bias + columns, columns < n, other=0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), inside)
