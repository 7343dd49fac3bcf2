"""A Triton product for what torch has no kernel for: other blocks, and older GPUs."""

import math

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels.cuda import dot_operands, launching
from float8_scalar.kernels.ids import FORMAT_IDS
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature


def refusal(signature: ProductSignature) -> str | None:
    a, b = signature.a, signature.b
    if a.scale_dtype is None or b.scale_dtype is None:
        return UNSUITED
    if refusal := launching.triton_refusal(signature):
        return refusal
    if 0 in (*a.shape, *b.shape, *(signature.shape or ())):
        return "an operand is empty"
    return dot_operands.refusal(a, dot_operands.transposed(b), signature.dtype)


def _arguments(operand: Scaled, native: bool) -> tuple[tuple[object, ...], int, int]:
    """The kernel's eight arguments for an operand, its FORMAT and its BLOCK_K."""
    qdata, scale, grid = operand
    (block, offset), (block_k, _) = grid or (WHOLE, WHOLE)
    data = qdata if native else qdata.view(torch.uint8)
    scales = (scale, *(scale.stride() or (0, 0)), block or qdata.shape[0], offset)
    return (data, *qdata.stride(), *scales), FORMAT_IDS[qdata.dtype], block_k or 0


def run(
    signature: ProductSignature,
    a: Scaled,
    b: Scaled,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    *_: object,
) -> Tensor:
    gpu, (a, b) = signature.gpu, unpadded(a, b, shape)  # type: ignore[assignment]
    assert gpu is not None
    (m, k), n = a.qdata.shape, b.qdata.shape[1]
    native = all(gpu.has_native_upcast(x.qdata.dtype) for x in (a, b))
    left, a_format, a_block = _arguments(a, native)
    right, b_format, b_block = _arguments(b.t(), native)
    # A ragged K is loaded byte by byte, which takes more registers.
    tile_m, tile_k = 128, math.gcd(128 if native and k % 16 == 0 else 64, a_block, b_block)
    # A wider tile spills registers with short blocks, and before SM 9.0.
    tile_n = 64 if 0 < gpu.sm < 90 or math.gcd(128, a_block, b_block) < 128 else 128
    out = b.qdata.new_empty((m, n), dtype=signature.dtype)
    launching.launch(
        launching.triton_kernel("triton_product", "product_tiles"),
        signature.device,
        -(-m // tile_m) * -(-n // tile_n),
        *left,
        *right,
        *(out if bias is None else bias.contiguous(), out, m, n, k),
        A_FORMAT=a_format,
        A_BLOCK_K=a_block,
        B_FORMAT=b_format,
        B_BLOCK_K=b_block,
        HAS_BIAS=bias is not None,
        TILE_M=tile_m,
        TILE_N=tile_n,
        TILE_K=tile_k,
        PTX=gpu.sm > 0,
        num_warps=8,
        num_stages=3,
        **({"maxnreg": 255} if gpu.sm else {}),  # else ptxas may spill a few to fit more programs
    )
    return out
