"""Carry floats into and out of a Dynamo graph. Python does their arithmetic, outside it."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from . import compat
from .ledger import Ledger, Line, define, is_own, line_of
from .nodes import CPU, is_float_item, value_of
from .numbers import any_line
from .scalars import sources_of
from .symbolic import is_counted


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


def _integer_inputs(inputs: Sequence[Node]) -> dict[Any, str]:
    values = enumerate(map(value_of, inputs))
    return {v.node.expr: f"args[{i}]" for i, v in values if isinstance(v, torch.SymInt)}


class Inputs:
    """Gives a graph the numbers that follow from its inputs, in one vector for each device."""

    def __init__(self, module: GraphModule, fake_mode: Any, ledger: Ledger) -> None:
        self.graph, self.fake_mode, self.ledger = module.graph, fake_mode, ledger
        self.original = list(self.graph.find_nodes(op="placeholder"))
        self.vectors: dict[torch.device, tuple[Node, dict[Line, Node]]] = {}
        self.kept = list(range(len(self.original)))
        positions = {id(value_of(node)): i for i, node in enumerate(self.original)}
        self._floats = {
            line: positions[id(line.tensor)]
            for line in ledger.lines
            if line.value is not None and id(line.tensor) in positions
        }
        self._known: dict[Line, bool] = {}

    def has(self, number: Any) -> bool:
        """Whether Python can compute a number from the graph's arguments."""
        if (wanted := line_of(number)) is None:
            return False
        for line in self.ledger.lines[len(self._known) :]:
            if line.source is not None:
                self._known[line] = all(map(self._known.get, line.reads))
            elif line.own:
                self._known[line] = line in self._floats
            else:
                symbols = line.number.node.expr.free_symbols
                at_hand = symbols <= _integer_inputs(self.original).keys()
                self._known[line] = line.value is not None and at_hand
        return self._known[wanted]

    def fetch(self, number: Any, device: torch.device) -> Node:
        """Return the node that holds a number on `device`."""
        line = any_line(number)
        boxed = self.original[self._floats[line]] if line in self._floats else None
        if device == CPU and boxed is not None and compat.is_float_input(boxed):
            return boxed
        if device not in self.vectors:
            with self.graph.inserting_after(self._last_input()):
                self.vectors[device] = self.graph.placeholder(f"floats_{len(self.vectors)}"), {}
        vector, elements = self.vectors[device]
        if line not in elements:
            with self.graph.inserting_after(self._last_input()):
                elements[line] = self.graph.call_function(torch.select, (vector, 0, len(elements)))
            elements[line].meta["example_value"] = self._fake((), device)
        return elements[line]

    def finish(self, drop_unused: bool) -> None:
        for device, (vector, elements) in self.vectors.items():
            vector.meta["example_value"] = self._fake((len(elements),), device)
            compat.mark_sourceless(vector)
        for position, node in enumerate(self.original):
            if (drop_unused or self.vectors) and compat.is_float_input(node) and not node.users:
                self.graph.erase_node(node)
                self.kept.remove(position)

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that takes Dynamo's arguments, and calls the rewritten graph."""
        if not self.vectors and len(self.kept) == len(self.original):
            return compiled
        lines = [line for _, elements in self.vectors.values() for line in elements]
        given = {line: f"args[{i}].item()" for line, i in self._floats.items()}
        body = self.ledger.statements(lines, given, _integer_inputs(self.original))
        arguments = [f"args[{i}]" for i in self.kept]
        for i, (device, (_, elements)) in enumerate(self.vectors.items()):
            floats = f"[{', '.join(line.name for line in elements)}]"
            # A small CPU graph runs in microseconds, so `upload` is written out for it.
            inline = f"frombuffer(array('d', {floats}), dtype=float64)"
            arguments.append(inline if device == CPU else f"upload({floats}, devices[{i}])")
        body.append(f"return compiled({', '.join(arguments)})")
        scope = {"frombuffer": torch.frombuffer, "array": array.array, "float64": torch.float64}
        return define(
            "*args", body, compiled=compiled, upload=upload, devices=list(self.vectors), **scope
        )

    def examples(self, args: Sequence[Any]) -> list[Any]:
        """Return the rewritten graph's example arguments, given Dynamo's."""
        return [args[i] for i in self.kept] + [
            upload([line.value for line in elements], device).clone()
            for device, (_, elements) in self.vectors.items()
        ]

    def _last_input(self) -> Node:
        return [node for node in self.graph.nodes if node.op == "placeholder"][-1]

    def _fake(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        with self.fake_mode:
            return torch.empty(shape, dtype=torch.float64, device=device)


class Outputs:
    """Takes returned floats out of a graph, and computes them in Python after it has run.

    Their arithmetic reads the graph's inputs, and the tensors whose `.item()` it needs, which the
    graph now returns.
    """

    def __init__(self, module: GraphModule, ledger: Ledger) -> None:
        self.output, self.ledger = module.graph.output_node(), ledger
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._returned: list[Node] = []

    def split(self) -> Callable[..., Any] | None:
        """Return `finish(args, results)`, or None if the graph returns no float."""
        returned: Any = self.output.args[0]
        if not isinstance(returned, list | tuple):
            return None
        numbers = {node: number for node in returned if (number := self._number(node))}
        if not numbers:
            return None
        given = {any_line(value_of(n)): self._source(n) for n in sources_of(numbers.values())}
        lines = {node: any_line(value_of(number)) for node, number in numbers.items()}
        body = self.ledger.statements(lines.values(), given, _integer_inputs(self._inputs))
        results = []
        boxes: list[Callable[..., torch.Tensor]] = []
        for node in returned:
            if node not in lines:
                results.append(self._read(node) if isinstance(node, Node) else repr(node))
            elif node is numbers[node]:
                results.append(lines[node].name)
            else:
                results.append(f"boxes[{len(boxes)}]({lines[node].name})")
                boxes.append(functools.partial(_box, dtype=value_of(node).dtype))
        self.output.args = (tuple(self._returned),)
        for node in [node for node, number in numbers.items() if node is not number]:
            node.graph.erase_node(node)
        return define("args, results", [*body, f"return ({', '.join(results)},)"], boxes=boxes)

    def _number(self, node: Any) -> Node | None:
        # Dynamo returns a float as a CPU tensor, and calls `.item()` on that itself.
        if isinstance(node, Node) and node.target is torch.scalar_tensor and node.args:
            only_returned = list(node.users) == [self.output]
            node = node.args[0] if only_returned and value_of(node).device == CPU else None
        value = value_of(node)
        from_data = line_of(value) is not None and value.node.hint is None
        return node if is_own(value) or is_counted(value) or from_data else None

    def _source(self, node: Node) -> str:
        if not is_float_item(node):
            # The rewriter turns a float from a subgraph into a tensor.
            is_tensor = isinstance(value_of(node), torch.SymFloat) and node.op != "placeholder"
            return f"float({self._read(node)})" if is_tensor else self._read(node)
        tensor: Any = node.args[0]
        if not compat.is_float_input(tensor):
            # The graph may write to the tensor after `.item()`.
            for method in ("detach", "clone"):
                with node.graph.inserting_before(node):
                    tensor, value = node.graph.call_method(method, (tensor,)), value_of(tensor)
                tensor.meta["example_value"] = value
        return f"{self._read(tensor)}.item()"

    def _read(self, node: Node) -> str:
        is_number = compat.is_float_input(node) or not isinstance(value_of(node), torch.Tensor)
        if node.op == "placeholder" and is_number:
            return f"args[{self._inputs.index(node)}]"
        self._returned.append(node)
        return f"results[{len(self._returned) - 1}]"


def _box(number: Any, dtype: torch.dtype) -> torch.Tensor:
    number = float(number) if dtype.is_floating_point else number
    return torch.scalar_tensor(number, dtype=dtype, device=CPU)
