"""Give Dynamo the result of a call on symbolic floats, without a guard on their values."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from . import compat, rules
from .arithmetic import operation_of
from .nodes import SYMBOLIC, counts, hint_of, leaves, name_of, tensors_in
from .zeros import constant_of

# sympy would rewrite `(s + 1e17) - 1e17` to `s`, and Dynamo then merges the two nodes. It has no
# symbolic exp or log at all.
_EXACT: dict[str, tuple[Callable[..., float], str]] = {
    "add": (operator.add, "({} + {})"),
    "mul": (operator.mul, "({} * {})"),
    "exp": (math.exp, "math.exp{}"),
    "log": (math.log, "math.log{}"),
}
# torch walks an expression as a tree, so an unrolled `s = s - s * d` doubles its work each time.
_LARGEST_EXACT = 64


def evaluate(
    node: Node, args: Any, kwargs: Any, run: Callable[[Any, Any], Any], counters: bool
) -> Any:
    """Return the traced value of `node`. `run(args, kwargs)` is Dynamo's way to get it.

    `counters` says whether to keep floats that follow from integer arguments symbolic too.
    """
    depends = any(map(_depends_on_float, leaves((args, kwargs))))
    if not depends and not (counters and _counts(node, args, kwargs)):
        return run(args, kwargs)
    if (number := _symbolic_result(node, args)) is not None:
        return number
    if node.target in (math.copysign, math.atan2):
        return run(tuple(map(constant_of, args)), kwargs)
    if node.target is torch.ops.higher_order.cond:
        return run(_without_float_operands(*args), kwargs)
    # A fake tensor made from a literal knows its value. It must not learn a stand-in's, or the
    # NaN that torch computes with in place of a symbol.
    for tensor in tensors_in((args, kwargs)):
        compat.forget_constant(tensor)
    result = run(*(_with_plain_floats(node, args, kwargs) or (args, kwargs)))
    for tensor in tensors_in(result):
        compat.forget_constant(tensor)
    return result


def _depends_on_float(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and (
        any(map(compat.is_float_symbol, compat.symbols_of(value)))
        or compat.has_exact_function(value)
    )


def _counts(node: Node, args: Any, kwargs: Any) -> bool:
    """Whether torch might specialise an integer argument here, and the pass need not. Its other
    arithmetic stays torch's, which can reason about the sizes that come of it."""
    numbers = list(filter(counts, leaves((args, kwargs))))
    if node.target in (math.exp, math.log):
        return bool(numbers)
    floats = any(isinstance(number, torch.SymFloat) for number in numbers)
    return floats and _arithmetic(node, args) is None and bool(rules.match(node, args, kwargs))


@functools.cache
def _sympy_function(name: str) -> Any:
    return compat.sympy_function(name, *_EXACT[name])


def _arithmetic(node: Node, args: Any) -> str | None:
    numbers = all(type(arg) in (int, float, torch.SymInt, torch.SymFloat) for arg in args)
    return operation_of(node) if numbers else None


def _symbolic_result(node: Node, args: Any) -> torch.SymFloat | None:
    """Return the result of float arithmetic that torch would simplify, guard on or refuse."""
    name = _arithmetic(node, args)
    if name is None:
        return None
    if name == "pow":
        return _power(*args)
    if name == "fabs":
        return abs(torch.sym_float(args[0]))
    if name == "sub":
        name, args = "add", (args[0], -args[1])
    is_float = name in ("exp", "log") or any(isinstance(a, float | torch.SymFloat) for a in args)
    if name not in _EXACT or not is_float:
        return None
    numbers = [torch.sym_float(arg) for arg in args]
    hints = [hint_of(number) for number in numbers]
    hint = None if None in hints else _EXACT[name][0](*hints)
    terms = [n.node.expr if isinstance(n, torch.SymFloat) else sympy.Float(n) for n in numbers]
    walk = itertools.chain.from_iterable(map(sympy.preorder_traversal, terms))
    if len(terms) > 1 and any(True for _ in itertools.islice(walk, _LARGEST_EXACT, None)):
        return None
    env = next(n.node.shape_env for n in numbers if isinstance(n, torch.SymFloat))
    return torch.SymFloat(compat.SymNode(_sympy_function(name)(*terms), env, float, hint))


def _power(base: Any, exponent: Any) -> torch.SymFloat | None:
    # torch insists on a base that is not negative, lest the result be complex. A whole exponent
    # needs no such check, and a check on tensor data would keep its `.item()` in the graph.
    if not isinstance(base, torch.SymFloat):
        return base**exponent if isinstance(exponent, torch.SymFloat) and base >= 0 else None
    whole = isinstance(exponent, int | torch.SymInt) or (
        isinstance(exponent, float) and exponent.is_integer()
    )
    if whole or hint_of(base) is None or base >= 0:
        return base.__float_pow__(exponent)
    return None


def _with_plain_floats(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Swap the floats that a rule covers for plain ones, which torch's C++ cannot guard on.

    Dynamo runs the call only to learn the result's shape and dtype, and no float that a rule
    covers affects those.
    """
    match = rules.match(node, args, kwargs)
    if match is None or (name_of(node)[0] == "operator" and not tensors_in(args)):
        return None
    fixed = {id(leaf) for leaf in leaves(match.fixed)}
    return _map_floats(lambda v: v if id(v) in fixed else _probe(v), args, kwargs)


def _probe(number: torch.SymFloat) -> float:
    return 0.5 if hint_of(number) is None else float(hint_of(number))


def _map_floats(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    def swap(value: Any) -> Any:
        if not any(isinstance(leaf, torch.SymFloat) for leaf in leaves(value)):
            return value
        return map_aggregate(value, lambda v: function(v) if isinstance(v, torch.SymFloat) else v)

    return tuple(map(swap, args)), {key: swap(value) for key, value in kwargs.items()}


def _without_float_operands(predicate: Any, on_true: Any, on_false: Any, operands: Any) -> Any:
    """Hide the floats that `cond` captures. It refuses them, and will get tensors in the end."""
    floats = {
        i: _probe(value) for i, value in enumerate(operands) if isinstance(value, torch.SymFloat)
    }

    def closed(branch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: branch(*(floats.get(i, arg) for i, arg in enumerate(args)))

    others = tuple(0 if i in floats else value for i, value in enumerate(operands))
    return predicate, closed(on_true), closed(on_false), others
