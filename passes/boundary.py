"""Carry floats into and out of a Dynamo graph, so that a GPU graph holds no CPU node."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from . import compat
from .nodes import CPU, SYMBOLIC, is_float_item, value_of


def upload(floats: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Move a call's floats to `device` in one transfer that does not block."""
    packed = torch.stack(list(floats))
    if device.type == "cuda":
        # Each call gets its own pinned buffer, and torch's allocator reuses one only after the
        # copy from it has run. So the host may be any number of steps ahead.
        return packed.pin_memory().to(device, non_blocking=True)
    return packed.to(device)


class Inputs:
    """Replaces a graph's 0-dim CPU float inputs with one vector per device that uses them."""

    def __init__(self, module: GraphModule, fake_mode: Any) -> None:
        self.graph, self.fake_mode = module.graph, fake_mode
        self.original = list(self.graph.find_nodes(op="placeholder"))
        self.floats = {node for node in self.original if compat.is_float_input(node)}
        self.vectors: dict[torch.device, tuple[Node, list[int]]] = {}
        self.kept = list(range(len(self.original)))

    def fetch(self, tensor: Node, device: torch.device) -> Node | None:
        """Return the node that holds the input float `tensor` on `device`."""
        if tensor not in self.floats:
            return None
        if device == CPU:
            return tensor
        if device not in self.vectors:
            with self.graph.inserting_after(self._last_input()):
                self.vectors[device] = self.graph.placeholder(f"floats_{len(self.vectors)}"), []
        vector, positions = self.vectors[device]
        positions.append(self.original.index(tensor))
        with self.graph.inserting_after(self._last_input()):
            element = self.graph.call_function(torch.select, (vector, 0, len(positions) - 1))
        element.meta["example_value"] = self._fake((), device)
        return element

    def finish(self, drop_unused: bool) -> None:
        for device, (vector, positions) in self.vectors.items():
            vector.meta["example_value"] = self._fake((len(positions),), device)
            compat.mark_sourceless(vector)
        for position, node in enumerate(self.original):
            if drop_unused and node in self.floats and not node.users:
                self.graph.erase_node(node)
                self.kept.remove(position)

    @property
    def changed(self) -> bool:
        return bool(self.vectors) or len(self.kept) != len(self.original)

    def select(self, args: Sequence[Any]) -> list[Any]:
        """Return the rewritten graph's arguments, given Dynamo's."""
        return [args[i] for i in self.kept] + [
            upload([args[i] for i in positions], device)
            for device, (_, positions) in self.vectors.items()
        ]

    def _last_input(self) -> Node:
        return [node for node in self.graph.nodes if node.op == "placeholder"][-1]

    def _fake(self, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
        with self.fake_mode:
            return torch.empty(shape, dtype=torch.float64, device=device)


class Outputs:
    """Takes returned floats out of a graph, and computes them in Python after it has run.

    Their arithmetic moves to a second graph. That one reads the first graph's inputs, and the
    tensors whose `.item()` it needs, which the first graph now returns.
    """

    def __init__(self, module: GraphModule) -> None:
        self.output = module.graph.output_node()
        self.host = Graph()
        self._args = self.host.placeholder("args")
        self._results = self.host.placeholder("results")
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._returned: list[Node] = []
        self._copies: dict[Node, Node] = {}

    def split(self) -> Callable[..., Any] | None:
        """Return `finish(args, results)`, or None if the graph returns no float."""
        returned: Any = self.output.args[0]
        floats = self._floats()
        if not isinstance(returned, list | tuple) or not floats.intersection(returned):
            return None
        needed = floats.intersection(returned)
        for node in reversed(self.output.graph.nodes):
            if node in needed:
                needed.update(floats.intersection(node.all_input_nodes))
        for node in list(self.output.graph.nodes):
            if node in needed:
                self._copies[node] = self._move(node)
        self.host.output(tuple(self._read(n) if isinstance(n, Node) else n for n in returned))
        self.output.args = (tuple(self._returned),)
        for node in [n for n in needed if n.target is torch.scalar_tensor]:
            node.graph.erase_node(node)
        return GraphModule(torch.nn.Module(), self.host).forward

    def _floats(self) -> set[Node]:
        floats: set[Node] = set()
        for node in self.output.graph.nodes:
            is_source = is_float_item(node) or _is_subgraph_result(node)
            is_number = isinstance(value_of(node), SYMBOLIC) or self._is_boxed(node)
            if is_number and (is_source or floats.intersection(node.all_input_nodes)):
                floats.add(node)
        return floats

    def _is_boxed(self, node: Node) -> bool:
        # Dynamo returns a float as a CPU tensor, and calls `.item()` on that itself.
        only_returned = list(node.users) == [self.output]
        return node.target is torch.scalar_tensor and only_returned and value_of(node).device == CPU

    def _move(self, node: Node) -> Node:
        if _is_subgraph_result(node):
            return self.host.call_method("item", (self._read(node),))
        if not is_float_item(node):
            return self.host.node_copy(node, self._read)
        tensor: Any = node.args[0]
        if not compat.is_float_input(tensor):
            # The graph may write to the tensor after `.item()`.
            for method in ("detach", "clone"):
                with node.graph.inserting_before(node):
                    tensor, value = node.graph.call_method(method, (tensor,)), value_of(tensor)
                tensor.meta["example_value"] = value
        return self.host.call_method("item", (self._read(tensor),))

    def _read(self, node: Node) -> Node:
        if node in self._copies:
            return self._copies[node]
        if node.op == "placeholder" and compat.is_float_input(node):
            source, index = self._args, self._inputs.index(node)
        else:
            source, index = self._results, len(self._returned)
            self._returned.append(node)
        return self.host.call_function(operator.getitem, (source, index))


def _is_subgraph_result(node: Node) -> bool:
    return node.target is operator.getitem and isinstance(value_of(node), torch.SymFloat)
