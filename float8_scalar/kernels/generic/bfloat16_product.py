"""A product on torch's bfloat16 kernel. Every float8 code is exact in bfloat16."""

from functools import cache

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels import compat
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.generic.dequantized_product import SLAB, narrow
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.scales import spread
from float8_scalar.kernels.signatures import UNSUITED, OperandMeta, ProductSignature
from float8_scalar.kernels.works import casts

# On a CPU, a smaller product is over before another kernel could gain anything.
MIN_ROWS, MIN_WEIGHTS = 4, 2**18


@cache
def cpu_has(*instructions: str) -> bool:
    """Any of them. Without such instructions, torch's bfloat16 product is many times slower."""
    return any(map(torch.cpu.get_capabilities().get, instructions))


def size_refusal(signature: ProductSignature) -> str | None:
    (m, k), n = signature.a.shape, signature.b.shape[1]
    is_small = None not in (m, k, n) and (m < MIN_ROWS or k * n < MIN_WEIGHTS)
    return UNSUITED if is_small and signature.gpu is None else None


def _spans_k(meta: OperandMeta, dim: int) -> bool:
    return meta.scale_dtype is not None and (meta.grid is None or meta.grid[dim] == WHOLE)


def _is_exact(meta: OperandMeta, dim: int) -> bool:
    """Its scales can be applied after the sum, or are powers of two, or it has none."""
    return _spans_k(meta, dim) or meta.scale_dtype in (None, torch.float8_e8m0fnu)


def refusal(signature: ProductSignature) -> str | None:
    a, b, gpu = signature.a, signature.b, signature.gpu
    plain = {x.dtype for x in (a, b) if x.scale_dtype is None}
    if gpu is None and not (signature.device.type == "cpu" and cpu_has("avx512_bf16", "bf16")):
        return UNSUITED
    # On a GPU, `dequantize` multiplies beside a plain operand in that operand's dtype already.
    allowed = {torch.bfloat16} if gpu is None else set()
    if (a.scale_dtype or b.scale_dtype) is None or not plain <= allowed:
        return UNSUITED
    is_empty = 0 in (*a.shape, *b.shape)
    if is_empty or torch.float64 in (signature.dtype, a.scale_dtype, b.scale_dtype):
        return UNSUITED
    if gpu is not None and 0 < gpu.sm < 80:
        return "it needs SM 8.0 or later"
    if not (_is_exact(a, 1) and _is_exact(b, 0)):
        return "scales that differ along the sum would round its terms in bfloat16"
    if signature.dtype != torch.bfloat16 and gpu is None:
        return "this result is more exact than bfloat16's rounding of its sums"
    return size_refusal(signature)


def codes_of(x: Scaled) -> Tensor:
    return casts.dequantize(Scaled(x.qdata, x.scale.new_ones(()), None), torch.bfloat16)


def _values(x: Operand, is_scaled_later: bool) -> Tensor:
    if not isinstance(x, Scaled):
        return x
    return codes_of(x) if is_scaled_later else casts.dequantize(x, torch.bfloat16)


def _slabs(b: Operand) -> list[Operand]:
    if not isinstance(b, Scaled) or b.qdata.numel() <= 4 * SLAB:
        return [b]
    k, n = b.qdata.shape
    step = max(2 * SLAB // k, 256)
    return [narrow(b, 1, start, step) for start in range(0, n, step)]


def run(
    signature: ProductSignature,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    a, b = unpadded(a, b, shape)
    later = _spans_k(signature.a, 1), _spans_k(signature.b, 0)
    left = _values(a, later[0])
    first, second = (
        spread(x.scale, x.qdata.shape, x.grid) if isinstance(x, Scaled) and is_later else None
        for x, is_later in zip((a, b), later, strict=True)
    )
    if signature.gpu:
        out = compat.mm_to_float32(left, _values(b, later[1]))
    else:
        parts = [left @ _values(slab, later[1]) for slab in _slabs(b)]
        out = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        if extension.native is not None:
            return _rescaled(out.contiguous(), first, second, bias)
        out = out.float()
    for scale in (first, second):
        out = out if scale is None else out.mul_(scale)
    return (out if bias is None else out.add_(bias)).to(dtype)


def _rescaled(
    sums: Tensor, of_rows: Tensor | None, of_columns: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Torch's five passes over the sums would take as long as all the casts."""
    m, n = sums.shape
    vectors = [
        sums.new_full((size,), neutral, dtype=torch.float32)
        if given is None
        else given.reshape(-1).float().expand(size).contiguous()
        for given, size, neutral in ((of_rows, m, 1), (of_columns, n, 1), (bias, n, -0.0))
    ]
    addresses = (each.data_ptr() for each in (sums, *vectors))
    extension.native.rescale(*addresses, m, n, torch.get_num_threads())
    return sums


def onednn_refusal(signature: ProductSignature) -> str | None:
    """Torch hands a CPU's float8 product to oneDNN where there is AMX, and else emulates it."""
    a, b = signature.a, signature.b
    if signature.gpu is not None or signature.device.type != "cpu" or not cpu_has("amx_bf16"):
        return UNSUITED
    if any(x.grid is not None or x.scale_dtype != torch.float32 for x in (a, b)):
        return UNSUITED
    is_known = {a.dtype, b.dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2}
    if not is_known or signature.dtype == torch.float64 or 0 in (*a.shape, *b.shape):
        return UNSUITED
    return size_refusal(signature)


def run_onednn(
    signature: ProductSignature,
    a: Scaled,
    b: Scaled,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    (left, first, _), (right, second, _) = unpadded(a, b, shape)
    wide = dtype if bias is None else torch.float32
    out = compat.scaled_mm(left.contiguous(), right, first, second, out_dtype=wide)
    return (out if bias is None else out.add_(bias)).to(dtype)
