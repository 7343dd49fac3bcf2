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
from float8_scalar.recipe import Recipe

__all__ = ["executor", "flatten", "import_thunder", "jit", "to_fx", "trace_to_fx"]


@cache
def import_thunder() -> ModuleType:
    """Import lightning-thunder on any supported torch, and teach it this library's functions.

    Returns:
        The `thunder` module. A plain `import thunder` works from then on.

    Raises:
        ImportError: The `thunder` extra is not installed.

    Example:
        >>> from float8_scalar.integrations import thunder
        >>> thunder.import_thunder().jit(torch.neg)(torch.ones(1))
        tensor([-1.])
    """
    thunder = loading.load()
    from . import claiming, floats, interception, skipping

    floats.install()
    interception.install()
    claiming.install()
    skipping.install()
    return thunder


def executor(recipe: Recipe | str = "tensorwise") -> Any:
    """A thunder executor that runs the forward and backward products of linears in float8.

    Args:
        recipe: A `Recipe`, or a name that `Recipe.named` lists.

    Returns:
        An entry for the `executors` of thunder's own `jit` or `thunderfx`.

    Raises:
        ValueError: The recipe is unknown, or needs a converted layer to hold its state.

    Example:
        >>> from float8_scalar.integrations import thunder
        >>> executors = [thunder.executor("rowwise")]
        >>> jitted = thunder.import_thunder().jit(nn.Linear(16, 4), executors=executors)
        >>> jitted(torch.randn(2, 16)).shape
        torch.Size([2, 4])
    """
    import_thunder()
    from .claiming import make_executor

    return make_executor(recipe)


def jit(
    fn_or_module: Callable[..., Any], recipe: Recipe | str | None = None, **options: Any
) -> Any:
    """thunder's `jit`, with float8 linears, and with float arguments that may change.

    Args:
        fn_or_module: What to compile.
        recipe: A `Recipe` or its name, for each linear that is not converted. With None those stay
            in high precision. Converted layers keep their own recipe.
        **options: Passed to thunder's `jit`.

    Returns:
        The compiled function or module. Its `report()` says which linears run in float8.

    Raises:
        ValueError: The recipe is unknown, or needs a converted layer to hold its state.

    Example:
        >>> from float8_scalar.integrations import thunder
        >>> jitted = thunder.jit(nn.Sequential(nn.Linear(16, 4)), recipe="rowwise")
        >>> jitted(torch.randn(2, 16)).sum().backward()
        >>> jitted.report().claimed
        {'0': 'rowwise'}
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

    Args:
        fn_or_module: What to trace.
        *args: Its positional arguments.
        recipe: As in `jit`.
        **kwargs: Its keyword arguments.

    Returns:
        An object with the FX graphs `forward` and `backward`, and with `inputs(...)`, which
        gives the arguments of `forward` for a call. Calling it runs the graphs, with autograd.

    Raises:
        ValueError: As in `jit`.

    Example:
        >>> from float8_scalar.integrations import thunder
        >>> t = f8.quantize(torch.ones(2), scale=1.0)
        >>> graphs = thunder.to_fx(lambda t, gain: t.sum() * gain, t, 0.5)
        >>> graphs(t, 3.0)
        tensor(6.)
    """
    import_thunder()
    from .exported import Graphs

    graphs = Graphs(fn_or_module, recipe, {})
    graphs.prepare(args, kwargs)
    return graphs


def trace_to_fx(trace: Any, *args: Any) -> GraphModule:
    """Turn one of thunder's execution traces into a graph of ATen ops.

    Args:
        trace: A trace, such as the last of thunder's `last_traces(f)`.
        *args: The trace's own arguments.

    Returns:
        A `GraphModule` that takes `flatten(args)`, and returns `flatten` of the trace's result.

    Raises:
        TypeError: `trace` is not one trace.

    Example:
        >>> from float8_scalar.integrations import thunder
        >>> lightning, t = thunder.import_thunder(), f8.quantize(torch.ones(2), scale=1.0)
        >>> add_one = lightning.jit(lambda t: t + 1)
        >>> _ = add_one(t)
        >>> graph = thunder.trace_to_fx(lightning.last_traces(add_one)[-1], t)
        >>> graph(*thunder.flatten(t))[0]
        tensor([2., 2.])
    """
    thunder = import_thunder()
    from .graphs import callable_of, trace_function

    if not isinstance(trace, thunder.TraceCtx):
        raise TypeError(
            f"trace is a {type(trace).__name__}; accepted is one thunder trace, such as "
            "thunder.last_traces(f)[-1]"
        )
    return trace_function(callable_of(trace, args), args).module
