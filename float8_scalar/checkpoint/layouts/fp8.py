"""`quant_method: "fp8"`, of Hugging Face, DeepSeek and vLLM. `weight_scale_inv` multiplies."""

import warnings
from typing import Any

from torch import Tensor

from float8_scalar.blocks import Block
from float8_scalar.checkpoint import readers
from float8_scalar.checkpoint.entries import Entries, Entry, sibling
from float8_scalar.checkpoint.exporting import exported, on_blocks, warn_of_readers, write_pairs
from float8_scalar.checkpoint.layouts import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import block_size, pair, read_pairs
from float8_scalar.checkpoint.shards import Shards
from float8_scalar.checkpoint.source import Source
from float8_scalar.tensor import Float8Tensor

_DEFAULT_BLOCK = (128, 128)
_WEIGHT_ONLY = "weight_only"  # not part of the layout; other readers ignore it


def matches(source: Source) -> bool:
    if source.method is None:
        return any(key.endswith("weight_scale_inv") for key in source.tensors)
    return source.method in ("fp8", "mxfp8")


def _scale_keys(key: str) -> list[str]:
    renamed = [sibling(key, "scale"), sibling(key, "qscale_weight")]
    return [key + "_scale_inv", key + "_scale", *(renamed if key.endswith("weight") else [])]


def read(source: Source) -> Entries:
    config = source.quantization
    blocks: list[Block] = []
    if config.get("weight_block_size") is not None:
        blocks = [block_size(source, "weight_block_size", config["weight_block_size"])]
    elif config and "weight_block_size" not in config:
        blocks = [None, (1, 32) if source.method == "mxfp8" else _DEFAULT_BLOCK, (1, None)]
    activations = bool(config) and not config.get(_WEIGHT_ONLY)

    def make(key: str, scale_key: str) -> Entry:
        shape, scales, own = source.tensors[key].shape, source.tensors[scale_key].shape, blocks
        if scales in ((), (1,)):
            own = [None]
        elif not blocks and len(shape) == 3 and scales[1:] == (2, 1) and shape[1] % 2 == 0:
            own = [(shape[1] // 2 or 1, None)]  # stacked experts: a gate's scale, then an up's
        return pair(source, key, scale_key, own, activations)

    # Stacked experts are no layers, so their inputs stay in high precision here.
    per_expert = [key for key in source.tensors if key.endswith("_proj_activation_scale")]
    return read_pairs(source, _scale_keys, make, per_expert)


def _common_block(kept: Entries) -> tuple[int, int] | None:
    blocks = {entry.block for entry in kept.values()}
    if blocks == {None} and not readers.wants_tiles(kept):
        return None
    if any(block is not None and None in block for block in blocks):
        raise ValueError(
            "fp8 needs one block for all weights, either None or two sizes such as (128, 128), "
            f'and these have {", ".join(sorted(map(str, blocks)))}; use "compressed-tensors"'
        )
    block = readers.common_tile(kept.values())
    even = readers.even_tile(block, kept)
    if even != block:
        warnings.warn(
            f"transformers misreads ragged blocks, so the {block} blocks are written as {even}, "
            "with the same values",
            stacklevel=6,
        )
    return even


def write(entries: Entries, shards: Shards) -> dict[str, Any]:
    kept, ignored = exported(entries, "fp8")
    block = _common_block(kept)
    kept = {name: on_blocks(entry, block) for name, entry in kept.items()}
    modes = {(entry.activations, entry.input_scale is not None) for entry in kept.values()}
    if len(modes) > 1:
        raise ValueError('fp8 needs all layers to treat inputs alike; use "compressed-tensors"')
    ((activations, static),) = modes
    warn_of_readers(kept, "fp8")

    def scales_of(name: str, t: Float8Tensor, entry: Entry) -> dict[str, Tensor]:
        tensors = {name + "_scale_inv": t.scale.float().reshape(t.scale.shape if block else ())}
        if entry.input_scale is not None:
            tensors[sibling(name, "activation_scale")] = entry.input_scale().reshape(())
        return tensors

    write_pairs(entries, kept, shards, scales_of)
    return {
        "quant_method": "fp8",
        "activation_scheme": "static" if static else "dynamic",
        "weight_block_size": block and list(block),
        "modules_to_not_convert": ignored,  # for transformers
        "ignored_layers": ignored,  # for vLLM
        _WEIGHT_ONLY: not activations,
    }


LAYOUT = Layout("fp8", BY_CONFIG, matches, read, write, block=_DEFAULT_BLOCK)
