"""torchao's safetensors: `_weight_qdata` and `_weight_scale`, described in the header."""

import json
from typing import Any

from float8_scalar.checkpoint.entries import Entries, Entry, dtype_name, sibling
from float8_scalar.checkpoint.layout import BY_HEADER, Layout
from float8_scalar.checkpoint.pairs import pair
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS, HIGH_PRECISION


def matches(source: Source) -> bool:
    return source.header("tensor_names") is not None


def _parsed(source: Source, key: str, text: str | None) -> Any:
    try:
        return json.loads(text or "")
    except ValueError:
        raise source.fault(None, f"the header's description of {key!r} is not JSON") from None


def _entry(source: Source, name: str) -> Entry:
    described = _parsed(source, name, source.header(name))
    kind, fields = described["_type"], described.get("_data")
    if kind == "Tensor":
        return source.plain(source.required(name))
    if kind != "Float8Tensor":
        raise source.fault(None, f"{name!r} is a torchao {kind}; accepted is its Float8Tensor")
    prefix = sibling(name, f"_{name.rpartition('.')[2]}_")
    key, scale_key = source.required(prefix + "qdata"), source.required(prefix + "scale")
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
    inputs = fields.get("act_quant_kwargs")
    entry = pair(source, key, scale_key, blocks, bool(inputs), dtype)
    bounds = (
        [inputs["_data"].get(each) for each in ("hp_value_lb", "hp_value_ub")] if inputs else []
    )
    if bounds and bounds[0] is not None:
        return entry._replace(obstacle="has a lower bound on its input scales (hp_value_lb)")
    return entry._replace(input_bound=bounds[1]) if bounds else entry


def read(source: Source) -> Entries:
    """Each shard may list its own tensors, or all of them."""
    lists = (metadata.get("tensor_names", "[]") for metadata in source.metadata.values())
    names = dict.fromkeys(name for text in lists for name in _parsed(source, "tensor_names", text))
    return {name: _entry(source, name) for name in names}


LAYOUT = Layout("torchao", BY_HEADER, matches, read)
