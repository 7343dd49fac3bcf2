"""Choose how each call of a Dynamo graph gets its floats.

In order: by a rule, by torch's decomposition, as an opaque call, or as a constant under a guard.
A constant goes into the graph itself, so it is part of every compile cache's key.
"""

import contextlib
import logging
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from . import compat, probes, rules
from .arithmetic import operation_of
from .decompose import decompose
from .ledger import Ledger, Line, ancestors, is_own, line_of
from .nodes import (
    CPU,
    SYMBOLIC,
    hint_of,
    is_float_item,
    leaves,
    name_of,
    subgraphs_of,
    substitute,
    tensors_in,
    value_of,
)
from .numbers import any_line
from .opaque import call_opaquely
from .rewrite import Rewriter, first_line
from .scalars import Scalars
from .symbolic import SIZE, TICKET, is_counted

log = logging.getLogger(__name__)
_IS_SUBGRAPH = "floats_cross_as_tensors"  # a key of `meta`; two calls may share one subgraph


class Router(Rewriter):
    """Rewrites a Dynamo graph, or one of its subgraphs.

    Floats cross the boundary of a subgraph as float64 tensors, in both directions. They are on
    `device`, unless a subgraph has to read them on the host.
    """

    def __init__(
        self,
        module: GraphModule,
        scalars: Scalars,
        device: torch.device,
        ledger: Ledger,
        on_host: set[Line] | None = None,
    ) -> None:
        super().__init__(module, scalars)
        self.device, self.ledger = device, ledger
        self.on_host = _read_on_host(module) if on_host is None else on_host
        self._counted: set[Node] = set()
        self._decomposing = False

    def visit(self, node: Node) -> None:
        self.ledger.unclaimed.pop(node.meta.get(TICKET, -1), None)
        if subgraphs := subgraphs_of(self.module, node):
            self.call_subgraphs(node, subgraphs)
        elif node.op == "output":
            if _IS_SUBGRAPH in self.module.meta:
                self.pass_as_tensors(node)
        elif not isinstance(value_of(node), SYMBOLIC):
            # A float made from an integer argument takes the routes too. If none is open, it stays
            # symbolic, and torch guards on it only if it must.
            counted = {arg for arg in node.all_input_nodes if is_counted(value_of(arg))}
            previous, self._counted = self._counted, counted - self.scalars.changing
            self.scalars.changing |= self._counted
            with self.ledger.asking(None):
                self.route(node)
            self.scalars.changing -= self._counted
            self._counted = previous

    def route(self, node: Node) -> None:
        if not self.floats_of(node):
            return self.keep_exact(node)
        unruled = _unruled(node)
        for arg in self.floats_of(node):
            line = any_line(value_of(arg))
            is_int = line.int_or_float and type(line.value) is int and self.ledger.is_pinned(line)
            if is_int or (arg in unruled and not isinstance(line.number, torch.SymFloat)):
                self.freeze(node, arg, SIZE)
        for route in (self.by_rule, self.by_python_body, self.by_general_route):
            if not self.floats_of(node) or (reason := route(node)) is None:
                return
        for arg in self.floats_of(node):
            self.freeze(node, arg, str(reason))

    def keep_exact(self, node: Node) -> None:
        """Route a call with a constant float too, if a compiler would miss eager's result."""
        if not compilers_differ(node) or self.by_rule(node) is None:
            return
        if _rounds_to_integers(node) or _is_celu(node):
            with contextlib.suppress(NotImplementedError):
                call_opaquely(node, [], lambda arg: arg)

    def by_rule(self, node: Node) -> str | None:
        floats = self.floats_of(node)
        if (refusal := super().by_rule(node)) is None:
            self.took("rule", node, floats)
        return refusal

    def by_python_body(self, node: Node) -> str | None:
        # This costs no fusion, so it need not wait until the float is seen to change.
        return self.by_decomposition(node, kernels=False)

    def by_general_route(self, node: Node) -> str | None:
        fixed = [arg for arg in self.floats_of(node) if arg in _unruled(node)]
        steady = fixed and all(self.freeze_if_steady(node, arg) for arg in fixed)
        if steady and (not self.floats_of(node) or self.by_rule(node) is None):
            return None
        for arg in self.floats_of(node):
            self.freeze_if_steady(node, arg)
        if not (floats := self.floats_of(node)):
            return None
        if not all(isinstance(value_of(x), torch.SymFloat) for x in floats):
            return SIZE
        if not all(map(self.scalars.lowerable, floats)):
            return "its arithmetic has no tensor form"
        if name_of(node)[1] in probes.SHAPE_OPS or probes.decides_shape(probes.Call.of(node)):
            return "it decides a shape"
        if not _rounds_to_integers(node) and self.by_decomposition(node, kernels=True) is None:
            return None
        try:
            call_opaquely(node, floats, lambda arg: self.scalars.tensor(arg, CPU, node))
        except Exception as error:
            log.debug("cannot call %s opaquely", node.format_node(), exc_info=True)
            return f"no rule covers it, and {first_line(error)}"
        self.took("opaque", node, floats)
        return None

    def by_decomposition(self, node: Node, kernels: bool) -> str | None:
        floats = self.floats_of(node)
        usable = all(is_own(value_of(arg)) for arg in floats) and not self._decomposing
        if not usable or name_of(node)[1] in probes.SHAPE_OPS:
            return "it has no decomposition"
        try:
            added = decompose(node, self.ledger, kernels)
        except Exception as error:
            log.debug("cannot decompose %s", node.format_node(), exc_info=True)
            return first_line(error)
        self.took("decomposition", node, floats)
        self._decomposing = True
        self.walk(added)
        self._decomposing = False
        return None

    def took(self, route: str, node: Node, floats: list[Node]) -> None:
        if route != "rule" or not self._decomposing:
            place = name_of(node)[1], node.meta.get("stack_trace")
            self.ledger.routes += [(any_line(value_of(arg)), route, *place) for arg in floats]

    def freeze_if_steady(self, consumer: Node, number: Node) -> bool:
        """A float that has not yet changed is better off as a constant, in code that can fuse."""
        value = value_of(number)
        line = any_line(value)
        # Compilers trip over a constant NaN, and do not round a float to an integer as eager does.
        tricky = line.value != line.value or _rounds_to_integers(consumer)
        wanted = isinstance(value, torch.SymFloat) and not self.ledger.is_pinned(line)
        if wanted and (line.changed or tricky):
            return False
        is_size = name_of(consumer)[1] in probes.SHAPE_OPS or not isinstance(value, torch.SymFloat)
        reason = SIZE if is_size else "no rule covers it"
        return self.freeze(consumer, number, reason)

    def freeze(self, consumer: Node, number: Node, reason: str) -> bool:
        """Give `consumer` a constant for `number`, unless tensor data decides it."""
        if number in self._counted:
            self.scalars.changing.discard(number)
            return True
        constant = self.constant(consumer, number, reason)
        substitute(consumer, number, constant)
        return constant is not number

    def constant(self, consumer: Node, number: Node, reason: str) -> Any:
        """Return the guarded value of `number`, or the node itself if tensor data decides it."""
        value = value_of(number)
        if hint_of(value) is None:
            return number
        if (line := line_of(value)) is None:
            return compat.guard_scalar(value)
        with self.ledger.asking(name_of(consumer)[1], reason, consumer.meta.get("stack_trace")):
            return self.ledger.pin(line)

    def call_subgraphs(self, node: Node, subgraphs: list[GraphModule]) -> None:
        for subgraph in subgraphs:
            if _IS_SUBGRAPH not in subgraph.meta:
                subgraph.meta[_IS_SUBGRAPH] = True
                scalars = Scalars(self.scalars.fake_mode, aten=False)
                inner = Router(subgraph, scalars, self.device, self.ledger, self.on_host)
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

    def crossing(self, number: Any) -> torch.device:
        return CPU if line_of(number) in self.on_host else self.device

    def receive(self, nodes: list[Node]) -> None:
        """Retype the floats among `nodes`, which now arrive as tensors."""
        graph = self.module.graph
        for node in nodes:
            number, users = value_of(node), list(node.users)
            if not isinstance(number, torch.SymFloat):
                if is_own(number) and node.op == "placeholder":
                    for user in users:
                        self.freeze(user, node, SIZE)
                continue
            anchor = node.next
            while anchor.op == "placeholder":
                anchor = anchor.next
            with graph.inserting_before(anchor):
                item = graph.call_method("item", (node,))
            for user in users:
                substitute(user, node, item)
            item.meta["example_value"] = number
            with self.scalars.fake_mode:
                tensor = torch.empty((), dtype=torch.float64, device=self.crossing(number))
            # Dynamo lets a subgraph's input share its `meta` with the node outside.
            node.meta, node.type = {**node.meta, "example_value": tensor}, None
            self.scalars.hold(item, node)

    def pass_as_tensors(self, node: Node) -> None:
        def convert(arg: Node) -> Any:
            if not isinstance(value_of(arg), torch.SymFloat):
                return self.constant(node, arg, SIZE) if arg in self.scalars.changing else arg
            device = self.crossing(value_of(arg))
            if self.scalars.lowerable(arg):
                return self.scalars.tensor(arg, device, node)
            constant = self.constant(node, arg, "its arithmetic has no tensor form")
            return self.scalars.boxed(constant, device, node)

        node.args = map_arg(node.args, convert)

    def finish(self) -> None:
        super().finish()
        # What is left has to stay a number, such as a size that tensor data decides.
        for node in reversed(self.module.graph.nodes):
            if node not in self.scalars.changing or not node.users or node.op == "placeholder":
                continue
            if hint_of(value_of(node)) is not None:
                for user in list(node.users):
                    self.freeze(user, node, "it is mixed with an `.item()` that has to stay")
            elif (
                is_own(value_of(node)) and not is_float_item(node) and self.scalars.lowerable(node)
            ):
                self.scalars.leave_to_python(node)
            super().finish()


