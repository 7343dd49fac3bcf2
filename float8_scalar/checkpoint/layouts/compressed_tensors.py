"""`quant_method: "compressed-tensors"`, which llm-compressor writes and vLLM serves."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import Block
from float8_scalar.checkpoint import readers
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.exporting import exported, on_blocks, warn_of_readers, write_pairs
from float8_scalar.checkpoint.layouts import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import block_size, pair, read_pairs
from float8_scalar.checkpoint.shards import Shards
from float8_scalar.checkpoint.source import Source
from float8_scalar.tensor import Float8Tensor

_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_EXPONENTS = {"scale_dtype": "torch.uint8"}  # with groups of 32, this means MX scales


def _block(source: Source, weights: dict[str, Any]) -> Block:
    strategy = str(weights.get("strategy") or "").lower()
    size, structure = weights.get("group_size"), weights.get("block_structure")
    if strategy == "block":
        extents = structure.split("x") if isinstance(structure, str) else structure
        return block_size(source, "block_structure", extents)
    if strategy == "channel" or (not strategy and size == -1):
        return (1, None)
    if strategy == "group" or (not strategy and size):
        return block_size(source, "group_size", [1, size])
    if strategy in ("tensor", ""):
        return None
    raise source.config_fault(f"strategy is {strategy!r}; accepted: tensor, channel, group, block")


def _groups(source: Source) -> list[dict[str, Any]]:
    config = source.quantization
    sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if sparse or config.get("transform_config"):
        raise source.config_fault("its weights are sparse or rotated, which is not supported")
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    for group in groups:
        weights = group["weights"]
        found = {"num_bits": 8, "type": "int", "symmetric": True} | weights
        if any(str(found[k]).lower() != str(v).lower() for k, v in _FLOAT8.items()):
            described = {key: found[key] for key in _FLOAT8}
            raise source.config_fault(f"its weights are {described}; accepted is {_FLOAT8}")
    return groups


def _closeness(source: Source, targets: Iterable[str]) -> Callable[[str], int]:
    """How well `targets` match a layer. A name counts before a pattern, and that before a class,
    which the files do not record."""
    names, patterns = set(), []
    for target in targets:
        if not target.startswith("re:"):
            names.add(target)
            continue
        try:
            patterns.append(re.compile(target[3:]))
        except re.error as error:
            raise source.config_fault(f"the target {target!r} is not a pattern ({error})") from None
    has_class = any(name.isidentifier() and name[0].isupper() for name in names)

    def rank(layer: str) -> int:
        return 3 if layer in names else 2 if any(p.match(layer) for p in patterns) else has_class

    return rank


def read(source: Source) -> Entries:
    groups = _groups(source)
    rankers = [_closeness(source, group["targets"]) for group in groups]

    def make(key: str, scale_key: str) -> Entry:
        ranks = [rank(layer_of(key)) for rank in rankers]
        # transformers may have renamed the layer on saving, so that no target names it.
        best = [group for group, rank in zip(groups, ranks, strict=True) if rank == max(ranks)]
        blocks = [_block(source, group["weights"]) for group in best]
        entry = pair(source, key, scale_key, blocks)
        inputs = best[blocks.index(entry.block) if blocks else 0].get("input_activations") or {}
        return entry._replace(activations=str(inputs.get("type")).lower() == "float")

    zeros = [key for key in source.tensors if key.endswith("_zero_point")]  # all symmetric
    for key in source.tensors:
        if key.endswith("weight_g_idx"):
            raise source.fault(key, f"{key!r} reorders a weight's columns, which is not supported")
    return read_pairs(source, lambda key: [key + "_scale"], make, zeros)


def _scheme(name: str, entry: Entry) -> dict[str, Any]:
    rows, columns = entry.block or (None, None)
    weights: dict[str, Any] = {"strategy": "block", "block_structure": [rows, columns]}
    inputs: dict[str, Any] = {"strategy": "token", "dynamic": True}
    if entry.block is None:
        weights, inputs = {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": True}
    elif entry.block == (1, None):
        weights = {"strategy": "channel"}
    elif rows is None or columns is None:
        raise ValueError(
            f'compressed-tensors has no block {entry.block}, as {name!r} has; use "native"'
        )
    elif entry.shape[1] % columns == 0:  # its groups cannot be ragged
        inputs = {"strategy": "group", "group_size": columns, "dynamic": True}
        weights = {"strategy": "group", "group_size": columns} if rows == 1 else weights
        inputs |= _EXPONENTS if columns == 32 else {}
    if entry.input_scale is not None:
        inputs = {"strategy": "tensor", "dynamic": False}
    format = "float-quantized" if entry.activations else "naive-quantized"
    if readers.is_mx(entry):
        weights, format = weights | _EXPONENTS, "mxfp8-quantized"
    return {
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | inputs if entry.activations else None,
        "format": format,
    }


def _parts(name: str, t: Float8Tensor, entry: Entry) -> dict[str, Tensor]:
    scale = t.scale.float().reshape(t.scale.shape if entry.block else (1,))
    if readers.is_mx(entry):
        exponents = scale.to(torch.float8_e8m0fnu)
        if not torch.equal(exponents.float(), scale):
            raise ValueError(f'the scales of {name!r} do not fit MX exponents; use "native"')
        scale = exponents.view(torch.uint8)
    tensors = {name + "_scale": scale}
    if entry.input_scale is not None:
        tensors[sibling(name, "input_scale")] = entry.input_scale().reshape(1)
    return tensors


def write(entries: Entries, shards: Shards) -> dict[str, Any]:
    kept, ignored = exported(entries, "compressed-tensors")
    for names in readers.fused_groups(kept):
        if readers.is_tiled(kept[names[0]]):
            tile = readers.common_tile(kept[name] for name in names)
            kept |= {name: on_blocks(kept[name], tile) for name in names}
    layers: dict[str, list[str]] = {}
    for name, entry in kept.items():
        known_as = dict.fromkeys(map(layer_of, (name, entry.alias or name)))
        layers.setdefault(json.dumps(_scheme(name, entry)), []).extend(known_as)
    warn_of_readers(kept, "compressed-tensors")
    # vLLM asks about stacked experts by the names that they would have apart.
    stacks = {layer_of(n) for n, e in entries.items() if e.role.endswith("experts")}
    ignored += [rf"re:{re.escape(name)}\.\d+\." for name in sorted(stacks)]
    groups = [
        {
            "targets": list(dict.fromkeys(names)) if len(layers) > 1 else ["Linear"],
            **json.loads(scheme),
        }
        for scheme, names in layers.items()
    ]
    formats = {group["format"] for group in groups}
    write_pairs(entries, kept, shards, _parts)
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored,
    }


def matches(source: Source) -> bool:
    return source.method == "compressed-tensors"


LAYOUT = Layout("compressed-tensors", BY_CONFIG, matches, read, write)
