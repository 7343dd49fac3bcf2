"""Evaluating the Python function of a thunder trace with torch.fx."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from float8_scalar import compat, passes
from float8_scalar.integrations.thunder.flat import MARK, Slot, marks, rebuild, take_apart
from float8_scalar.kernels.works.custom_ops import DECOMPOSITIONS
from float8_scalar.tensor.quantization import quantize_checked
from float8_scalar.tensor.subclass import Float8Tensor, assemble

_TO_ATEN: dict[Any, Any] = {
    **DECOMPOSITIONS,
    # These two keys stop `compat.record_call` from hiding the ops behind a Python call.
    quantize_checked: None,
    assemble: None,
}


class Traced(NamedTuple):
    module: GraphModule
    result: Slot
    addresses: bool  # whether it holds positions in its inputs' storage, as `as_strided` does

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

    layouts = [_layout(x, True) for x in tensors]
    lengths = [x.untyped_storage().nbytes() // x.element_size() for x in tensors]
    with compat.new_fake_mode():
        # A new tensor for each input: make_fx would merge two inputs that are one object.
        stand_ins = [
            torch.empty(length, dtype=dtype, device=x.device).as_strided(shape, *place).detach()
            for x, length, (shape, dtype, *place) in zip(tensors, lengths, layouts, strict=True)
        ]
    with torch.no_grad():
        module = make_fx(flat_function, _TO_ATEN, tracing_mode="fake")(*stand_ins)
    passes.tensorify_python_scalars(module)
    module.graph.eliminate_dead_code()
    module.recompile()
    addresses = any("as_strided" in f"{node.target}" for node in module.graph.nodes)
    expected = [_layout(x, addresses) for x in tensors]
    module.register_forward_pre_hook(partial(_check_inputs, expected, addresses))
    module.register_forward_pre_hook(partial(_check_blocks, marks(slot)))
    return Traced(module, results[0], addresses)


def _layout(x: Tensor, addresses: bool) -> tuple[Any, ...]:
    place = (x.stride(), x.storage_offset()) if addresses else ()
    return tuple(x.shape), x.dtype, *place


def _check_inputs(expected: list[Any], addresses: bool, module: Any, inputs: Any) -> None:
    """A scale of another shape would broadcast, and bytes of another format would convert."""
    remedy = "pass what flatten() or inputs() gives, and trace again for another kind of input"
    if len(inputs) != len(expected):
        raise TypeError(f"the graph takes {len(expected)} tensors, and got {len(inputs)}; {remedy}")
    for index, (x, traced) in enumerate(zip(inputs, expected, strict=True)):
        plain = isinstance(x, Tensor) and not isinstance(x, Float8Tensor)
        given = _layout(x, addresses) if plain else type(x)
        if given != traced:
            raise TypeError(f"input {index} is {given}, but was traced as {traced}; {remedy}")


def _check_blocks(expected: list[str], module: torch.nn.Module, inputs: Sequence[Tensor]) -> None:
    """Blocks of 4 and of 5 give 16 elements scales of one shape."""
    for index, (x, traced) in enumerate(zip(inputs, expected, strict=True)):
        if traced and (given := getattr(x, MARK, traced)) != traced:
            raise TypeError(
                f"input {index} holds {given}, but was traced as {traced}; trace again for it"
            )


class GraphCache:
    """The graphs of one function. Thunder's own cache knows neither subclasses nor strides."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graphs: dict[Any, Traced] = {}

    def graph_for(self, slot: Slot, tensors: Sequence[Tensor]) -> Traced:
        key: Any = slot, tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        placed = key, tuple(x.storage_offset() for x in tensors)
        traced = self._graphs.get(key) or self._graphs.get(placed)
        if traced is None:
            traced = trace_flat(self._function, slot, tensors)
            self._graphs[placed if traced.addresses else key] = traced
        return traced

    def __call__(self, *args: Any) -> Any:
        tensors: list[Tensor] = []
        traced = self.graph_for(take_apart(args, tensors), tensors)
        cpu, gpu = torch.device("cpu"), torch.device("cuda")
        with torch.no_grad(), compat.no_autocast(cpu), compat.no_autocast(gpu):
            return rebuild(traced.result, traced.module(*tensors))
