"""Attention functions that read a `Float8Cache` in place, and leave other calls as they were."""

import sys
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from float8_scalar.compat import OpArgument
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.works.attention import GRID, attend
from float8_scalar.tensor import Float8Tensor, maybe_dequantize

Attention = Callable[..., tuple[Tensor, Tensor | None]]

EAGER = "float8_eager"
_MAX_QUERIES = 8  # with more, as in a prefill, dequantizing is a small share of the work
# Options that transformers' functions act on, and that the kernels do not know.
_UNKNOWN = ("dropout", "output_attentions", "position_bias", "s_aux", "cu_seq_lens_q", "cache")


def register(config: PreTrainedConfig | None) -> None:
    """Each function stays under its name. A model with a soft cap has no registered one by default,
    since SDPA lacks those, so its config gets the name of one that stands for "eager"."""
    known = AttentionInterface()
    for name, stock in list(known.items()):
        if not hasattr(stock, "reads_float8"):
            known.register(name, _reading_float8(name, stock))
    if config is None:
        return
    text = config.get_text_config(decoder=True)
    is_capped = getattr(text, "attn_logit_softcapping", None) and not text.output_attentions
    if is_capped and text._attn_implementation == "eager":
        text._attn_implementation = EAGER


def _models_own(module: Module, *args: OpArgument, **kwargs: OpArgument) -> tuple[Tensor, Tensor]:
    files = [sys.modules[kind.__module__] for kind in type(module).__mro__]
    found = [file for file in files if hasattr(file, "eager_attention_forward")]
    return found[0].eager_attention_forward(module, *args, **kwargs)


def _reading_float8(name: str, stock: Attention) -> Attention:
    is_flash = name.startswith("flash_attention")
    has_kernel = is_flash or name in ("sdpa", EAGER)

    def attention(
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: OpArgument,
        **kwargs: OpArgument,
    ) -> tuple[Tensor, Tensor | None]:
        if not (isinstance(key, Float8Tensor) or isinstance(value, Float8Tensor)):
            return stock(module, query, key, value, *args, **kwargs)
        mask = args[0] if args else kwargs.get("attention_mask")
        if (
            has_kernel
            and len(args) < 2
            and _is_decoding(module, query, key, value, mask, kwargs, name)
        ):
            return _decode(query, key, value, mask, kwargs, is_flash), None  # type: ignore[arg-type]
        return stock(module, query, maybe_dequantize(key), maybe_dequantize(value), *args, **kwargs)

    attention.reads_float8 = True  # type: ignore[attr-defined]
    return attention


def _is_decoding(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Mapping[str, OpArgument],
    name: str,
) -> bool:
    for x in (key, value):
        if not isinstance(x, Float8Tensor) or x._grid != GRID or x.dtype != query.dtype:
            return False
    for option in _UNKNOWN:
        if isinstance(given := options.get(option), Tensor) or given:
            return False
    if torch.is_grad_enabled() and query.requires_grad:
        return False
    if name == "sdpa" and options.get("softcap") is not None:
        return False  # which it refuses
    if name == EAGER and getattr(getattr(module, "config", None), "output_attentions", False):
        return False
    if name.startswith("flash"):  # its mask says only which tokens are padding
        is_whole = mask is None or mask.shape == (key.shape[0], key.shape[2])
        return (
            query.shape[2] == 1
            and is_whole
            and not isinstance(options.get("sliding_window"), tuple)
        )
    if mask is None:
        return query.shape[2] == 1
    return query.shape[2] <= _MAX_QUERIES and mask.ndim == 4 and mask.shape[3] == key.shape[2]


def _decode(
    query: Tensor,
    key: Float8Tensor,
    value: Float8Tensor,
    mask: Tensor | None,
    options: Mapping[str, OpArgument],
    is_flash: bool,
) -> Tensor:
    parts = [key.qdata, key.scale, value.qdata, value.scale]
    if is_flash and mask is not None:
        mask = mask.bool()[:, None, None]
    if is_flash and (window := options.get("sliding_window")):
        if mask is None:
            parts = [part[:, :, -window:] for part in parts]
        else:  # the window is of the tokens that are no padding
            mask = mask & (mask.flip(3).cumsum(3).flip(3) <= window)
    scale, softcap = options.get("scaling"), options.get("softcap") or 0.0
    scale = query.shape[3] ** -0.5 if scale is None else scale
    keys, values = Scaled(parts[0], parts[1], GRID), Scaled(parts[2], parts[3], GRID)
    return attend(query, keys, values, mask, scale, softcap)


AttentionInterface.register(EAGER, _reading_float8(EAGER, _models_own))
AttentionMaskInterface.register(EAGER, AttentionMaskInterface()["eager"])
