"""Apply a rule to one node that takes changing floats."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from .nodes import replace, tensors_in, value_of
from .recorder import Recorder
from .rules import Match, Op
from .scalars import Scalars


def apply_rule(node: Node, match: Match, scalars: Scalars) -> None:
    """Replace `node` by its rule. If the rule raises, `node` stays."""
    written = map_arg(match.written, value_of)
    results = tensors_in(value_of(node) if written is None else written)
    if not results:
        raise NotImplementedError("the result is no tensor")
    recorder = Recorder(node, scalars.fake_mode, scalars.aten)
    op = Op(results, in_place=match.in_place, guards=not scalars.aten)
    if not (op.dtype.is_floating_point or op.dtype.is_complex or match.rule.integers):
        raise NotImplementedError("its rule does not cover an integer result")

    def read(arg: Node) -> Any:
        if arg not in scalars.changing:
            return recorder.read(arg)
        number = value_of(arg)
        if not isinstance(number, torch.SymFloat) and not op.dtype.is_floating_point:
            raise NotImplementedError("an integer computed from a float meets an integer tensor")
        tensor = op.adopt(recorder.read(scalars.tensor(arg, op.device, node)), number)
        if isinstance(number, torch.SymInt):
            op.require(lambda number: abs(number) <= 2**53, tensor)  # a float64 holds it
        elif isinstance(number, torch.SymFloat) and not match.rule.nonfinite:
            op.require(lambda number: abs(number) <= torch.finfo(op.compute).max, tensor)
        return tensor

    values = {arg: read(arg) for arg in node.all_input_nodes}
    call = match.bound
    args, kwargs = map_arg((call.args, call.kwargs), values.__getitem__)
    destination = map_arg(match.written, values.__getitem__)
    # The backward formula may need the old value of a tensor that the result overwrites.
    saved = isinstance(match.written, Node) and (written.requires_grad or scalars.aten)
    with recorder.recording():
        if saved and not match.rule.writes:
            old = destination.clone()
            args = tuple(old if arg is destination else arg for arg in args)
        result = match.rule.function(op, *args, **kwargs)
        result = _deliver(result, destination, results)
    replacement = recorder.nodes(result) if node.users else None
    if isinstance(replacement, Node) and replacement in recorder.added:
        replacement.meta.update(node.meta)  # the traced value knows whether it requires grad
    replace(node, replacement)


def _deliver(result: Any, destination: Any, expected: list[torch.Tensor]) -> Any:
    """Give a rule's result eager's dtype, or write it where eager writes it."""
    if result is destination:
        return result
    if isinstance(result, list | tuple):
        targets = destination or [None] * len(result)
        return [_deliver(r, t, [e]) for r, t, e in zip(result, targets, expected, strict=True)]
    if destination is not None:
        return destination.copy_(result)
    if result.ndim != expected[0].ndim:
        raise NotImplementedError("the rule's result has another rank")
    return result.to(expected[0].dtype)
