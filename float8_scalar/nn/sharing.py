"""Lets linear layers that are called on one tensor, such as q, k and v, share its cast.

Nothing is assumed about the module that calls them. A cast is reused only for the very same tensor,
unchanged, on the same stream, and only once by each layer. This works below Dynamo, so compiled
graphs share too.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from float8_scalar import compat
from float8_scalar.kernels.compat import tracer_of
from float8_scalar.kernels.cuda import gpus

T = TypeVar("T")


class Sibling(NamedTuple):
    place: int  # among the layers of its parent that may read one input
    family: int  # how many those are
    recipe: Hashable  # equal only where the input is cast alike


class _Latest(threading.local):
    """A list of the input, what it was cast for, the result, and the places that have had it."""

    def __init__(self) -> None:
        self.entry: list[Any] = []


_latest = _Latest()


def shared(x: Tensor, sibling: Sibling, purpose: Hashable, cast: Callable[[], T]) -> T:
    """`cast()`, or the result that an earlier sibling got for `x`."""
    if x.is_inference() or not (type(x) is Tensor or compat.is_functional(x)):
        return cast()  # a change in place would not show
    key = sibling.recipe, purpose, compat.version(x), tracer_of(x) or gpus.stream_of(x.device)
    entry = _latest.entry
    if entry and entry[0]() is x and entry[1] == key and sibling.place not in entry[3]:
        _, _, result, served = entry
        served.add(sibling.place)
        if len(served) == sibling.family:
            entry.clear()
        return result
    entry.clear()
    result = cast()
    entry += weakref.ref(x, lambda _: entry.clear()), key, result, {sibling.place}
    return result
