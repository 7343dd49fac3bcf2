"""`F.multi_head_attention_forward`, with projections that the caller makes. torch's hides them."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def multi_head_attention(
    project_in: Callable[[Tensor, Tensor, slice, Tensor | None], Tensor],
    project_out: Linear,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """After the two projections come torch's own arguments. `project_in` also gets the rows of the
    weight to use."""
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint about attn_mask; pass that mask too")
    is_batched, parts = query.ndim == 3, [slice(i * width, (i + 1) * width) for i in range(3)]
    biases = [None if in_bias is None else in_bias[part] for part in parts]
    if use_separate_proj_weight or in_weight is None:
        weights = zip(
            (query, key, value), (q_proj_weight, k_proj_weight, v_proj_weight), biases, strict=True
        )
        projected = [project_in(x, w, slice(None), b) for x, w, b in weights]  # type: ignore[arg-type]
    elif query is key and key is value:
        projected = list(project_in(query, in_weight, slice(None), in_bias).chunk(3, -1))
    else:
        inputs = zip((query, key, value), parts, biases, strict=True)
        projected = [project_in(x, in_weight, part, bias) for x, part, bias in inputs]
    batch = query.shape[1] if is_batched else 1
    q, k, v = (_by_head(x if is_batched else x[:, None], heads) for x in projected)
    if static_k is not None:
        k = static_k.unflatten(0, (batch, heads))
    if static_v is not None:
        v = static_v.unflatten(0, (batch, heads))
    mask = _mask(attn_mask, key_padding_mask, q, k.shape[2])

    extras = (
        []
        if bias_k is None or bias_v is None
        else [(_by_head(bias_k, heads), _by_head(bias_v, heads))]
    )
    extras += [(k.new_zeros(()), v.new_zeros(()))] if add_zero_attn else []
    for pair in extras:
        k, v = (
            torch.cat([x, extra.to(x.dtype).expand(batch, heads, 1, x.shape[3])], 2)
            for x, extra in zip((k, v), pair, strict=True)
        )
        mask = None if mask is None else F.pad(mask, (0, 1))

    dropout, shares = dropout if training else 0.0, None
    if need_weights:
        scores = (q * math.sqrt(1 / q.shape[3])) @ k.mT
        shares = F.dropout((scores if mask is None else scores + mask).softmax(3), dropout)
        attended, shares = shares @ v, shares.mean(1) if average_attn_weights else shares
    else:
        trusts_hint = is_causal and key_padding_mask is None
        attended = F.scaled_dot_product_attention(
            q, k, v, None if trusts_hint else mask, dropout, trusts_hint
        )
    output = project_out(attended.permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
    if is_batched:
        return output, shares
    return output[:, 0], None if shares is None else shares[0]


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From (tokens, batch, features) to (batch, heads, tokens, width)."""
    return x.unflatten(2, (heads, -1)).permute(1, 2, 0, 3)


def _mask(pairs: Tensor | None, padding: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
    """Both as one that is added to the scores. True hides a key."""
    (batch, heads, queries, _), parts = q.shape, []
    if pairs is not None:
        if pairs.shape not in ((queries, keys), (batch * heads, queries, keys)):
            raise RuntimeError(
                f"attn_mask has shape {tuple(pairs.shape)}; accepted are {(queries, keys)} and "
                f"{(batch * heads, queries, keys)}"
            )
        parts.append(pairs if pairs.ndim == 2 else pairs.unflatten(0, (batch, heads)))
    if padding is not None:
        if padding.shape not in ((batch, keys), (keys,) if batch == 1 else None):
            raise RuntimeError(
                f"key_padding_mask has shape {tuple(padding.shape)}; accepted is {(batch, keys)}"
            )
        parts.append(padding.view(batch, 1, 1, keys))
    added = [
        x.to(q.dtype) if x.is_floating_point() else q.new_zeros(x.shape).masked_fill(x, -math.inf)
        for x in parts
    ]
    return sum(added[1:], added[0]) if added else None
