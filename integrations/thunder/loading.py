"""Importing lightning-thunder 0.2.6, which expects names that newer torch has dropped."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.autograd import Function

from float8_scalar.integrations.optional import require

_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def load() -> ModuleType:
    # Dynamo lists the methods of Tensor on import, and must not see the stand-ins.
    importlib.import_module("torch._dynamo")
    apply = _stand_in("apply")
    apply_is_builtin = not inspect.ismethod(Function.apply)
    with ExitStack() as stack:
        for name in _NAMED_TENSOR_METHODS:
            if not hasattr(torch.Tensor, name):
                stack.enter_context(_temporarily(torch.Tensor, name, _stand_in(name)))
        if apply_is_builtin:
            stack.enter_context(_temporarily(Function, "apply", classmethod(apply)))
        thunder = require("thunder", "thunder")
    if apply_is_builtin:
        _recognise_builtin_apply()
    _finish_lazy_graphs()
    _save_nothing_while_compiling()
    return thunder


def _stand_in(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{name} is not available while thunder is being imported")

    method.__name__, method.__qualname__, method.__module__ = name, f"Tensor.{name}", "torch"
    return method


@contextmanager
def _temporarily(owner: type, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _recognise_builtin_apply() -> None:
    """A builtin `apply` is a new object for each autograd function, so no key can match it."""
    from thunder.core import jit_ext
    from thunder.core.interpreter import wrap_const

    class Lookasides(dict[Any, Any]):
        def get(self, fn: Any, default: Any = None) -> Any:
            owner = fn.__self__ if inspect.isbuiltin(fn) and fn.__name__ == "apply" else None
            if isinstance(owner, type) and issubclass(owner, Function):
                lookaside = jit_ext._general_jit_torch_autograd_function_apply_lookaside
                return partial(lookaside, wrap_const(owner))
            return super().get(fn, default)

    jit_ext._general_jit_lookaside_map = Lookasides(jit_ext._general_jit_lookaside_map)


def _finish_lazy_graphs() -> None:
    """thunderfx splits a graph into lazy modules, and its interpreter fails on their codegen."""
    from thunder.dynamo import compiler

    split = compiler._splitter

    def split_and_finish(graph: Any, jit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def finish_and_jit(part: Any, **options: Any) -> Any:
            for module in part.modules():
                if isinstance(module, torch.fx.GraphModule):
                    compiler.recompile_graph(module)
            return jit(part, **options)

        return split(graph, finish_and_jit, *args, **kwargs)

    compiler._splitter = split_and_finish


def _save_nothing_while_compiling() -> None:
    """thunderfx takes the range of its inputs with autograd on. Inside `checkpoint`, what that
    saves would be missed when the forward is repeated."""
    from thunder.dynamo import utils

    utils._get_min_and_val = torch.no_grad()(utils._get_min_and_val)
