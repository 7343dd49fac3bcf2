"""A Triton product for what torch has no kernel for: other blocks, older cards, plain inputs."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels.cuda import trust
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.cuda.triton_formats import Int, decode
from float8_scalar.kernels.ids import FORMAT_IDS
from float8_scalar.kernels.scaled import Operand, Scaled, data_of

# Programs sweep this many row tiles at a time, so that they share their operands in L2.
_SWEEP = tl.constexpr(8)


@triton.jit
def product_tiles(
    a: tl.tensor, a_stride: Int, a_stride_k: Int,
    a_scale: tl.tensor, a_scale_stride: Int, a_scale_stride_k: Int, a_block: Int, a_offset: Int,
    b: tl.tensor, b_stride: Int, b_stride_k: Int,
    b_scale: tl.tensor, b_scale_stride: Int, b_scale_stride_k: Int, b_block: Int, b_offset: Int,
    bias: tl.tensor, out: tl.tensor, m: Int, n: Int, k: Int,
    A_FORMAT: tl.constexpr, A_DEPTH: tl.constexpr, B_FORMAT: tl.constexpr, B_DEPTH: tl.constexpr,
    HAS_BIAS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`a @ b.t() + bias`. A plain `a` has format -1. A DEPTH is the block along k, or 0 for all."""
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
        depth = start + steps
        left = tl.load(
            a + rows[:, None] * a_stride + depth[None, :] * a_stride_k,
            (rows[:, None] < m) & (depth[None, :] < k),
            other=0.0,
        )
        right = tl.load(
            b + columns[None, :] * b_stride + depth[:, None] * b_stride_k,
            (columns[None, :] < n) & (depth[:, None] < k),
            other=0.0,
        )
        if A_FORMAT < 0:
            part = tl.dot(left, decode(right, B_FORMAT).to(left.dtype), input_precision=PRECISION)
        elif left.dtype == tl.uint8:  # every float8 value is exact in float16
            part = tl.dot(
                decode(left, A_FORMAT).to(tl.float16), decode(right, B_FORMAT).to(tl.float16)
            )
        else:
            part = tl.dot(left, right)
        if A_FORMAT >= 0:
            a_step = start // A_DEPTH * a_scale_stride_k if A_DEPTH else 0
            part *= tl.load(a_scales + a_step, rows < m, other=0.0)[:, None]
        b_step = start // B_DEPTH * b_scale_stride_k if B_DEPTH else 0
        total += part * tl.load(b_scales + b_step, columns < n, other=0.0)[None, :]
    if HAS_BIAS:
        total += tl.load(bias + columns, columns < n, other=0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), inside)


def _arguments(operand: Operand, native: bool) -> tuple[tuple[Any, ...], int, int]:
    """The kernel's eight arguments for an operand, its FORMAT and its DEPTH."""
    if isinstance(operand, Tensor):
        return (operand, *operand.stride(), operand, 0, 0, 1, 0), -1, 0
    qdata, scale, grid = operand
    (block, offset), (depth, _) = grid or (WHOLE, WHOLE)
    data = qdata if native else qdata.view(torch.uint8)
    scales = (scale, *(scale.stride() or (0, 0)), block or qdata.shape[0], offset)
    return (data, *qdata.stride(), *scales), FORMAT_IDS[qdata.dtype], depth or 0


def matmul(a: Operand, b: Scaled, dtype: torch.dtype, bias: Tensor | None, card: Card) -> Tensor:
    """`a @ b.t() + bias`."""
    (m, k), n = data_of(a).shape, b.qdata.shape[0]
    native = all(card.reads(each.qdata.dtype) for each in (a, b) if isinstance(each, Scaled))
    left, a_format, a_depth = _arguments(a, native)
    right, b_format, b_depth = _arguments(b, native)
    # Few rows are bound by reading the weights, which narrow tiles spread over more of the card.
    tile_m, tile_n = (16, 32) if m <= 16 else (64, 32) if m <= 64 else (128, 128)
    deepest = 64 if data_of(a).element_size() == 4 or (tile_m == 128 and not native) else 128
    out = b.qdata.new_empty((m, n), dtype=dtype)
    trust.launch(
        product_tiles,
        -(-m // tile_m) * -(-n // tile_n),
        *left,
        *right,
        *(out if bias is None else bias.contiguous(), out, m, n, k),
        A_FORMAT=a_format,
        A_DEPTH=a_depth,
        B_FORMAT=b_format,
        B_DEPTH=b_depth,
        HAS_BIAS=bias is not None,
        TILE_M=tile_m,
        TILE_N=tile_n,
        TILE_K=math.gcd(deepest, a_depth, b_depth),
        PRECISION="tf32x3" if card.sm else "ieee",  # Triton has tf32x3 for NVIDIA only
        num_warps=8 if tile_m == 128 else 4,
        num_stages=3,
    )
    return out
