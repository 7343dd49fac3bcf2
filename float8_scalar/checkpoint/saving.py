"""`save`."""

import json
import math
import os
import shutil
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint import atomic, destination, shards
from float8_scalar.checkpoint.configs import read_json, write_json
from float8_scalar.checkpoint.entries import (
    Entries,
    Entry,
    collector_paused,
    dtype_name,
    guess_role,
    layer_of,
    roles_in,
    sibling,
)
from float8_scalar.checkpoint.files import CONFIG, OWN_STEM, SUFFIX, USUAL_STEM
from float8_scalar.checkpoint.layouts import Layout, writable
from float8_scalar.checkpoint.renaming import as_in_files
from float8_scalar.checkpoint.wrappers import named_layers, state_of, unwrapped
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.quantized import QuantizedExperts, QuantizedLinear
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.nn.walk.ties import identity
from float8_scalar.tensor import Float8Tensor


@collector_paused()
def save(
    model_or_state_dict: Module | Mapping[str, Tensor],
    path: str | os.PathLike[str],
    format: str = "native",
) -> None:
    """Write a checkpoint. The previous one at `path` stays whole until the new one is complete.

    Args:
        model_or_state_dict: What to save. Float8 tensors are stored as their bytes and scales.
        path: One file if it ends in ".safetensors", and otherwise a folder. A folder gets a Hugging
            Face model's config too, and keeps its other files.
        format: "native", "fp8" (Hugging Face's) or "compressed-tensors". vLLM reads the last two.

    Raises:
        FileExistsError: `path` holds weights that are not a float8 checkpoint. Nothing changes.
        ValueError: The format is unknown, or cannot express a tensor's scales.

    Example:
        >>> f8.save({"weight": f8.quantize(torch.randn(4, 8), block=(1, None))}, "w.safetensors")
        >>> f8.load("w.safetensors")["weight"].block
        (1, None)
    """
    if format not in writable():
        raise ValueError(f"format is {format!r}; accepted are {', '.join(writable())}")
    model = model_or_state_dict
    if not isinstance(model, Module | Mapping):
        raise TypeError(
            f"cannot save a {type(model).__name__}; accepted are a model and a state dict"
        )
    model = unwrapped(model) if isinstance(model, Module) else model
    entries = model_entries(model) if isinstance(model, Module) else state_entries(model)
    if isinstance(model, Module) and not writable()[format].standalone:
        entries = as_in_files(model, entries, format)
    path = Path(path).expanduser()
    destination.check_replaceable(path)
    with torch.no_grad():
        write(writable()[format], entries, path, _configs(model))


def write(
    layout: Layout,
    entries: Entries,
    path: Path,
    configs: dict[str, dict[str, Any]],
    copies: Sequence[Path] = (),
    shard_bytes: int | None = None,
) -> None:
    """`configs` are JSON files by name, and `copies` other files, for a folder."""
    assert layout.write is not None
    if path.suffix == SUFFIX and not layout.standalone:
        raise ValueError(f"{path}: {layout.name} needs a {CONFIG}, so name a folder, not a file")
    if CONFIG not in configs and (path / CONFIG).is_file():
        configs = {CONFIG: read_json(path / CONFIG), **configs}
    try:
        if path.suffix == SUFFIX:
            with atomic.replacing_file(path) as file:
                sink = shards.Shards(file.parent, "whole", math.inf)
                layout.write(entries, sink)
                sink.close()
                file.with_name("whole" + SUFFIX).rename(file)
            return
        with atomic.replacing_folder(path) as folder:
            stem = OWN_STEM if layout.standalone else USUAL_STEM
            sink = shards.Shards(folder, stem, shard_bytes or shards.SHARD_BYTES)
            quantization = layout.write(entries, sink)
            sink.close()
            for original in copies:
                shutil.copyfile(original, folder / original.name)
            for name, config in _with_quantization(configs, quantization).items():
                if not _holds(path / name, config):
                    destination.check_config_is_ours(path)
                    write_json(folder / name, config)
    except OSError as error:
        cause = str(error).removeprefix(f"{path.resolve()}: ")
        raise type(error)(f"{path}: not saved: {cause}") from error


