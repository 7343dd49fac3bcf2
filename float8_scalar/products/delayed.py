"""The state of delayed scaling.

Forward and backward only read a layer's history. What they see leaves as the gradient of a
*probe*, a leaf tensor of the layer's, and joins the history when the backward pass ends. So a
second use of the layer gets the same scales, evaluation changes nothing, and compiled graphs hold
no mutation. `in_flight.py` looks after a forward that is recomputed later.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.products.in_flight import remember
from float8_scalar.tensor.dtensors import local

# Autograd adds the gradients of a probe that is used n times. The root of a sum of eighth powers
# is their maximum to within n ** (1 / 8), and float64 has the range for it.
POWER = 8


class Owner(Protocol):
    """A layer with a history."""

    amax_history: Tensor
    _amax_groups: tuple[str, ...]  # the process groups that share the history
    _rank_order: int  # gives the layers the same order on every rank


def report(amaxes: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """The probe's gradient, from the amaxes of the input, weight and gradient. One is inf if its
    matrix was not finite, and None if its cast is not delayed."""
    seen = [torch.zeros((), device=device) if amax is None else amax for amax in amaxes]
    return torch.stack(seen).double().pow_(POWER)


def new_history(length: int, device: torch.device) -> Tensor:
    """Rows for the input, weight and gradient; newest first; 0 where nothing is known."""
    with torch.inference_mode(False):
        return torch.zeros(3, length, dtype=torch.float32, device=device)


def new_probe(layer: Owner) -> Tensor:
    with torch.inference_mode(False):
        probe = torch.zeros(3, dtype=torch.float64, device=layer.amax_history.device)
    reference = weakref.ref(layer)
    probe.requires_grad_().register_post_accumulate_grad_hook(lambda p: _collect(reference(), p))
    return probe


_Reports = list[tuple[Owner, Tensor]]


class _Pass:
    """One backward pass's reports. The engine holds it, so a pass that fails leaves nothing."""

    def __init__(self) -> None:
        self.reports: dict[Owner, Tensor] = {}

    def __call__(self) -> None:
        if _hand_to_outer_pass(self.reports):
            return
        batches: dict[tuple[torch.device, int, tuple[str, ...]], _Reports] = {}
        for layer, seen in sorted(self.reports.items(), key=lambda item: item[0]._rank_order):
            key = seen.device, layer.amax_history.shape[1], layer._amax_groups
            batches.setdefault(key, []).append((layer, seen))
        for (_, _, groups), batch in batches.items():
            _commit(batch, groups)


class _CompiledPass(_Pass):
    """Compiled autograd calls no callback at its end, but drops them there."""

    @compat.outside_graphs
    def __del__(self) -> None:
        self()


_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
_lock = threading.Lock()  # autograd runs one thread per device


@compat.outside_graphs
def _collect(layer: Owner | None, probe: Tensor) -> None:
    seen, probe.grad = probe.grad, None
    if layer is not None and seen is not None:
        _add([(layer, seen)])


def _add(reports: _Reports) -> None:
    with _lock:
        current = _passes.get(compat.backward_pass_id())
        if current is None:
            kind = _CompiledPass if compat.in_compiled_autograd() else _Pass
            current = _passes[compat.backward_pass_id()] = kind()
            compat.after_backward(current)
        for layer, seen in reports:
            earlier = current.reports.get(layer)
            current.reports[layer] = seen if earlier is None else earlier + seen


def _hand_to_outer_pass(reports: dict[Owner, Tensor]) -> bool:
    """Reentrant checkpointing runs a pass inside a node of another. The history must wait for the
    outer one, which is reached through whichever node runs next."""
    node = compat.running_node()
    following = [] if node is None else [n for n, _ in node.next_functions if n is not None]

    def resume(_: object) -> None:
        while hooks:
            hooks.pop().remove()
        _add(list(reports.items()))
        reports.clear()

    hooks = [each.register_prehook(resume) for each in following]
    return bool(hooks)


@torch.no_grad()
def _commit(batch: _Reports, groups: tuple[str, ...]) -> None:
    """A pass that overflowed anywhere is forgotten everywhere: a loss scaler discards it too."""
    seen = compat.all_max(torch.stack([seen for _, seen in batch]), groups)
    # Tensor parallelism wraps buffers in DTensors. To autograd, `.data` leaves them unchanged.
    histories = [local(layer.amax_history).data for layer, _ in batch]
    old = torch.stack(histories)
    for row, history in enumerate(histories):
        remember(history, old, row)
    moved = old.roll(1, 2)
    moved.select(2, 0).copy_(seen.pow(1 / POWER))
    compat.copy_each(histories, torch.where(seen.max().lt(math.inf), moved, old).unbind())
