"""The pass's only door to torch's private names, which `required` lists.

Names are looked up on use, so this module imports on any torch.
"""

import contextlib
import functools
import logging
import math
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
    kinds = _get("SizeSource"), _get("ConstantSource")  # the second is for the ledger's symbols
    is_size = not sources or any(isinstance(each, kinds) for each in sources)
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


def python_source(number: Any, read: Callable[[Any], str], original: bool = False) -> str:
    """Return torch's expression for a number as Python. `read` gives the source of a symbol."""

    class Printer(_get("PythonPrinter")):  # type: ignore[misc]
        def _print_Symbol(self, symbol: Any) -> str:
            return read(symbol)

        def _print_Float(self, literal: Any) -> str:
            return repr(float(literal))  # sympy prints 15 digits, and a float64 needs 17

    return Printer().doprint(number.node._expr if original else number.node.expr)


def new_number(node_class: type, env: Any, kind: type, hint: Any, name: str) -> Any:
    """Return a number that is a bare symbol to torch. With no `hint`, tensor data decides it."""
    import sympy

    if hint is None:
        make = env.create_unbacked_symfloat if kind is float else env.create_unbacked_symint
        symbol = make().node.expr
    else:
        value = int(hint) if kind is not float else hint if math.isfinite(hint) else 1.0
        source, dynamic = (
            _get("ConstantSource")(f"float8_scalar_{name}"),
            _get("DimDynamic").DYNAMIC,
        )
        symbol = env.create_unspecified_symbol(value, source, dynamic)
    node = node_class(sympy.Eq(symbol, 1) if kind is bool else symbol, env, kind, hint)
    return _get("number_of")(node)


def renewed(number: Any) -> Any:
    """Return an equal number with a node of its own."""
    node = number.node
    return type(number)(_get("SymNode")(node._expr, node.shape_env, node.pytype, node.hint))


def set_hint(number: Any, value: float) -> None:
    number.node._hint = value


def size_hint(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 0


def has_unbacked_sizes(tensor: torch.Tensor) -> bool:
    return _get("is_unbacked")(tuple(tensor.shape))


def was_seen_to_change(builder: Any, value: float) -> bool:
    """Whether the float that Dynamo is wrapping had another value in an earlier compilation."""
    entry = _get("record_value")(builder.tx, builder.name, _get("scalar_entry")(value))
    return entry.scalar is _get("seen_to_change")


def replace_float_guards(output_graph: Any, ours: Callable[[Any], bool], guard: str | None) -> None:
    """Stop torch from guarding on the numbers that are `ours`, and add a guard written in Python.

    Beside the shapes, torch checks that each source of a plain integer still gives that integer.
    """
    tracked = output_graph.tracked_fakes
    tracked[:] = [each for each in tracked if not ours(each.fake)]
    if guard is not None:
        tracked.append(_get("TrackedFake")(1, _get("ConstantSource")(f"({guard})"), None))


def forget_stale_item(fake: Any) -> None:
    """torch keeps the symbol of a float64 input's `.item()`, even after a write to the input."""
    memo = getattr(fake, "item_memo", None)
    if (
        memo is not None
        and memo.node.hint is not None
        and not fake.is_inference()
        and fake._version
    ):
        fake.item_memo = None


def custom_op(target: Any) -> Any:
    """Return the overload that `target` calls, if that is known and is not one of torch's own."""
    if isinstance(target, _get("OpOverloadPacket")) and len(target.overloads()) == 1:
        target = getattr(target, target.overloads()[0])
    if not isinstance(target, _get("OpOverload")) or target.namespace in ("aten", "prims"):
        return None
    return target


def fake_kernel(target: Any) -> Callable[..., Any] | None:
    """Return the fake kernel of a custom op, if it is written in Python."""
    op = custom_op(target)
    return None if op is None else _get("python_kernels").find(op.name()).fake_impl.kernel


def decomposition(function: Any) -> Callable[..., Any] | None:
    """Return torch's implementation in Python of a function or ATen op, if it has one."""
    if isinstance(function, _get("OpOverloadPacket")):
        function = getattr(function, "default", None)
    return _get("references")().get(function) or _get("decompositions").get(function)


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the arguments that an ATen call writes to. Batch norm's schema hides two."""
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    hidden = ("running_mean", "running_var") if given.get("training", True) else ()
    return [
        given.get(each.name)
        for each in parameters
        if (each.alias_info and each.alias_info.is_write)
        or (each.name in hidden and op.namespace == "aten")
    ]


def as_returned_by(op: Any, tensors: list[torch.Tensor]) -> Any:
    """Return a flat list of tensors in the form that an op returns them in."""
    returns = op._schema.returns
    if len(returns) == 1:
        return tensors if isinstance(returns[0].type, torch.ListType) else tensors[0]
    return tuple(tensors)


def returns_only_tensors(target: Any) -> bool:
    """Whether `as_returned_by` can rebuild the result of a custom op with one overload."""
    op = (
        target if isinstance(target, _get("OpOverload")) else getattr(target, target.overloads()[0])
    )
    kinds = [str(each.type) for each in op._schema.returns]
    return kinds == ["List[Tensor]"] or set(kinds) == {"Tensor"}


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor is strided, and neither a subclass nor wrapped by `torch.func`."""
    wrapped = _get("is_wrapper_subclass")(tensor) or _get("is_functorch_tensor")(tensor)
    return not wrapped and tensor.layout == torch.strided


@contextlib.contextmanager
def autograd_inside_kernel() -> Iterator[None]:
    """Record gradients in an op's kernel, which the dispatcher runs below autograd."""
    with contextlib.ExitStack() as stack:
        for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
            stack.enter_context(_get("exclude_key")(getattr(_get("DispatchKey"), key), False))
        stack.enter_context(torch.enable_grad())
        yield


@contextlib.contextmanager
def quiet_fake_errors() -> Iterator[None]:
    """Fake tensors log each error, also those that a trial expects."""
    logger = logging.getLogger(_get("FakeTensorMode").__module__)
    previous, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = previous


@functools.cache
def dispatch_mode_class() -> type:
    class Mode(_get("TorchDispatchMode")):  # type: ignore[misc]
        def __init__(self, handler: Callable[..., Any]) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            return self.handler(func, args, kwargs or {})

    return Mode


def symbols_of(number: Any) -> set[Any]:
    """Return the symbols of a symbolic number, also those that a guard has since fixed."""
    return number.node._expr.free_symbols


def guard_sign(source: Any) -> None:
    """Hold the float that Dynamo reads from `source` to its exact value. `==` takes -0.0 for 0."""
    if not _get("is_constant_source")(source):
        digits = _get("CallSource")(_get("AttrSource")(source, "hex"))
        _get("install_guard")(digits.make_guard(_get("match_constant")))


def inner_tensors(subclass: Any) -> dict[str, torch.Tensor]:
    parts = {name: getattr(subclass, name) for name in subclass.__tensor_flatten__()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def was_written(fake: torch.Tensor) -> bool:
    """Inference tensors count no writes, so any of them may have been."""
    return fake.is_inference() or fake._version > 0
