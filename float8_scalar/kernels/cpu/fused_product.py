"""A product of a few rows on the CPU, which dequantizes the weights as it reads them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.formats import FORMATS
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.ids import DTYPE_IDS, FORMAT_IDS
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature
from float8_scalar.kernels.works import casts

# With more rows, dequantizing is a small share of the work and torch's blocked kernel is as fast.
MAX_ROWS = 32

Bound = Callable[[Operand, Scaled, Tensor | None], Tensor]


def refusal(signature: ProductSignature) -> str | None:
    if refused := operand_refusal(signature):
        return refused
    is_long = (signature.a.shape[0] or 0) > MAX_ROWS
    return f"with over {MAX_ROWS} rows, a float32 product is as fast" if is_long else None


def operand_refusal(signature: ProductSignature) -> str | None:
    """What holds for every product of the extension."""
    a, b, bias = signature.a, signature.b, signature.bias
    if signature.gpu is not None or signature.device.type != "cpu" or b.scale_dtype is None:
        return UNSUITED
    if extension.native is None:
        return extension.NOT_BUILT
    if not extension.has("avx2"):
        return "it needs AVX2"
    dtypes = {signature.dtype, a.scale_dtype or a.dtype, bias.dtype if bias else torch.float32}
    if not dtypes <= DTYPE_IDS.keys() or b.scale_dtype != torch.float32:
        return "it has no float64"
    is_padded = a.shape[1] != b.shape[0] or signature.shape not in (None, (a.shape[0], b.shape[1]))
    if is_padded or 0 in (*a.shape, *b.shape) or 1 not in (b.strides or [1]):
        return "the operands are empty or padded, or the weights have no unit stride"
    return None


def avx512_refusal(signature: ProductSignature) -> str | None:
    if refusal(signature) or not extension.has("avx512"):
        return UNSUITED
    b = signature.b
    block, offset = b.grid[0] if b.grid else WHOLE
    if FORMATS[b.dtype].unsigned_zero or (b.strides or [1])[0] != 1:
        return UNSUITED
    return UNSUITED if block is not None and (block % 64 or offset % 64) else None


def caller(
    instructions: str, signature: ProductSignature, shape: Sequence[int], x_dtype: torch.dtype
) -> Callable[..., Tensor]:
    """It takes the rows, the weights, the bias, and the address and strides of the rows' scales."""
    b, dtype, product = signature.b, signature.dtype, extension.native.product
    (k, n), ((k_block, k_offset), (n_block, n_offset)) = b.shape, b.grid or (WHOLE, WHOLE)
    constants = (
        extension.INSTRUCTION_SETS.index(instructions),
        *(DTYPE_IDS[dtype], DTYPE_IDS[x_dtype]),
        DTYPE_IDS[signature.bias.dtype] if signature.bias else len(DTYPE_IDS),
        *(signature.a.shape[0], k, k_block or k, k_offset, n, n_block or n, n_offset),
        *(FORMAT_IDS[b.dtype], *b.strides, *(b.scale_strides or (0, 0))),
    )

    def call(
        a: Operand, weights: Scaled, bias: Tensor | None, scales: tuple[int, ...] = (0, 0, 0)
    ) -> Tensor:
        x = (casts.dequantize(a, x_dtype) if isinstance(a, Scaled) else a).contiguous()
        out = x.new_empty(shape, dtype=dtype)
        bias = None if bias is None else bias.contiguous()
        product(
            out.data_ptr(), x.data_ptr(), 0 if bias is None else bias.data_ptr(),
            weights[0].data_ptr(), weights[1].data_ptr(), *scales, torch.get_num_threads(),
            *constants,
        )  # fmt: skip
        return out

    return call


def bind(instructions: str, signature: ProductSignature, shape: Sequence[int]) -> Bound:
    a = signature.a
    return caller(instructions, signature, shape, torch.float32 if a.scale_dtype else a.dtype)


def run(
    bind: Callable[..., Bound],
    signature: ProductSignature,
    a: Operand,
    b: Scaled,
    bias: Tensor | None,
    *_: object,
) -> Tensor:
    return bind(signature, (signature.a.shape[0], signature.b.shape[1]))(a, b, bias)
