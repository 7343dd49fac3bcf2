"""torchao's safetensors: `_weight_qdata` and `_weight_scale`, described in the header."""

import json
from typing import Any

from float8_scalar.checkpoint.entries import Entries, Entry, dtype_name, sibling
from float8_scalar.checkpoint.layouts import BY_HEADER, Layout
from float8_scalar.checkpoint.pairs import pair
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS, HIGH_PRECISION


def matches(source: Source) -> bool:
    return source.header("tensor_names") is not None


def _described(source: Source, key: str) -> Any:
    try:
        return json.loads(source.header(key) or "")
    except ValueError:
        raise source.fault(None, f"the header's description of {key!r} is not JSON") from None


def _present(source: Source, key: str) -> str:
    if key not in source.tensors:
        raise source.fault(None, f"{key!r} is missing, though the header lists it")
    return key


def _entry(source: Source, name: str) -> Entry:
    described = _described(source, name)
    kind, fields = described["_type"], described.get("_data")
    if kind == "Tensor":
        return source.plain(_present(source, name))
    if kind != "Float8Tensor":
        raise source.fault(None, f"{name!r} is a torchao {kind}; accepted is its Float8Tensor")
    prefix = sibling(name, f"_{name.rpartition('.')[2]}_")
    key, scale_key = _present(source, prefix + "qdata"), _present(source, prefix + "scale")
    stored, extents = source.tensors[key], fields.get("block_size")
    if stored.dtype not in FORMATS:
        raise source.fault(key, f"{key!r} is {stored.dtype}, not float8")
    blocks = []
    if extents:
        if len(extents) != len(stored.shape) or any(type(e) is not int or e < 1 for e in extents):
            raise source.fault(key, f"{name!r} has shape {stored.shape} and block_size {extents}")
        block = tuple(None if e == n else e for e, n in zip(extents, stored.shape, strict=True))
        blocks = [block if any(block) else None]
    declared = (fields.get("dtype") or {}).get("_data")
    dtype = next((d for d in HIGH_PRECISION if dtype_name(d) == declared), None)
    return pair(source, key, scale_key, blocks, bool(fields.get("act_quant_kwargs")), dtype)


def read(source: Source) -> Entries:
    return {name: _entry(source, name) for name in _described(source, "tensor_names")}


LAYOUT = Layout("torchao", BY_HEADER, matches, read)
