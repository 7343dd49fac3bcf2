"""A Triton product for what torch has no kernel for: other blocks, and older GPUs."""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_dot import upcast
from float8_scalar.kernels.cuda.triton_formats import Int

# Programs sweep this many row tiles at a time, so that they share their operands in L2.
_SWEEP = tl.constexpr(8)


@triton.jit
def product_tiles(
    a: tl.tensor, a_stride: Int, a_stride_k: Int,
    a_scale: tl.tensor, a_scale_stride: Int, a_scale_stride_k: Int, a_block: Int, a_offset: Int,
    b: tl.tensor, b_stride: Int, b_stride_k: Int,
    b_scale: tl.tensor, b_scale_stride: Int, b_scale_stride_k: Int, b_block: Int, b_offset: Int,
    bias: tl.tensor, out: tl.tensor, m: Int, n: Int, k: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr,
    HAS_BIAS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    PTX: tl.constexpr,
) -> None:  # fmt: skip
    """`a @ b.t() + bias`. A BLOCK_K of 0 spans all of k."""
    sweep_size = _SWEEP * tl.cdiv(n, TILE_N)
    first = tl.program_id(0) // sweep_size * _SWEEP
    height = tl.minimum(tl.cdiv(m, TILE_M) - first, _SWEEP)
    place = tl.program_id(0) % sweep_size
    rows = (first + place % height).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)
    columns = (place // height).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    steps = tl.arange(0, TILE_K).to(tl.int64)
    a_scales = a_scale + (rows + a_offset) // a_block * a_scale_stride
    b_scales = b_scale + (columns + b_offset) // b_block * b_scale_stride
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        ks = start + steps
        left = tl.load(
            a + rows[:, None] * a_stride + ks[None, :] * a_stride_k,
            (rows[:, None] < m) & (ks[None, :] < k),
            other=0.0,
        )
        right = tl.load(
            b + columns[None, :] * b_stride + ks[:, None] * b_stride_k,
            (columns[None, :] < n) & (ks[:, None] < k),
            other=0.0,
        )
        if left.dtype == tl.uint8:  # every float8 value is exact in float16
            partial = tl.dot(
                upcast(left, tl.float16, A_FORMAT, PTX), upcast(right, tl.float16, B_FORMAT, PTX)
            )
        else:
            partial = tl.dot(left, right)
        a_step = start // A_BLOCK_K * a_scale_stride_k if A_BLOCK_K else 0
        partial *= tl.load(a_scales + a_step, rows < m, other=0.0)[:, None]
        b_step = start // B_BLOCK_K * b_scale_stride_k if B_BLOCK_K else 0
        total += partial * tl.load(b_scales + b_step, columns < n, other=0.0)[None, :]
    if HAS_BIAS:
        total += tl.load(bias + columns, columns < n, other=0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), inside)
