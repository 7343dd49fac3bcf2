"""Walk a graph and turn its changing floats into tensors."""

import dataclasses
import logging
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from . import compat, rules
from .consumers import apply_rule
from .nodes import (
    SYMBOLIC,
    counts,
    hint_of,
    is_float_item,
    leaves,
    subgraphs_of,
    substitute,
    tensors_in,
    value_of,
)
from .scalars import Scalars
from .zeros import constant_of

log = logging.getLogger(__name__)
_IS_SUBGRAPH = "floats_cross_as_tensors"  # a key of `meta`; two calls may share one subgraph


@dataclasses.dataclass
class Specialisation:
    """A number that `consumer` needs as a constant."""

    number: Any
    consumer: Node
    reason: str


def fake_mode_of(module: GraphModule) -> Any:
    for node in module.graph.nodes:
        for tensor in tensors_in(value_of(node)):
            if (mode := compat.fake_mode_of(tensor)) is not None:
                return mode
    return compat.FakeTensorMode()


class Rewriter:
    """Rewrites one graph. A float with no rule stays a Python float."""

    def __init__(self, module: GraphModule, scalars: Scalars) -> None:
        self.module, self.scalars = module, scalars

    def run(self) -> None:
        for node in list(self.module.graph.nodes):
            if self.scalars.observe(node):
                self.scalars.lowerable(node)  # in graph order, so that it never recurses deeply
            else:
                self.visit(node)
        self.finish()
        self.module.recompile()

    def visit(self, node: Node) -> None:
        if not self.floats_of(node):
            return
        match = rules.match(node, node.args, node.kwargs)
        if match is None:
            return self.keep(node, "no rule covers this call")
        for arg in leaves(match.fixed):
            if arg in self.floats_of(node) and not self.freeze(node, arg, "no rule covers it"):
                return self.keep(node, "no rule covers it")
        if not all(map(self.scalars.lowerable, self.floats_of(node))):
            return self.keep(node, "its arithmetic has no tensor form")
        if self.floats_of(node):
            self.lower(node)

    def lower(self, node: Node) -> None:
        match = rules.match(node, node.args, node.kwargs)
        assert match is not None
        try:
            apply_rule(node, match, self.scalars)
        except Exception as error:
            # A rule declines by raising, and so does a subclass that refuses a plain tensor.
            # The call as the user wrote it is always right, so it stays.
            log.debug("the rule declined %s", node.format_node(), exc_info=True)
            self.keep(node, str(error).partition("\n")[0])

    def floats_of(self, node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in self.scalars.changing]

    def keep(self, node: Node, reason: str) -> None:
        """Leave a call as it is."""
        for arg in self.floats_of(node):
            self.freeze(node, arg, reason)

    def freeze(self, consumer: Node, number: Node, reason: str) -> bool:
        """Give `consumer` a constant for `number`, if that is possible."""
        return False

    def finish(self) -> None:
        """Erase the scalar nodes that nothing uses any more."""
        for node in reversed(self.module.graph.nodes):
            ours = node in self.scalars.changing or node in self.scalars.added
            if ours and not node.users and node.op != "placeholder":
                self.module.graph.erase_node(node)


