"""Float8 under lightning-thunder, and thunder's traces as torch.fx graphs.

Importing this module does not import thunder; the first call of any function here does.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule

from float8_scalar.integrations.thunder import loading
from float8_scalar.integrations.thunder.flat import flatten
from float8_scalar.nn.recipes import Recipe

__all__ = ["executor", "flatten", "import_thunder", "jit", "to_fx", "trace_to_fx"]


@cache
def import_thunder() -> ModuleType:
    """Import thunder on any supported torch, and teach it this library's functions."""
    thunder = loading.load()
    from . import claiming, floats, interception

    floats.install()
    interception.install()
    claiming.install()
    return thunder


def executor(recipe: Recipe | str = "tensorwise") -> Any:
    """A thunder executor that runs the forward and backward products of linears in float8."""
    import_thunder()
    from .claiming import make_executor

    return make_executor(recipe)


def jit(
    fn_or_module: Callable[..., Any], recipe: Recipe | str | None = None, **options: Any
) -> Any:
    """`thunder.jit`, with `recipe` for each plain linear, and float arguments that may change.

    Converted layers keep their own recipe. `options` go to `thunder.jit`. The result's `report()`
    says which linears run in float8.
    """
    import_thunder()
    from .compiled import Compiled
    from .module import CompiledModule

    compiled = Compiled(fn_or_module, recipe, options)
    return CompiledModule(compiled) if isinstance(fn_or_module, torch.nn.Module) else compiled


def to_fx(
    fn_or_module: Callable[..., Any], *args: Any, recipe: Recipe | str | None = None, **kwargs: Any
) -> Any:
    """Trace a call with thunder, and thunder's traces with torch.fx. Nothing is computed.

    The result has the `GraphModule`s `forward` and `backward`. Calling it runs them, with autograd.
    """
    import_thunder()
    from .exported import Graphs

    graphs = Graphs(fn_or_module, recipe, {})
    graphs.prepare(args, kwargs)
    return graphs


def trace_to_fx(trace: Any, *args: Any) -> GraphModule:
    """The ATen graph of an execution trace, such as `thunder.last_traces(f)[-1]`, on `args`.

    The graph takes `flatten(args)`, and returns `flatten` of what the trace returns.
    """
    thunder = import_thunder()
    from .graphs import callable_of, trace_function

    if not isinstance(trace, thunder.TraceCtx):
        raise TypeError(
            f"trace is a {type(trace).__name__}; accepted is one thunder trace, such as "
            "thunder.last_traces(f)[-1]"
        )
    return trace_function(callable_of(trace, args), args).module
