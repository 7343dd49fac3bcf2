"""The autograd engine, autocast and `torch.func`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

in_func_transform: Any = torch._C._are_functorch_transforms_active


def in_backward_formula() -> bool:
    """Whether one of torch's own derivative formulas is running, and not a recomputed forward."""
    node = torch._C._current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """The autograd node that this thread is inside of, or None."""
    return torch._C._current_autograd_node()


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
