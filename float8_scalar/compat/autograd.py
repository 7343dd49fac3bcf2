"""The autograd engine, autocast and `torch.func`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from threading import active_count, get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from float8_scalar.compat import stack
from float8_scalar.compat.tracing import PLAIN_TYPES

Context = Any  # the `ctx` of an autograd function, which takes any attribute

in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
any_autocast: Callable[[], bool] = torch._C._is_any_autocast_enabled
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
count_dispatch_modes = torch._C._len_torch_dispatch_stack
_WRAPPERS = ("torch._compile", "torch._dynamo.eval_frame")  # that keep Dynamo out of a mode


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_unobserved() -> bool:
    """Whether there is no autocast, forward-mode autograd, func transform or dispatch mode."""
    return not (
        any_autocast()
        or forward_ad._current_level >= 0
        or in_func_transform()
        or count_dispatch_modes()
    )


def in_backward_formula() -> bool:
    """Whether one of torch's own derivative formulas is running, and not a recomputed forward."""
    node = torch._C._current_autograd_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    # `checkpoint` recomputes under saved-tensor hooks, but a whole pass may run under such hooks.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is None or "torch.utils.checkpoint" not in map(
        stack.module_of, _frames_inside_node()
    )


def is_storing_gradient() -> bool:
    """Whether the op being dispatched comes from autograd setting a leaf's `.grad`, not a hook."""
    if not isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad):  # type: ignore[attr-defined]
        return False
    # The engine calls a hook, where it calls the dispatcher for its own ops.
    *_, called = (each for each in _frames_inside_node() if stack.module_of(each) not in _WRAPPERS)
    return called.f_code.co_name == "__torch_dispatch__"


def _frames_inside_node() -> Iterator[FrameType]:
    """The Python frames between here and the autograd engine."""
    engine = torch.autograd.graph._engine_run_backward.__code__
    return takewhile(lambda frame: frame.f_code is not engine, stack.frames())


def accumulators_of(*tensors: Tensor | None) -> list[Tensor]:
    """Hold these while an autograd function is applied to `tensors`.

    `apply` keeps the GIL as it waits for a leaf's lock. In another thread, one of torch's own ops
    may keep that lock as it waits for the GIL, which it needs to make the leaf's accumulator. A
    view waits without the GIL, and then keeps the accumulator alive.
    """
    if active_count() == 1 or count_dispatch_modes() or not torch.is_grad_enabled():
        return []
    plain = (x for x in tensors if x is not None and type(x) in PLAIN_TYPES)
    return [x.view_as(x) for x in plain if x.is_leaf and x.requires_grad]


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Node | None:
    """The autograd node that this thread is inside of, or None."""
    return torch._C._current_autograd_node()


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def next_node_number() -> int:
    """Each thread numbers the autograd nodes that it makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_autocasting(device: torch.device) -> bool:
    if not any_autocast():
        return False
    # The Dynamo of torch 2.11 cannot trace the general question.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    return has_autocast and torch.is_autocast_enabled(device.type)


NO_CONTEXT = nullcontext()


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else NO_CONTEXT


def is_watched_by_a_mode() -> bool:
    """Whether there is a dispatch mode other than those by which torch traces."""
    return not all(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def is_traced_by_a_mode() -> bool:
    """Whether there is a dispatch mode by which torch traces."""
    modes = _get_current_dispatch_mode_stack() if count_dispatch_modes() else ()
    return any(mode.is_infra_mode() for mode in modes)


def recording_context() -> tuple[object, ...]:
    """Equal for two ops only if they are recorded alike: in one thread, for autograd, by the hooks
    of one activation checkpoint, and by one dispatch mode."""
    modes = _get_current_dispatch_mode_stack() if count_dispatch_modes() else ()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return get_ident(), torch.is_grad_enabled(), torch.is_inference_mode_enabled(), hooks, *modes


@contextmanager
def unrecorded() -> Iterator[None]:
    """No dispatch mode sees the ops inside, and no hook the tensors that they save."""
    autograd, stacked = torch._C._autograd, []
    while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
        stacked.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with without_dispatch_modes():
            yield
    finally:
        for hooks in reversed(stacked):
            autograd._push_saved_tensors_default_hooks(*hooks)


def in_selective_checkpoint() -> bool:
    return count_dispatch_modes() > 0 and has_saved_tensor_hooks()


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode autograd or `torch.jit.trace` is at work."""
    return in_func_transform() or in_forward_ad() or torch._C._is_tracing()


def is_node_of(node: object, function: type[torch.autograd.Function]) -> bool:
    return getattr(node, "_forward_cls", None) is function


def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """`function.apply` without the Python that serves `torch.func`, for callers that refuse it."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def clipping_to() -> float | None:
    """The `max_norm` of the running `clip_grad_norm_`, whose ops see only a factor."""
    clips = (each for each in stack.frames() if stack.module_of(each) == "torch.nn.utils.clip_grad")
    return next((each.f_locals.get("max_norm") for each in clips), None)


def open_checkpoints(with_reentrant: bool) -> dict[object, tuple[object, ...]]:
    """Of the activation checkpoints in their first forward: the innermost of the usual kind,
    and on request those that are reentrant, with their arguments, from the stack."""
    found: dict[object, tuple[object, ...]] = {}
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__ or (), strict=True))
        found[cells["frame"].cell_contents] = ()
    for frame in stack.frames() if with_reentrant else ():
        is_one = frame.f_code.co_qualname == "CheckpointFunction.forward"
        if is_one and hasattr(ctx := frame.f_locals.get("ctx"), "run_function"):
            found[ctx] = frame.f_locals.get("args", ())
    return found


def wrap_recomputation(checkpoint: object, wrapper: Callable[..., object]) -> None:
    """`wrapper` gets the function that recomputes, then its arguments."""
    name = "recompute_fn" if hasattr(checkpoint, "recompute_fn") else "run_function"
    setattr(checkpoint, name, partial(wrapper, getattr(checkpoint, name)))


def unwrapped(x: Tensor) -> Tensor:
    """What is inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x
