"""Products on the CPU: fused for a few rows, else decoded and given to torch's float32 kernel."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE, Grid, scale_shape
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.cpu import casts, extension
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS
from float8_scalar.kernels.scaled import Operand, Path, Scaled

# With more rows, decoding is a small share of the work and torch's blocked kernel is as fast.
FUSED_MAX_ROWS = 32

FUSED = Path("cpu_fused", f"with up to {FUSED_MAX_ROWS} rows, weights are decoded as they are read")
_MANY_ROWS = Path("decode", f"with over {FUSED_MAX_ROWS} rows, a float32 product is as fast")
_NOT_BUILT = Path("decode", "the C extension is not built; reinstall with a C compiler present")
_NO_AVX2 = Path("decode", "the fused product needs AVX2")
_NOT_COVERED = Path("decode", "the fused product needs float8 weights and no float64")


def choose(rows: int, float8_weights: bool, dtype: torch.dtype) -> Path:
    if extension.native is None:
        return _NOT_BUILT
    if extension.native.INSTRUCTIONS != "avx2":
        return _NO_AVX2
    if not float8_weights or dtype not in DTYPE_IDS:
        return _NOT_COVERED
    return FUSED if rows <= FUSED_MAX_ROWS else _MANY_ROWS


@lru_cache(maxsize=1024)
def _weight_arguments(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    scales_dtype: torch.dtype,
    scales: tuple[int, ...],
    scale_strides: tuple[int, ...],
    grid: Grid,
) -> tuple[int, ...] | None:
    """What the extension needs to know of (out, in) weights, or None if it cannot take them."""
    if dtype not in FORMAT_IDS or scales_dtype != torch.float32 or len(shape) != 2 or 0 in shape:
        return None
    if 1 not in strides or len(grid or shape) != 2 or scales != scale_shape(shape, grid):
        return None
    (n, k), ((n_block, n_offset), (k_block, k_offset)) = shape, grid or (WHOLE, WHOLE)
    axes = (k, k_block or k, k_offset, n, n_block or n, n_offset)
    return (*axes, FORMAT_IDS[dtype], *strides[::-1], *(scale_strides[::-1] or (0, 0)))


def fused_linear(
    x: Tensor, weights: Scaled, dtype: torch.dtype, bias: Tensor | None
) -> Tensor | None:
    """`x @ weights.t() + bias` for CPU tensors, or None if they do not suit the fused kernel.

    A token through a small layer takes microseconds, so this checks its arguments in one go.
    """
    qdata, scale, grid = weights
    arguments = _weight_arguments(
        qdata.dtype, qdata.shape, qdata.stride(), scale.dtype, scale.shape, scale.stride(), grid
    )
    x_dtype, bias_dtype = DTYPE_IDS.get(x.dtype), 0 if bias is None else DTYPE_IDS.get(bias.dtype)
    if arguments is None or x_dtype is None or bias_dtype is None:
        return None
    *leading, k = x.shape
    rows, n = math.prod(leading), arguments[3]
    if k != arguments[0] or rows == 0 or choose(rows, True, dtype) is not FUSED:
        return None
    if bias is not None and (bias.shape != (n,) or not (bias := bias.contiguous()).data_ptr()):
        return None
    x, out = x.contiguous(), x.new_empty((*leading, n), dtype=dtype)
    extension.native.product(
        out.data_ptr(), DTYPE_IDS[dtype], x.data_ptr(), x_dtype,
        0 if bias is None else bias.data_ptr(), bias_dtype,
        qdata.data_ptr(), scale.data_ptr(), torch.get_num_threads(), rows, *arguments,
    )  # fmt: skip
    return out


def matmul(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    wide = scale_dtype(dtype)
    left = casts.dequantize(a, wide) if isinstance(a, Scaled) else a
    if isinstance(b, Scaled) and (out := fused_linear(left, b.t(), dtype, bias)) is not None:
        return out
    left = left.to(wide)
    right = casts.dequantize(b, wide) if isinstance(b, Scaled) else b.to(wide)
    return (left @ right if bias is None else torch.addmm(bias.to(wide), left, right)).to(dtype)
