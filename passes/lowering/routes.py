"""Choose how each call of a Dynamo graph gets its floats.

In order: by a rule, by torch's decomposition, as an opaque call, or as a constant under a guard.
A constant goes into the graph itself, so it is part of every compile cache's key.
"""

import contextlib
import logging
import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import rules
from ..codegen import COMPARISONS
from ..compat import dynamo, fakes, private
from ..compat.kinds import Number
from ..fake_calls import MAY_DRAW, decides_shape, is_shape_op
from ..nodes import CPU, hint_of, leaves, name_of, substitute, tensors_in, value_of
from ..rules.op import HALF
from ..tape import Tape, entry_of, is_bare_symbol
from ..tracing.example_values import DECIDES_SIZE, is_float_of_int_input
from ..tracing.sym_nodes import ensure_entry
from .decompose import decompose
from .opaque_calls import replace_by_opaque_op
from .rewriter import Rewriter
from .scalars import ScalarLowering

log = logging.getLogger(__name__)
_COMPARING = (
    *COMPARISONS,
    *("not_equal", "less", "less_equal", "greater", "greater_equal", "hardshrink"),
)


class Router(Rewriter):
    """Rewrites the calls of a Dynamo graph, where a float can be guarded."""

    def __init__(self, module: GraphModule, lowering: ScalarLowering, tape: Tape) -> None:
        super().__init__(module, lowering)
        self.tape = tape
        self._from_ints: set[Node] = set()
        self._decomposing = False

    def visit(self, node: Node) -> None:
        # A float made from an integer argument takes the routes too. If none is open, it stays
        # symbolic, and torch guards on it only if it must.
        from_ints = {arg for arg in node.all_input_nodes if is_float_of_int_input(value_of(arg))}
        previous, self._from_ints = self._from_ints, from_ints - self.lowering.dynamic
        self.lowering.dynamic |= self._from_ints
        with self.tape.blaming(None):
            self.route(node)
        self.lowering.dynamic -= self._from_ints
        self._from_ints = previous

    def route(self, node: Node) -> None:
        if not self.floats_of(node):
            return self.match_eager(node)
        constants = constant_args(node)
        for arg in self.floats_of(node):
            entry = ensure_entry(value_of(arg))
            is_int = entry.int_or_float and type(entry.value) is int
            is_fixed_int = is_int and self.tape.is_specialised(entry)
            if is_fixed_int or (arg in constants and not isinstance(entry.scalar, torch.SymFloat)):
                self.specialise(node, arg, DECIDES_SIZE)
        for route in (self.by_rule, self.by_python_body, self.by_fallback):
            if not self.floats_of(node) or (reason := route(node)) is None:
                return
        for arg in self.floats_of(node):
            self.specialise(node, arg, str(reason))

    def match_eager(self, node: Node) -> None:
        """Route a call with a constant float too, if a compiler would miss eager's result."""
        if not differs_from_eager(node) or self.by_rule(node) is None:
            return
        if _needs_eager(node) or _is_celu(node):
            with contextlib.suppress(NotImplementedError):
                replace_by_opaque_op(node, [], lambda arg: arg)

    def by_rule(self, node: Node) -> str | None:
        floats = self.floats_of(node)
        if (refusal := super().by_rule(node)) is None:
            self.record_route("rule", node, floats)
        return refusal

    def by_python_body(self, node: Node) -> str | None:
        # This costs no fusion, so it need not wait until the float is seen to change.
        return self.by_decomposition(node, kernels=False)

    def by_fallback(self, node: Node) -> str | None:
        fixed = [arg for arg in self.floats_of(node) if arg in constant_args(node)]
        unchanged = fixed and all(self.specialise_if_unchanged(node, arg) for arg in fixed)
        if unchanged and (not self.floats_of(node) or self.by_rule(node) is None):
            return None
        for arg in self.floats_of(node):
            self.specialise_if_unchanged(node, arg)
        if not (floats := self.floats_of(node)):
            return None
        if not all(isinstance(value_of(x), torch.SymFloat) for x in floats):
            return DECIDES_SIZE
        if not all(map(self.lowering.supports, floats)):
            return "its arithmetic has no tensor form"
        if is_shape_op(node) or decides_shape(node):
            return "it decides a shape"
        if not _needs_eager(node) and self.by_decomposition(node, kernels=True) is None:
            return None
        try:
            replace_by_opaque_op(node, floats, lambda arg: self.lowering.tensor(arg, CPU, node))
        except Exception as error:
            log.debug("cannot call %s opaquely", node.format_node(), exc_info=True)
            return f"no rule covers it, and {dynamo.first_line(error)}"
        self.record_route("opaque", node, floats)
        return None

    def by_decomposition(self, node: Node, kernels: bool) -> str | None:
        floats = self.floats_of(node)
        usable = all(is_bare_symbol(value_of(arg)) for arg in floats) and not self._decomposing
        if not usable or is_shape_op(node):
            return "it has no decomposition"
        try:
            added = decompose(node, self.tape, kernels)
        except Exception as error:
            log.debug("cannot decompose %s", node.format_node(), exc_info=True)
            return dynamo.first_line(error)
        self.record_route("decomposition", node, floats)
        self._decomposing = True
        self.walk(added)
        self._decomposing = False
        return None

    def record_route(self, route: str, node: Node, floats: list[Node]) -> None:
        if route != "rule" or not self._decomposing:
            place = name_of(node)[1], node.meta.get("stack_trace")
            self.tape.routes += [(ensure_entry(value_of(arg)), route, *place) for arg in floats]

    def specialise_if_unchanged(self, consumer: Node, scalar: Node) -> bool:
        """A float that has not yet changed is better off as a constant, in code that can fuse."""
        value = value_of(scalar)
        entry = ensure_entry(value)
        # Compilers trip over a constant NaN.
        tricky = entry.value != entry.value or _needs_eager(consumer)
        wanted = isinstance(value, torch.SymFloat) and not self.tape.is_specialised(entry)
        if wanted and (entry.changed or tricky):
            return False
        is_size = is_shape_op(consumer) or not isinstance(value, torch.SymFloat)
        return self.specialise(consumer, scalar, DECIDES_SIZE if is_size else "no rule covers it")

    def specialise(self, consumer: Node, scalar: Node, reason: str) -> bool:
        """Give `consumer` a constant for `scalar`, unless tensor data decides it."""
        if scalar in self._from_ints:
            self.lowering.dynamic.discard(scalar)
            return True
        constant = self.guarded_value(consumer, scalar, reason)
        substitute(consumer, scalar, constant)
        return constant is not scalar

    def guarded_value(self, consumer: Node, scalar: Node, reason: str) -> Node | Number:
        """Return the guarded value of `scalar`, or the node itself if tensor data decides it."""
        value = value_of(scalar)
        if hint_of(value) is None:
            return scalar
        if (entry := entry_of(value)) is None:
            return private.guard_scalar(value)
        with self.tape.blaming(name_of(consumer)[1], reason, consumer.meta.get("stack_trace")):
            return self.tape.specialise(entry)


