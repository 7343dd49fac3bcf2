"""Give Dynamo the result of a call on symbolic floats, without a guard on their values."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .. import rules
from ..codegen import python_name
from ..compat import dynamo, fakes, private
from ..compat.kinds import Args, Function, Kwargs
from ..fake_calls import AUTOCAST, autocast_state, decides_shape, example_scalar, is_shape_op
from ..nodes import (
    SYMBOLIC,
    from_int_input,
    hint_of,
    is_float_item,
    leaves,
    name_of,
    substitute,
    tensors_in,
)
from ..tape import CALL_ID, entry_of, is_bare_symbol, tape_of
from .int_tensors import may_be_written
from .sym_nodes import ensure_entry, record_call, record_item

DECIDES_SIZE = "it decides a size, an index or a flag"
RETURNED = "float8_scalar_returned"  # a key of `meta`: a box that Dynamo opens with `.item()`


def example_value(
    node: Node, args: Any, kwargs: Kwargs, run: Callable[[Any, Any], Any], int_inputs: bool
) -> object:
    """Return the traced value of `node`. `run(args, kwargs)` is Dynamo's way to get it.

    `int_inputs` says whether to keep floats that follow from integer arguments symbolic too.
    """
    if is_float_item(node):
        fakes.forget_stale_item(args[0])
        if isinstance(scalar := run(args, kwargs), torch.SymFloat):
            record_item(scalar, args[0])
        return scalar
    if name_of(node)[0] == "math":
        args = tuple(
            _as_float(node, arg, value) for arg, value in zip(node.args, args, strict=True)
        )
    if node.target is torch.scalar_tensor and dynamo.is_finishing_graph():
        node.meta[RETURNED] = True
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, SYMBOLIC)]
    if not operands or not (int_inputs or any(map(entry_of, operands))):
        return run(args, kwargs)
    if name := python_name(*name_of(node)):
        scalar = record_call(name, node.target, args, kwargs, lambda: run(args, kwargs))
        if scalar is not None:
            return scalar
    if not any(map(is_dynamic, operands)):
        return run(args, kwargs)
    if node.target is torch.ops.higher_order.cond:
        return run(_without_float_operands(*args), kwargs)
    if isinstance(node.target, private.HigherOrderOperator):
        return run(args, kwargs)
    return _tensor_call(node, args, kwargs, run)


def _as_float(node: Node, arg: object, value: object) -> object:
    """Spell out the `.item()` that `math` takes of a NumPy float, which is a tensor to Dynamo."""
    if not isinstance(arg, Node) or not isinstance(value, torch.Tensor):
        return value
    is_fresh = arg.op == "placeholder" and not may_be_written(arg)
    scalar = dynamo.input_item(arg) if is_fresh else None
    if not isinstance(scalar, torch.SymFloat):
        return value
    with node.graph.inserting_before(node):
        item = node.graph.call_method("item", (arg,))
    item.meta["example_value"] = scalar
    substitute(node, arg, item)
    record_item(scalar, value)
    return scalar


def is_float_of_int_input(scalar: object) -> bool:
    """Whether a float stands between an integer argument, such as a step, and this scalar."""
    return entry_of(scalar) is not None and not is_bare_symbol(scalar) and from_int_input(scalar)


def is_dynamic(scalar: object) -> bool:
    """Whether the pass, and not torch, looks after a scalar that may change between calls."""
    return is_bare_symbol(scalar) or is_float_of_int_input(scalar)


def _tensor_call(
    node: Node, args: Args, kwargs: Kwargs, run: Callable[[object, object], object]
) -> object:
    """Trace a call with plain scalars, which torch's C++ cannot guard on.

    Dynamo runs it only to learn the result's shape and dtype. The back end later makes each float
    a tensor, or specialises it to the value that it had here.
    """
    operands = list(filter(is_dynamic, leaves((args, kwargs))))
    tape, op = tape_of(operands[0].node.shape_env), name_of(node)[1]
    tensors, match = tensors_in((args, kwargs)), rules.match(node, args, kwargs)
    fixed = operands if match is None else leaves(match.fixed)
    constants = {id(each) for each in fixed} & set(map(id, operands))
    node.meta[AUTOCAST] = autocast_state()
    promotes = not tensors or not all(t.is_floating_point() for t in tensors)
    guessed = [x for x in operands if id(x) in constants and isinstance(x, torch.SymFloat)]
    from_data = any(hint_of(each) is None for each in guessed)
    shapes = is_shape_op(node) or (from_data and decides_shape(node))

    def plain(scalar: Any) -> Any:
        if (entry := entry_of(scalar)) is None or not is_dynamic(scalar):
            return scalar
        is_float = isinstance(scalar, torch.SymFloat)
        if (
            entry.int_or_float
            and promotes
            and entry.value is not None
            and RETURNED not in node.meta
        ):
            tape.guard_type(entry)
            if not isinstance(entry.value, float):
                return tape.specialise(entry)
        if id(scalar) in constants and (shapes or not is_float):
            return tape.specialise(entry) if entry.bare and entry.value is not None else scalar
        return example_scalar(scalar) if is_float or entry.value is None else entry.value

    # A fake tensor made from a literal knows its value. It must not learn an example's.
    for tensor in tensors:
        fakes.forget_constant(tensor)
    with tape.blaming(op, DECIDES_SIZE):
        result = run(*_map_scalars(plain, args, kwargs))
    for tensor in tensors_in(result):
        fakes.forget_constant(tensor)
    known = [entry for entry in map(ensure_entry, guessed) if entry.value is not None]
    if result is not None and not tensors_in(result):
        with tape.blaming(op, "its result is no tensor"):
            for scalar in operands:
                private.guard_scalar(scalar)
    elif known and not shapes:
        tape.pending_calls[node.meta.setdefault(CALL_ID, next(tape.call_ids))] = known
    return result


def _map_scalars(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[object, object]:
    def swap(value: Any) -> object:
        if not any(map(entry_of, leaves(value))):
            return value
        return map_aggregate(value, function)

    return tuple(map(swap, args)), {key: swap(value) for key, value in kwargs.items()}


def _without_float_operands(
    predicate: object, on_true: Any, on_false: Any, operands: Any
) -> object:
    """Hide the floats that `cond` captures. It refuses them, and will get tensors in the end."""
    floats = {
        i: example_scalar(value)
        for i, value in enumerate(operands)
        if isinstance(value, torch.SymFloat)
    }

    def closed(branch: Function) -> Function:
        return lambda *args: branch(*(floats.get(i, arg) for i, arg in enumerate(args)))

    others = tuple(0 if i in floats else value for i, value in enumerate(operands))
    return predicate, closed(on_true), closed(on_false), others
