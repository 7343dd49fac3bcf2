"""Tensors that see each use of themselves, and turn plain at the first that fusion has no rule for.

A way to a tensor's memory, be it `.data`, NumPy or an optimizer, is a call that torch shows to the
tensor's class first. `hidden_calls.py` has the few that it does not show, and a `Seal` notices
TorchScript and C++ by their asking for the address.
"""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import FunctionType
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar import compat
from float8_scalar.products.deferred import Deferred

T = TypeVar("T", bound=Tensor)
Function = Callable[..., object]
Arguments = Sequence[compat.OpArgument]
Keywords = Mapping[str, compat.OpArgument]

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_cpu")
_METADATA = {getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "is_nested", "is_meta")}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_METADATA |= {getattr(Tensor, name).__get__ for name in ("is_leaf", "output_nr")}
# These ask for the gradient that arrives at a tensor, or for the node that it arrives at.
PASSES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
OBSERVERS: set[object] = {getattr(Tensor, name).__get__ for name in ("grad", "grad_fn")}
OBSERVERS |= {Tensor.retain_grad, Tensor.register_hook, *PASSES}
# Threads may share an input. Its class and its notes change together, under this.
LOCK = threading.RLock()

MULTIPLY = {torch.mul, torch.multiply, Tensor.mul, Tensor.multiply, Tensor.__mul__, Tensor.__rmul__}
_STOCK = {name: each for name, each in vars(F).items() if type(each) is FunctionType}


class Watched(Tensor):
    """Its subclasses have the rules."""

    has_memory = True

    def as_plain(self) -> Tensor:
        """Stop watching. The result is this object, unless autograd needs both."""
        raise NotImplementedError

    def as_subclass(self, cls: type[T]) -> T:
        """Torch shows this call to no class."""
        with LOCK:
            return Tensor.as_subclass(self.as_plain(), cls)

    @staticmethod
    def rule(func: Function, args: Arguments, kwargs: Keywords) -> object:
        """The result of the call, or `NotImplemented` to run it on plain tensors."""
        return NotImplemented

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _METADATA or (torch.compiler.is_dynamo_compiling() and cls.has_memory):
            with compat.without_subclass_overrides():
                return func(*args, **kwargs)
        return _call(cls, func, args, kwargs)


@compat.outside_graphs
def _call(kind: type[Watched], func: Function, args: Arguments, kwargs: Keywords) -> object:
    """A graph cannot start inside a fused MLP or norm; compile all of it, or do not fuse it."""
    if type(func) is FunctionType and _STOCK.get(func.__name__) is not func:
        # A stock function that has been wrapped in its module passes on the wrapper, by its name.
        func = next((stock for name, stock in _STOCK.items() if vars(F).get(name) is func), func)
    with compat.without_subclass_overrides(), compat.NO_CONTEXT if func in PASSES else LOCK:
        if (result := kind.rule(func, args, kwargs)) is not NotImplemented:
            return result
    with LOCK:
        args, named = [*map(_plain, args)], {name: _plain(each) for name, each in kwargs.items()}
    return func(*args, **named)


def _plain(x: object) -> object:
    if isinstance(x, Watched):
        return x.as_plain()
    if isinstance(x, list | tuple) and any(isinstance(each, Watched | list | tuple) for each in x):
        return [*map(_plain, x)] if isinstance(x, list) else tuple(map(_plain, x))
    return x


def note_end(owner: object) -> None:
    """A tensor that `owner` had watched has turned plain. If Dynamo did that, its guards will want
    a plain one next time too."""
    if compat.in_compile_context():
        vars(owner)["_feeds_a_graph"] = True


def is_worth_watching(owner: object) -> bool:
    return "_feeds_a_graph" not in vars(owner)


def can_watch(x: object) -> bool:
    """Whether `x` is an ordinary floating-point tensor, under no transform."""
    if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or x.ndim == 0:
        return False
    return x.is_floating_point() and not compat.is_transformed()


class _Superseded(Watched, Deferred):  # type: ignore[misc]
    """What autograd is left with, if it saved a wrapper before that became a tensor."""

    has_memory = False

    def as_plain(self) -> Tensor:
        return self.values()


@cache
def _own_attributes(kind: type) -> set[str]:
    bases = [base for base in kind.__mro__ if issubclass(base, Watched | Deferred)]
    return {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}


def become(wrapper: Tensor, plain: Tensor) -> Tensor:
    """Make the object `wrapper`, which has no memory, the tensor `plain`. That one is used up."""
    ours = _own_attributes(type(wrapper))  # type: ignore[arg-type]
    users = {name: value for name, value in vars(wrapper).items() if name not in ours}
    compat.swap_contents(wrapper, plain)
    plain.__class__, wrapper.__class__ = _Superseded, Tensor
    plain.__dict__, wrapper.__dict__ = {"known": wrapper}, users
    return wrapper
