"""Products of a few tokens, plain or float8, with float8 weights, on Triton.

Reading the weights takes all the time, so every multiprocessor must have a share of them.
`gemv` gives each program four rows. `split_k` needs 64 for the tensor cores, so where that leaves
too few programs it also splits K, and a second launch adds the partial sums.
Either takes two products of one signature in the launches of one, and with the same results.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from float8_scalar.kernels.cuda import dot_operands, launching
from float8_scalar.kernels.padding import round_up
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature, dense_strides

MAX_TOKENS = 128
GEMV_TILE = (4, 2048)  # 128 threads each have four 16-byte loads in flight
_MAX_SPLITS = 16
_SUM_TILE = 512
_ABSENT = (None,) * 6  # the tensors of a second product


def _sizes(signature: ProductSignature) -> tuple[int, ...]:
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


def _span(signature: ProductSignature, constants: dict[str, int]) -> tuple[int, int]:
    """How many tiles the result has, and how much of K a program takes.

    Splitting aims at two programs for each multiprocessor. A span is long enough to fill the
    pipeline, and for its float32 sums to be no more bytes than its weights.
    """
    assert signature.gpu is not None
    (m, n), k = _sizes(signature), min(signature.a.shape[1], signature.b.shape[0])
    tiles, count = -(-m // constants["TILE_M"]) * -(-n // constants["TILE_N"]), signature.gpu.sms
    splits = 1 if 4 * tiles >= 3 * count else min(2 * count // tiles, _MAX_SPLITS)
    return tiles, max(round_up(-(-k // splits), 128), 256, 4 * constants["TILE_M"])


def _tile_constants(signature: ProductSignature) -> dict[str, int]:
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
def bind(
    is_gemv: bool, signature: ProductSignature, shape: tuple[int, ...]
) -> Callable[..., object]:
    """Gives a function of (a, b, bias). Given a second three, that returns both results."""
    gpu, a, b = signature.gpu, signature.a, dot_operands.transposed(signature.b)
    assert gpu is not None
    (m, n), k = _sizes(signature), min(a.shape[1], b.shape[1])
    sizes: tuple[object, ...] = dot_operands.layout(a), dot_operands.layout(b)
    if is_gemv:
        tile = dict(zip(("TILE_N", "TILE_K"), GEMV_TILE, strict=True))
        constants = dot_operands.format_constants(gpu, a, b) | tile
        programs, splits, sizes = -(-n // GEMV_TILE[0]), 1, (*sizes, n, k)
    else:
        constants = _tile_constants(signature)
        tiles, span = _span(signature, constants)
        splits = -(-k // span)
        programs, sizes = tiles * splits, (*sizes, m, n, k, span)
    kernel = launching.triton_kernel("triton_few_tokens", "gemv" if is_gemv else "split_k")
    device, dtype, strides = signature.device, signature.dtype, dense_strides(shape)
    is_high_precision, as_bytes = a.scale_dtype is None, not dot_operands.is_native(gpu, a, b)
    copies_bias = signature.bias is not None and signature.bias.strides != (1,)
    sum_splits = launching.triton_kernel("triton_few_tokens", "sum_splits")
    sum_programs, sum_sizes = -(-m * n // _SUM_TILE), (splits, m * n, n)

    def tensors(x: Operand, w: Scaled, bias: Tensor | None) -> tuple[object, ...]:
        """The operands and their scales, the bias, and the result."""
        x, x_scale, _ = x if isinstance(x, Scaled) else (x, None, None)
        data, scale, _ = w
        if as_bytes:
            x, data = x if is_high_precision else x.view(torch.uint8), data.view(torch.uint8)
        out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return x, x_scale, data, scale, bias.contiguous() if copies_bias else bias, out  # type: ignore[union-attr]

    def call(x: Operand, w: Scaled, bias: Tensor | None, *other: Any) -> Any:
        first, second = tensors(x, w, bias), tensors(*other) if other else _ABSENT
        count = 2 if other else 1
        if splits == 1:
            launching.launch(kernel, device, count * programs, *first, *second, *sizes, **constants)
        else:
            launch_split(count, first, second)
        return [first[5], second[5]] if other else first[5]

    def new_partials() -> Tensor:
        return torch.empty_strided((splits * m * n,), (1,), dtype=torch.float32, device=device)

    def launch_split(count: int, first: Any, second: Any) -> None:
        partials, partials2 = new_partials(), new_partials() if count == 2 else None
        products = *first[:4], None, partials, *second[:4], None, partials2, *sizes
        launching.launch(kernel, device, count * programs, *products, **constants)
        sums = partials, *first[4:], partials2, *second[4:], *sum_sizes
        launching.launch(
            sum_splits, device, count * sum_programs, *sums, MAX_SPLITS=_MAX_SPLITS, TILE=_SUM_TILE
        )

    return call


def run(is_gemv: bool, signature: ProductSignature, *arguments: Any) -> Any:
    """Takes the arguments of a product, or of a paired one."""
    second = (arguments[0], *arguments[6:]) if arguments[6:] else ()
    return bind(is_gemv, signature, tuple(_sizes(signature)))(*arguments[:3], *second)
