"""Dynamo's back ends, graphs and guards."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from . import private, symbolic
from .kinds import Function, OutputGraph, Source


def inner_backend(
    backend: object, mode: str | None, options: dict[str, object] | None
) -> Callable[..., Function]:
    """Return what `torch.compile(backend=backend, mode=mode, options=options)` would call."""
    if not private.usable():
        # Only `torch.compile(backend="float8_scalar")` gets here, and it runs on Inductor.
        from torch import _inductor

        settings = {**_inductor.list_mode_options(mode or "default"), **(options or {})}
        return functools.partial(_inductor.compile, options=settings)
    if backend == "inductor":
        return private._TorchCompileInductorWrapper(mode, options, None)
    return private._TorchCompileWrapper(backend, mode, options, None)


def backend_of(owner: object) -> object:
    """Return the back end of an output graph or a DDP optimizer, without torch's wrappers."""
    backend = getattr(owner, "compiler_fn", None)
    owner = getattr(backend, "__self__", owner)
    backend = getattr(owner, "backend_compile_fn", backend)
    backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    return getattr(backend, "compiler_fn", backend)


def uncompiled(function: Function) -> Any:
    """Return the function or module behind the result of `torch.compile`."""
    if isinstance(function, torch.nn.Module):
        return getattr(function, "_orig_mod", function)
    is_compiled = getattr(function, "_torchdynamo_wrapper_id", id(function)) == id(function)
    return getattr(function, "_torchdynamo_orig_callable", function) if is_compiled else function


def shape_env() -> Any:
    """Return the shape environment of the compilation in progress, if there is one."""
    context = private.TracingContext.try_get()
    return getattr(getattr(context, "fake_mode", None), "shape_env", None)


@contextlib.contextmanager
def without_stock_specialisation() -> Iterator[None]:
    """Stop torch's own pass from specialising floats that are already tensors.

    It restarts Dynamo for each float symbol that it neither rewrote nor specialised before.
    Dynamo compiles under one lock, so no other thread sees the borrowed entries.
    """
    env, settled = shape_env(), private.TensorifyState.force_specializations
    symbols = env.backed_var_to_val if env is not None else ()
    borrowed = {symbol.name for symbol in symbols if symbolic.is_float_symbol(symbol)} - settled
    settled.update(borrowed)
    try:
        yield
    finally:
        settled.difference_update(borrowed)


@contextlib.contextmanager
def tracing_root_graph(output_graph: OutputGraph) -> Iterator[None]:
    """Make Dynamo add nodes to the outermost graph, even while it traces a subgraph."""
    output_graph.tracers.append(output_graph.root_tracer)
    try:
        yield
    finally:
        output_graph.tracers.pop()


def is_finishing_graph() -> bool:
    """Whether Dynamo is past the program's own calls, and is gathering the graph's outputs."""
    return private.InstructionTranslator.current_tx().output.should_exit


def is_float_input(placeholder: Node) -> bool:
    """Whether Dynamo made this 0-dim tensor input from a Python float."""
    argument = placeholder.meta.get("grapharg")
    return bool(getattr(argument, "pass_arg_as_tensor", False)) and (
        placeholder.meta["example_value"].dtype == torch.float64
    )


def input_item(placeholder: Node) -> torch.SymInt | torch.SymFloat | None:
    """Return the symbol that torch gives a 0-dim input on the CPU, and that guards can read."""
    fake, argument = placeholder.meta["example_value"], placeholder.meta.get("grapharg")
    if argument is None or not fake.is_inference():
        memo = getattr(fake, "item_memo", None)
        return memo if memo is not None and memo.node.hint is not None else None
    # An inference tensor does not remember its symbol.
    env, name = shape_env(), f"{argument.source.name}.item()"
    for symbol, sources in env.var_to_sources.items():
        if sources[0].name == name:
            kind = float if fake.is_floating_point() else int
            hint = kind(env.backed_var_to_val[symbol])
            return private.wrap_node(private.SymNode(symbol, env, kind, hint))
    return None


def copy_graph(module: GraphModule) -> None:
    """Give `module` a copy of its graph. Dynamo reads the original's inputs after compiling."""
    graph = Graph()
    copies: dict[Node, Any] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if hasattr(node, "_dynamo_source"):
            copies[node]._dynamo_source = node._dynamo_source
    module.graph = graph


def mark_sourceless(placeholder: Node) -> None:
    """AOTAutograd asks every input of a Dynamo graph for its source."""
    placeholder._dynamo_source = None


def was_seen_to_change(builder: Any, value: float) -> bool:
    """Whether the float that Dynamo is wrapping had another value in an earlier compilation."""
    entry = private.FrameStateSizeEntry.make_scalar(value)
    merged = private.process_automatic_dynamic(builder.tx, builder.name, entry)
    return merged.scalar is private.auto_dynamic


def replace_float_guards(
    output_graph: OutputGraph, ours: Callable[[object], bool], guard: str | None
) -> None:
    """Stop torch from guarding on the scalars that are `ours`, and add a guard written in Python.

    Beside the shapes, torch checks that each source of a plain integer still gives that integer.
    """
    tracked = output_graph.tracked_fakes
    tracked[:] = [each for each in tracked if not ours(each.fake)]
    if guard is not None:
        tracked.append(private.TrackedFake(1, private.ConstantSource(f"({guard})"), None))


def guard_sign(source: Source) -> None:
    """Hold the float that Dynamo reads from `source` to its exact value. `==` takes -0.0 for 0."""
    if not private.is_constant_source(source):
        digits = private.CallFunctionNoArgsSource(private.AttrSource(source, "hex"))
        private.install_guard(digits.make_guard(private.GuardBuilder.CONSTANT_MATCH))


def first_line(error: Exception) -> str:
    return str(getattr(error, "inner_exception", error)).partition("\n")[0] or repr(error)