def compilers_differ(node: Node) -> bool:
    """Whether a call divides by a constant float into whole parts, or rounds one to an integer.

    Inductor's `celu` differs too: it loses digits to a large `alpha`, and accepts 0.
    """
    result, operands = value_of(node), (*node.args, *node.kwargs.values())
    if not isinstance(result, torch.Tensor) or float not in map(type, operands):
        return False
    match = rules.match(node, node.args, node.kwargs)
    if match is None or not all(map(compat.is_plain, tensors_in([*map(value_of, operands)]))):
        return False
    divides = match.rule in map(rules.RULES.get, ("floor_divide", "remainder"))
    floors = node.kwargs.get("rounding_mode") == "floor"
    rounds = _rounds_to_integers(node) and not match.rule.integers
    return divides or floors or rounds or _is_celu(node)


def _is_celu(node: Node) -> bool:
    return name_of(node)[1] in ("celu", "celu_")


def _unruled(node: Node) -> list[Any]:
    """Return the arguments of a call that no rule can take as tensors."""
    match = rules.match(node, node.args, node.kwargs)
    return node.all_input_nodes if match is None else list(leaves(match.fixed))


def _rounds_to_integers(node: Node) -> bool:
    """Whether a call on integer tensors takes a float, and gives integers all the same."""
    tensors = tensors_in([value_of(each) for each in (node, *node.all_input_nodes)])
    inexact = any(t.is_floating_point() or t.is_complex() for t in tensors)
    return not inexact and any(t.dtype != torch.bool for t in tensors_in(value_of(node)))


def _read_on_host(root: GraphModule) -> set[Line]:
    """Return the floats that a subgraph may need in Python, where a device would have to sync."""
    needed = []
    for module in root.modules():
        if module is root or not isinstance(module, GraphModule):
            continue
        for node in module.graph.nodes:
            lines = [line for arg in node.all_input_nodes if (line := line_of(value_of(arg)))]
            if not lines or node.op == "output" or subgraphs_of(module, node):
                continue
            if isinstance(value_of(node), SYMBOLIC):
                needed += lines if operation_of(node) is None else []
                continue
            needed += [x for x in map(line_of, map(value_of, _unruled(node))) if x and x.changed]
    return ancestors(needed)
