"""The inner loop of the Triton products that stream float8 weights.

An operand is its data, its scales and a `layout`: the strides of the data across rows and along K,
the same two of the scales, then the block and offset across rows. A plain one has FORMAT -1. A
BLOCK_K of 0 spans all of K.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import Int, float_of, to_float32


def _unpacking(kind: str, shift: int, factor: int) -> tl.constexpr:
    """PTX for four e4m3 codes to four halves, in 14 instructions; `to_float32` takes about 32.

    A magnitude of 0x7F, the NaN, carries into its top bit, which `prmt` then copies over the half.
    Shifted into place, the other magnitudes lack only `factor`, the difference of the biases.
    The shift moves a NaN's ones into the next half, so a mask clears the bits below the code.
    """
    fields = {"kind": kind, "shift": shift, "kept": (0x7FFF >> shift << shift) * 0x10001}
    pair = """
        prmt.b32 half, magnitude, 0, {spread};
        shl.b32 half, half, {shift};
        and.b32 half, half, {kept:#x};
        prmt.b32 high, sign, 0, {raised};
        or.b32 half, half, high;
        fma.rn.{kind}x2 {out}, half, factor, zero;"""
    return tl.constexpr(f"""{{
        .reg .b32 magnitude, carry, sign, half, high, factor, zero;
        mov.b32 factor, {factor * 0x10001:#x};
        mov.b32 zero, 0x80008000;
        and.b32 sign, $2, 0x80808080;
        and.b32 magnitude, $2, 0x7F7F7F7F;
        add.u32 carry, magnitude, 0x01010101;
        and.b32 carry, carry, 0x80808080;
        or.b32 magnitude, magnitude, carry;
        {pair.format(spread="0x9180", raised="0x1404", out="$0", **fields)}
        {pair.format(spread="0xB3A2", raised="0x3424", out="$1", **fields)}
    }}""")


E4M3_TO_FLOAT16 = _unpacking("f16", 7, 0x5C00)  # 2 ** 8
E4M3_TO_BFLOAT16 = _unpacking("bf16", 4, 0x7B80)  # 2 ** 120


# Programs sweep this many row tiles at a time, so that they share their operands in L2.
_SWEEP = tl.constexpr(8)


@triton.jit
def swizzled(index: Int, down: Int, across: Int) -> tuple:
    first = index // (_SWEEP * across) * _SWEEP
    height, place = tl.minimum(down - first, _SWEEP), index % (_SWEEP * across)
    return first + place % height, place // height


@triton.jit
def upcast(q: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Exact. Without float8 instructions, `to_float32` would be slower than an A100's memory."""
    if FORMAT < 0:
        result = q.to(dtype)
    elif PTX and FORMAT == 0 and q.dtype == tl.uint8:
        if dtype == tl.bfloat16:
            half = tl.inline_asm_elementwise(E4M3_TO_BFLOAT16, "=r,=r,r", [q], tl.bfloat16, True, 4)
        else:
            half = tl.inline_asm_elementwise(E4M3_TO_FLOAT16, "=r,=r,r", [q], tl.float16, True, 4)
        result = half.to(dtype)
    else:
        result = to_float32(q, FORMAT).to(dtype)
    return result


@triton.jit
def load_scales(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """They may be exponent bytes."""
    scales = tl.load(pointers, inside, other=0)
    if scales.dtype == tl.uint8:
        result = float_of(scales.to(tl.int32) << 23)
    else:
        result = scales.to(tl.float32)
    return result


@triton.jit
def scale_offsets(layout: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Of each row's first scale. A thread holds up to 32, so 64 bits would spill."""
    return (rows.to(tl.int32) + layout[5]) // layout[4] * layout[2]


@triton.jit
def transposed_tile(
    a: tl.tensor, a_scale: tl.tensor, a_layout: tl.tuple, rows: tl.tensor, has_row: tl.tensor,
    b: tl.tensor, b_scale: tl.tensor, b_layout: tl.tuple, columns: tl.tensor, has_column: tl.tensor,
    first: Int, last: Int,
    A_FORMAT: tl.constexpr, A_BLOCK_K: tl.constexpr,
    B_FORMAT: tl.constexpr, B_BLOCK_K: tl.constexpr,
    TILE_K: tl.constexpr, FAST_ACCUM: tl.constexpr, PTX: tl.constexpr, PROMOTE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`b[columns, first:last] @ a[rows, first:last].t()` in float32, with the scales applied.

    The weights, `b`, are on the left: that side of a tensor core is the long one, and on SM 9.0
    the only one that can come from registers, where the weights are upcast. `PROMOTE` is for
    tensor cores whose float8 sums are short of float32's bits, and which Triton does not relieve.
    """
    PRECISION: tl.constexpr = "tf32x3" if PTX else "ieee"  # Triton has tf32x3 for NVIDIA only
    steps = tl.arange(0, TILE_K)
    ks = (first + steps).to(tl.int64)
    a += rows[None, :] * a_layout[0] + ks[:, None] * a_layout[1]
    b += columns[:, None] * b_layout[0] + ks[None, :] * b_layout[1]
    a_scales, b_scales = scale_offsets(a_layout, rows), scale_offsets(b_layout, columns)
    total = tl.zeros((columns.shape[0], rows.shape[0]), tl.float32)
    for start in range(first, last, TILE_K):
        inside = steps < last - start
        x = tl.load(a, has_row[None, :] & inside[:, None], other=0.0)
        w = tl.load(b, has_column[:, None] & inside[None, :], other=0.0)
        a += tl.full((), TILE_K, tl.int64) * a_layout[1]
        b += tl.full((), TILE_K, tl.int64) * b_layout[1]
        if B_BLOCK_K == 1:  # row scales, seen through a transpose
            along_k = load_scales(b_scale + (start + steps) * b_layout[3], inside)
            w = (upcast(w, tl.float32, B_FORMAT, PTX) * along_k[None, :]).to(x.dtype)
        elif A_FORMAT < 0:
            w = upcast(w, x.dtype, B_FORMAT, PTX)
        elif w.dtype == tl.uint8:
            x, w = upcast(x, tl.float16, A_FORMAT, PTX), upcast(w, tl.float16, B_FORMAT, PTX)
        if A_BLOCK_K > 1 or B_BLOCK_K > 1:
            partial = tl.dot(w, x, input_precision=PRECISION)
            if A_BLOCK_K > 1:
                here = a_scale + start // A_BLOCK_K * a_layout[3]
                partial *= load_scales(here + a_scales, has_row)[None, :]
            if B_BLOCK_K > 1:
                here = b_scale + start // B_BLOCK_K * b_layout[3]
                partial *= load_scales(here + b_scales, has_column)[:, None]
            total += partial
        elif PROMOTE and w.dtype.is_fp8() and not FAST_ACCUM:
            total = tl.fma(tl.dot(w, x), 1.0, total)  # Triton would move a plain sum into the dot
        else:
            IMPRECISE: tl.constexpr = None if FAST_ACCUM or not w.dtype.is_fp8() else TILE_K
            total = tl.dot(w, x, total, input_precision=PRECISION, max_num_imprecise_acc=IMPRECISE)
    if A_FORMAT >= 0 and A_BLOCK_K == 0:
        total *= load_scales(a_scale + a_scales, has_row)[None, :]
    if B_BLOCK_K == 0:
        total *= load_scales(b_scale + b_scales, has_column)[:, None]
    return total
