"""Walk a graph and turn its dynamic floats into tensors."""

import logging
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .. import rules
from ..compat import dynamo
from ..nodes import leaves, name_of, replace, tensors_in, value_of
from ..rules import Match, Op
from .node_tracer import NodeTracer
from .scalars import ScalarLowering

log = logging.getLogger(__name__)


class Rewriter:
    """Rewrites one graph. A float with no rule stays a Python float."""

    def __init__(self, module: GraphModule, lowering: ScalarLowering) -> None:
        self.module, self.lowering = module, lowering

    def run(self) -> None:
        self.walk(list(self.module.graph.nodes))
        self.finish()
        self.module.recompile()

    def walk(self, nodes: list[Node]) -> None:
        for node in nodes:
            if not self.lowering.observe(node):
                self.visit(node)

    def visit(self, node: Node) -> None:
        if self.floats_of(node):
            self.by_rule(node)

    def by_rule(self, node: Node) -> str | None:
        """Replace a call by its rule, or return why that cannot be done."""
        match, floats = rules.match(node, node.args, node.kwargs), self.floats_of(node)
        if match is None or any(arg in floats for arg in leaves(match.fixed)):
            return "no rule covers it"
        if not all(map(self.lowering.supports, floats)):
            return "its arithmetic has no tensor form"
        try:
            apply_rule(node, match, self.lowering)
        except Exception as error:
            # A rule declines by raising, and so does a subclass that refuses a plain tensor.
            # The call as the user wrote it is always right, so it stays.
            log.debug("the rule declined %s", node.format_node(), exc_info=True)
            return dynamo.first_line(error)
        return None

    def floats_of(self, node: Node) -> list[Node]:
        return [arg for arg in node.all_input_nodes if arg in self.lowering.dynamic]

    def finish(self) -> None:
        """Erase the scalar nodes that nothing uses any more."""
        for node in reversed(self.module.graph.nodes):
            ours = node in self.lowering.dynamic or node in self.lowering.added
            is_kept = node.op == "placeholder" or name_of(node)[1] == "_assert_async"
            if ours and not node.users and not is_kept:
                self.module.graph.erase_node(node)


def apply_rule(node: Node, match: Match, lowering: ScalarLowering) -> None:
    """Replace `node` by its rule. If the rule raises, `node` stays."""
    written = map_arg(match.written, value_of)
    results = tensors_in(value_of(node) if written is None else written)
    if not results:
        raise NotImplementedError("the result is no tensor")
    tracer = NodeTracer(node, lowering.fake_mode, lowering.aten)
    op = Op(results, in_place=match.in_place, guards=not lowering.aten)
    if not (op.dtype.is_floating_point or op.dtype.is_complex or match.rule.integers):
        raise NotImplementedError("its rule does not cover an integer result")

    def read(arg: Node) -> Any:
        if arg not in lowering.dynamic:
            return tracer.read(arg)
        scalar = value_of(arg)
        if not isinstance(scalar, torch.SymFloat) and not op.dtype.is_floating_point:
            raise NotImplementedError("an integer computed from a float meets an integer tensor")
        tensor = op.mark_dynamic(tracer.read(lowering.tensor(arg, op.device, node)), scalar)
        if isinstance(scalar, torch.SymInt):
            op.cover(lambda scalar: abs(scalar) <= 2**53, tensor)  # a float64 holds it
        elif isinstance(scalar, torch.SymFloat) and not match.rule.nonfinite:
            op.cover(lambda scalar: abs(scalar) <= torch.finfo(op.compute).max, tensor)
            if op.is_from_data(tensor):
                op.require_fits(tensor, op.compute)
        return tensor

    values = {arg: read(arg) for arg in node.all_input_nodes}
    call = match.bound
    args, kwargs = map_arg((call.args, call.kwargs), values.__getitem__)
    destination = map_arg(match.written, values.__getitem__)
    # The backward formula may need the old value of a tensor that the result overwrites.
    saved = isinstance(match.written, Node) and (written.requires_grad or lowering.aten)
    with tracer.tracing():
        if saved and not match.rule.writes:
            old = destination.clone()
            args = tuple(old if arg is destination else arg for arg in args)
        result = match.rule.function(op, *args, **kwargs)
        result = _cast_or_write(result, destination, *results)
    replacement = tracer.nodes(result) if node.users else None
    if isinstance(replacement, Node) and replacement in tracer.added:
        replacement.meta.update(node.meta)  # the traced value knows whether it requires grad
    replace(node, replacement)


def _cast_or_write(result: Any, destination: Any, *expected: torch.Tensor) -> object:
    """Give a rule's result eager's dtype, or write it where eager writes it."""
    if result is destination:
        return result
    if isinstance(result, list | tuple):
        targets = destination or [None] * len(result)
        return [_cast_or_write(*each) for each in zip(result, targets, expected, strict=True)]
    if destination is not None:
        return destination.copy_(result)
    if result.ndim != expected[0].ndim:
        raise NotImplementedError("the rule's result has another rank")
    return result.to(expected[0].dtype)
