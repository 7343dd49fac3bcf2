"""Keys or values as rows of bytes: the float8 elements of one token and head, then their scale."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import CacheLayerMixin

from float8_scalar import kernels
from float8_scalar.cast import cast_on
from float8_scalar.compat import tree_leaves
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.works.attention import GRID
from float8_scalar.tensor import Float8Tensor, new, quantize

FORMAT = torch.float8_e4m3fn
PER_ROW = (1, None)
_CAST = cast_on(FORMAT, GRID)
_PACKED = (
    "the keys and values of a Float8Cache's layers are packed bytes, which can only be moved as "
    "whole rows or zeroed. Add tokens with cache.update(), and use transformers' default cache to "
    "read or edit their values"
)
_MOVES = (
    *("__get__", "__getitem__", "narrow", "index_select", "gather", "split"),
    *("chunk", "cat", "concat", "stack", "repeat", "repeat_interleave", "expand", "roll", "flip"),
    *("where", "unsqueeze", "squeeze", "transpose", "clone", "contiguous", "detach", "to", "cpu"),
    *("cuda", "pin_memory", "zeros_like", "new_empty"),
)
_IN_PLACE = ("__iter__", "copy_", "index_copy_", "zero_", "share_memory_")


class PackedRows(Tensor):
    """Refuses each op that would take these bytes for values."""

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, kwargs = func.__name__, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            if (in_place and name not in _IN_PLACE) or "out" in kwargs:
                raise RuntimeError(_PACKED)
            if any(x.is_floating_point() for x in operands):
                raise RuntimeError(_PACKED)
            rows = next(x for x in operands if isinstance(x, PackedRows))
            if name == "__setitem__":
                _check_whole(args[0][args[1]], rows)
                if not isinstance(args[2], Tensor) and args[2] != 0:
                    raise RuntimeError(_PACKED)
            result = super().__torch_function__(func, types, args, kwargs)
            if isinstance(result, Tensor) and name != "any":
                if name not in _MOVES + _IN_PLACE:
                    raise RuntimeError(_PACKED)
                _check_whole(result, rows)
            return result


def _check_whole(part: Tensor, rows: Tensor) -> None:
    is_empty = part.numel() == 0 or rows.numel() == 0
    if part.dtype != torch.uint8 or not (is_empty or part.shape[-1:] == rows.shape[-1:]):
        raise RuntimeError(_PACKED)


_guards = WeakIdKeyDictionary()


def _guarded_attribute(name: str) -> property:
    def read(layer: "GuardedLayer") -> Tensor | None:
        rows = getattr(layer, name)
        if rows is None or torch.compiler.is_compiling() or layer.is_updating:
            return rows
        if rows not in _guards:
            _guards[rows] = rows.detach().as_subclass(PackedRows)
            _guards[rows].__dict__ = rows.__dict__  # where `mark_static_address` leaves its mark
        return _guards[rows]

    def write(layer: "GuardedLayer", rows: Tensor | None) -> None:
        if rows is not None and rows.dtype != torch.uint8:
            raise RuntimeError(_PACKED)
        setattr(layer, name, rows.as_subclass(Tensor) if isinstance(rows, PackedRows) else rows)

    return property(read, write)


class GuardedLayer:
    """A mixin for transformers' cache layers. It holds plain bytes, and shows `PackedRows`."""

    is_updating = False  # `Float8Cache.update` is running, and needs no guard
    keys, values = _guarded_attribute("_keys"), _guarded_attribute("_values")

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _blank_layer, (type(self).__bases__[1],), vars(self)


@cache
def _guarded_class(kind: type) -> type:
    # transformers would register a class with a `_layer_type` as everyone's layer of that type.
    return type(kind.__name__, (GuardedLayer, kind), {"_layer_type": None})


def _blank_layer(kind: type) -> GuardedLayer:
    return object.__new__(_guarded_class(kind))


def guarded(layer: CacheLayerMixin) -> GuardedLayer:
    """A layer that takes the place of `layer`."""
    result = _blank_layer(type(layer))
    for name, value in vars(layer).items():
        setattr(result, name, value)
    return result


def row_width(head_dim: int, dtype: torch.dtype) -> int:
    """In bytes. Zeros after the elements align the scale."""
    size = scale_dtype(dtype).itemsize
    return (head_dim + size - 1) // size * size + size


def pack(states: Tensor) -> Tensor:
    """`states`, rounded and packed."""
    if torch.compiler.is_compiling():
        rounded = quantize(states.detach(), FORMAT, PER_ROW)
        qdata, scale = rounded.qdata, rounded.scale
    else:
        qdata, scale, _ = kernels.quantize(states.detach(), _CAST)
    parts = [
        qdata.view(torch.uint8),
        scale.flatten().view(torch.uint8).view(*states.shape[:-1], scale.itemsize),
    ]
    if spare := -states.shape[-1] % scale.itemsize:
        parts.insert(1, parts[1].new_zeros(*states.shape[:-1], spare))
    return torch.cat(parts, dim=-1)


def unpack(rows: Tensor, like: Tensor) -> Float8Tensor:
    """The values in `rows`, in their memory. They have the last size and the dtype of `like`."""
    qdata, scale = (
        rows[..., : like.shape[-1]].view(FORMAT),
        rows.view(scale_dtype(like.dtype))[..., -1:],
    )
    if torch.compiler.is_compiling():
        return Float8Tensor(qdata, scale, like.dtype, PER_ROW)
    return new(kernels.Scaled(qdata, scale, GRID), like.dtype)
