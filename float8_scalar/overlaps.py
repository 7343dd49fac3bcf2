"""Inputs of a compiled graph that share memory with a float8 input.

AOTAutograd traces a subclass input as if nothing overlapped it, so one input would miss a write
to another. Such a write is refused.
"""

import weakref
from typing import Any

from torch import Tensor

from float8_scalar import compat
from float8_scalar.roots import Root, geometry_of

_ALIAS = (
    "cannot write to a Float8Tensor in a compiled graph that also takes an alias of it as an "
    "input; pass the whole tensor once and take the view inside"
)
_PARTS = (
    "torch.compile takes a Float8Tensor and its qdata or scale as separate inputs, so one would "
    "miss this function's write to the other; compile with f8.compile, which joins them"
)

_inputs: weakref.WeakKeyDictionary[Any, dict[int, list[Any]]] = weakref.WeakKeyDictionary()


def note_input(root: Root, qdata: Tensor) -> None:
    """Call for each tensor that is rebuilt from its parts. Outside AOTAutograd it does nothing."""
    trace, source = compat.functional_source(qdata)
    if trace is not None:
        _mark_aliases(root, qdata, source, _inputs.setdefault(trace, {}))
        _check_parts(root, qdata)


def _mark_aliases(root: Root, qdata: Tensor, source: Any, inputs: dict[int, list[Any]]) -> None:
    start = source.storage_offset()
    own = compat.storage_id(qdata), start, start + geometry_of(source).reach()
    seen = inputs.setdefault(compat.storage_id(source), [])
    for (storage, first, last), reference in seen:
        if storage != own[0] and first <= own[2] and own[1] <= last and (other := reference()):
            root.refusal = other.refusal = _ALIAS
    seen.append((own, weakref.ref(root)))


def _check_parts(root: Root, qdata: Tensor) -> None:
    used = compat.dynamo_inputs()
    for t in used.values():
        if hasattr(t, "_root") and (id(t.qdata) in used or id(t.scale) in used):
            if not t.is_inference():
                if any(map(compat.was_written, (t, t.qdata, t.scale))):
                    raise RuntimeError(_PARTS)
            elif compat.surely_equal(tuple(t.shape), tuple(qdata.shape)):
                root.refusal = _PARTS  # inference tensors count no writes, so wait for one
