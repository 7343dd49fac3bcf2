"""A key-value cache that stores float8.

Each key or value is packed into one row of bytes: its float8 elements, then its scale.
transformers' own cache layers hold those rows. They only ever move whole rows, so appending,
sliding, cropping and reordering round nothing, and cannot part a row from its scale.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import CacheLayerMixin

from float8_scalar.integrations.transformers import attention
from float8_scalar.integrations.transformers.packed_rows import guarded, pack, row_width, unpack


class Float8Cache(Cache):
    """A cache for `generate` that holds keys and values in e4m3, with a scale per token and head.

    Each token is rounded once, as it is added. While decoding, attention reads the bytes where they
    lie. The states of linear-attention layers stay in high precision. The `keys` and
    `values` of `layers` are packed bytes, which refuse any op but a move of whole rows. No gradient
    flows through the cache: backward raises.

    Args:
        config: The model's config.
        max_cache_len: With None the cache grows, as a `DynamicCache` does. With a number it is
            allocated once for that many tokens, prompt included, and can be compiled, as a
            `StaticCache` is.

    Raises:
        TypeError: `config` is not a config.
        ValueError: `max_cache_len` is not a positive integer, or the model has cross-attention,
            no attention, or cache layers of its own.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from float8_scalar.integrations.transformers import Float8Cache
        >>> sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=1)
        >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
        >>> cache, ids = Float8Cache(model.config), torch.tensor([[5, 6, 7]])
        >>> model.generate(ids, cache=cache, min_new_tokens=4, max_new_tokens=4).shape
        torch.Size([1, 7])
    """

    def __new__(
        cls, config: PreTrainedConfig | None = None, max_cache_len: int | None = None
    ) -> "Float8Cache":
        is_static = cls is Float8Cache and max_cache_len is not None
        return super().__new__(StaticFloat8Cache if is_static else cls)

    def __init__(self, config: PreTrainedConfig, max_cache_len: int | None = None) -> None:
        _check_config(config)
        if max_cache_len is None:
            layers = DynamicCache(config=config).layers
        elif type(max_cache_len) is int and max_cache_len > 0:
            layers = StaticCache(config=config, max_cache_len=max_cache_len).layers
        else:
            raise ValueError(
                f"max_cache_len is {max_cache_len!r}; accepted are a positive integer, and None "
                "for a cache that grows"
            )
        _check_layers(layers, config)
        layers = [guarded(x) if isinstance(x, CacheLayerMixin) else x for x in layers]
        Cache.__init__(self, layers=layers)
        # By layer: a link to the autograd graph of all that it holds, if that needs a gradient.
        self._sources: dict[int, Tensor] = {}
        attention.register(config)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Add a layer's new keys and values, and return `Float8Tensor`s on all that it holds."""
        if key_states is None:  # a layer that shares another's
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        states = key_states, value_states
        if torch.compiler.is_compiling():
            keys, values = self._add(*states, layer_idx, *args, **kwargs)
        else:
            with self._updating(layer_idx):
                keys, values = self._add(*states, layer_idx, *args, **kwargs)
        if not torch.is_grad_enabled():
            return keys, values
        sources = [x[..., :0].sum() for x in states if x.requires_grad]
        if layer_idx in self._sources:
            sources.append(self._sources[layer_idx])
        if not sources:
            return keys, values
        source = self._sources[layer_idx] = sum(sources[1:], sources[0])
        return tuple(_NoBackward.apply(x.dequantize(), source) for x in (keys, values))  # type: ignore[return-value]

    def _add(
        self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        rows = super().update(pack(keys), pack(values), *args, **kwargs)
        return unpack(rows[0], like=keys), unpack(rows[1], like=values)

    @contextmanager
    def _updating(self, index: int) -> Iterator[None]:
        self.layers[index].is_updating = True
        try:
            yield
        finally:
            self.layers[index].is_updating = False

    def reset(self) -> None:
        """Forget all tokens."""
        super().reset()
        self._sources = {}

    def __getstate__(self) -> dict[str, object]:
        sources = {index: x.detach().requires_grad_() for index, x in self._sources.items()}
        return vars(self) | {"_sources": sources}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__ = {"_sources": {}} | state
        attention.register(None)

    def early_initialization(
        self,
        batch_size: int,
        num_heads: int | list[int],
        head_dim: int | list[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Allocate the cache before its first use, as a compiled prefill needs."""
        is_one = isinstance(head_dim, int)
        width = row_width(head_dim, dtype) if is_one else [row_width(d, dtype) for d in head_dim]  # type: ignore[arg-type,union-attr]
        super().early_initialization(batch_size, num_heads, width, torch.uint8, device)


class StaticFloat8Cache(Float8Cache, StaticCache):
    """`generate` masks the unused slots for flash attention only if it sees a `StaticCache`."""


class _NoBackward(torch.autograd.Function):
    """Without it, backward would leave out every path through keys and values in silence."""

    @staticmethod
    def forward(ctx: object, states: Tensor, source: Tensor) -> Tensor:
        return states.view_as(states)

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> NoReturn:
        raise RuntimeError("no gradient flows through a Float8Cache; train without one")


def _check_config(config: PreTrainedConfig) -> None:
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config is a {type(config).__name__}; pass model.config")
    # Cross-attention reads a layer's `keys` and `values` itself, and would find packed bytes.
    for each in (config, config.get_text_config(decoder=True)):
        for flag in ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers"):
            if getattr(each, flag, None):
                raise ValueError(
                    f"Float8Cache serves models without cross-attention, and {config.model_type} "
                    f"has {flag} set; use transformers' default cache"
                )


def _check_layers(layers: list[object], config: PreTrainedConfig) -> None:
    attention = [type(layer) for layer in layers if isinstance(layer, CacheLayerMixin)]
    if not attention:
        raise ValueError(
            f"{config.model_type} has no keys and values to store in float8; use transformers' "
            "default cache"
        )
    for kind in attention:
        if kind.__module__ != Cache.__module__:
            raise ValueError(
                f"Float8Cache cannot pack {config.model_type}'s own cache layer {kind.__name__}; "
                "use transformers' default cache"
            )
