"""Products that dequantize their float8 operands, and then take torch's high-precision kernel."""

import torch
from torch import Tensor

from float8_scalar.blocks import count, replace
from float8_scalar.kernels import reference
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature
from float8_scalar.kernels.works import casts

# On a CPU a larger weight is dequantized this many elements at a time. In float32 the whole of it
# would take four times the memory that it is stored in, and would not stay in the cache.
SLAB = 2**21


def refusal(signature: ProductSignature) -> str | None:
    if signature.a.scale_dtype is None and signature.b.scale_dtype is None:
        return UNSUITED
    if signature.gpu is None and signature.device.type != "cpu":
        return f"there are no float8 kernels for {signature.device.type} devices"
    return extension.NOT_BUILT if signature.gpu is None and extension.native is None else None


def high_precision_refusal(signature: ProductSignature) -> str | None:
    is_high_precision = signature.a.scale_dtype is None and signature.b.scale_dtype is None
    return None if is_high_precision and signature.gpu is not None else UNSUITED


def run(
    signature: ProductSignature,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    (m, k), (rows, n) = signature.a.shape, signature.b.shape
    if signature.tracer or k != rows or shape not in (None, (m, n)):
        a, b = unpadded(a, b, shape)
    wide = torch.promote_types(dtype, torch.float32)
    # Beside a plain half-precision operand, float32 would give up the tensor cores for nothing.
    if signature.gpu and any(isinstance(x, Tensor) and x.dtype == dtype for x in (a, b)):
        wide = dtype
    left = casts.dequantize(a, wide) if isinstance(a, Scaled) else a.to(wide)
    is_on_cpu = not (signature.gpu or signature.tracer)
    if isinstance(b, Scaled) and is_on_cpu and b.qdata.numel() > 2 * SLAB:
        out = _in_slabs(left, b)
        return (out if bias is None else out.add_(bias)).to(dtype)
    right = casts.dequantize(b, wide) if isinstance(b, Scaled) else b.to(wide)
    return (left @ right if bias is None else torch.addmm(bias.to(wide), left, right)).to(dtype)


def _in_slabs(left: Tensor, right: Scaled) -> Tensor:
    """Cuts the longer side of `right`, so that each product stays wide."""
    (k, n), out = right.qdata.shape, left.new_zeros(len(left), right.qdata.shape[1])
    step = max(SLAB // min(k, n), 256)
    for start in range(0, max(k, n), step):
        span = slice(start, start + step)
        slab = casts.dequantize(narrow(right, int(n >= k), start, step), left.dtype)
        out[:, span].addmm_(left, slab) if n >= k else out.addmm_(left[:, span], slab)
    return out


def narrow(x: Scaled, dim: int, start: int, length: int) -> Scaled:
    qdata = x.qdata.narrow(dim, start, min(length, x.qdata.shape[dim] - start))
    if x.grid is None or (block := x.grid[dim][0]) is None:
        return x._replace(qdata=qdata)
    first, offset = divmod(start + x.grid[dim][1], block)
    scale = x.scale.narrow(dim, first, count(qdata.shape[dim], (block, offset)))
    return Scaled(qdata, scale, replace(x.grid, dim, (block, offset)))


def run_reference(
    signature: ProductSignature | None,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    return reference.matmul(*unpadded(a, b, shape), dtype, bias)
