"""Scales that tell a server how to round its key-value cache.

A model's cache is not rounded here, so the model only carries them from `load` to `save`.
"""

import re
from collections.abc import Mapping

from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint.entries import Entries, Entry

_CARRIED = "_float8_cache_scales"
_NAME = re.compile(
    r"(.*\.)?((k|v|kv|q|prob|output|prob_output)_scale|[kv]_proj\.[kv]_bias"
    r"|(k|v|q|kv)_fake_quantizer\.qscale_act)"
)
_OF_KEYS_OR_VALUES = re.compile(r"(.*?\.)??(?:([kv])_proj\.(?:\2|output)_scale|(kv?|v)_scale)")


def is_cache_scale(key: str) -> bool:
    return _NAME.fullmatch(key) is not None


def is_of_cache(weight: str) -> bool:
    """Whether to quantize this layer's output is how some tools ask for a float8 attention."""
    return weight.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))


def carry(model: Module, scales: Mapping[str, Tensor]) -> None:
    """These take the place of any that `model` carried."""
    vars(model).pop(_CARRIED, None)
    if scales:
        vars(model)[_CARRIED] = dict(scales)


def carried(model: Module) -> Entries:
    scales: dict[str, Tensor] = vars(model).get(_CARRIED, {})
    return {
        name: Entry(tuple(t.shape), t.dtype, t.detach, role="cache_scale")
        for name, t in scales.items()
    }


def for_export(entries: Entries) -> Entries:
    """The cache scales among `entries`, as a `k_scale` and a `v_scale` for each attention."""
    found: Entries = {}
    for name, entry in entries.items():
        if entry.role == "cache_scale":
            match = _OF_KEYS_OR_VALUES.fullmatch(name)
            if match is None or entry.numel != 1:
                raise ValueError(
                    f"{name!r} would be lost, as an export holds one cache scale for keys and one "
                    'for values; use the format "native"'
                )
            found |= {f"{match[1] or ''}{each}_scale": entry for each in match[2] or match[3]}
    return found
