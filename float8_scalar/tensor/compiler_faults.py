"""Two faults of torch's compiler that only a subclass meets. Other tensors get torch's own code.

Dynamo makes two writes of `_foreach_lerp_`, and in float8 each would round.

A graph returns the new value of an input that it wrote to and that requires grad. AOTAutograd does
not count those outputs for a subclass, so Inductor gives later ones the strides of earlier ones.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from float8_scalar import compat

_LERP = "torch._dynamo.polyfills", "foreach_lerp_inplace"
_WRITTEN = (
    "torch._functorch._aot_autograd.graph_compile",
    "compute_inner_mutated_inp_indices_from_subclass_meta",
)
_lock = threading.Lock()
_stock: dict[str, Callable[..., Any]] = {}


def repair_compiler() -> None:
    """Called whenever a tracer builds a `Float8Tensor`, so that it imports nothing."""
    _replace(*_WRITTEN, _count_written_inputs)
    if _replace(*_LERP, _lerp_each):
        # Dynamo may first look at a float8 input when it is inside that function already.
        compat.restart_if_tracing(_stock[_LERP[1]])


def _replace(module: str, name: str, function: Callable[..., object]) -> bool:
    with _lock:
        if name in _stock or not hasattr(sys.modules.get(module), name):
            return False
        _stock[name] = getattr(sys.modules[module], name)
        setattr(sys.modules[module], name, function)
        return True


def _is_float8(x: object) -> bool:
    return hasattr(x, "_base_state")


def _lerp_each(starts: list[Tensor], ends: list[Tensor], weight: float | Tensor) -> None:
    """Dynamo traces this."""
    if not any(_is_float8(start) for start in starts):
        _stock[_LERP[1]](starts, ends, weight)
        return
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, weight)


def _count_written_inputs(outer: Any, inner: Any) -> list[int]:
    """The arguments describe a graph with its subclasses whole, and taken apart."""
    written = _stock[_WRITTEN[1]](outer, inner)
    if any(
        _is_float8(getattr(each, "original_subclass", None)) for each in outer.subclass_inp_meta
    ):
        missed = len(written) - inner.num_mutated_inp_runtime_indices
        inner.num_mutated_inp_runtime_indices += missed
        inner.num_forward_returns += missed
        inner.num_forward += missed
    return written
