"""Products on the CPU: fused for a few rows, else decoded and given to torch's float32 kernel."""

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.cpu import casts, extension
from float8_scalar.kernels.cpu.extension import DTYPE_IDS, FORMAT_IDS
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


def _fused(x: Tensor, weights: Scaled, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    qdata, scale, grid = weights
    if 1 not in qdata.stride():
        qdata = qdata.clone(memory_format=torch.contiguous_format)
    (m, k), n = x.shape, qdata.shape[1]
    (k_block, k_offset), (n_block, n_offset) = grid or (WHOLE, WHOLE)
    out = x.new_empty(m, n, dtype=dtype)
    extension.native.product(
        *(out.data_ptr(), DTYPE_IDS[dtype], torch.get_num_threads(), m),
        *(x.data_ptr(), DTYPE_IDS[x.dtype], *x.stride()),
        *((0, 0, 0) if bias is None else (bias.data_ptr(), DTYPE_IDS[bias.dtype], bias.stride(0))),
        *(qdata.data_ptr(), FORMAT_IDS[qdata.dtype], *qdata.stride()),
        *(scale.data_ptr(), *(scale.stride() or (0, 0))),
        *(k, k_block or k, k_offset, n, n_block or n, n_offset),
    )
    return out


def matmul(a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None) -> Tensor:
    wide = scale_dtype(dtype)
    left = casts.dequantize(a, wide) if isinstance(a, Scaled) else a
    if (
        isinstance(b, Scaled)
        and choose(left.shape[0], b.qdata.dtype in FORMAT_IDS, dtype) is FUSED
        and b.scale.dtype == torch.float32
        and left.dtype in DTYPE_IDS
        and (bias is None or bias.dtype in DTYPE_IDS)
        and left.numel() * b.qdata.numel() > 0
    ):
        return _fused(left, b, dtype, bias)
    left = left.to(wide)
    right = casts.dequantize(b, wide) if isinstance(b, Scaled) else b.to(wide)
    return (left @ right if bias is None else torch.addmm(bias.to(wide), left, right)).to(dtype)
