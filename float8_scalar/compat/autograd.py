"""The autograd engine, autocast and `torch.func`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import takewhile
from typing import Any

import torch
from torch.autograd import forward_ad

from float8_scalar.compat import stack

in_func_transform: Any = torch._C._are_functorch_transforms_active
_is_any_autocast_enabled: Any = torch._C._is_any_autocast_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_unobserved() -> bool:
    """Whether there is no autocast, forward-mode autograd, func transform or dispatch mode."""
    return not (
        _is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or in_func_transform()
        or _count_dispatch_modes()
    )


def in_backward_formula() -> bool:
    """Whether one of torch's own derivative formulas is running, and not a recomputed forward."""
    node = torch._C._current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    # `checkpoint` recomputes under saved-tensor hooks, but a whole pass may run under such hooks.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is None or "torch.utils.checkpoint" not in _modules_inside_node()


def is_storing_gradient() -> bool:
    """Whether the op being dispatched comes from autograd setting a leaf's `.grad`, not a hook."""
    if not isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
        return False
    return all(name.startswith("float8_scalar.") for name in _modules_inside_node())


def _modules_inside_node() -> Iterator[str]:
    """The module of each Python frame between here and the autograd engine."""
    engine = torch.autograd.graph._engine_run_backward.__code__
    return map(stack.module_of, takewhile(lambda frame: frame.f_code is not engine, stack.frames()))


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """The autograd node that this thread is inside of, or None."""
    return torch._C._current_autograd_node()


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def version(x: torch.Tensor) -> int:
    """How often `x` or a view of it was changed in place."""
    return x._version


def is_autocasting(device: torch.device) -> bool:
    if not _is_any_autocast_enabled():
        return False
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


_NOTHING = nullcontext()


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else _NOTHING


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` does more than run its forward."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves `torch.func`, for callers that refuse it."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
