"""ComfyUI's single files: `scale_weight` with a `scaled_fp8` marker, or `weight_scale`."""

import json

import torch

from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.layout import BY_NAMES, Layout
from float8_scalar.checkpoint.pairs import merely_cast, pair, read_pairs
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS

_HEADER, _MARKERS = "_quantization_metadata", ("scaled_fp8", "comfy_quant")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def _named(source: Source, *attributes: str) -> list[str]:
    return [key for key in source.tensors if key.rpartition(".")[2] in attributes]


def matches(source: Source) -> bool:
    named = _named(source, *_MARKERS, "scale_weight", "weight_scale")
    return source.method is None and bool(named or source.header(_HEADER) is not None)


def _layers(source: Source) -> dict[str, Json]:
    """The settings of each layer that the file declares to be quantized."""
    try:
        keys = _named(source, "comfy_quant")
        layers = {layer_of(key): json.loads(source.read(key).numpy().tobytes()) for key in keys}
        layers |= json.loads(source.header(_HEADER) or "{}").get("layers", {})
    except ValueError as error:
        raise source.fault(None, f"its ComfyUI metadata is not JSON ({error})") from None
    for name, layer in layers.items():
        if layer.get("format") not in _FORMATS or layer.get("convrot"):
            raise source.fault(None, f"{name!r} is stored as {layer}; accepted are {_FORMATS}")
    for key in _named(source, "pre_quant_scale"):
        raise source.fault(key, f"{key!r} rescales a layer's input, which is not supported")
    return layers


def _scale_keys(key: str) -> list[str]:
    return [key + "_scale", sibling(key, "scale_" + key.rpartition(".")[2])]


def _is_calibrated(source: Source, key: str) -> bool:
    if (old := sibling(key, "scale_input")) in source.tensors:
        return bool((source.read(old) != 1).any())  # 1 is a placeholder
    return sibling(key, "input_scale") in source.tensors


def _in_runs(source: Source, key: str, scale_key: str) -> Entry | None:
    """Trainers such as musubi-tuner store (rows, runs, 1): a scale for each run of a row."""
    shape, scales = source.tensors[key].shape, source.tensors[scale_key].shape
    if len(shape) != 2 or len(scales) != 3 or scales[2] != 1 or 0 in (*shape, *scales):
        return None
    width, rest = divmod(shape[1], scales[1])
    return None if rest else pair(source, key, scale_key, [(1, width), None], scale_as=scales[:2])


def _unscaled(source: Source, layers: dict[str, Json], markers: list[str]) -> Entries:
    """A file that marks its scaled layers may hold other tensors that were merely cast."""
    if not markers and not layers:
        return {}
    taken = {*markers, *(f"{name}.weight" for name in layers)}
    return {
        key: merely_cast(source, key)
        for key, stored in source.tensors.items()
        if stored.dtype in FORMATS
        and key not in taken
        and not any(scale_key in source.tensors for scale_key in _scale_keys(key))
    }


def read(source: Source) -> Entries:
    layers, markers = _layers(source), _named(source, *_MARKERS)
    # An old marker of two elements asks for full-precision products in all layers beneath it.
    old = _named(source, "scaled_fp8")
    exempt = tuple(sibling(key, "") for key in old if source.tensors[key].shape == (2,))

    def make(key: str, scale_key: str) -> Entry:
        settings = layers.get(layer_of(key), {})
        full = key.startswith(exempt) or settings.get("full_precision_matrix_mult")
        entry = _in_runs(source, key, scale_key) or pair(source, key, scale_key)
        if full or not _is_calibrated(source, key):
            return entry
        if entry.format != torch.float8_e4m3fn:  # ComfyUI gives inputs the format of the weight
            return entry._replace(obstacle="has e5m2 inputs, and those here are e4m3")
        return entry._replace(activations=True)

    return read_pairs(source, _scale_keys, make, markers, _unscaled(source, layers, markers))


LAYOUT = Layout("comfyui", BY_NAMES, matches, read)