def differs_from_eager(node: Node) -> bool:
    """Whether a call divides by a constant float into whole parts, or rounds one to an integer.

    Inductor's `celu` differs too: it loses digits to a large `alpha`, and accepts 0. And it
    compares a half-precision tensor with a float that it has not rounded.
    """
    if MAY_DRAW in node.meta:
        return True
    result, operands = value_of(node), (*node.args, *node.kwargs.values())
    if not isinstance(result, torch.Tensor) or float not in map(type, operands):
        return False
    match = rules.match(node, node.args, node.kwargs)
    if match is None or not all(map(fakes.is_plain, tensors_in([*map(value_of, operands)]))):
        return False
    divides = match.rule in map(rules.RULES.get, ("floor_divide", "remainder"))
    floors = node.kwargs.get("rounding_mode") == "floor"
    rounds = _rounds_to_integers(node) and not match.rule.integers
    compares = name_of(node)[1].strip("_") in _COMPARING and any(
        tensor.dtype in HALF for tensor in tensors_in([*map(value_of, operands)])
    )
    return divides or floors or rounds or compares or _is_celu(node)


def _is_celu(node: Node) -> bool:
    return name_of(node)[1] in ("celu", "celu_")


def constant_args(node: Node) -> list[Any]:
    """Return the arguments of a call that no rule can take as tensors."""
    match = rules.match(node, node.args, node.kwargs)
    return node.all_input_nodes if match is None else list(leaves(match.fixed))


def _needs_eager(node: Node) -> bool:
    """Whether only eager's own kernel is sure to give a call's result, or its error."""
    return _rounds_to_integers(node) or _overflows(node) or MAY_DRAW in node.meta


def _overflows(node: Node) -> bool:
    """Whether a call takes a finite float that is too large for its result's dtype."""
    scalars = [x for x in map(value_of, node.all_input_nodes) if isinstance(x, torch.SymFloat)]
    sizes = [abs(hint) for hint in map(hint_of, scalars) if hint is not None]
    dtypes = [t.dtype for t in tensors_in(value_of(node)) if t.is_floating_point()]
    return any(torch.finfo(dtype).max < size < math.inf for dtype in dtypes for size in sizes)


def _rounds_to_integers(node: Node) -> bool:
    """Whether a call on integer tensors takes a float, and gives integers all the same."""
    tensors = tensors_in([value_of(each) for each in (node, *node.all_input_nodes)])
    inexact = any(t.is_floating_point() or t.is_complex() for t in tensors)
    return not inexact and any(t.dtype != torch.bool for t in tensors_in(value_of(node)))
