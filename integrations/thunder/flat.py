"""Nested values as the plain tensors that a graph takes and returns."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.tensor import Float8Tensor

_FLOATS = (float, torch.SymFloat)
MARK = "_float8_scalar_mark"  # the attribute by which a graph knows the blocks of a bare scale


class Slot(NamedTuple):
    """One part of a value. Slots compare and hash, so they can key a cache."""

    kind: type
    detail: Any = None


def flatten(values: Any) -> list[Tensor]:
    """List the tensors in nested tuples, lists and dicts, in the order in which graphs take them.

    Args:
        values: Any nesting of tensors and floats.

    Returns:
        Plain tensors. A `Float8Tensor` gives its bytes and scale, and a float a 0-dim float64.

    Example:
        >>> from float8_scalar.integrations import thunder
        >>> [t.dtype for t in thunder.flatten([f8.quantize(torch.ones(2)), 0.5])]
        [torch.float8_e4m3fn, torch.float32, torch.float64]
    """
    tensors: list[Tensor] = []
    slot = take_apart(values, tensors)
    for index, mark in enumerate(marks(slot)):
        if mark:
            tensors[index] = tensors[index].detach()  # tensors of other blocks may share the scale
            setattr(tensors[index], MARK, mark)
    return tensors


def marks(slot: Slot) -> list[str]:
    """For each tensor of `slot`: if it is a scale, what its shape does not say of it."""
    kind, detail = slot
    if kind in (tuple, list, dict):
        return [mark for item in detail for mark in marks(item[1] if kind is dict else item)]
    if kind is Float8Tensor:
        rule = "powers of two" if detail.pow2 else "scales"
        return ["", f"the {rule} of a {detail.dtype} tensor with the blocks {detail.grid}"]
    return [] if kind is object else [""]


def take_apart(value: Any, tensors: list[Tensor]) -> Slot:
    """Append the tensors of `value`, and return all else that `rebuild` needs."""
    if isinstance(value, Float8Tensor):
        tensors += value.qdata, value.scale
        return Slot(Float8Tensor, value.__tensor_flatten__()[1])
    if isinstance(value, Tensor):
        if hasattr(value, "__tensor_flatten__"):
            raise TypeError(
                f"a {type(value).__name__} cannot enter a graph; accepted are plain tensors and "
                "Float8Tensors"
            )
        tensors.append(value)
        return Slot(Tensor)
    if isinstance(value, _FLOATS):
        tensors.append(as_tensor(value))
        return Slot(float)
    if isinstance(value, dict):
        return Slot(dict, tuple((key, take_apart(item, tensors)) for key, item in value.items()))
    if isinstance(value, (tuple, list)):
        kind = list if isinstance(value, list) else tuple
        return Slot(kind, tuple(take_apart(item, tensors) for item in value))
    return Slot(object, (type(value), value))


def as_tensor(number: Any) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def rebuild(slot: Slot, tensors: Iterable[Tensor]) -> Any:
    return _rebuild(slot, iter(tensors))


def _rebuild(slot: Slot, tensors: Iterator[Tensor]) -> Any:
    kind, detail = slot
    if kind is Float8Tensor:
        inner = {"qdata": next(tensors), "scale": next(tensors)}
        return Float8Tensor.__tensor_unflatten__(inner, detail, None, None)
    if kind is Tensor:
        return next(tensors)
    if kind is float:
        return next(tensors).item()
    if kind is dict:
        return {key: _rebuild(item, tensors) for key, item in detail}
    if kind is object:
        return detail[1]
    return kind(_rebuild(item, tensors) for item in detail)


def count(slot: Slot) -> int:
    """How many tensors `rebuild` takes."""
    return len(marks(slot))
