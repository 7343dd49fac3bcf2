"""Symbolic numbers whose arithmetic goes into the ledger, and whose values are Python's."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from . import compat
from .ledger import Ledger, Line, ancestors, ledger_of, line_of
from .nodes import SYMBOLIC, counts, hint_of, leaves, name_of_function
from .spelling import NUMBERS, plain_name, spell

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_NEVER_RAISE = ("add", "sub", "mul", "neg", "pos", "abs", "min", "max", "float", "not", "bool")
_KEEP_TYPE = ("add", "sub", "mul", "floordiv", "mod", "pow", "neg", "pos", "abs", "min", "max")
# What torch may do with a float that it made from integers, so that it can reason about the sizes
# that come of it. The result is checked against Python's where it becomes an integer.
_TORCH_KNOWS = (
    *("add", "sub", "mul", "truediv", "pow", "neg", "pos", "abs", "float", "min", "max", "round"),
    *("int", "math.floor", "math.ceil", "math.trunc", "math.sqrt", "math.log2"),
)
# The methods of a `SymNode`, through which torch's own code computes.
_METHODS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "add", "sub", "mul", "mod")},
    **{name: getattr(operator, name) for name in ("neg", "pos", "abs")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "float_truediv": operator.truediv,
    "int_truediv": operator.truediv,
    "int_floordiv": operator.floordiv,
    "float_pow": operator.pow,
    "sym_sqrt": math.sqrt,
    "sym_not": operator.not_,
    "sym_float": float,
    "sym_min": min,
    "sym_max": max,
}
_MAKE_FLOATS = ("float_truediv", "int_truediv", "float_pow", "sym_sqrt", "sym_float")


def adopt(number: torch.SymFloat, tensor: Any) -> None:
    """Enter a float that was read from a tensor: an input's, or one that the graph computes."""
    if line_of(number) is None:
        number.node.__class__ = _node_class()
        ledger_of(number.node.shape_env).add(number, hint_of(number), changed=True, tensor=tensor)


def any_line(number: Any) -> Line:
    """Return the line of any symbolic number. One of torch's own is entered on first use."""
    if hasattr(number.node, "float8_scalar_line"):
        return number.node.float8_scalar_line
    ledger, key = ledger_of(number.node.shape_env), f"torch's {number.node.expr}"
    if key not in ledger.steps:
        changed = counts(number) and compat.dynamo_config.assume_static_by_default
        ledger.steps[key] = ledger.add(number, hint_of(number), own=False, changed=changed)
    return ledger.steps[key]


def compute(
    name: str, function: Any, args: Any, kwargs: Any, by_torch: Callable[[], Any] | None = None
) -> Any:
    """Return the symbolic result of a call on numbers, or None if it is none of our business.

    `name` is from `plain_name`, and `by_torch()` is the result as torch would have it.
    """
    operands = list(leaves((args, kwargs)))
    symbolic = [each for each in operands if isinstance(each, SYMBOLIC)]
    if not all(each is None or type(each) in (*NUMBERS, *SYMBOLIC) for each in operands):
        return None
    whole = not any(isinstance(each, float | torch.SymFloat) for each in operands)
    makes_float = name in ("truediv", "float") or name.startswith("math.")
    if not symbolic or (whole and not makes_float and not any(map(line_of, symbolic))):
        return None
    ledger, reads = ledger_of(symbolic[0].node.shape_env), tuple(map(any_line, symbolic))
    source = spell(name, args, kwargs, lambda number: any_line(number).name)
    if source in ledger.steps:
        return ledger.steps[source].number
    known = all(line.value is not None for line in reads)
    value = _run(source, {x.name: x.value for x in reads}) if known else _sample(source, reads)
    if type(value) not in NUMBERS:
        return None
    kinds = {isinstance(each, float | torch.SymFloat) for each in operands}
    int_or_float = name in _KEEP_TYPE and (
        any(line.int_or_float for line in reads) or (name in ("min", "max") and len(kinds) > 1)
    )
    kind = float if int_or_float else type(value)
    # Integers are exact in sympy, and torch must see what a program checks of a size from data.
    # A remainder is ours all the same: it can be a size where its dividend exceeds int64.
    if known:
        hidden = any(line.own for line in reads)
    else:
        hidden = name == "mod" and any(line.own for line in ancestors(reads))
    exact = whole and kind is not float and not hidden
    plain = name in _TORCH_KNOWS and not any(line.own for line in reads)
    number = _torchs(by_torch, kind, value if known else None) if exact or plain else None
    # torch merges nodes that sympy takes for equal, as it does `v` and `v + 1e17 - 1e17`.
    rounds = kind is float and name in ("add", "sub", "mul", "truediv")
    own = number is None or (rounds and _is_taken(ledger, number))
    line = ledger.steps[source] = ledger.add(
        _fresh(ledger, kind, value if known else None) if own else number,
        value if known else None,
        source=source,
        reads=reads,
        call=(function, args),
        own=own,
        changed=any(line.changed for line in reads),
        int_or_float=int_or_float,
    )
    if known:
        _require_success(ledger, line, name, args)
    if known and not own and not exact and kind is int:
        ledger.require(line, f"{line.name} == {compat.python_source(number, ledger.origin)}")
    return line.number


