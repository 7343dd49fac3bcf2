"""Dynamo, AOTAutograd, `make_fx`, fake tensors and symbolic sizes."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_map_only

from float8_scalar.compat import stack

F = TypeVar("F", bound=Callable[..., Any])

# Tracing wraps plain tensors in these. They are not foreign subclasses.
TRACING_TYPES = (FakeTensor, FunctionalTensor)
PLAIN_TYPES = (Tensor, torch.nn.Parameter, *TRACING_TYPES)

_MAY_RETURN_SELF = ("to", "float", "double", "contiguous", "cpu", "cuda", "type_as")

assume: Any = torch._check
# Raises at once on the CPU. On a GPU it is a device-side assertion, which does not wait.
require: Any = torch._assert_async


def is_traced(x: Tensor) -> bool:
    return isinstance(x, TRACING_TYPES)


def is_functional(x: Tensor) -> bool:
    """Whether AOTAutograd is turning the writes to `x` into pure ops."""
    return isinstance(x, FunctionalTensor)


def functional_source(x: Tensor) -> tuple[Any, Tensor]:
    """The running functionalisation, if it wraps `x`, and the tensor that it wraps."""
    if not isinstance(x, FunctionalTensor):
        return None, x
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
    return mode, torch._from_functional_tensor(x.elem)


def _dynamo_nodes() -> list[Any]:
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    frame = dynamo and getattr(dynamo.tls, "current_tx", None)
    return frame.output.root_tracer.graph.nodes if frame else []


def dynamo_inputs() -> dict[int, Any]:
    """The traced values, by `id`, of the inputs that the graph being compiled uses."""
    nodes = (node for node in _dynamo_nodes() if node.op == "placeholder" and node.users)
    values = (node.meta.get("example_value") for node in nodes)
    return {id(value): value for value in values}


def was_written(x: Tensor) -> bool:
    return not x.is_inference() and x._version > 0


def graph_writes_to(x: Tensor) -> bool:
    """Whether the graph being compiled writes to the plain input `x`. An inference tensor counts
    no writes, so there any call on it counts that returns it, or returns nothing."""
    if not x.is_inference():
        return was_written(x)
    for node in _dynamo_nodes():
        value = node.meta.get("example_value")
        if is_traced(value) and value.layout == torch.strided and torch._C._is_alias_of(value, x):  # type: ignore[attr-defined]
            for user in (user for user in node.users if user.op != "output"):
                result = user.meta.get("example_value")
                name = getattr(user.target, "__name__", user.target)
                if result is None or (result is value and name not in _MAY_RETURN_SELF):
                    return True
    return False


def is_zero(size: int) -> bool:
    """`size == 0`, taking a size that depends on data to be positive."""
    if isinstance(size, int):
        return size == 0
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size == 0)


def with_static_ones(shape: torch.Size) -> Any:
    """Some views turn a symbolic size of 1 into the integer. AOTAutograd miscounts a subclass's
    outputs if only one of its two passes sees that, so it is done from the start."""
    return [1 if is_zero(size - 1) else size for size in shape]


def surely_equal(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """`first == second`, without adding a guard on symbolic sizes."""
    if all(isinstance(size, int) for size in first + second):
        return first == second
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(first, second))


def bare_make_fx_mode() -> Any:
    """That of a `make_fx` outside AOTAutograd, which cannot follow a subclass's inner tensors."""
    keys, mode_at = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    return mode_at(keys.PROXY) if mode_at(keys.FUNCTIONAL) is None else None


def record_call(function: Callable[..., Tensor], args: tuple[Any, ...], result: Tensor) -> None:
    """Tell a bare `make_fx` how a subclass was made; it would bake the result in as a constant.

    Nothing is recorded under AOTAutograd, which takes subclasses apart itself.
    """
    if (mode := bare_make_fx_mode()) is None:
        return
    from torch.fx.experimental.proxy_tensor import get_proxy_slot, track_tensor_tree

    tracer = mode.tracer
    table = getattr(mode, "decomposition_table", None)
    if table is None:  # torch 2.11 keeps it in a global
        table = vars(torch.fx.experimental.proxy_tensor)["CURRENT_DECOMPOSITION_TABLE"]
    if function not in table:
        args = tree_map_only(
            Tensor, lambda x: get_proxy_slot(x, tracer, x, lambda e: e.proxy), args
        )
        proxy = tracer.create_proxy("call_function", function, args, {})
        track_tensor_tree(result, proxy, constant=None, tracer=tracer)


