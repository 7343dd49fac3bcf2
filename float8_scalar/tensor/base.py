"""What a tensor and its views share.

A view's bytes alias its base's. Its scale does too, unless it had to be refined. A refined scale
is a copy, which a write to the base would leave stale, so it is read from the base anew.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import Axes, count
from float8_scalar.kernels import Scaled
from float8_scalar.tensor.compiler_faults import repair_compiler
from float8_scalar.tensor.geometry import Geometry


class BaseState:
    __slots__ = (
        "__weakref__",
        "data",
        "from_weights",
        "is_parameter",
        "is_stand_in",
        "is_trained",
        "lost",
        "pow2",
        "refusal",
        "traced_views",
        "vet",
    )

    def __init__(self, data: Scaled | None, pow2: bool) -> None:
        if data is not None and compat.is_traced(data.qdata):
            repair_compiler()
        self.data = data  # None where a compiled graph was handed a view without its base
        self.is_stand_in = False  # `data` is a transpose of a base that may yet arrive
        self.pow2 = pow2  # writes keep the scales powers of two
        self.is_parameter = False  # or a copy of one; see `parameters.py`
        self.from_weights = False  # picked, joined or loaded from a parameter's values
        self.is_trained = False  # then `lost` gets what writes lose; see `parameters.py`
        self.lost: Tensor | None = None
        self.refusal: str | None = None  # why the graph being traced cannot write to it
        # May refuse a write. It gets `data`, and its new values, or None if only the scales change.
        self.vet: Callable[[Scaled, Tensor | None], None] | None = None
        # Reading a traced tensor's scale must add nothing to the graph, so writes update these.
        self.traced_views: list[weakref.ref[Any]] = []


_reassembled: weakref.WeakValueDictionary[int, BaseState] = weakref.WeakValueDictionary()


def reassembled_base(data: Scaled, pow2: bool, is_view: bool, is_transpose: bool) -> BaseState:
    """The base of a tensor that is rebuilt from its inner tensors.

    A compiled graph may return a tensor and a view of it, in either order. They find each other
    here, by the storage of their bytes. A transpose can stand in for a base that is absent.
    """
    if type(data.qdata) is not Tensor:
        return BaseState(None if is_view and not is_transpose else data, pow2)
    key = compat.storage_id(data.qdata)
    base = _reassembled.get(key)
    if base is None or (base.data is not None and not base.is_stand_in and not is_view):
        base = _reassembled[key] = BaseState(None, pow2)
    if not is_view or (is_transpose and base.data is None):
        base.data, base.is_stand_in = data, is_view
    return base


def geometry_of(x: Tensor) -> Geometry:
    return Geometry(tuple(x.shape), x.stride(), x.storage_offset())  # type: ignore[arg-type]


def permutation(base: Scaled | None, view: Geometry, grid: Axes | None) -> list[int] | None:
    """The order of dimensions that turns `base` into a view of it, if there is one."""
    if base is None or len(view.size) != base.qdata.ndim or (grid is None) != (base.grid is None):
        return None
    layout, dims = geometry_of(base.qdata), []
    for dim, (size, stride) in enumerate(zip(view.size, view.stride, strict=True)):
        for own, numbers in enumerate(zip(layout.size, layout.stride, strict=True)):
            same_axis = grid is None or base.grid is None or grid[dim] == base.grid[own]
            if own not in dims and same_axis and compat.surely_equal((size, stride), numbers):
                dims.append(own)
                break
        else:
            return None
    return dims if compat.surely_equal((view.offset,), (layout.offset,)) else None


def read_scale(base: Scaled, view: Geometry, grid: Axes | None) -> Tensor:
    """The scale, on `grid`, of a strided view of `base`: that of each block's first element."""
    if base.grid is None:
        return base.scale if grid is None else base.scale.expand(list(map(count, view.size, grid)))
    if (dims := permutation(base, view, grid)) is not None:
        return base.scale.permute(dims)
    layout, device = geometry_of(base.qdata), base.scale.device
    position = torch.full((), view.offset - layout.offset, dtype=torch.int64, device=device)
    for dim, axis in enumerate(grid or ()):
        blocks = torch.arange(count(view.size[dim], axis), device=device)
        starts = (blocks * (axis[0] or 0) - axis[1]).clamp(min=0)
        position = position.unsqueeze(-1) + starts * view.stride[dim]
    index = [torch.zeros_like(position)] * len(base.grid)
    for dim in layout.outer_to_inner():
        block, offset = base.grid[dim]
        if block is not None:
            index[dim] = _quotient(_quotient(position, layout.stride[dim]) + offset, block)
        position = position % layout.stride[dim]
    # A 0-dim index would be read on the host.
    return base.scale[tuple(i.unsqueeze(0) for i in index)].squeeze(0)


def _quotient(index: Tensor, divisor: int) -> Tensor:
    """`index // divisor`, in a form that Inductor does not miscompile; see `refine_dim`."""
    return -((divisor - 1 - index) // divisor)
