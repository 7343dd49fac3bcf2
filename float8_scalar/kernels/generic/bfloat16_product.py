"""A product on torch's bfloat16 kernel. Every float8 code is exact in bfloat16."""

from functools import cache

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels import compat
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


def _scales_outside(signature: ProductSignature) -> bool:
    return _spans_k(signature.a, 1) and _spans_k(signature.b, 0)


def refusal(signature: ProductSignature) -> str | None:
    a, b, gpu = signature.a, signature.b, signature.gpu
    plain = {x.dtype for x in (a, b) if x.scale_dtype is None}
    if gpu is None and not (signature.device.type == "cpu" and cpu_has("avx512_bf16", "bf16")):
        return UNSUITED
    # On a GPU, `dequantize` multiplies beside a plain operand in that operand's dtype already.
    if (a.scale_dtype or b.scale_dtype) is None or plain - (
        {torch.bfloat16} if gpu is None else set()
    ):
        return UNSUITED
    if torch.float64 in (signature.dtype, a.scale_dtype, b.scale_dtype) or 0 in (
        *a.shape,
        *b.shape,
    ):
        return UNSUITED
    if gpu is not None and 0 < gpu.sm < 80:
        return "it needs SM 8.0 or later"
    if signature.dtype != torch.bfloat16 and not (gpu and _scales_outside(signature)):
        return "this result is more exact than bfloat16's rounding of its terms or sums"
    return size_refusal(signature)


def codes_of(x: Scaled) -> Tensor:
    return casts.dequantize(Scaled(x.qdata, x.scale.new_ones(()), None), torch.bfloat16)


def run(
    signature: ProductSignature,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """Scales that differ along the sum go into the operands, as `dequantize()` puts them."""
    a, b = unpadded(a, b, shape)
    if isinstance(a, Scaled) and isinstance(b, Scaled) and _scales_outside(signature):
        pair = codes_of(a), codes_of(b)
        out = compat.mm_to_float32(*pair) if signature.gpu else torch.mm(*pair).float()
        for qdata, scale, grid in (a, b):
            out.mul_(spread(scale, qdata.shape, grid))
        return (out if bias is None else out.add_(bias)).to(dtype)
    left = casts.dequantize(a, dtype) if isinstance(a, Scaled) else a

    def part(right: Operand, added: Tensor | None) -> Tensor:
        values = casts.dequantize(right, dtype) if isinstance(right, Scaled) else right
        return left @ values if added is None else torch.addmm(added.to(dtype), left, values)

    if signature.gpu or not isinstance(b, Scaled) or b.qdata.numel() <= 4 * SLAB:
        return part(b, bias)
    n, step = b.qdata.shape[1], max(2 * SLAB // b.qdata.shape[0], 256)
    biases = [None] * n if bias is None else bias.split(step)
    return torch.cat([part(narrow(b, 1, i, step), biases[i // step]) for i in range(0, n, step)], 1)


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