def outside_fake_mode() -> AbstractContextManager[Any]:
    """For work on real tensors that a compiler asks for while it traces."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None:
        return nullcontext()
    return torch.utils._python_dispatch._disable_current_modes()


def is_exporting() -> bool:
    """For code that Dynamo reads. On torch 2.11 it takes the public function for true always."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def in_compile_context() -> bool:
    """Whether Dynamo's own code is running. torch 2.11's `is_compiling` does not say."""
    return torch._guards.CompileContext.try_get() is not None


def checkpoint_region() -> int:
    """The number of the activation checkpoint that AOTAutograd is tracing, or else 0."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return max((getattr(mode, "ac_graph_id", None) or 0 for mode in modes), default=0)


def mark_for_rewrite(
    y: Tensor, mark: bool, rewrite: Callable[[torch.fx.GraphModule], None]
) -> None:
    """For code that Dynamo reads: put `mark` in the `meta` of the node of `y`, under the name of
    `rewrite`, and call that on the finished graph before any back end gets it."""
    from torch._dynamo.comptime import comptime

    comptime(_mark)


def _mark(context: Any) -> None:
    mark, rewrite = (context.get_local(name).as_python_constant() for name in ("mark", "rewrite"))
    context.get_local("y").as_proxy().node.meta[rewrite.__qualname__] = mark
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if rewrite not in graph.register_finalizer_fns:
        graph.add_graph_finalizer(rewrite)


def aot_autograd_compares_storages() -> bool:
    """From torch 2.16, it does so to remake a returned view, and shifts the view by its input's
    offset if they differ. The wrappers' always do, so the answer must be that of the data."""
    return any(frame.f_code.co_name == "gen_alias_from_base" for frame in stack.frames(4))


def new_fake_mode() -> Any:
    """A mode whose tensors have no memory, and whose `item()` gives a symbol."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return torch._subclasses.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def not_compiled(function: Callable[..., Any]) -> Any:
    return torch._disable_dynamo(function)


def never_traced(function: F) -> F:
    """Keep Dynamo out of `function` and its callees when compiled code calls it outside a graph.

    Unlike `not_compiled`, this costs nothing per call and does not import Dynamo.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def outside_graphs(function: F) -> F:
    """`never_traced`, and a graph break where Dynamo meets a call of it. Under `fullgraph=True`
    that is an error, which quotes the docstring."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=function.__doc__)
    return never_traced(function)


def run_while_tracing(function: Callable[..., Any]) -> Any:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def show_grouped_mm_to_modes() -> None:
    """Eager hands `torch._grouped_mm` to a `TorchFunctionMode`. Dynamo does so only for the
    functions in a set that lacks it, and would compile the call as if there were no mode."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().add(torch._grouped_mm)


def restart_if_tracing(function: Callable[..., None]) -> None:
    """Make Dynamo start its frame again, if it is inside `function`."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    frame = dynamo and getattr(dynamo.tls, "current_tx", None)
    if frame and frame.output.current_tx.f_code is function.__code__:
        frame.speculation_log.clear()
        raise torch._dynamo.exc.RestartAnalysis(restart_reason=f"{function.__name__} was replaced")


def _mode_stack(context: Any) -> Any:
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    return tracer.symbolic_torch_function_state


def _push_mode(context: Any) -> None:
    mode = context.get_local("mode")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _mode_stack(context).push_torch_function_mode(mode)


def _pop_mode(context: Any) -> None:
    _mode_stack(context).pop_torch_function_mode()


def traced_under(
    mode: object, body: Callable[..., object], *args: object, **kwargs: object
) -> object:
    """Call the body of a higher-order op under a function mode, while Dynamo traces it. It takes
    `with mode` for a side effect, which such a body may not have."""
    torch._dynamo.comptime.comptime(_push_mode)
    result = body(*args, **kwargs)
    torch._dynamo.comptime.comptime(_pop_mode)
    return result
