"""The pass's only door to torch's private names, which `required` lists.

Names are looked up on use, so this module imports on any torch.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .required import NAMES, usable


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _get(name)


@functools.cache
def _get(name: str) -> Any:
    return pkgutil.resolve_name(NAMES[name])


def inner_backend(backend: Any, mode: str | None, options: dict[str, Any] | None) -> Any:
    """Return what `torch.compile(backend=backend, mode=mode, options=options)` would call."""
    if not usable():
        return _public_backend(mode, options)
    if backend == "inductor":
        return _get("InductorWrapper")(mode, options, None)
    return _get("BackendWrapper")(backend, mode, options, None)


def _public_backend(mode: str | None, options: dict[str, Any] | None) -> Any:
    # Only `torch.compile(backend="float8_scalar")` gets here, and its inner back end is Inductor.
    from torch import _inductor

    settings = {**_inductor.list_mode_options(mode or "default"), **(options or {})}
    return functools.partial(_inductor.compile, options=settings)


def backend_of(owner: Any) -> Any:
    """Return the back end of an output graph or a DDP optimizer, without torch's wrappers."""
    backend = getattr(owner, "compiler_fn", None)
    owner = getattr(backend, "__self__", owner)
    backend = getattr(owner, "backend_compile_fn", backend)
    backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    return getattr(backend, "compiler_fn", backend)


def uncompiled(function: Any) -> Any:
    """Return the function or module behind the result of `torch.compile`."""
    if isinstance(function, torch.nn.Module):
        return getattr(function, "_orig_mod", function)
    is_compiled = getattr(function, "_torchdynamo_wrapper_id", id(function)) == id(function)
    return getattr(function, "_torchdynamo_orig_callable", function) if is_compiled else function


def shape_env() -> Any:
    """Return the shape environment of the compilation in progress, if there is one."""
    context = _get("tracing_context")()
    return getattr(getattr(context, "fake_mode", None), "shape_env", None)


def is_float_symbol(symbol: Any) -> bool:
    return symbol.name.startswith(("zf", "zuf"))


def is_counter(symbol: Any, env: Any) -> bool:
    """Whether `symbol` is an integer that the program was given, and not the size of a tensor."""
    sources = env.var_to_sources.get(symbol)
    is_size = not sources or any(isinstance(each, _get("SizeSource")) for each in sources)
    return not is_size and not is_float_symbol(symbol)


@contextlib.contextmanager
def stock_pass_satisfied() -> Iterator[None]:
    """Stop torch's own pass from specialising floats that are already tensors.

    It restarts Dynamo for each float symbol that it neither rewrote nor specialised before.
    Dynamo compiles under one lock, so no other thread sees the borrowed entries.
    """
    env, settled = shape_env(), _get("settled_floats")
    symbols = env.backed_var_to_val if env is not None else ()
    borrowed = {symbol.name for symbol in symbols if is_float_symbol(symbol)} - settled
    settled.update(borrowed)
    try:
        yield
    finally:
        settled.difference_update(borrowed)


@contextlib.contextmanager
def tracing_root_graph(output_graph: Any) -> Iterator[None]:
    """Make Dynamo add nodes to the outermost graph, even while it traces a subgraph."""
    output_graph.tracers.append(output_graph.root_tracer)
    try:
        yield
    finally:
        output_graph.tracers.pop()


def is_float_input(placeholder: Node) -> bool:
    """Whether Dynamo made this 0-dim tensor input from a Python float."""
    argument = placeholder.meta.get("grapharg")
    return bool(getattr(argument, "pass_arg_as_tensor", False)) and (
        placeholder.meta["example_value"].dtype == torch.float64
    )


def detach_graph(module: GraphModule) -> None:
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


def forget_constant(fake: Any) -> None:
    """Make a fake tensor, and its views, drop the value that Dynamo would read with no guard."""
    if getattr(fake, "constant", None) is not None:
        fake.fake_mode.fake_tensor_converter.invalidate_constant_aliases(fake.constant)
        fake.constant = None


@functools.cache
def clamp_passes_ties() -> bool:
    """Whether `clamp` by a number passes the gradient of an element that equals the bound.

    From torch 2.14 it passes none, while `clamp` by a tensor passes half.
    """
    with _get("without_modes")(), _get("without_functions")(), torch.inference_mode(False):
        x = torch.zeros((), device="cpu", requires_grad=True)
        with torch.enable_grad():
            return bool(torch.autograd.grad(x.clamp(min=0.0), x)[0])


def op_name(target: Any) -> tuple[str, str] | None:
    """Return the namespace and name of a `torch.ops` operator."""
    if isinstance(target, _get("OpOverload")):
        target = target.overloadpacket
    if not isinstance(target, _get("OpOverloadPacket")):
        return None
    namespace, name = target._qualified_op_name.split("::")
    return namespace, name


def sympy_function(name: str, function: Callable[..., float], template: str) -> Any:
    """Return a sympy function that is never simplified, and that torch can guard on."""
    import sympy

    def evaluate(cls: type, *args: Any) -> Any:
        if all(isinstance(arg, sympy.Number) for arg in args):
            return sympy.Float(function(*map(float, args)))
        return None

    def to_python(self: Any, printer: Any) -> str:
        # sympy prints 15 digits, and a float64 needs 17.
        parts = [
            repr(float(arg)) if isinstance(arg, sympy.Float) else printer._print(arg)
            for arg in self.args
        ]
        return template.format(*(f"({part})" for part in parts))

    members = {
        "eval": classmethod(evaluate),
        "is_real": True,
        "is_exact_float": True,
        "_torch_handler_name": name,
        _get("PythonPrinter").printmethod: to_python,
    }
    return type(f"float_{name}", (sympy.Function,), members)


def symbols_of(number: Any) -> set[Any]:
    """Return the symbols of a symbolic number, also those that a guard has since fixed."""
    return number.node._expr.free_symbols


def has_exact_function(number: Any) -> bool:
    """Whether a `sympy_function` is part of a symbolic number. No inner back end can run one."""
    import sympy

    return any(hasattr(f, "is_exact_float") for f in number.node._expr.atoms(sympy.Function))


def inner_tensors(subclass: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(subclass, name) for name in subclass.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def was_written(fake: torch.Tensor) -> bool:
    """Inference tensors count no writes, so any of them may have been."""
    return fake.is_inference() or fake._version > 0