def _run(source: str, values: dict[str, Any]) -> Any:
    return eval(source, {"math": math}, values)


def _sample(source: str, reads: tuple[Line, ...]) -> Any:
    """Return a value of the type that a step has, when tensor data decides its operands."""
    for sample in (0.5, 1.5):
        values = {x.name: sample if isinstance(x.number, torch.SymFloat) else 2 for x in reads}
        values |= {x.name: True for x in reads if isinstance(x.number, torch.SymBool)}
        with contextlib.suppress(ArithmeticError, ValueError):
            return _run(source, values)
    return None


def _torchs(by_torch: Callable[[], Any] | None, kind: type, value: Any) -> Any:
    """Return torch's expression for a step, unless it has lost something on the way."""
    if by_torch is None:
        return None
    try:
        number = by_torch()
    except Exception:
        return None  # it needs a value that tensor data decides, as for `int` of a bool
    if not isinstance(number, SYMBOLIC) or number.node.pytype is not kind:
        return None
    symbols = number.node.expr.free_symbols
    if not symbols:
        return None
    if kind is int and value is not None:
        hints = number.node.shape_env.backed_var_to_val
        if _run(compat.python_source(number, lambda s: f"({hints[s]})"), {"torch": torch}) != value:
            return None
    return compat.renewed(number)


def _is_taken(ledger: Ledger, number: Any) -> bool:
    floats = (line.number for line in ledger.lines if isinstance(line.number, torch.SymFloat))
    return any(each.node.expr == number.node.expr for each in floats)


def _fresh(ledger: Ledger, kind: type, value: Any) -> Any:
    hint = None if value is None else kind(value)
    return compat.new_number(_node_class(), ledger.env, kind, hint, f"n{len(ledger.lines)}")


def _require_success(ledger: Ledger, line: Line, name: str, args: Any) -> None:
    """Guard a step that can raise, so that a call in which it does is traced as such."""
    if not line.own and not counts(line.number):
        return  # it follows from sizes alone, as in a graph without the pass
    by_literal = name in ("truediv", "floordiv", "mod") and type(args[1]) in NUMBERS
    may_be_huge = any(x.own and isinstance(x.number, torch.SymInt) for x in line.reads)
    if name == "pow":  # the result may turn complex
        kinds = "int, float" if line.int_or_float else f"{type(line.value).__name__},"
        ledger.require(line, f"isinstance({line.name}, ({kinds}))")
    elif may_be_huge or not (by_literal or name in _NEVER_RAISE or name in _COMPARISONS):
        ledger.require(line, "")


@functools.cache
def _node_class() -> type:
    """Return the `SymNode` of our numbers, for the arithmetic and guards of torch's own code."""
    base = compat.SymNode

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        line = getattr(self, "float8_scalar_line", None)
        ledger = ledger_of(self.shape_env)
        if line is not None and line.value is not None:
            return ledger.pin(line)
        try:
            return base.evaluate(self, *args, **kwargs)
        except compat.DataDependent as error:
            if ledger.asker is not None:
                raise
            # Dynamo breaks the graph at `if v > 0`, but would fail at `if v`.
            raise compat.UserError(compat.anti_pattern, str(error)) from error

    def wrap(method: str) -> Callable[..., Any]:
        def literal(self: Any, value: Any) -> Any:
            node = getattr(base, method)(self, value)
            node.__class__ = type(self)
            return node

        return literal

    def arithmetic(method: str, function: Callable[..., Any]) -> Callable[..., Any]:
        name = plain_name(*name_of_function(function))
        assert name is not None

        def step(*nodes: Any) -> Any:
            # Dynamo checks that each number equals itself. The program's own test never gets here.
            trivial = method in ("eq", "ne") and nodes[0] is nodes[1]
            # A size from data gets torch's expression, as it will when the graph is traced again.
            whole = method not in _MAKE_FLOATS and all(node.pytype is not float for node in nodes)
            from_data = whole and any(node.hint is None for node in nodes)
            if not trivial and not from_data and compat.proxy_mode() is None:
                with nodes[0].shape_env.ignore_fresh_unbacked_symbols():
                    number = compute(name, function, tuple(map(compat.number_of, nodes)), {})
                if number is not None:
                    return number.node
            node = getattr(base, method)(*nodes)
            if from_data and type(node) is base:
                node.__class__ = type(nodes[0])  # so that a branch on it breaks the graph
            return node

        return step

    members = {method: arithmetic(method, function) for method, function in _METHODS.items()}
    members |= {method: wrap(method) for method in ("wrap_int", "wrap_float")}
    return type("PythonNode", (base,), {**members, "evaluate": evaluate})
