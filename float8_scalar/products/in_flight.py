"""Giving a recomputed forward the delayed scales that it had the first time.

With several batches in flight, as in a pipeline, one's backward moves the history before another's
forward is recomputed. Autograd numbers its nodes in order, so the node that asks for that tells
which forward call it belongs to. For each history this keeps the numbers of the calls that read
each of its recent states.
"""

import threading
import weakref
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node

from float8_scalar import compat
from float8_scalar.kernels.works.custom_ops import define
from float8_scalar.tensor.dtensors import local

MAX_IN_FLIGHT = 64


class _State(NamedTuple):
    first: int
    last: int
    histories: Tensor  # as they were, for all the layers that moved together
    row: int


class _Log:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.present: list[int] = []  # the first and last call that read the present state
        self.earlier: deque[_State] = deque(maxlen=MAX_IN_FLIGHT)
        self.forgotten = -1  # the last call of the states that have been dropped
        self.outer: tuple[int, _State | None] | None = None

    def state_for(self, node: Node) -> _State | None:
        """None stands for the present one."""
        number, running = compat.node_number(node), compat.backward_pass_id()
        if self.outer is not None and self.outer[0] != running:
            return self.outer[1]  # a checkpoint inside a reentrant one has a node from backward
        if number <= self.forgotten:
            raise RuntimeError(
                f"over {MAX_IN_FLIGHT} backward passes have moved the delayed scales since this "
                "forward, so it cannot be recomputed as it ran; keep fewer batches in flight, or "
                'use the recipe "speculative", which has no history'
            )
        if not compat.has_saved_tensor_hooks():  # a reentrant checkpoint's node precedes its calls
            state = next((each for each in self.earlier if each.last >= number), None)
        elif self.present and self.present[0] <= number:
            state = None
        else:
            state = next((each for each in reversed(self.earlier) if each.first <= number), None)
        if self.outer is None:
            compat.after_backward(lambda: setattr(self, "outer", None))
        self.outer = running, state
        return state


_logs: weakref.WeakKeyDictionary[UntypedStorage, _Log] = weakref.WeakKeyDictionary()  # by storage


def past_of(history: Tensor) -> Tensor:
    """Per matrix, the largest magnitude in the history, as this forward call is to see it."""
    history = local(history)
    if compat.is_traced(history):
        return _op(history)
    return _past_of(history, compat.next_node_number())


def _past_of(history: Tensor, number: int) -> Tensor:
    storage, node = history.untyped_storage(), compat.running_node()
    log = _logs.get(storage)
    if node is None:
        if log is None or log.thread != threading.get_ident():
            log = _logs[storage] = _Log()
        log.present, log.outer = [log.present[0] if log.present else number, number], None
    elif log is not None and (state := log.state_for(node)):
        history = state.histories[state.row]
    return history.amax(1)


def remember(history: Tensor, histories: Tensor, row: int) -> None:
    """Called as `history` moves. `histories[row]` is a copy of its present state."""
    log = _logs.get(history.untyped_storage())
    if log is not None and log.present:
        if len(log.earlier) == MAX_IN_FLIGHT:
            log.forgotten = log.earlier[0].last
        log.earlier.append(_State(log.present[0], log.present[1], histories, row))
        log.present = []


# A compiled graph runs inside its autograd node, which so has the number before the next.
# A replay could not tell a recomputation from a new batch, so the op stays out of CUDA graphs.
_op = define(
    "past_of(Tensor history) -> Tensor",
    lambda history: _past_of(history, compat.next_node_number() - 1),
    lambda history: history.amax(1),
    lambda history: history.amax(1),
    tags=(torch.Tag.cudagraph_unsafe,),
)
