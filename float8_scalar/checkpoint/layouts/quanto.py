"""optimum-quanto: `weight._data` and `weight._scale`."""

from float8_scalar.checkpoint.entries import Entries, layer_of, sibling
from float8_scalar.checkpoint.layout import BY_HEADER, Layout
from float8_scalar.checkpoint.pairs import pair
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS

_CALIBRATED = ("input_scale", "output_scale")  # these stay 1 where activations are not quantized


def matches(source: Source) -> bool:
    return any(".weight._data" in f".{key}" for key in source.tensors)


def read(source: Source) -> Entries:
    entries: Entries = {}
    for key, stored in source.tensors.items():
        if ".weight._data" in f".{key}":
            if stored.dtype not in FORMATS:
                cause = f"{key!r} is {stored.dtype}: integer and 4-bit weights are not supported"
                raise source.fault(key, cause)
            entries[layer_of(key)] = pair(source, key, source.required(sibling(key, "_scale")))
        elif not (key.endswith("weight._scale") or key.rpartition(".")[2] in _CALIBRATED):
            entries[key] = source.plain(key)
    for key in source.tensors:
        if key.rpartition(".")[2] in _CALIBRATED and (source.read(key) != 1).any():
            name = sibling(key, "weight")
            entries[name] = entries[name]._replace(obstacle="has quantized outputs")
    return entries


LAYOUT = Layout("quanto", BY_HEADER, matches, read)
