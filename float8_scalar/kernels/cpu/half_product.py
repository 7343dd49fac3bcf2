"""Products on the extension's bfloat16 kernels, which decode the weights a panel at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.formats import FORMATS
from float8_scalar.kernels.cpu import extension, fused_product
from float8_scalar.kernels.generic.bfloat16_product import codes_of, size_refusal
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.scales import refine
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature


def refusal(instructions: str, signature: ProductSignature) -> str | None:
    a, b = signature.a, signature.b
    if fused_product.operand_refusal(signature) or not extension.has(instructions):
        return UNSUITED
    if FORMATS[b.dtype].unsigned_zero or (b.strides or [1])[0] != 1 or (a.strides or [1])[-1] != 1:
        return UNSUITED
    if a.scale_dtype is None and a.dtype != torch.bfloat16:
        return UNSUITED
    along_k = {a.grid[1] if a.grid else WHOLE, b.grid[0] if b.grid else WHOLE} - {WHOLE}
    if len(along_k) > 1 or any(offset or (block or 0) % 32 for block, offset in along_k):
        return UNSUITED
    return size_refusal(signature)


def bind(
    instructions: str, signature: ProductSignature, shape: Sequence[int]
) -> fused_product.Bound:
    along_k = signature.a.grid[1] if signature.a.grid else WHOLE
    b = signature.b
    if along_k != WHOLE and (b.grid is None or b.grid[0] == WHOLE):  # each block has that one scale
        strides = 0, (b.scale_strides or (0, 0))[1]
        b = b._replace(grid=(along_k, b.grid[1] if b.grid else WHOLE), scale_strides=strides)
    call = fused_product.caller(instructions, signature._replace(b=b), shape, torch.bfloat16)

    def multiply(a: Operand, weights: Scaled, bias: Tensor | None) -> Tensor:
        if not isinstance(a, Scaled):
            return call(a, weights, bias)
        scale = refine(a.scale, a.qdata.shape, a.grid, (EACH, along_k)).float()
        steps = scale.stride(0), 0 if along_k == WHOLE else scale.stride(1)
        return call(codes_of(a), weights, bias, (scale.data_ptr(), *steps))

    return multiply
