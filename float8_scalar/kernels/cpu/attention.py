"""Attention of a few queries on float8 keys and values, on the C extension."""

import torch
from torch import Tensor

from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.generic.attention import layout_refusal
from float8_scalar.kernels.ids import DTYPE_IDS
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import UNSUITED, AttentionSignature


def refusal(signature: AttentionSignature) -> str | None:
    if signature.gpu is not None or signature.device.type != "cpu":
        return UNSUITED
    if not extension.has("avx2"):
        return extension.NOT_BUILT if extension.native is None else "it needs AVX2"
    return layout_refusal(signature)


def run(
    signature: AttentionSignature,
    query: Tensor,
    keys: Scaled,
    values: Scaled,
    mask: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    (batch, heads, queries, _), (_, key_heads, tokens, _) = query.shape, keys.qdata.shape
    query, out = query.contiguous(), query.new_empty(batch, queries, heads, signature.widths[1])
    masked = (0,) * 6
    if mask is not None:
        strides = mask.expand(batch, heads, queries, tokens).stride()
        masked = mask.data_ptr(), DTYPE_IDS.get(mask.dtype, len(DTYPE_IDS)), *strides  # type: ignore[assignment]
    rows = (
        number
        for (q, s, _), width in zip((keys, values), signature.widths, strict=True)
        for number in (q.data_ptr(), s.data_ptr(), width, *q.stride()[:3], *s.stride()[:3])
    )
    extension.native.attention(
        *(out.data_ptr(), query.data_ptr(), DTYPE_IDS[query.dtype], torch.get_num_threads()),
        *(batch, key_heads, signature.group, queries, tokens, *masked, *rows, scale, softcap),
    )
    return out
