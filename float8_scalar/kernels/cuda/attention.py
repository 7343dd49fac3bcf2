"""Attention of a few queries on float8 keys and values, on Triton.

Reading the cache takes all the time, so its tokens are split among enough programs to fill the GPU.
A second launch joins their sums. No size depends on a value, so a step can be captured.
"""

import torch
from torch import Tensor

from float8_scalar.kernels.cuda import launching
from float8_scalar.kernels.generic.attention import layout_refusal
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import AttentionSignature

_MAX_SPANS = 64
_MIN_SPAN, _MAX_SPAN = 256, 4096  # tokens: to fill the pipeline; and to keep a span's sum short


def refusal(signature: AttentionSignature) -> str | None:
    return launching.triton_refusal(signature) or layout_refusal(signature)


def _power_of_two(size: int) -> int:
    return max(32, 1 << (size - 1).bit_length())


def run(
    signature: AttentionSignature,
    query: Tensor,
    keys: Scaled,
    values: Scaled,
    mask: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    gpu, device, (key_width, width) = signature.gpu, signature.device, signature.widths
    assert gpu is not None
    (batch, heads, queries, _), (_, key_heads, tokens, _) = query.shape, keys.qdata.shape
    rows = signature.group * queries
    programs = batch * key_heads * -(-rows // 16)
    wanted = max(4 * gpu.sms // programs, -(-tokens // _MAX_SPAN))
    spans = max(min(wanted, tokens // _MIN_SPAN, _MAX_SPANS), 1)
    sums = query.new_empty((batch * heads * queries, spans, width), dtype=torch.float32)
    totals, out = (
        sums.new_empty((*sums.shape[:2], 2)),
        query.new_empty(batch, queries, heads, width),
    )
    cached = [
        each
        for q, s, _ in (keys, values)
        for each in (q.view(torch.uint8), s, (*q.stride()[:2], *s.stride()[:3]))
    ]
    strides = (0,) * 4 if mask is None else mask.expand(batch, heads, queries, tokens).stride()
    one_mask = strides[1] == 0 and (queries == 1 or strides[2] == 0)
    widest = _power_of_two(max(signature.widths))
    # A longer tile spreads the softmax's fixed cost, where its registers and stages fit.
    tile = 16 if query.itemsize == 4 else 32 if widest > 128 else 128 if one_mask else 64
    launching.launch(
        *(launching.triton_kernel("triton_attention", "attend_to_spans"), device, programs * spans),
        *(query.contiguous(), *cached, mask, strides, sums, totals),
        *(key_heads, tokens, spans, float(scale), float(softcap)),
        GROUP=signature.group,
        QUERIES=queries,
        KEY_WIDTH=key_width,
        WIDTH=width,
        KEY_STEP=keys.qdata.stride(2),
        STEP=values.qdata.stride(2),
        PADDED=widest,
        TILE=tile,
        ONE_MASK=one_mask,
        CAPPED=signature.has_softcap,
        NATIVE=gpu.has_native_upcast(keys.qdata.dtype),
        PTX=gpu.sm > 0,
        num_warps=4,
        **launching.register_limit(gpu, 255),
    )
    launching.launch(
        *(launching.triton_kernel("triton_attention", "join_spans"), device, len(sums)),
        *(sums, totals, out, heads, spans),
        QUERIES=queries,
        WIDTH=width,
        PADDED=_power_of_two(width),
        MAX_SPANS=_MAX_SPANS,
        num_warps=8,
    )
    return out
