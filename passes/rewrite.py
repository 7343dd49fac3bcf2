"""Walk a graph and turn its changing floats into tensors."""

import logging
from typing import Any

from torch.fx import GraphModule, Node

from . import compat, rules
from .consumers import apply_rule
from .nodes import leaves, tensors_in, value_of
from .scalars import Scalars

log = logging.getLogger(__name__)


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
        self.walk(list(self.module.graph.nodes))
        self.finish()
        self.module.recompile()

    def walk(self, nodes: list[Node]) -> None:
        for node in nodes:
            if not self.scalars.observe(node):
                self.visit(node)

    def visit(self, node: Node) -> None:
        if self.floats_of(node):
            self.by_rule(node)

    def by_rule(self, node: Node) -> str | None:
        """Replace a call by its rule, or return why that cannot be done."""
        match, floats = rules.match(node, node.args, node.kwargs), self.floats_of(node)
        if match is None or any(arg in floats for arg in leaves(match.fixed)):
            return "no rule covers it"
        if not all(map(self.scalars.lowerable, floats)):
            return "its arithmetic has no tensor form"
        try:
            apply_rule(node, match, self.scalars)
        except Exception as error:
            # A rule declines by raising, and so does a subclass that refuses a plain tensor.
            # The call as the user wrote it is always right, so it stays.
            log.debug("the rule declined %s", node.format_node(), exc_info=True)
            return first_line(error)
        return None

    def floats_of(self, node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in self.scalars.changing]

    def finish(self) -> None:
        """Erase the scalar nodes that nothing uses any more."""
        for node in reversed(self.module.graph.nodes):
            ours = node in self.scalars.changing or node in self.scalars.added
            if ours and not node.users and node.op != "placeholder":
                self.module.graph.erase_node(node)


def first_line(error: Exception) -> str:
    return str(getattr(error, "inner_exception", error)).partition("\n")[0] or repr(error)
