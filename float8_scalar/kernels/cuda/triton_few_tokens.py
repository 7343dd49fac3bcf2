"""Triton products of a few tokens with float8 weights. `triton_dot.py` describes the operands.

The tensors whose names end in 2 are None, or those of a second product with the same layouts. Then
there are twice as many programs, and the odd ones take it. Triton 3.6 fails on a tuple with a None.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_dot import (
    load_scales,
    scale_offsets,
    transposed_tile,
    upcast,
)
from float8_scalar.kernels.cuda.triton_formats import Int

_VECTOR = tl.constexpr(16)  # the weights of one 128-bit load


@triton.jit
def _either(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.where(tl.program_id(0) % 2 == 0, first, second)


@triton.jit
def gemv(
    a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor,
    bias: tl.tensor, out: tl.tensor,
    a2: tl.tensor, a_scale2: tl.tensor, b2: tl.tensor, b_scale2: tl.tensor,
    bias2: tl.tensor, out2: tl.tensor,
    a_layout: tl.tuple, b_layout: tl.tuple, n: Int, k: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """One token, with no tensor cores. A thread sums each vector that it loads, then scales it."""
    program = tl.program_id(0)
    if out2 is not None:
        program //= 2
        a, b = _either(a, a2), _either(b, b2)
        b_scale, out = _either(b_scale, b_scale2), _either(out, out2)
        if a_scale is not None:
            a_scale = _either(a_scale, a_scale2)
        if bias is not None:
            bias = _either(bias, bias2)
    columns = program.to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    has_column = columns < n
    vectors = tl.arange(0, TILE_K // _VECTOR) * _VECTOR
    steps = vectors[None, :, None] + tl.arange(0, _VECTOR)[None, None, :]
    b += columns[:, None, None] * b_layout[0]
    b_scales = b_scale + scale_offsets(b_layout, columns)
    total = tl.zeros((TILE_N, TILE_K // _VECTOR), tl.float32)
    for start in range(0, k, TILE_K):
        ks = start + steps
        w = tl.load(b + ks, has_column[:, None, None] & (ks < k), other=0.0)
        x = tl.load(a + ks.to(tl.int64) * a_layout[1], ks < k, other=0.0)
        partial = tl.sum(
            upcast(w, tl.float32, B_FORMAT, PTX) * upcast(x, tl.float32, A_FORMAT, PTX), 2
        )
        starts = start + vectors[None, :]
        if A_BLOCK_K:
            partial *= load_scales(a_scale + starts // A_BLOCK_K * a_layout[3], starts < k)
        if B_BLOCK_K:
            places = b_scales[:, None] + starts // B_BLOCK_K * b_layout[3]
            partial *= load_scales(places, has_column[:, None] & (starts < k))
        total += partial
    result = tl.sum(total, 1)
    if A_FORMAT >= 0 and A_BLOCK_K == 0:
        result *= load_scales(a_scale + columns * 0, has_column)
    if B_BLOCK_K == 0:
        result *= load_scales(b_scales, has_column)
    if bias is not None:
        result += tl.load(bias + columns, has_column).to(tl.float32)
    tl.store(out + columns, result.to(out.dtype.element_ty), has_column)


@triton.jit(do_not_specialize=["m"])
def split_k(
    a: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scale: tl.tensor,
    bias: tl.tensor, out: tl.tensor,
    a2: tl.tensor, a_scale2: tl.tensor, b2: tl.tensor, b_scale2: tl.tensor,
    bias2: tl.tensor, out2: tl.tensor,
    a_layout: tl.tuple, b_layout: tl.tuple, m: Int, n: Int, k: Int, span: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    PTX: tl.constexpr, PROMOTE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes an (m, n) matrix for each `span` of K. Programs next to each other share weights."""
    program = tl.program_id(0)
    if out2 is not None:
        program //= 2
        a, b = _either(a, a2), _either(b, b2)
        b_scale, out = _either(b_scale, b_scale2), _either(out, out2)
        if a_scale is not None:
            a_scale = _either(a_scale, a_scale2)
        if bias is not None:
            bias = _either(bias, bias2)
    down, across = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    rows = (program % down).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)
    columns = (program // down % across).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    split = program // (down * across)
    total = transposed_tile(
        a, a_scale, a_layout, rows, rows < m, b, b_scale, b_layout, columns, columns < n,
        split * span, tl.minimum(split * span + span, k),
        A_FORMAT, A_BLOCK_K, B_FORMAT, B_BLOCK_K, TILE_K, False, PTX, PROMOTE,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(tl.float32)[:, None]
    places = (split * m + rows[None, :]) * n + columns[:, None]
    inside = (rows[None, :] < m) & (columns[:, None] < n)
    tl.store(out + places, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor,
    partials2: tl.tensor, bias2: tl.tensor, out2: tl.tensor,
    splits: Int, size: Int, n: Int, MAX_SPLITS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds in a fixed order, so that the result is the same on every run."""
    program = tl.program_id(0)
    if out2 is not None:
        program //= 2
        partials, out = _either(partials, partials2), _either(out, out2)
        if bias is not None:
            bias = _either(bias, bias2)
    places = program * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        total += tl.load(partials + split * size + places, (places < size) & (split < splits), 0.0)
    if bias is not None:
        total += tl.load(bias + places % n).to(tl.float32)
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)
