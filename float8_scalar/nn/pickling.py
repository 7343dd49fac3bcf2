"""Pickling layers whose classes are made at run time, and so have no name to be found by.

Pickles refer by name to `blank_layer`, and to the functions that make those classes.
"""

from collections.abc import Callable
from typing import Any

LAYER_VERSION = 1


def reduced(layer: Any, derive: Callable[[type], type], state: dict[str, Any]) -> Any:
    """For `__reduce_ex__`. `derive` makes the layer's class from its `original_class`."""
    derived = type(layer) is derive(layer.original_class)
    how = (layer.original_class, derive) if derived else (type(layer), None)
    return blank_layer, (LAYER_VERSION, *how), state


def blank_layer(version: int, kind: type, derive: Callable[[type], type] | None) -> Any:
    if version != LAYER_VERSION:
        raise ValueError(
            f"this float8 layer was saved in format version {version!r}, and this release reads "
            f"version {LAYER_VERSION}; upgrade float8-scalar"
        )
    return object.__new__(kind if derive is None else derive(kind))
