"""Stepping each parameter as its gradient arrives, and refusing what needs the gradient later."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from float8_scalar import compat
from float8_scalar.tensor.dtensors import from_local, is_dtensor, local

aten = torch.ops.aten

_SPENT = (
    "this needs a gradient that f8.optim.AdamW(in_backward=True) has applied and freed, so "
    "clipping, accumulation over batches, a loss scaler and DDP cannot work with it. Call "
    "optimizer.step() after each backward pass, give Trainer max_grad_norm=0 and "
    "gradient_accumulation_steps=1, use FSDP2 for DDP, and checkpoint shared weights with "
    "use_reentrant=False; or else drop in_backward"
)
_DISCARDED = (
    "zero_grad() came between backward and step(), but in_backward=True has applied these "
    "gradients already; to skip a step, skip its backward pass, or drop in_backward"
)
_ALIASES = (aten.detach.default, aten.alias.default, aten.view.default)


class Spent(Tensor):
    """Stands in `.grad` until `step`, with no memory. With None there, clipping would do nothing.
    It knows its norm, since trainers log that by clipping to infinity."""

    length: Tensor
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: type["Spent"], like: Tensor, length: Tensor) -> "Spent":
        self = compat.make_wrapper(cls, like.shape, dtype=like.dtype, device=like.device)
        self.length = length
        return self

    def __init__(self, *_: object) -> None:
        """Everything is set up in `__new__`."""

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"Spent(norm={self.length})"

    @classmethod
    @compat.never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: compat.OpOverload,
        types: tuple[type, ...],
        args: tuple[compat.OpArgument, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        first, *rest = args
        if op in _ALIASES:
            return Spent(first, first.length)
        if op in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar) and rest in ([], [2]):
            lengths = compat.tree_map_only(Spent, lambda x: x.length, first)
            return op(lengths, 2, **(kwargs or {}))
        if op in (aten.mul_.Tensor, aten._foreach_mul_.Tensor) and compat.clipping_to() == math.inf:
            return first if op is aten.mul_.Tensor else None
        raise RuntimeError(_SPENT)


_hooks: dict[int, RemovableHandle] = {}  # by the parameter's `id`: the newest optimizer has it


def _unhook(handles: dict[int, RemovableHandle]) -> None:
    for key, handle in handles.items():
        handle.remove()
        if _hooks.get(key) is handle:
            del _hooks[key]


class InBackward:
    """The hooks of one optimizer. They do not keep it alive, and they end with it."""

    def __init__(self, step: Callable[[Tensor], None]) -> None:
        self.step, self.stepped = weakref.WeakMethod(step), set[Tensor]()
        self.handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _unhook, self.handles)

    def watch(self, params: Iterable[Tensor]) -> None:
        reference = weakref.ref(self)

        @compat.outside_graphs
        def hook(param: Tensor) -> None:
            if (alive := reference()) is not None:
                alive._arrived(param)

        for param in (each for each in params if each.requires_grad):
            if (earlier := _hooks.get(id(param))) is not None:
                earlier.remove()
            handle = param.register_post_accumulate_grad_hook(hook)
            self.handles[id(param)] = _hooks[id(param)] = handle

    def _arrived(self, param: Tensor) -> None:
        if (grad := param.grad) is None or (step := self.step()) is None:
            return
        if param in self.stepped:
            raise RuntimeError(_SPENT)
        with torch.no_grad():
            if is_dtensor(grad):
                grad = param.grad = grad.redistribute(param.device_mesh, param.placements)  # type: ignore[attr-defined]
            step(param)
            spent = Spent(shard := local(grad), torch.linalg.vector_norm(shard))
            param.grad = from_local(spent, grad) if is_dtensor(grad) else spent
        self.stepped.add(param)

    def end_step(self, is_discarded: bool) -> None:
        kept = [param for param in self.stepped if isinstance(local(param.grad), Spent)]
        for param in kept:
            param.grad = None
        was_pending, is_whole = bool(self.stepped), len(kept) == len(self.stepped)
        self.stepped.clear()
        if was_pending and (is_discarded or not is_whole):
            raise RuntimeError(_DISCARDED)
