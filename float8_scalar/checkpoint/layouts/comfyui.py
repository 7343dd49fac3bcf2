"""ComfyUI's single files: `scale_weight` with a `scaled_fp8` marker, or `weight_scale`."""

import json
from typing import Any

from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.layouts import BY_NAMES, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs
from float8_scalar.checkpoint.source import Source

_HEADER, _MARKERS = "_quantization_metadata", ("scaled_fp8", "comfy_quant")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")


def matches(source: Source) -> bool:
    names = (*_MARKERS, "scale_weight", "weight_scale")
    named = any(key.rpartition(".")[2] in names for key in source.tensors)
    return source.method is None and (named or source.header(_HEADER) is not None)


def _layers(source: Source) -> dict[str, Any]:
    try:
        layers = json.loads(source.header(_HEADER) or "{}").get("layers", {})
        for key in source.tensors:
            if key == sibling(key, "comfy_quant"):
                layers[layer_of(key)] = json.loads(source.read(key).numpy().tobytes())
    except ValueError as error:
        raise source.fault(None, f"its ComfyUI metadata is not JSON ({error})") from None
    for name, layer in layers.items():
        if layer.get("format") not in _FORMATS or layer.get("convrot"):
            raise source.fault(None, f"{name!r} is stored as {layer}; accepted are {_FORMATS}")
    return layers


def read(source: Source) -> Entries:
    layers = _layers(source)

    def make(key: str, scale_key: str) -> Entry:
        calibrated = any(sibling(key, a) in source.tensors for a in ("input_scale", "scale_input"))
        exempt = layers.get(layer_of(key), {}).get("full_precision_matrix_mult")
        return pair(source, key, scale_key, activations=calibrated and not exempt)

    def scale_keys(key: str) -> list[str]:
        return [key + "_scale", sibling(key, "scale_" + key.rpartition(".")[2])]

    markers = [key for key in source.tensors if key.rpartition(".")[2] in _MARKERS]
    return read_pairs(source, scale_keys, make, markers)


LAYOUT = Layout("comfyui", BY_NAMES, matches, read)
