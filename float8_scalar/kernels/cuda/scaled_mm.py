"""Products on torch's scaled kernels, with the padding and layouts that they need.

The right operand is transposed, so that both have K last and one rule prepares either.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, Axes
from float8_scalar.kernels import compat
from float8_scalar.kernels.padding import at_common_k, pad, pad_scaled, round_up, trim
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.scales import refine, spread
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature

_PER_TENSOR = (WHOLE, WHOLE)
_PER_ROW = (EACH, WHOLE)
_1X32 = (EACH, (32, 0))
_1X128 = (EACH, (128, 0))
_128X128 = ((128, 0), (128, 0))


def _grids(signature: ProductSignature) -> set[Axes]:
    """Those of the operands, with K last. Empty if torch's scaled kernels are out of question."""
    a, b = signature.a, signature.b
    if signature.gpu is None or a.scale_dtype is None or b.scale_dtype is None:
        return set()
    return {a.grid or _PER_TENSOR, (b.grid or _PER_TENSOR)[::-1]}


def _format_refusal(signature: ProductSignature) -> str | None:
    a, b, gpu = signature.a, signature.b, signature.gpu
    assert gpu is not None
    if torch.float64 in (signature.dtype, a.scale_dtype, b.scale_dtype):
        return "it has no float64"
    if 0 in (*a.shape, *b.shape, *(signature.shape or ())):
        return "an operand is empty"
    if not {a.dtype, b.dtype} <= set(gpu.formats):
        return f"the tensor cores of {gpu.name} do not multiply these formats"
    return None if gpu.formats[0] in (a.dtype, b.dtype) else "it refuses e5m2 by e5m2"


def tensorwise_refusal(signature: ProductSignature) -> str | None:
    return _format_refusal(signature) if _grids(signature) == {_PER_TENSOR} else UNSUITED


def rowwise_refusal(signature: ProductSignature) -> str | None:
    gpu, dtype = signature.gpu, signature.dtype
    if gpu is None or _grids(signature) - {_PER_TENSOR} != {_PER_ROW}:
        return UNSUITED
    if refusal := _format_refusal(signature):
        return refusal
    if not gpu.cutlass:
        return f"this build of torch has no sound rowwise kernel for {gpu.name}"
    if signature.b.dtype != gpu.formats[0]:
        return "it needs e4m3 on the right"
    if gpu.sm == 0 and dtype != torch.bfloat16:
        return "on ROCm it gives only bfloat16"
    in_cublas = gpu.sm == 90 and gpu.cuda >= (12, 9)
    if dtype == torch.float32 and not in_cublas and torch.__version__ < "2.14":
        return f"on {gpu.name} it gives float32 only from torch 2.14"
    return None


def rescaled_refusal(signature: ProductSignature) -> str | None:
    """The tensorwise kernel with scales of 1, and the true scales applied to its result."""
    grids = _grids(signature)
    if grids <= {_PER_TENSOR} or any(along_k != WHOLE for _, along_k in grids):
        return UNSUITED
    return _format_refusal(signature)


def blockwise_refusal(signature: ProductSignature) -> str | None:
    gpu, k = signature.gpu, round_up(signature.a.shape[1] or 256, 16)
    if gpu is None or _grids(signature) not in ({_1X128}, {_1X128, _128X128}):
        return UNSUITED
    if gpu.sm != 90 or gpu.cuda < (12, 9):
        return "cuBLAS has these scales on SM 9.0 only, from CUDA 12.9"
    # Torch tells the kind of scales by their shape, and takes one block of 128 for rowwise.
    if k <= 128 or k % 128:
        return "K must be a multiple of 128, from 256 up"
    return _format_refusal(signature)


def mx_refusal(signature: ProductSignature) -> str | None:
    if _grids(signature) != {_1X32}:
        return UNSUITED
    if {signature.a.scale_dtype, signature.b.scale_dtype} != {torch.uint8}:
        return "it needs SM 10.0, CUDA 12.8, and scales that a cast made as powers of two"
    return _format_refusal(signature)


def aligned(x: Tensor) -> Tensor:
    """`x` with exactly row-major strides, also where a size is 1, and on a 16-byte boundary."""
    strides = (x.shape[1], 1) if x.ndim == 2 else (1,) * x.ndim
    if x.stride() != strides:
        return x.clone(memory_format=torch.contiguous_format)
    if x.storage_offset() * x.element_size() % 16 == 0:
        return x
    # Inductor would drop a clone that changes only the address.
    return pad(x.view(-1), (x.numel() + 1,)).narrow(0, 0, x.numel()).view(x.shape)


