"""Attention on float8 keys and values in torch's own ops, which defines what its kernels do."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.ids import DTYPE_IDS
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import AttentionSignature
from float8_scalar.kernels.works import casts

MAX_WIDTH = 256  # as in csrc/kernels.h
MAX_ROWS = 64  # queries of all the heads that share a key


def layout_refusal(signature: AttentionSignature) -> str | None:
    """What holds for every kernel."""
    if signature.dtype not in DTYPE_IDS or signature.mask not in (None, torch.bool, *DTYPE_IDS):
        return "it has no float64"
    if any(width % 16 or not 0 < width <= MAX_WIDTH for width in signature.widths):
        return f"a head's width must be a multiple of 16, up to {MAX_WIDTH}"
    if not signature.is_regular or not 0 < signature.group * signature.queries <= MAX_ROWS:
        return f"it takes up to {MAX_ROWS} queries for each key, and e4m3 rows on 4-byte boundaries"
    return None


def run(
    signature: AttentionSignature | None,
    query: Tensor,
    keys: Scaled,
    values: Scaled,
    mask: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    k, v = (casts.dequantize(each, query.dtype) for each in (keys, values))
    if not softcap:
        out = F.scaled_dot_product_attention(query, k, v, mask, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).contiguous()
    wide, group = scale_dtype(query.dtype), query.shape[1] // k.shape[1]
    k, v = (each.to(wide).repeat_interleave(group, 1) for each in (k, v))
    scores = (query.to(wide) @ k.mT * (scale / softcap)).tanh() * softcap
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return (weights @ v).to(query.dtype).transpose(1, 2).contiguous()
