"""This library's own layout, which keeps any tensor bit for bit. docs/checkpoints.md defines it."""

import json
import math
import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, block_of, scale_shape
from float8_scalar.cast import DYNAMIC_RULES
from float8_scalar.checkpoint.entries import Entries, Entry, dtype_name
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.layout import BY_HEADER, Layout
from float8_scalar.checkpoint.shards import Sink
from float8_scalar.checkpoint.source import Source, impossible, is_possible
from float8_scalar.formats import FORMATS, HIGH_PRECISION, scale_dtype
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.signatures import is_dense
from float8_scalar.tensor import Float8Tensor, new, scaled, view_of
from float8_scalar.tensor.base import BaseState, geometry_of, read_scale
from float8_scalar.tensor.geometry import Geometry

HEADER, VERSION = "float8_scalar", 1
_DTYPES = {dtype_name(dtype): dtype for dtype in HIGH_PRECISION}
# Overlapping windows can have more scales than their base has elements, but not without limit.
_SCALES_PER_ELEMENT = 1024
Record = Json
_Written = weakref.WeakKeyDictionary[BaseState, Record]
_Loaded = weakref.WeakValueDictionary[tuple[str, torch.dtype], BaseState]


def write(entries: Entries, shards: Sink) -> None:
    bases = _Written()
    shards.header[HEADER] = {"version": VERSION, "tensors": {}}
    for name, entry in entries.items():
        record: Record = {}
        tensors: dict[str, Tensor] = {}
        if entry.role == "cache_scale":
            record["cache_scale"], tensors[name + ":cache_scale"] = True, entry.load()
        elif entry.same_as is not None:
            record["same_as"] = entry.same_as
        elif isinstance(t := entry.load(), Float8Tensor):
            record, tensors = _flatten(name, t, bases)
        else:
            tensors[name] = t
        if entry.activations:
            record["activations"] = "dynamic" if entry.input_scale is None else "static"
        if entry.input_rule is not None:
            record["input_rule"] = entry.input_rule
        if entry.input_bound is not None:
            record["input_bound"] = entry.input_bound
        if entry.input_scale is not None:
            tensors[name + ":input_scale"] = entry.input_scale()
        if tensors:
            shards.add(tensors)
        shards.header.setdefault(HEADER, {"version": VERSION, "tensors": {}})
        shards.header[HEADER]["tensors"][name] = record


def _flatten(name: str, t: Float8Tensor, bases: _Written) -> tuple[Record, dict[str, Tensor]]:
    """A view is stored as its base and its place in it."""
    base = t._base_state.data
    # A compiled graph may return a view without its base, and an empty view covers no block.
    if base is None or (t.numel() == 0 and base.grid is not None):
        t = new(scaled(t)._replace(qdata=t.qdata.clone()), t.dtype, t._base_state.pow2)
        base = scaled(t)
    tensors = {}
    if t._base_state not in bases:
        steps = base.qdata.stride()
        bases[t._base_state] = {
            "root": name,
            "stride": steps,
            "grid": base.grid,
            "pow2": t._base_state.pow2,
        }
        if not base.scale.isfinite().all():  # as after `t * inf`; unmarked, it is taken for damage
            bases[t._base_state]["finite"] = False
        tensors = {name + ":qdata": base.qdata, name + ":scale": base.scale}
    record = {**bases[t._base_state], "dtype": dtype_name(t.dtype)}
    if t._is_subview:
        size, stride, offset = geometry_of(t.qdata)
        offset -= base.qdata.storage_offset()  # type: ignore[assignment]
        record["view"] = {"size": size, "stride": stride, "offset": offset, "grid": t._grid}
    return record, tensors


def read(source: Source) -> Entries:
    entries: Entries = {}
    bases = _Loaded()
    for name, record in _records(source).items():
        if "same_as" in record:
            first = record["same_as"]
            entry = entries[first]._replace(same_as=first, nbytes=0)
        elif "cache_scale" in record:
            entry = source.plain(source.required(name + ":cache_scale"))
            entry = entry._replace(role="cache_scale")
        elif "root" in record:
            entry = _float8_entry(source, name, record, bases)
        else:
            entry = source.plain(source.required(name))
        input_scale = None
        if record.get("activations") == "static":
            input_scale = partial(source.read_scale, source.required(name + ":input_scale"))
        rule, bound = record.get("input_rule"), record.get("input_bound")
        if rule not in (None, *DYNAMIC_RULES) or not (bound is None or bound > 0):
            raise TypeError(f"{rule} and {bound} are not a rule and a bound for inputs")
        entries[name] = entry._replace(
            activations="activations" in record,
            input_scale=input_scale,
            input_rule=rule,
            input_bound=bound,
        )
    for key in source.tensors:
        if key not in entries and key.rpartition(":")[0] not in entries:
            cause = f"{key!r} is not in the {HEADER} header; edit with f8.load and f8.save"
            raise source.fault(key, cause)
    return entries


