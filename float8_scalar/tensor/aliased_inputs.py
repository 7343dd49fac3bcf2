"""Inputs of a compiled graph that share memory with a float8 input.

AOTAutograd traces a subclass input as if nothing overlapped it, so one input would miss a write
to another. Such a write is refused.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.tensor.base import BaseState, geometry_of

_ALIAS = (
    "cannot write to a Float8Tensor in a compiled graph that also takes an alias of it as an "
    "input; pass the whole tensor once and take the view inside"
)
_INNER = (
    "torch.compile takes a Float8Tensor and its qdata or scale as separate inputs, so one would "
    "miss this function's write to the other; compile with f8.compile, which joins them if "
    "they are taken from the input itself, as t.scale is and t.T.scale is not"
)

# Per trace: the inputs seen so far, by storage, and `_shapes_at_risk`.
_traces: weakref.WeakKeyDictionary[Any, tuple[dict[int, list[Any]], list[Any]]] = (
    weakref.WeakKeyDictionary()
)


def note_input(base: BaseState, qdata: Tensor) -> None:
    """Call for each tensor that is unflattened. Outside AOTAutograd it does nothing."""
    trace, source = compat.functional_source(qdata)
    if trace is None:
        return
    if trace not in _traces:
        _traces[trace] = {}, _shapes_at_risk()
    inputs, shapes = _traces[trace]
    _mark_aliases(base, qdata, source, inputs)
    if any(compat.surely_equal(shape, tuple(qdata.shape)) for shape in shapes):
        base.refusal = _INNER


def _mark_aliases(
    base: BaseState, qdata: Tensor, source: Any, inputs: dict[int, list[Any]]
) -> None:
    start = source.storage_offset()
    own = compat.storage_id(qdata), start, start + geometry_of(source).reach()
    seen = inputs.setdefault(compat.storage_id(source), [])
    for (storage, first, last), reference in seen:
        if storage != own[0] and first <= own[2] and own[1] <= last and (other := reference()):
            base.refusal = other.refusal = _ALIAS
    seen.append((own, weakref.ref(base)))


def _shapes_at_risk() -> list[tuple[int, ...]]:
    """Raise if an input was written whose inner tensors are inputs too. Inference tensors count no
    writes, so their shapes are returned, and a write to a tensor of such a shape is refused."""
    inputs = compat.dynamo_inputs().values()
    plain = [x for x in inputs if compat.is_traced(x) and x.layout == torch.strided]
    shapes = []
    for t in (x for x in inputs if hasattr(x, "_base_state")):
        # By storage, since `t.T.scale` and `t.scale[0]` are inputs of their own too.
        storages = compat.storage_id(t.qdata), compat.storage_id(t.scale)
        if inner := [x for x in plain if compat.storage_id(x) in storages]:
            if compat.was_written(t) or any(map(compat.graph_writes_to, inner)):
                raise RuntimeError(_INNER)
            shapes += [tuple(t.shape)] if t.is_inference() else []
    return shapes
