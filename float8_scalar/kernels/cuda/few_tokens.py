"""Products of a few tokens, plain or float8, with float8 weights, on Triton.

Reading the weights takes all the time, so every multiprocessor must have a share of them.
`gemv` gives each program four rows. `split_k` needs 64 for the tensor cores, so where that leaves
too few programs it also splits K, and a second launch adds the partial sums.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.kernels.cuda import dot_operands, launching
from float8_scalar.kernels.padding import round_up
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature

MAX_TOKENS = 128
GEMV_TILE = (4, 2048)  # 128 threads each have four 16-byte loads in flight
_MAX_SPLITS = 16
_SUM_TILE = 512


def _sizes(signature: ProductSignature) -> tuple[Any, Any]:
    """M and N, without the padding of `prepare`, which the kernels never read."""
    return signature.shape or (signature.a.shape[0], signature.b.shape[1])


def split_k_refusal(signature: ProductSignature) -> str | None:
    a, b, (m, n) = signature.a, signature.b, _sizes(signature)
    if b.scale_dtype is None or (a.scale_dtype is not None and (m is None or m > MAX_TOKENS)):
        return UNSUITED
    if refusal := launching.triton_refusal(signature):
        return refusal
    if m is None or m > MAX_TOKENS:
        return f"with over {MAX_TOKENS} plain rows, dequantizing costs little"
    if 0 in (m, n, *a.shape, *b.shape):
        return "an operand is empty"
    ks = a.shape[1], b.shape[0]
    if None not in ks and max(ks) not in (min(ks), round_up(min(ks), 16)):
        return UNSUITED  # the next kernel reports that they differ
    return dot_operands.refusal(a, dot_operands.transposed(b), signature.dtype)


def gemv_refusal(signature: ProductSignature) -> str | None:
    b = dot_operands.transposed(signature.b)
    is_row_major = b.strides is None or b.strides[1] == 1
    if _sizes(signature)[0] != 1 or not is_row_major or dot_operands.block_k(b) == 1:
        return UNSUITED
    return split_k_refusal(signature) and UNSUITED  # which gives the reason itself


class _Plan(NamedTuple):
    kernel: Any
    programs: int
    sizes: tuple[Any, ...]
    constants: dict[str, Any]
    shape: tuple[int, int]
    splits: int
    as_bytes: bool
    copies_bias: bool


def _span(signature: ProductSignature, constants: dict[str, Any]) -> tuple[int, int]:
    """How many tiles the result has, and how much of K a program takes.

    Splitting aims at two programs for each multiprocessor. A span is long enough to fill the
    pipeline, and for its float32 sums to be no more bytes than its weights.
    """
    assert signature.gpu is not None
    (m, n), k = _sizes(signature), min(signature.a.shape[1], signature.b.shape[0])
    tiles, count = -(-m // constants["TILE_M"]) * -(-n // constants["TILE_N"]), signature.gpu.sms
    splits = 1 if 4 * tiles >= 3 * count else min(2 * count // tiles, _MAX_SPLITS)
    return tiles, max(round_up(-(-k // splits), 128), 256, 4 * constants["TILE_M"])


def _tile_constants(signature: ProductSignature) -> dict[str, Any]:
    assert signature.gpu is not None
    b = dot_operands.transposed(signature.b)
    return dot_operands.tile_constants(signature.gpu, signature.a, b, _sizes(signature)[0])


def takes_one_launch(signature: ProductSignature) -> bool:
    """Whether `split_k` takes this call of real tensors, and leaves K whole."""
    if signature.tracer or split_k_refusal(signature):
        return False
    k = min(signature.a.shape[1], signature.b.shape[0])
    return _span(signature, _tile_constants(signature))[1] >= k


@lru_cache(maxsize=1024)
def _plan(signature: ProductSignature, is_gemv: bool) -> _Plan:
    gpu, a, b = signature.gpu, signature.a, dot_operands.transposed(signature.b)
    assert gpu is not None
    (m, n), k = _sizes(signature), min(a.shape[1], b.shape[1])
    sizes: tuple[Any, ...]
    if is_gemv:
        tile = dict(zip(("TILE_N", "TILE_K"), GEMV_TILE, strict=True))
        constants = dot_operands.format_constants(gpu, a, b) | tile
        programs, splits, sizes = -(-n // GEMV_TILE[0]), 1, (n, k)
    else:
        constants = _tile_constants(signature)
        tiles, span = _span(signature, constants)
        splits = -(-k // span)
        programs, sizes = tiles * splits, (m, n, k, span)
    return _Plan(
        launching.triton_kernel("triton_few_tokens", "gemv" if is_gemv else "split_k"),
        programs,
        (dot_operands.layout(a), dot_operands.layout(b), *sizes),
        constants,
        (m, n),
        splits,
        as_bytes=not dot_operands.is_native(gpu, a, b),
        copies_bias=signature.bias is not None and signature.bias.strides != (1,),
    )


def run(
    is_gemv: bool, signature: ProductSignature, a: Any, b: Scaled, bias: Any, *_: Any
) -> Tensor:
    kernel, programs, sizes, constants, shape, splits, as_bytes, copies_bias = _plan(
        signature, is_gemv
    )
    x, x_scale = dot_operands.pointers(a, as_bytes)
    (w, w_scale), device = dot_operands.pointers(b, as_bytes), signature.device
    if copies_bias:
        bias = bias.contiguous()
    out = torch.empty_strided(shape, (shape[1], 1), dtype=signature.dtype, device=device)
    if splits == 1:
        launching.launch(
            kernel, device, programs, x, x_scale, w, w_scale, bias, out, *sizes, **constants
        )
        return out
    size = shape[0] * shape[1]
    parts = torch.empty_strided((splits * size,), (1,), dtype=torch.float32, device=device)
    launching.launch(
        kernel, device, programs, x, x_scale, w, w_scale, None, parts, *sizes, **constants
    )
    launching.launch(
        launching.triton_kernel("triton_few_tokens", "sum_splits"),
        *(device, -(-size // _SUM_TILE), parts, bias, out, splits, size, shape[1]),
        MAX_SPLITS=_MAX_SPLITS,
        TILE=_SUM_TILE,
    )
    return out
