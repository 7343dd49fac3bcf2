"""The Triton grouped products. `grouped.py` has the two forms.

With many tokens and `TMA`, the loop and the operands are those of `triton_product.py`, and a stack
is one matrix. Otherwise they are those of `triton_dot.py`.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_dot import swizzled, transposed_tile
from float8_scalar.kernels.cuda.triton_formats import Int
from float8_scalar.kernels.cuda.triton_product import scaled_tile


@triton.jit
def _clamped(offset: Int, size: Int) -> tl.tensor:
    """Before it is narrowed, so that no offset can wrap around and point outside the operands."""
    return tl.minimum(tl.maximum(offset, 0), size).to(tl.int32)


@triton.jit(do_not_specialize=["groups", "m"])
def grouped_rows(
    a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor,
    ends: tl.tensor, out: tl.tensor, is_valid: tl.tensor,
    a_layout: tl.tuple, b_layout: tl.tuple, stack: tl.tuple, groups: Int, m: Int, n: Int, k: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr, GROUPS: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    FAST_ACCUM: tl.constexpr, PTX: tl.constexpr, PROMOTE: tl.constexpr,
    TMA: tl.constexpr = False, A_SHARED: tl.constexpr = 0, B_SHARED: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Each program finds its tile from `ends`. There are enough for any routing; spare ones exit.

    The rows after the last group are one more group, with nothing to sum. `stack` holds the strides
    of b and its scales from group to group, then the scales' block and offset.
    """
    each = tl.arange(0, GROUPS)
    starts = tl.load(ends + each - 1, (each > 0) & (each <= groups), other=0)
    stops = tl.load(ends + each, each < groups, other=0)
    stops = tl.where(each == groups, m, stops)
    valid = tl.min((starts <= stops).to(tl.int32)) > 0
    tl.store(is_valid, valid, tl.program_id(0) == 0)
    counts = tl.cdiv((stops - starts).to(tl.int32), TILE_M)
    across = tl.cdiv(n, TILE_N)
    down, right = swizzled(tl.program_id(0), tl.num_programs(0) // across, across)
    if valid & (down < tl.sum(counts)):
        is_before = tl.cumsum(counts, 0) <= down
        group = tl.sum(is_before.to(tl.int64))
        top = tl.sum(tl.where(each == group, starts, 0)).to(tl.int64)
        top += (down - tl.sum(tl.where(is_before, counts, 0))) * TILE_M
        rows = top + tl.arange(0, TILE_M)
        has_row = rows < tl.sum(tl.where(each == group, stops, 0))
        columns = right.to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
        is_group = group < groups
        if TMA:
            left = tl.minimum(group, groups - 1).to(tl.int32) * n + right * TILE_N
            total = scaled_tile(
                (a, a_scale, a_layout), top.to(tl.int32), m, (b, b_scale, b_layout), left, n,
                0, k * is_group.to(tl.int32), A_FORMAT, A_BLOCK_K, A_SHARED,
                B_FORMAT, B_BLOCK_K, B_SHARED, TILE_M, TILE_N, TILE_K, True, PTX,
            )  # fmt: skip
            total = tl.where(is_group, total, 0.0).T
        else:
            total = transposed_tile(
                a, a_scale, a_layout, rows, has_row & is_group,
                b + group * stack[0], b_scale + (group + stack[3]) // stack[2] * stack[1],
                b_layout, columns, (columns < n) & is_group, 0, k * is_group.to(tl.int32),
                A_FORMAT, A_BLOCK_K, B_FORMAT, B_BLOCK_K, TILE_K, FAST_ACCUM, PTX, PROMOTE,
            )  # fmt: skip
        inside = has_row[None, :] & (columns[:, None] < n)
        tl.store(out + rows[None, :] * n + columns[:, None], total.to(out.dtype.element_ty), inside)


@triton.jit
def grouped_sums(
    a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor,
    ends: tl.tensor, out: tl.tensor, a_layout: tl.tuple, b_layout: tl.tuple, m: Int, n: Int, k: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    FAST_ACCUM: tl.constexpr, PTX: tl.constexpr, PROMOTE: tl.constexpr,
    TMA: tl.constexpr = False, A_SHARED: tl.constexpr = 0, B_SHARED: tl.constexpr = 0,
) -> None:  # fmt: skip
    """Each group sums over its own span of K."""
    height, across = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    group = (tl.program_id(0) // (height * across)).to(tl.int64)
    down, right = swizzled(tl.program_id(0) % (height * across), height, across)
    rows = down.to(tl.int64) * TILE_M + tl.arange(0, TILE_M)
    columns = right.to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    # They are multiples of 16 already. This shows it to Triton, which then loads whole vectors.
    first = _clamped(tl.load(ends + group - 1, group > 0, other=0), k) // 16 * 16
    last = _clamped(tl.load(ends + group), k) // 16 * 16
    if TMA:
        total = scaled_tile(
            (a, a_scale, a_layout), down * TILE_M, m, (b, b_scale, b_layout), right * TILE_N, n,
            first, last, A_FORMAT, A_BLOCK_K, A_SHARED, B_FORMAT, B_BLOCK_K, B_SHARED,
            TILE_M, TILE_N, TILE_K, True, PTX,
        ).T  # fmt: skip
    else:
        if A_BLOCK_K == 0:
            a_scale += group * a_layout[3]
        if B_BLOCK_K == 0:
            b_scale += group * b_layout[3]
        total = transposed_tile(
            a, a_scale, a_layout, rows, rows < m, b, b_scale, b_layout, columns, columns < n,
            first, last, A_FORMAT, A_BLOCK_K, B_FORMAT, B_BLOCK_K, TILE_K, FAST_ACCUM, PTX, PROMOTE,
        )  # fmt: skip
    places = (group * m + rows[None, :]) * n + columns[:, None]
    inside = (rows[None, :] < m) & (columns[:, None] < n)
    tl.store(out + places, total.to(out.dtype.element_ty), inside)
