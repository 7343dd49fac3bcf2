"""`quant_method: "compressed-tensors"`, which llm-compressor writes and vLLM serves."""

import json
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from float8_scalar.blocks import Block
from float8_scalar.checkpoint import vllm_rules
from float8_scalar.checkpoint.cache_scales import is_of_cache
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.exporting import exported, write_pairs
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.layout import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import block_size, pair, read_pairs, with_inputs_cut
from float8_scalar.checkpoint.shards import Sink
from float8_scalar.checkpoint.source import Source
from float8_scalar.tensor import Float8Tensor

_FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
_EXPONENTS = {"scale_dtype": "torch.uint8"}  # with groups of 32, this means MX scales
_FOLDED = ("weight_input", "weight_output")  # rotations there are part of the stored weights


def _block(source: Source, weights: Json) -> Block:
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


def _rotates_at_run_time(transforms: Json) -> bool:
    steps = (step for group in transforms["config_groups"].values() for step in group["apply"])
    return any(step["location"] not in _FOLDED for step in steps)


def _groups(source: Source) -> list[Json]:
    config = source.quantization
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise source.config_fault("its weights are sparse, which is not supported")
    if config.get("transform_config") and _rotates_at_run_time(config["transform_config"]):
        raise source.config_fault(
            "its activations are rotated as the model runs, which is not supported; accepted are "
            "rotations that are folded into the weights"
        )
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


def _with_inputs(entry: Entry, inputs: Json | None) -> Entry:
    if not inputs:
        return entry
    if (str(inputs.get("type")).lower(), inputs.get("num_bits", 8)) != ("float", 8):
        kind = f"{inputs.get('type', 'int')}{inputs.get('num_bits', 8)}"
        return entry._replace(obstacle=f"has {kind} inputs, and those here are float8")
    strategy = str(inputs.get("strategy")).lower()
    is_tiled = entry.block is not None and None not in entry.block and entry.block[0] != 1
    # Beside tiles, vLLM cuts inputs as the tiles are cut, whatever the config says.
    if inputs.get("dynamic") and strategy in ("token", "group") and not is_tiled:
        return with_inputs_cut(entry, inputs["group_size"] if strategy == "group" else None)
    return entry._replace(activations=True)


def read(source: Source) -> Entries:
    groups = _groups(source)
    rankers = [_closeness(source, group["targets"]) for group in groups]

    def make(key: str, scale_key: str) -> Entry:
        ranks = [rank(layer_of(key)) for rank in rankers]
        # transformers may have renamed the layer on saving, so that no target names it.
        best = [group for group, rank in zip(groups, ranks, strict=True) if rank == max(ranks)]
        blocks = [_block(source, group["weights"]) for group in best]
        entry = pair(source, key, scale_key, blocks)
        group = best[blocks.index(entry.block) if entry.block in blocks else 0]
        if group.get("output_activations") and not is_of_cache(key):
            entry = entry._replace(obstacle="has quantized outputs")
        return _with_inputs(entry, group.get("input_activations"))

    zeros = [key for key in source.tensors if key.endswith("_zero_point")]  # all symmetric
    for key in source.tensors:
        if key.endswith("weight_g_idx"):
            raise source.fault(key, f"{key!r} reorders a weight's columns, which is not supported")
    return read_pairs(source, lambda key: [key + "_scale"], make, zeros)


def _scheme(entry: Entry) -> Json:
    weights: Json = {"strategy": "channel" if entry.block else "tensor"}
    inputs: Json = {"strategy": "token", "dynamic": True}
    format = "float-quantized" if entry.activations else "naive-quantized"
    if entry.block == vllm_rules.TILE:
        weights = {"strategy": "block", "block_structure": list(entry.block)}
        inputs = {"strategy": "group", "group_size": entry.block[1], "dynamic": True}
    elif entry.block == vllm_rules.MX:
        weights = {"strategy": "group", "group_size": entry.block[1], **_EXPONENTS}
        inputs, format = weights | {"dynamic": True}, "mxfp8-quantized"
    elif entry.input_scale is not None:
        inputs = {"strategy": "tensor", "dynamic": False}
    return {
        "weights": _FLOAT8 | weights | {"dynamic": False},
        "input_activations": _FLOAT8 | inputs if entry.activations else None,
        "format": format,
    }


def _parts(name: str, t: Float8Tensor, entry: Entry) -> dict[str, Tensor]:
    scale = t.scale.float().reshape(t.scale.shape if entry.block else (1,))
    if entry.block == vllm_rules.MX:
        exponents = scale.to(torch.float8_e8m0fnu)
        if not torch.equal(exponents.float(), scale):
            raise ValueError(f'the scales of {name!r} do not fit MX exponents; use "native"')
        scale = exponents.view(torch.uint8)
    tensors = {name + "_scale": scale}
    if entry.input_scale is not None:
        tensors[sibling(name, "input_scale")] = entry.input_scale().reshape(1)
    return tensors


def write(entries: Entries, shards: Sink) -> Json:
    kept, ignored = exported(entries, "compressed-tensors")
    layers: dict[str, list[str]] = {}
    for name, entry in kept.items():
        known_as = dict.fromkeys(map(layer_of, (name, entry.alias or name)))
        layers.setdefault(json.dumps(_scheme(entry)), []).extend(known_as)
    groups = [
        {
            "targets": list(dict.fromkeys(names)) if len(layers) > 1 else ["Linear"],
            **json.loads(scheme),
        }
        for scheme, names in layers.items()
    ]
    formats = {group["format"] for group in groups}
    has_cache_scales = any(entry.role == "cache_scale" for entry in entries.values())
    cache = _FLOAT8 | {"strategy": "tensor", "dynamic": False}
    write_pairs(entries, kept, shards, _parts)
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": ignored + vllm_rules.ignored_experts(entries, kept),
        **({"kv_cache_scheme": cache} if has_cache_scales else {}),
    }


def matches(source: Source) -> bool:
    return source.method == "compressed-tensors"


LAYOUT = Layout("compressed-tensors", BY_CONFIG, matches, read, write)
