"""Carry floats into and out of a Dynamo graph. Python does their arithmetic, outside it."""

import array
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..compat import dynamo
from ..compat.kinds import FakeTensorMode, Function, Symbol, Symbolic
from ..nodes import CPU, SYMBOLIC, is_float_item, value_of
from ..tape import Entry, Tape, define, entry_of, reachable
from ..tracing.example_values import RETURNED, is_dynamic
from ..tracing.sym_nodes import ensure_entry


def upload(floats: Sequence[float], device: torch.device) -> torch.Tensor:
    """Move a call's floats to `device` in one transfer that does not block."""
    packed = torch.frombuffer(array.array("d", floats), dtype=torch.float64)
    if device == CPU:
        return packed
    if device.type == "cuda":
        # Each call gets its own pinned buffer, and torch's allocator reuses one only after the
        # copy from it has run. So the host may be any number of steps ahead.
        return packed.pin_memory().to(device, non_blocking=True)
    return packed.to(device)


def _integer_inputs(inputs: Sequence[Node]) -> dict[Symbol, str]:
    values = enumerate(map(value_of, inputs))
    return {v.node.expr: f"args[{i}]" for i, v in values if isinstance(v, torch.SymInt)}


class ScalarInputs:
    """Gives a graph the scalars that follow from its inputs, in one vector for each device."""

    def __init__(self, module: GraphModule, fake_mode: FakeTensorMode, tape: Tape) -> None:
        self.graph, self.fake_mode, self.tape = module.graph, fake_mode, tape
        self.original = list(self.graph.find_nodes(op="placeholder"))
        self.vectors: dict[torch.device, tuple[Node, dict[Entry, Node]]] = {}
        self.kept = list(range(len(self.original)))
        positions = {id(value_of(node)): i for i, node in enumerate(self.original)}
        self._floats = {
            entry: positions[id(entry.tensor)]
            for entry in tape.entries
            if entry.value is not None and id(entry.tensor) in positions
        }
        self._known: dict[Entry, bool] = {}

    def has(self, scalar: Symbolic) -> bool:
        """Whether Python can compute a scalar from the graph's arguments."""
        if (wanted := entry_of(scalar)) is None:
            return False
        for entry in self.tape.entries[len(self._known) :]:
            if entry.source is not None:
                self._known[entry] = all(map(self._known.get, entry.operands))
            elif entry.bare:
                self._known[entry] = entry in self._floats
            else:
                symbols = entry.scalar.node.expr.free_symbols
                at_hand = symbols <= _integer_inputs(self.original).keys()
                self._known[entry] = entry.value is not None and at_hand
        return self._known[wanted]

    def fetch(self, scalar: Symbolic, device: torch.device) -> Node:
        """Return the node that holds a scalar on `device`."""
        entry = ensure_entry(scalar)
        boxed = self.original[self._floats[entry]] if entry in self._floats else None
        if device == CPU and boxed is not None and dynamo.is_float_input(boxed):
            return boxed
        if device not in self.vectors:
            with self.graph.inserting_after(self._last_input()):
                self.vectors[device] = self.graph.placeholder(f"floats_{len(self.vectors)}"), {}
        vector, elements = self.vectors[device]
        if entry not in elements:
            with self.graph.inserting_after(self._last_input()):
                elements[entry] = self.graph.call_function(torch.select, (vector, 0, len(elements)))
            elements[entry].meta["example_value"] = self._fake((), device)
        return elements[entry]

    def finish(self, drop_unused: bool) -> None:
        for device, (vector, elements) in self.vectors.items():
            vector.meta["example_value"] = self._fake((len(elements),), device)
            dynamo.mark_sourceless(vector)
        for position, node in enumerate(self.original):
            if (drop_unused or self.vectors) and dynamo.is_float_input(node) and not node.users:
                self.graph.erase_node(node)
                self.kept.remove(position)

    def wrap(self, compiled: Function) -> Function:
        """Return a function that takes Dynamo's arguments, and calls the rewritten graph."""
        if not self.vectors and len(self.kept) == len(self.original):
            return compiled
        entries = [entry for _, elements in self.vectors.values() for entry in elements]
        given = {entry: f"args[{i}].item()" for entry, i in self._floats.items()}
        body = self.tape.statements(entries, given, _integer_inputs(self.original))
        arguments = [f"args[{i}]" for i in self.kept]
        for i, (device, (_, elements)) in enumerate(self.vectors.items()):
            floats = f"[{', '.join(entry.name for entry in elements)}]"
            # A small CPU graph runs in microseconds, so `upload` is written out for it.
            inline = f"frombuffer(array('d', {floats}), dtype=float64)"
            arguments.append(inline if device == CPU else f"upload({floats}, devices[{i}])")
        body.append(f"return compiled({', '.join(arguments)})")
        scope = {"frombuffer": torch.frombuffer, "array": array.array, "float64": torch.float64}
        scope |= {"compiled": compiled, "upload": upload, "devices": list(self.vectors)}
        return define("*args", body, **scope)

    def examples(self, args: Sequence[object]) -> list[Any]:
        """Return the rewritten graph's example arguments, given Dynamo's."""
        return [args[i] for i in self.kept] + [
            upload([entry.value for entry in elements], device).clone()
            for device, (_, elements) in self.vectors.items()
        ]

    def _last_input(self) -> Node:
        return [node for node in self.graph.nodes if node.op == "placeholder"][-1]

    def _fake(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        with self.fake_mode:
            return torch.empty(shape, dtype=torch.float64, device=device)


class ScalarOutputs:
    """Takes returned floats out of a graph, and computes them in Python after it has run.

    Their arithmetic reads the graph's inputs, and the tensors whose `.item()` it needs, which the
    graph now returns.
    """

    def __init__(self, module: GraphModule, tape: Tape) -> None:
        self.output, self.tape = module.graph.output_node(), tape
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._returned: list[Node] = []

    def split(self) -> Function | None:
        """Return `finish(args, results)`, or None if the graph returns no float."""
        returned: Any = self.output.args[0]
        if not isinstance(returned, list | tuple):
            return None
        scalars = {node: scalar for node in returned if (scalar := self._scalar(node))}
        if not scalars:
            return None
        given = {ensure_entry(value_of(n)): self._source(n) for n in sources_of(scalars.values())}
        entries = {node: ensure_entry(value_of(scalar)) for node, scalar in scalars.items()}
        body = self.tape.statements(entries.values(), given, _integer_inputs(self._inputs))
        results = []
        boxes: list[Callable[[float], torch.Tensor | _Item]] = []
        for node in returned:
            if node not in entries:
                results.append(self._read(node) if isinstance(node, Node) else repr(node))
            elif node is scalars[node]:
                results.append(entries[node].name)
            else:
                results.append(f"boxes[{len(boxes)}]({entries[node].name})")
                box = functools.partial(_box, dtype=value_of(node).dtype)
                boxes.append(_Item if RETURNED in node.meta else box)
        self.output.args = (tuple(self._returned),)
        for node in [node for node, scalar in scalars.items() if node is not scalar]:
            node.graph.erase_node(node)
        return define("args, results", [*body, f"return ({', '.join(results)},)"], boxes=boxes)

    def _scalar(self, node: Any) -> Node | None:
        # Dynamo returns a float as a CPU tensor, and calls `.item()` on that itself.
        if isinstance(node, Node) and node.target is torch.scalar_tensor and node.args:
            only_returned = list(node.users) == [self.output]
            node = node.args[0] if only_returned and value_of(node).device == CPU else None
        value = value_of(node)
        from_data = entry_of(value) is not None and value.node.hint is None
        return node if is_dynamic(value) or from_data else None

    def _source(self, node: Node) -> str:
        if not is_float_item(node):
            # The rewriter turns a float from a subgraph into a tensor.
            is_tensor = isinstance(value_of(node), torch.SymFloat) and node.op != "placeholder"
            return f"float({self._read(node)})" if is_tensor else self._read(node)
        tensor: Any = node.args[0]
        if not dynamo.is_float_input(tensor):
            # The graph may write to the tensor after `.item()`.
            for method in ("detach", "clone"):
                with node.graph.inserting_before(node):
                    tensor, value = node.graph.call_method(method, (tensor,)), value_of(tensor)
                tensor.meta["example_value"] = value
        return f"{self._read(tensor)}.item()"

    def _read(self, node: Node) -> str:
        is_scalar = dynamo.is_float_input(node) or not isinstance(value_of(node), torch.Tensor)
        if node.op == "placeholder" and is_scalar:
            return f"args[{self._inputs.index(node)}]"
        self._returned.append(node)
        return f"results[{len(self._returned) - 1}]"


class _Item:
    """Stands for the tensor in which Dynamo returns a float. `max(1, s)` may be an int."""

    def __init__(self, scalar: float) -> None:
        self.scalar = scalar

    def item(self) -> float:
        return self.scalar


def _box(scalar: Any, dtype: torch.dtype) -> torch.Tensor:
    scalar = float(scalar) if dtype.is_floating_point else scalar
    return torch.scalar_tensor(scalar, dtype=dtype, device=CPU)


def is_step(node: Node) -> bool:
    """Whether a node computes an entry of the tape from other scalars."""
    entry, operands = entry_of(value_of(node)), map(value_of, node.all_input_nodes)
    computes = node.op != "placeholder" and all(isinstance(each, SYMBOLIC) for each in operands)
    return computes and entry is not None and entry.source is not None


def sources_of(scalars: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Return the nodes at which the arithmetic behind `scalars` starts."""

    def operands(node: Node) -> list[Node]:
        return node.all_input_nodes if is_step(node) and node not in stop else []

    return [node for node in reachable(scalars, operands) if node in stop or not is_step(node)]
