"""Reading and writing the tiles of a Triton cast. An input may be computed as it is read.

`sizes` holds the rows and columns of the matrix, then those of the padded result. `source` holds
each input tensor followed by its row stride; a plain matrix has its column stride too. Indices are
64-bit. OP and ACTIVATION are the numbers of `kernels.ids` and `kernels.computed`.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import Int, to_float32

PLAIN, GATED, GATED_BACKWARD = (tl.constexpr(i) for i in range(3))
SILU, GELU, GELU_TANH = (tl.constexpr(i) for i in range(3))


@triton.jit
def tile_count(sizes: tl.tuple, TILE_R: tl.constexpr, TILE_C: tl.constexpr) -> Int:
    return ((sizes[2] - 1) // TILE_R + 1) * ((sizes[3] - 1) // TILE_C + 1)


@triton.jit
def corner(index: Int, sizes: tl.tuple, TILE_R: tl.constexpr, TILE_C: tl.constexpr) -> tuple:
    across = (sizes[3] - 1) // TILE_C + 1
    return (index // across).to(tl.int64) * TILE_R, (index % across).to(tl.int64) * TILE_C


@triton.jit
def places(
    top: Int, left: Int, rows: Int, columns: Int, stride_r: Int, stride_c: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> tuple:  # fmt: skip
    """Offsets, and which are inside. The mask is worked out in 32 bits, which saves registers."""
    r, c = tl.arange(0, TILE_R)[:, None], tl.arange(0, TILE_C)[None, :]
    height = tl.minimum(rows - top, TILE_R).to(tl.int32)
    width = tl.minimum(columns - left, TILE_C).to(tl.int32)
    return (top + r) * stride_r + (left + c) * stride_c, (r < height) & (c < width)


@triton.jit
def _load(
    x: tl.tensor, stride_r: Int, stride_c: Int, top: Int, left: Int, rows: Int, columns: Int,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets, inside = places(top, left, rows, columns, stride_r, stride_c, TILE_R, TILE_C)
    return tl.load(x + offsets, inside, other=0.0)


@triton.jit
def _load_gated(
    source: tl.tuple, top: Int, left: Int, rows: Int, columns: Int, WHICH: tl.constexpr,
    INPUT_FORMAT: tl.constexpr, TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gate, up or the gradient. The first two may be float8, with a scale for each 128 columns."""
    AT: tl.constexpr = WHICH * (2 if INPUT_FORMAT < 0 else 4)
    x = _load(source[AT], source[AT + 1], 1, top, left, rows, columns, TILE_R, TILE_C)
    if INPUT_FORMAT >= 0 and WHICH < 2:
        r = top + tl.arange(0, TILE_R)[:, None]
        c = left + tl.arange(0, TILE_C)[None, :] if TILE_C > 128 else left
        scales = source[AT + 2] + r * source[AT + 3] + c // 128
        result = to_float32(x, INPUT_FORMAT) * tl.load(
            scales, (r < rows) & (c < columns), other=0.0
        )
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def _activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple:
    """Each is `x` times a distribution function. This gives the value and the derivative."""
    if ACTIVATION == GELU:
        # 1 + erf cancels in the left tail, which e5m2 resolves. This is a least-squares fit of the
        # tail over the density (Mills' ratio), within 1e-6 of it for |x| up to 14.
        density = tl.exp(-0.5 * x * x) * 0.3989422804014327
        t = 1 / (1 + 0.25 * tl.abs(x))
        ratio = 0.701770604 + t * (-0.361968726 + t * 0.0598401092)
        ratio = 0.093263641 + t * (0.478362501 + t * (-0.472897202 + t * ratio))
        ratio = 0.250137806 + t * (0.247268334 + t * (0.257536739 + t * ratio))
        tail = density * t * ratio
        share = tl.where(x < 0, tail, 1 - tail)
    elif ACTIVATION == GELU_TANH:
        share = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        density = share * (1 - share) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    else:
        share = tl.sigmoid(x)
        density = share * (1 - share)
    return x * share, share + x * density


@triton.jit
def read(
    source: tl.tuple, top: Int, left: Int, sizes: tl.tuple,
    OP: tl.constexpr, ACTIVATION: tl.constexpr, INPUT_FORMAT: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr,
) -> tuple:  # fmt: skip
    """A float32 tile of each matrix that the source stands for."""
    rows, columns = sizes[0], sizes[1]
    if OP == PLAIN:
        x = _load(source[0], source[1], source[2], top, left, rows, columns, TILE_R, TILE_C)
        tiles = (x.to(tl.float32),)
    else:
        gate = _load_gated(source, top, left, rows, columns, 0, INPUT_FORMAT, TILE_R, TILE_C)
        up = _load_gated(source, top, left, rows, columns, 1, INPUT_FORMAT, TILE_R, TILE_C)
        value, derivative = _activation(gate, ACTIVATION)
        if OP == GATED:
            tiles = (value * up,)
        else:
            grad = _load_gated(source, top, left, rows, columns, 2, INPUT_FORMAT, TILE_R, TILE_C)
            tiles = (grad * up * derivative, grad * value)  # type: ignore[assignment]
    return tiles


@triton.jit
def store_codes(
    q: tl.tensor, codes: tl.tensor, top: Int, left: Int, sizes: tl.tuple, COLUMN_MAJOR: tl.constexpr
) -> None:
    TILE_R: tl.constexpr = codes.shape[0]
    TILE_C: tl.constexpr = codes.shape[1]
    if COLUMN_MAJOR:
        offsets, inside = places(top, left, sizes[2], sizes[3], 1, sizes[2], TILE_R, TILE_C)
    else:
        offsets, inside = places(top, left, sizes[2], sizes[3], sizes[3], 1, TILE_R, TILE_C)
    tl.store(q + offsets, codes.to(q.dtype.element_ty, bitcast=True), inside)
