"""A product of a few rows on the CPU, which decodes the weights as it reads them."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels import casts
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import UNSUITED, Factor, ProductSignature

# With more rows, decoding is a small share of the work and torch's blocked kernel is as fast.
MAX_ROWS = 32


def refusal(signature: ProductSignature) -> str | None:
    a, b, bias = signature.a, signature.b, signature.bias
    if signature.gpu is not None or signature.device.type != "cpu" or b.scale_dtype is None:
        return UNSUITED
    if extension.native is None:
        return extension.NOT_BUILT
    if extension.native.INSTRUCTIONS == "portable":
        return "it needs AVX2"
    if (a.shape[0] or 0) > MAX_ROWS:
        return f"with over {MAX_ROWS} rows, a float32 product is as fast"
    dtypes = {signature.dtype, a.scale_dtype or a.dtype, bias.dtype if bias else torch.float32}
    if not dtypes <= DTYPE_IDS.keys() or b.scale_dtype != torch.float32:
        return "it has no float64"
    is_padded = a.shape[1] != b.shape[0] or signature.shape not in (None, (a.shape[0], b.shape[1]))
    if is_padded or 0 in (*a.shape, *b.shape) or 1 not in (b.strides or [1]):
        return "the operands are empty or padded, or the weights have no unit stride"
    return None


@lru_cache(maxsize=1024)
def _weight_arguments(b: Factor) -> tuple[int, ...]:
    (k, n), ((k_block, k_offset), (n_block, n_offset)) = b.shape, b.grid or (WHOLE, WHOLE)
    axes = (k, k_block or k, k_offset, n, n_block or n, n_offset)
    return (*axes, FORMAT_IDS[b.dtype], *b.strides, *(b.scale_strides or (0, 0)))


def run(signature: ProductSignature, a: Operand, b: Scaled, bias: Tensor | None, *_: Any) -> Tensor:
    x = (casts.dequantize(a, torch.float32) if isinstance(a, Scaled) else a).contiguous()
    rows, dtype = signature.a.shape[0], signature.dtype
    out, added = x.new_empty((rows, signature.b.shape[1]), dtype=dtype), (0, 0)
    if bias is not None:
        bias = bias.contiguous()
        added = bias.data_ptr(), DTYPE_IDS[bias.dtype]
        if not added[0]:
            raise ValueError("the bias has no memory; its storage may have been freed")
    extension.native.product(
        out.data_ptr(), DTYPE_IDS[dtype], x.data_ptr(), DTYPE_IDS[x.dtype], *added,
        b.qdata.data_ptr(), b.scale.data_ptr(), torch.get_num_threads(), rows,
        *_weight_arguments(signature.b),
    )  # fmt: skip
    return out
