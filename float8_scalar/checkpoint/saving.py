"""`save`."""

import json
import math
import os
import shutil
from collections.abc import Hashable, Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint import atomic, cache_scales, destination, shards
from float8_scalar.checkpoint.entries import (
    Entries,
    Entry,
    collector_paused,
    dtype_name,
    guess_role,
    layer_of,
    roles_in,
)
from float8_scalar.checkpoint.file_names import CONFIG, OWN_STEM, SUFFIX, USUAL_STEM
from float8_scalar.checkpoint.json_files import Json, read_json, write_json
from float8_scalar.checkpoint.layer_inputs import (
    as_noted,
    input_settings,
    with_input_scales,
    with_input_settings,
)
from float8_scalar.checkpoint.layout import Layout
from float8_scalar.checkpoint.layouts import writable
from float8_scalar.checkpoint.renaming import as_in_files
from float8_scalar.checkpoint.wrappers import named_layers, state_of, unwrapped
from float8_scalar.nn.classes import float8_in
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.trained_weights import Converted, is_servable
from float8_scalar.nn.walk.layers import listed
from float8_scalar.nn.walk.pretrained import QUANTIZATION_KEYS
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
        PermissionError: What would be replaced is read-only. Nothing changes.
        ValueError: The format is unknown, or vLLM would not compute from it what the model
            computes. Nothing is written.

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
    if isinstance(model, Module):
        _check_inputs_are_servable(model)
    entries = model_entries(model) if isinstance(model, Module) else state_entries(model)
    if not writable()[format].standalone:
        if isinstance(model, Module):
            _check_is_served(model)
            entries = as_in_files(model, entries, format)
        else:
            entries = with_input_scales(entries, {})
    path = Path(path).expanduser()
    destination.check_replaceable(path)
    with torch.no_grad():
        write(writable()[format], entries, path, _configs(model))


def _check_inputs_are_servable(model: Module) -> None:
    trained = ((n, m) for n, m in named_layers(model) if isinstance(m, Converted) and float8_in(m))
    if names := [
        n for n, m in trained if not is_servable(m.recipe, not isinstance(m, Float8Layer))
    ]:
        raise ValueError(
            f"{listed(names)}: no served layer rounds its input as their recipe does; call "
            "f8.quantize_ to choose how they are served, or torch.save the state_dict"
        )


def _check_is_served(model: Module) -> None:
    converted = ((name, m) for name, m in named_layers(model) if isinstance(m, Converted))
    if names := [name for name, m in converted if not float8_in(m) or m.recipe.is_delayed]:
        raise ValueError(
            f"{listed(names)}: a training recipe rounds their products, which no export records; "
            'call f8.quantize_ or f8.revert first, or use the format "native"'
        )
    config = getattr(model, "config", None)
    if getattr(config, "slow_but_exact", False) and getattr(config, "pretraining_tp", 1) > 1:
        raise ValueError(
            "with slow_but_exact, Bloom multiplies by parts of its weights itself, as no reader "
            'would; set it to False in the config, or use the format "native"'
        )


def write(
    layout: Layout,
    entries: Entries,
    path: Path,
    configs: dict[str, Json],
    copies: Mapping[Path, Path] | None = None,
    shard_bytes: int | None = None,
) -> None:
    """`configs` are JSON files by name, and `copies` other files by their place in the folder."""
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
            for place, original in (copies or {}).items():
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(original, folder / place)
            for name, config in _with_quantization(configs, quantization).items():
                if not _holds(path / name, config):
                    destination.check_config_is_ours(path)
                    write_json(folder / name, config)
    except OSError as error:
        cause = str(error).removeprefix(f"{path.resolve()}: ")
        raise type(error)(f"{path}: not saved: {cause}") from error


def _holds(file: Path, config: Json) -> bool:
    """Such a file is left as the user wrote it."""
    try:
        return read_json(file) == config
    except (OSError, ValueError):
        return False


def _unquantized(config: Json) -> Json:
    """A multimodal model's parts may each describe the weights that it was loaded from."""
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }


def _with_quantization(configs: dict[str, Json], quantization: Json | None) -> dict[str, Json]:
    config = _unquantized(configs.get(CONFIG, {}))
    if quantization is not None:
        config["quantization_config"] = quantization
    return configs | {CONFIG: config} if config or CONFIG in configs else configs


def _configs(model: object) -> dict[str, Json]:
    is_of_diffusers = hasattr(model, "register_to_config")
    holders = {CONFIG: model if is_of_diffusers else getattr(model, "config", None)}
    holders["generation_config.json"] = getattr(model, "generation_config", None)
    texts = {name: getattr(each, "to_json_string", None) for name, each in holders.items()}
    found = {name: json.loads(text()) for name, text in texts.items() if text is not None}
    if CONFIG in found and hasattr(model, "save_pretrained") and not is_of_diffusers:
        dtype = dtype_name(model.dtype)  # type: ignore[attr-defined]
        found[CONFIG] |= {"architectures": [type(model).__name__], "dtype": dtype}
    return found


def model_entries(model: Module, given: Mapping[str, Tensor] | None = None) -> Entries:
    """`given` is a state dict to take in place of the model's own."""
    state = state_of(model) if given is None else dict(given)
    away, layers = offloaded(model), dict(named_layers(model))
    for name in state if away and given is None else ():
        if place := away.get((layers[layer_of(name)], name.rpartition(".")[2])):
            state[name] = place[0][place[1]]
    roles = roles_in(model)
    entries = {n: e._replace(role=roles.get(n, "other")) for n, e in state_entries(state).items()}
    return with_input_settings(entries, input_settings(model)) | cache_scales.carried(model)


def state_entries(state: Mapping[str, Tensor]) -> Entries:
    entries: Entries = {}
    first: dict[Hashable, str] = {}
    for name, t in state.items():
        _check_storable(name, t)
        owner = first.setdefault(identity(t), name)
        entry = Entry(tuple(t.shape), t.dtype, t.detach, same_as=None if owner == name else owner)
        if isinstance(t, Float8Tensor):
            entry = entry._replace(format=t.qdata.dtype, block=t.block, pow2=t._base_state.pow2)
        entries[name] = as_noted(entry, t)._replace(role=guess_role(name, entry.shape))
    return entries


def _check_storable(name: object, t: object) -> None:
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
            "tensors and Float8Tensors (load a sharded model's full state dict into a whole model, "
            "converted alike, and save that)"
        )