def swizzled(exponents: Tensor) -> Tensor:
    """MX scales in cuBLAS's order: tiles of 128 rows by 4, whose rows are interleaved by 32."""
    rows, columns = round_up(exponents.shape[0], 128), round_up(exponents.shape[1], 4)
    tiles = pad(exponents, (rows, columns)).reshape(rows // 128, 4, 32, columns // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).contiguous().view(-1).view(torch.float8_e8m0fnu)


def _scale_argument(kind: str, operand: Scaled, on_right: bool) -> Tensor:
    qdata, scale, grid = operand
    if kind == "tensorwise":
        return aligned(scale.reshape(()))
    if kind == "rescaled":
        return scale.new_ones(())
    if kind == "mx":
        return swizzled(scale)
    if kind == "rowwise":
        per_row = aligned(refine(scale, qdata.shape, grid, _PER_ROW).reshape(-1))
        return per_row.view(1, -1) if on_right else per_row.view(-1, 1)
    scale = aligned(scale.t()).t() if grid == _1X128 else aligned(scale)
    return scale.t() if on_right else scale


def _with_padded_scales(a: Scaled, b: Scaled, dtype: torch.dtype) -> Tensor:
    """cuBLAS pads 128x128 scales to 4 along K, a layout that only `F.scaled_mm` can name."""
    scales: list[Any] = []
    for _, scale, grid in (a, b):
        if grid == _1X128:
            scales += [aligned(scale.t()).t(), F.ScalingType.BlockWise1x128]
        else:
            padded = pad(scale, (scale.shape[0], round_up(scale.shape[1], 4)), 1)
            scales += [aligned(padded).t(), F.ScalingType.BlockWise128x128]
    return compat.scaled_mm_v2(aligned(a.qdata), aligned(b.qdata).t(), *scales, output_dtype=dtype)


def _is_ready(signature: ProductSignature) -> bool:
    """Whether the operands have the kernel's layouts already, as those of `prepare` mostly do."""
    a, b, bias = signature.a, signature.b, signature.bias
    (m, k), n = a.shape, b.shape[1]
    scales = a.scale_shape, b.scale_shape
    per_row = scales == ((m, 1), (1, n)) and a.scale_strides[0] == b.scale_strides[1] == 1
    return (
        (a.strides, b.strides, b.shape[0]) == ((k, 1), (1, k), k)
        and k % 16 == n % 16 == 0
        and signature.shape in (None, (m, n))
        and (per_row or scales == ((), ()))
        and (
            bias is None
            or (bias.dtype == signature.dtype != torch.float32 and bias.strides == (1,))
        )
    )


def bind(kind: str, signature: ProductSignature, shape: tuple[int, ...]) -> Callable[..., Tensor]:
    is_ready = kind in ("tensorwise", "rowwise") and _is_ready(signature)
    dtype, fast_accum = signature.dtype, signature.fast_accum

    def call(a: Scaled, b: Scaled, bias: Tensor | None) -> Tensor:
        tensors = a[0], b[0], a[1], b[1]
        addresses = 0 if bias is None else bias.data_ptr()
        for tensor in tensors:
            addresses |= tensor.data_ptr()
        if is_ready and addresses % 16 == 0:
            out = compat.scaled_mm(*tensors, bias=bias, out_dtype=dtype, use_fast_accum=fast_accum)
        else:
            out = run(kind, signature, a, b, bias, signature.shape, dtype, fast_accum)
        return out if len(shape) == 2 else out.resize_(shape)

    return call


def run(
    kind: str, signature: ProductSignature, a: Scaled, right: Scaled, *arguments: Any
) -> Tensor:
    bias, shape, dtype, fast_accum = arguments
    shape = shape or (a.qdata.shape[0], right.qdata.shape[1])
    a, right = at_common_k(a, right)
    b = right.t()
    in_blocks = kind in ("blockwise", "mx")
    k = round_up(a.qdata.shape[1], 32 if in_blocks else 16)
    a = pad_scaled(a, (round_up(a.qdata.shape[0], 16 if in_blocks else 1), k))
    b = pad_scaled(b, (round_up(b.qdata.shape[0], 16), k))
    fused_bias = None
    if bias is not None and dtype != torch.float32 and kind in ("tensorwise", "rowwise"):
        fused_bias, bias = aligned(pad(bias.to(dtype), b.qdata.shape[:1])), None
    if kind == "blockwise" and _128X128 in (a.grid, b.grid) and k % 512:
        out = _with_padded_scales(a, b, dtype)
    else:
        out = compat.scaled_mm(
            aligned(a.qdata),
            aligned(b.qdata).t(),
            _scale_argument(kind, a, on_right=False),
            _scale_argument(kind, b, on_right=True),
            bias=fused_bias,
            out_dtype=torch.float32 if kind == "rescaled" else dtype,
            use_fast_accum=fast_accum and not in_blocks,
        )
    if kind == "rescaled":
        for qdata, scale, grid in (a, b.t()):
            out = out * spread(scale, qdata.shape, grid)
    trimmed = trim(out, shape)
    if bias is not None:
        return (trimmed + bias).to(dtype)
    if trimmed is out:
        return out.to(dtype)
    # Autograd refuses a write to a view that a product returns, so even adjacent rows are copied.
    return trimmed.to(dtype, copy=True, memory_format=torch.contiguous_format)