def _holds(file: Path, config: dict[str, Any]) -> bool:
    """Such a file is left as the user wrote it."""
    try:
        return read_json(file) == config
    except (OSError, ValueError):
        return False


def _with_quantization(configs: dict[str, Any], quantization: Any) -> dict[str, Any]:
    stale = ("quantization_config", "compression_config")
    config = {key: value for key, value in configs.get(CONFIG, {}).items() if key not in stale}
    if quantization is not None:
        config["quantization_config"] = quantization
    return configs | {CONFIG: config} if config or CONFIG in configs else configs


def _configs(model: Any) -> dict[str, dict[str, Any]]:
    if hasattr(model, "register_to_config"):  # diffusers
        return {CONFIG: json.loads(model.to_json_string())}
    found = {}
    for attribute in ("config", "generation_config"):
        config: Any = getattr(model, attribute, None)
        if hasattr(config, "to_json_string"):
            found[attribute + ".json"] = json.loads(config.to_json_string())
    if CONFIG in found and hasattr(model, "save_pretrained"):
        found[CONFIG] |= {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
    return found


def model_entries(model: Module) -> Entries:
    state, away, layers = state_of(model), offloaded(model), dict(named_layers(model))
    for name in state if away else ():
        if place := away.get((layers[layer_of(name)], name.rpartition(".")[2])):
            state[name] = place[0][place[1]]
    roles = roles_in(model)
    entries = {n: e._replace(role=roles.get(n, "other")) for n, e in state_entries(state).items()}
    return with_input_settings(entries, input_settings(model))


def input_settings(model: Module) -> dict[str, bool]:
    """By the name of a weight, whether its layer quantizes inputs."""
    settings: dict[str, bool] = {}
    for name, layer in named_layers(model):
        if isinstance(layer, QuantizedLinear | QuantizedExperts):
            weights = [stack.weight for stack in stacks_of(layer, name)] or ["weight"]
            settings |= {f"{name}.{each}".lstrip("."): layer.activations for each in weights}
    return settings


def with_input_settings(entries: Entries, settings: Mapping[str, bool]) -> Entries:
    """Move each setting, and the layer's calibrated scale, to the entry of the weight."""
    for name, setting in settings.items():
        if name in entries:
            scale = entries.pop(sibling(name, "input_scale"), None)
            entries[name] = entries[name]._replace(
                activations=setting, input_scale=scale.load if scale else None
            )
    return entries


def state_entries(state: Mapping[str, Any]) -> Entries:
    entries: Entries = {}
    first: dict[Hashable, str] = {}
    for name, t in state.items():
        _check_storable(name, t)
        owner = first.setdefault(identity(t), name)
        entry = Entry(tuple(t.shape), t.dtype, t.detach, same_as=None if owner == name else owner)
        if isinstance(t, Float8Tensor):
            entry = entry._replace(format=t.qdata.dtype, block=t.block, pow2=t._base_state.pow2)
        entries[name] = entry._replace(role=guess_role(name, entry.shape))
    return entries


def _check_storable(name: object, t: Any) -> None:
    if not isinstance(name, str) or not isinstance(t, Tensor):
        raise TypeError(
            f"{name!r} maps to a {type(t).__name__}; accepted is a flat mapping of names to "
            "tensors (torch.save stores nested state, Float8Tensors included)"
        )
    if t.is_meta:
        raise ValueError(f"{name!r} is on the meta device, so it has no values to save")
    if t.layout != torch.strided or type(t) not in (Tensor, torch.nn.Parameter, Float8Tensor):
        raise TypeError(
            f"{name!r} is a {type(t).__name__} of layout {t.layout}; accepted are dense plain "
            "tensors and Float8Tensors (gather a sharded model's state dict first)"
        )
