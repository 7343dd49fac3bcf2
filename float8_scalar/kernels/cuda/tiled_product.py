"""A Triton product for what torch has no kernel for: other blocks, older GPUs, plain inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels.cuda import launching
from float8_scalar.kernels.ids import FORMAT_IDS
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.scaled import Operand, Scaled, data_of
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature

WEIGHT_ONLY_MAX_ROWS = 64


def _refusal(signature: ProductSignature) -> str | None:
    a, b = signature.a, signature.b
    if refusal := launching.triton_refusal(signature):
        return refusal
    if torch.float64 in (signature.dtype, a.dtype, a.scale_dtype, b.scale_dtype):
        return "it has no float64"
    if 0 in (*a.shape, *b.shape, *(signature.shape or ())):
        return "an operand is empty"
    along_k = (a.grid or (WHOLE, WHOLE))[1], (b.grid or (WHOLE, WHOLE))[0]
    if any((block or 0) % 32 or offset for block, offset in along_k):
        return "the blocks along K are not multiples of 32"
    return None


def refusal(signature: ProductSignature) -> str | None:
    is_float8 = signature.a.scale_dtype is not None and signature.b.scale_dtype is not None
    return _refusal(signature) if is_float8 else UNSUITED


def weight_only_refusal(signature: ProductSignature) -> str | None:
    if signature.a.scale_dtype is not None or signature.b.scale_dtype is None:
        return UNSUITED
    if signature.gpu is not None and (signature.a.shape[0] or 0) > WEIGHT_ONLY_MAX_ROWS:
        return f"with over {WEIGHT_ONLY_MAX_ROWS} plain rows, decoding costs little"
    return _refusal(signature)


def _arguments(operand: Operand, native: bool) -> tuple[tuple[Any, ...], int, int]:
    """The kernel's eight arguments for an operand, its FORMAT and its BLOCK_K."""
    if isinstance(operand, Tensor):
        return (operand, *operand.stride(), operand, 0, 0, 1, 0), -1, 0
    qdata, scale, grid = operand
    (block, offset), (block_k, _) = grid or (WHOLE, WHOLE)
    data = qdata if native else qdata.view(torch.uint8)
    scales = (scale, *(scale.stride() or (0, 0)), block or qdata.shape[0], offset)
    return (data, *qdata.stride(), *scales), FORMAT_IDS[qdata.dtype], block_k or 0


def run(
    signature: ProductSignature, a: Operand, b: Operand, bias: Tensor | None, shape: Any, *_: Any
) -> Tensor:
    gpu, (a, b) = signature.gpu, unpadded(a, b, shape)
    assert gpu is not None
    (m, k), n = data_of(a).shape, data_of(b).shape[1]
    native = all(gpu.has_native_decode(x.qdata.dtype) for x in (a, b) if isinstance(x, Scaled))
    left, a_format, a_block = _arguments(a, native)
    right, b_format, b_block = _arguments(b.t(), native)
    # Few rows are bound by reading the weights, which narrow tiles spread over more of the GPU.
    tile_m, tile_n = (16, 32) if m <= 16 else (64, 32) if m <= 64 else (128, 128)
    # Larger tiles spill registers with short blocks, with float32, and on cards before Hopper.
    is_old, is_wide = 0 < (gpu.sm or 0) < 90, data_of(a).element_size() == 4
    if tile_m == 128 and (is_old or math.gcd(128, a_block, b_block) < 128):
        tile_n = 64
    longest = 64 if is_wide or (tile_m == 128 and not native) else 128
    longest = 32 if is_wide and is_old else longest
    out = data_of(b).new_empty((m, n), dtype=signature.dtype)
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
        TILE_K=math.gcd(longest, a_block, b_block),
        PRECISION="tf32x3" if gpu.sm else "ieee",  # Triton has tf32x3 for NVIDIA only
        num_warps=8 if tile_m == 128 else 4,
        num_stages=3,
    )
    return out
