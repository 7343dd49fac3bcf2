"""Give Dynamo the result of a call on symbolic floats, without a guard on their values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from . import compat, numbers, probes, rules
from .ledger import is_own, ledger_of, line_of
from .nodes import SYMBOLIC, counts, hint_of, is_float_item, leaves, name_of, tensors_in
from .spelling import plain_name

TICKET = "float8_scalar_ticket"  # a key of `meta`, for `Ledger.unclaimed`
SIZE = "it decides a size, an index or a flag"


def evaluate(
    node: Node, args: Any, kwargs: Any, run: Callable[[Any, Any], Any], counters: bool
) -> Any:
    """Return the traced value of `node`. `run(args, kwargs)` is Dynamo's way to get it.

    `counters` says whether to keep floats that follow from integer arguments symbolic too.
    """
    if is_float_item(node):
        return _item(args[0], lambda: run(args, kwargs))
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, SYMBOLIC)]
    if not operands or not (counters or any(map(line_of, operands))):
        return run(args, kwargs)
    if name := plain_name(*name_of(node)):
        number = numbers.compute(name, node.target, args, kwargs, lambda: run(args, kwargs))
        if number is not None:
            return number
    if not any(is_own(each) or is_counted(each) for each in operands):
        return run(args, kwargs)
    if node.target is torch.ops.higher_order.cond:
        return run(_without_float_operands(*args), kwargs)
    if isinstance(node.target, compat.HigherOrderOperator):
        return run(args, kwargs)
    return _tensor_call(node, args, kwargs, run)


def is_counted(number: Any) -> bool:
    """Whether a float stands between an integer argument, such as a step, and this number."""
    return line_of(number) is not None and not is_own(number) and counts(number)


def _item(tensor: Any, run: Callable[[], Any]) -> Any:
    compat.forget_stale_item(tensor)
    number = run()
    if isinstance(number, torch.SymFloat):
        numbers.adopt(number, tensor)
    return number


def _tensor_call(node: Node, args: Any, kwargs: Any, run: Callable[[Any, Any], Any]) -> Any:
    """Trace a call with plain numbers, which torch's C++ cannot guard on.

    Dynamo runs it only to learn the result's shape and dtype. The back end later makes each float
    a tensor, or pins it to the value that it had here.
    """
    operands = [each for each in leaves((args, kwargs)) if is_own(each) or is_counted(each)]
    ledger, op = ledger_of(operands[0].node.shape_env), name_of(node)[1]
    tensors, match = tensors_in((args, kwargs)), rules.match(node, args, kwargs)
    fixed = operands if match is None else leaves(match.fixed)
    unruled = {id(each) for each in fixed} & set(map(id, operands))
    node.meta[probes.AUTOCAST] = probes.autocast_state()
    promotes = not tensors or not all(t.is_floating_point() for t in tensors)
    guessed = [x for x in operands if id(x) in unruled and isinstance(x, torch.SymFloat)]
    from_data = any(hint_of(each) is None for each in guessed)
    shapes = op in probes.SHAPE_OPS or (from_data and probes.decides_shape(probes.Call.of(node)))

    def plain(number: Any) -> Any:
        line = line_of(number)
        if line is None or not (line.own or is_counted(number)):
            return number
        is_float = isinstance(number, torch.SymFloat)
        if line.int_or_float and promotes and line.value is not None:
            ledger.require_type(line)
            if not isinstance(line.value, float):
                return ledger.pin(line)
        if id(number) in unruled and (shapes or not is_float):
            return ledger.pin(line) if line.own and line.value is not None else number
        return probes.stand_in_number(number) if is_float or line.value is None else line.value

    # A fake tensor made from a literal knows its value. It must not learn a stand-in's.
    for tensor in tensors:
        compat.forget_constant(tensor)
    with ledger.asking(op, SIZE):
        result = run(*_map_numbers(plain, args, kwargs))
    for tensor in tensors_in(result):
        compat.forget_constant(tensor)
    known = [line for line in map(numbers.any_line, guessed) if line.value is not None]
    if result is not None and not tensors_in(result):
        with ledger.asking(op, "its result is no tensor"):
            for number in operands:
                compat.guard_scalar(number)
    elif known and not shapes:
        ledger.unclaimed[node.meta.setdefault(TICKET, next(ledger.tickets))] = known
    return result


def _map_numbers(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    def swap(value: Any) -> Any:
        if not any(map(line_of, leaves(value))):
            return value
        return map_aggregate(value, function)

    return tuple(map(swap, args)), {key: swap(value) for key, value in kwargs.items()}


def _without_float_operands(predicate: Any, on_true: Any, on_false: Any, operands: Any) -> Any:
    """Hide the floats that `cond` captures. It refuses them, and will get tensors in the end."""
    floats = {
        i: probes.stand_in_number(value)
        for i, value in enumerate(operands)
        if isinstance(value, torch.SymFloat)
    }

    def closed(branch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: branch(*(floats.get(i, arg) for i, arg in enumerate(args)))

    others = tuple(0 if i in floats else value for i, value in enumerate(operands))
    return predicate, closed(on_true), closed(on_false), others