def _records(source: Source) -> dict[str, Record]:
    records = {}
    for file, metadata in source.metadata.items():
        try:
            header = json.loads(metadata.get(HEADER, ""))
        except ValueError:
            raise ValueError(f"{file}: its {HEADER} header is missing or not JSON") from None
        if header["version"] != VERSION:
            raise ValueError(
                f"{file}: it has format version {header['version']!r}, and this release reads "
                f"version {VERSION}; upgrade float8-scalar"
            )
        records.update(header["tensors"])
    return records


def _naturals(*values: int) -> tuple[int, ...]:
    if not all(type(value) is int and 0 <= value < 2**62 for value in values):
        raise TypeError(f"{values} are not sizes")
    return values


def _grid(axes: Sequence[tuple[int | None, int]] | None, rank: int) -> Grid:
    if axes is None:
        return None
    for block, offset in axes:
        _naturals(offset, 0 if block is None else block - offset - 1)
        if not is_possible([offset + 1]):
            raise TypeError(f"{offset} is not an offset into a block")
    if len(axes) != rank:
        raise TypeError(f"{axes} is not a grid for {rank} dimensions")
    return tuple((block, offset) for block, offset in axes)


def _geometry(size: Sequence[int], stride: Sequence[int], offset: int) -> Geometry:
    if len(size) != len(stride):
        raise TypeError(f"{stride} are not strides for the size {size}")
    return Geometry(_naturals(*size), _naturals(*stride), *_naturals(offset))


def _float8_entry(source: Source, name: str, record: Record, bases: _Loaded) -> Entry:
    keys = [source.required(f"{record['root']}:{part}") for part in ("qdata", "scale")]
    data, scale = (source.tensors[key] for key in keys)
    dtype, count = _DTYPES[record["dtype"]], math.prod(data.shape)
    layout, grid = (
        _geometry(data.shape, record["stride"], 0),
        _grid(record["grid"], len(data.shape)),
    )
    if data.dtype not in FORMATS or (count and not is_dense(layout.size, layout.stride)):
        raise source.fault(keys[0], f"{keys[0]!r} is not float8 bytes with strides {layout.stride}")
    if (scale.shape, scale.dtype) != (scale_shape(data.shape, grid), scale_dtype(dtype)):
        raise source.fault(
            keys[1],
            f"the scale {keys[1]!r} is {scale.dtype} of shape {scale.shape}, but its tensor needs "
            f"{scale_dtype(dtype)} of shape {scale_shape(data.shape, grid)}",
        )
    place, own_grid, pow2 = layout, grid, bool(record["pow2"])
    if view := record.get("view"):
        place = _geometry(view["size"], view["stride"], view["offset"])
        if not is_possible(place.size):
            raise source.fault(keys[0], f"{name!r} {impossible(place.size)}")
        own_grid = _grid(view["grid"], len(place.size))
        outside = 0 not in place.size and place.offset + place.reach() >= count
        scales = math.prod(size or 1 for size in scale_shape(place.size, own_grid))
        if outside or scales > _SCALES_PER_ELEMENT * max(count, 1024):
            raise source.fault(keys[0], f"{name!r} declares the size {place.size}, beyond its data")

    def load() -> Tensor:
        base = bases.get((keys[0], dtype))
        if base is None:
            qdata = source.read(keys[0])
            if qdata.stride() != layout.stride:
                qdata = qdata.new_empty_strided(layout.size, layout.stride).copy_(qdata)
            read = source.read_scale if record.get("finite", True) else source.read
            base = BaseState(Scaled(qdata, read(keys[1]), grid), pow2)
            bases[keys[0], dtype] = base
        assert base.data is not None
        t = new(base.data, dtype, base.pow2)
        t._base_state = base
        if not view:
            return t
        part = Scaled(t.qdata.as_strided(*place), read_scale(base.data, place, own_grid), own_grid)
        return view_of(t, part, scale_is_copy=True)

    size = data.nbytes + scale.nbytes if record["root"] == name else 0
    return Entry(tuple(place.size), dtype, load, size, data.dtype, block_of(own_grid), pow2=pow2)


def matches(source: Source) -> bool:
    return source.header(HEADER) is not None


LAYOUT = Layout("native", BY_HEADER, matches, read, write, standalone=True)