class GuardedRewriter(Rewriter):
    """Rewrites a Dynamo graph. A float with no rule becomes a constant under a guard.

    The constant goes into the graph itself, so it is part of every compile cache's key. Floats
    cross the boundary of a subgraph as float64 tensors on `device`, in both directions.
    """

    def __init__(
        self,
        module: GraphModule,
        scalars: Scalars,
        device: torch.device,
        frozen: list[Specialisation],
    ) -> None:
        super().__init__(module, scalars)
        self.device, self.frozen = device, frozen

    def visit(self, node: Node) -> None:
        if subgraphs := subgraphs_of(self.module, node):
            self.call_subgraphs(node, subgraphs)
        elif node.op == "output" and _IS_SUBGRAPH in self.module.meta:
            self.pass_as_tensors(node)
        else:
            # A float made from an integer argument is a tensor for a call with a rule. For any
            # other it stays symbolic, and torch guards on it only if it must.
            counted = self.counted_floats(node)
            self.scalars.changing |= counted
            super().visit(node)
            self.scalars.changing -= counted

    def counted_floats(self, node: Node) -> set[Node]:
        floats = {
            arg
            for arg in node.all_input_nodes
            if isinstance(value_of(arg), torch.SymFloat) and counts(value_of(arg))
        } - self.scalars.changing
        if not floats or isinstance(value_of(node), SYMBOLIC):
            return set()
        if (match := rules.match(node, node.args, node.kwargs)) is None:
            return set()
        floats -= {arg for arg in leaves(match.fixed) if isinstance(arg, Node)}
        return set(filter(self.scalars.lowerable, floats))

    def call_subgraphs(self, node: Node, subgraphs: list[GraphModule]) -> None:
        for subgraph in subgraphs:
            if _IS_SUBGRAPH not in subgraph.meta:
                subgraph.meta[_IS_SUBGRAPH] = True
                scalars = Scalars(self.scalars.fake_mode, aten=False)
                inner = GuardedRewriter(subgraph, scalars, self.device, self.frozen)
                inner.receive(subgraph.graph.find_nodes(op="placeholder"))
                inner.run()
        if str(node.target).startswith("flex_attention"):
            # Its `scale` is a real float; what its subgraphs capture comes in tuples.
            node.args = tuple(
                self.constant(node, arg, "no rule covers it")
                if isinstance(arg, Node) and arg in self.scalars.changing
                else arg
                for arg in node.args
            )
        self.pass_as_tensors(node)
        self.receive(list(node.users))

    def receive(self, nodes: list[Node]) -> None:
        """Retype the floats among `nodes`, which now arrive as tensors."""
        graph = self.module.graph
        for node in nodes:
            number = value_of(node)
            if not isinstance(number, torch.SymFloat):
                continue
            anchor = node.next
            while anchor.op == "placeholder":
                anchor = anchor.next
            users = list(node.users)
            with graph.inserting_before(anchor):
                item = graph.call_method("item", (node,))
            for user in users:
                substitute(user, node, item)
            item.meta["example_value"] = number
            with self.scalars.fake_mode:
                tensor = torch.empty((), dtype=torch.float64, device=self.device)
            # Dynamo lets a subgraph's input share its `meta` with the node outside.
            node.meta, node.type = {**node.meta, "example_value": tensor}, None
            self.scalars.hold(item, node)

    def pass_as_tensors(self, node: Node) -> None:
        def convert(arg: Node) -> Any:
            if not isinstance(value_of(arg), torch.SymFloat):
                changing = arg in self.scalars.changing
                return self.constant(node, arg, "it is no float") if changing else arg
            if self.scalars.lowerable(arg):
                return self.scalars.tensor(arg, self.device, node)
            return self.scalars.boxed(
                self.constant(node, arg, "its arithmetic has no tensor form"), self.device, node
            )

        node.args = map_arg(node.args, convert)

    def constant(self, consumer: Node, number: Node, reason: str) -> Any:
        """Return the guarded value of `number`, or the node itself if tensor data decides it."""
        value = value_of(number)
        if hint_of(value) is None:
            return number
        self.frozen.append(Specialisation(value, consumer, reason))
        return constant_of(value)

    def freeze(self, consumer: Node, number: Node, reason: str) -> bool:
        constant = self.constant(consumer, number, reason)
        substitute(consumer, number, constant)
        return constant is not number

    def finish(self) -> None:
        super().finish()
        # What is left is arithmetic on tensor data for a call with no rule. An input float in it
        # would be baked in later, outside the cache key.
        for node in self.module.graph.nodes:
            if is_float_item(node) and node in self.scalars.changing:
                for user in list(node.users):
                    self.freeze(user, node, "it is mixed with an `.item()` that has to stay")
        super().finish()
