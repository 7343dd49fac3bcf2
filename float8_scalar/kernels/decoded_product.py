"""Products that decode their float8 operands, and then take torch's high-precision kernel."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import casts, reference
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature


def refusal(signature: ProductSignature) -> str | None:
    if signature.a.scale_dtype is None and signature.b.scale_dtype is None:
        return UNSUITED
    if signature.gpu is None and signature.device.type != "cpu":
        return f"there are no float8 kernels for {signature.device.type} devices"
    return extension.NOT_BUILT if signature.gpu is None and extension.native is None else None


def plain_refusal(signature: ProductSignature) -> str | None:
    is_plain = signature.a.scale_dtype is None and signature.b.scale_dtype is None
    return None if is_plain and signature.gpu is not None else UNSUITED


def run(
    signature: ProductSignature, a: Operand, b: Operand, bias: Tensor | None, shape: Any, *_: Any
) -> Tensor:
    operands, dtype = unpadded(a, b, shape), signature.dtype
    # Beside a plain half-precision operand, float32 would give up the tensor cores for nothing.
    beside_plain = any(isinstance(x, Tensor) and x.dtype == dtype for x in operands)
    wide = dtype if beside_plain and signature.gpu is not None else scale_dtype(dtype)
    left, right = (
        casts.dequantize(x, wide) if isinstance(x, Scaled) else x.to(wide) for x in operands
    )
    return (left @ right if bias is None else torch.addmm(bias.to(wide), left, right)).to(dtype)


def run_reference(signature: Any, *arguments: Any) -> Tensor:
    a, b, bias, shape, dtype, _ = arguments
    return reference.matmul(*unpadded(a, b, shape), dtype, bias)
