"""Evaluating the Python function of a thunder trace with torch.fx."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from float8_scalar import casts, compat, passes, tensor
from float8_scalar.integrations.thunder.flat import Slot, rebuild, take_apart
from float8_scalar.kernels import Encoding, Scaled, reference
from float8_scalar.kernels.cuda.operands import with_float_scale
from float8_scalar.kernels.padding import unpadded
from float8_scalar.kernels.registered import _grid, _operand

_kernels = torch.ops.float8_kernels


def _matmul(*arguments: Any) -> Tensor:
    operands = _operand(*arguments[:3]), _operand(*arguments[3:6])
    a, b = (with_float_scale(x) if isinstance(x, Scaled) else x for x in operands)
    dtype, bias, shape, _ = arguments[6:]
    return reference.matmul(*unpadded(a, b, tuple(shape)), dtype, bias)


_TO_ATEN: dict[Any, Any] = {
    _kernels.amax.default: lambda x, grid: reference.amax(x, _grid(grid)),
    _kernels.quantize.default: lambda x, dtype, grid, rule: reference.quantize(
        x, Encoding(dtype, _grid(grid), rule)
    )[:2],
    _kernels.encode.default: lambda x, dtype, grid, scale: reference.encode(
        x, scale, _grid(grid), dtype
    ),
    _kernels.dequantize.default: lambda qdata, scale, grid, dtype: reference.dequantize(
        Scaled(qdata, scale, _grid(grid)), dtype
    ),
    _kernels.matmul.default: _matmul,
    # These two keys stop `compat.record_call` from hiding the ops behind a Python call.
    casts._quantize: None,
    tensor.assemble: None,
}


class Traced(NamedTuple):
    module: GraphModule
    result: Slot

    def outputs(self) -> list[Tensor]:
        """What the graph returns, as fake tensors."""
        nodes: Any = self.module.graph.output_node().args[0]
        return [node.meta["val"] for node in nodes]


def callable_of(trace: Any, args: Sequence[Any]) -> Callable[..., Any]:
    expected = len(trace.siginfo().args)
    if len(args) != expected:
        names = ", ".join(name for name, _ in trace.siginfo().args)
        raise TypeError(f"the trace takes {expected} arguments ({names}), and got {len(args)}")
    return trace.python_callable()


def trace_function(function: Callable[..., Any], args: Sequence[Any]) -> Traced:
    tensors: list[Tensor] = []
    return trace_flat(function, take_apart(tuple(args), tensors), tensors)


def trace_flat(function: Callable[..., Any], slot: Slot, tensors: Sequence[Tensor]) -> Traced:
    """The graph of `function(*rebuild(slot, tensors))`. Only the tensors' metadata is read."""
    results = []

    def flat_function(*inputs: Tensor) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        results.append(take_apart(function(*rebuild(slot, inputs)), outputs))
        return tuple(outputs)

    with torch.no_grad():
        module = make_fx(flat_function, _TO_ATEN, tracing_mode="fake")(*map(_stand_in, tensors))
    passes.tensorify_python_scalars(module)
    module.graph.eliminate_dead_code()
    module.recompile()
    expected = [(tuple(x.shape), x.dtype) for x in tensors]
    module.register_forward_pre_hook(partial(_check_inputs, expected))
    return Traced(module, results[0])


def _check_inputs(expected: list[Any], module: GraphModule, inputs: tuple[Any, ...]) -> None:
    """A scale of another shape would broadcast, and bytes of another format would convert."""
    remedy = "pass what flatten() or inputs() gives, and trace again for another kind of input"
    if len(inputs) != len(expected):
        raise TypeError(f"the graph takes {len(expected)} tensors, and got {len(inputs)}; {remedy}")
    for index, (x, traced) in enumerate(zip(inputs, expected, strict=True)):
        plain = isinstance(x, Tensor) and not isinstance(x, tensor.Float8Tensor)
        given = (tuple(x.shape), x.dtype) if plain else type(x)
        if given != traced:
            raise TypeError(f"input {index} is {given}, but was traced as {traced}; {remedy}")


def _stand_in(x: Tensor) -> Tensor:
    """An unfilled tensor for each input: make_fx would merge two inputs that are one object."""
    elements = x.untyped_storage().nbytes() // x.element_size()
    storage = torch.empty(elements, dtype=x.dtype, device=x.device)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


class GraphCache:
    """The graphs of one function. Thunder's own cache knows neither subclasses nor strides."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[Any, Traced] = {}

    def graph_for(self, slot: Slot, tensors: Sequence[Tensor]) -> Traced:
        key = slot, tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        if key not in self._graphs:
            self._graphs[key] = trace_flat(self._function, slot, tensors)
        return self._graphs[key]

    def __call__(self, *args: Any) -> Any:
        tensors: list[Tensor] = []
        traced = self.graph_for(take_apart(args, tensors), tensors)
        cpu, gpu = torch.device("cpu"), torch.device("cuda")
        with torch.no_grad(), compat.no_autocast(cpu), compat.no_autocast(gpu):
            return rebuild(traced.result, traced.module(*tensors))
