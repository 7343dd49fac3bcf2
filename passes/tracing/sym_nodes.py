"""Symbolic scalars whose arithmetic goes on the tape, and whose values are Python's."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..codegen import COMPARISONS, SCALAR_TYPES, call_source, python_name
from ..compat import private, symbolic
from ..compat.kinds import Args, Function, Kwargs, Number, Symbolic, SymNode
from ..nodes import SYMBOLIC, from_int_input, hint_of, leaves, name_of_function
from ..tape import Entry, Tape, ancestors, entry_of, tape_of

_NEVER_RAISE = ("add", "sub", "mul", "neg", "pos", "abs", "min", "max", "float", "not", "bool")
_KEEP_TYPE = ("add", "sub", "mul", "floordiv", "mod", "pow", "neg", "pos", "abs", "min", "max")
# What torch may do with a float that it made from integers, so that it can reason about the sizes
# that come of it. The result is checked against Python's where it becomes an integer.
_TORCH_KNOWS = (
    *("add", "sub", "mul", "truediv", "pow", "neg", "pos", "abs", "float", "min", "max", "round"),
    *("int", "math.floor", "math.ceil", "math.trunc", "math.sqrt", "math.log2"),
)
# The methods of a `SymNode`, through which torch's own code computes.
_METHODS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in (*COMPARISONS, "add", "sub", "mul", "mod")},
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


def record_item(scalar: torch.SymFloat, tensor: torch.Tensor) -> None:
    """Enter a float that was read from a tensor: an input's, or one that the graph computes."""
    if entry_of(scalar) is None:
        scalar.node.__class__ = _node_class()
        tape_of(scalar.node.shape_env).add(scalar, hint_of(scalar), changed=True, tensor=tensor)


def ensure_entry(scalar: Symbolic) -> Entry:
    """Return the entry of any symbolic scalar. One of torch's own is entered on first use."""
    if hasattr(scalar.node, "float8_scalar_entry"):
        return scalar.node.float8_scalar_entry
    tape, key = tape_of(scalar.node.shape_env), f"torch's {scalar.node.expr}"
    if key not in tape.steps:
        changed = from_int_input(scalar) and private.config.assume_static_by_default
        tape.steps[key] = tape.add(scalar, hint_of(scalar), bare=False, changed=changed)
    return tape.steps[key]


def record_call(
    name: str,
    function: Any,
    args: Args,
    kwargs: Kwargs,
    by_torch: Callable[[], object] | None = None,
) -> Any:
    """Return the symbolic result of a call on scalars, or None if it is none of our business.

    `name` is from `python_name`, and `by_torch()` is the result as torch would have it.
    """
    values = list(leaves((args, kwargs)))
    inputs = [each for each in values if isinstance(each, SYMBOLIC)]
    if not all(each is None or type(each) in (*SCALAR_TYPES, *SYMBOLIC) for each in values):
        return None
    whole = not any(isinstance(each, float | torch.SymFloat) for each in values)
    makes_float = name in ("truediv", "float") or name.startswith("math.")
    if not inputs or (whole and not makes_float and not any(map(entry_of, inputs))):
        return None
    tape, operands = tape_of(inputs[0].node.shape_env), tuple(map(ensure_entry, inputs))
    source = call_source(name, args, kwargs, lambda scalar: ensure_entry(scalar).name)
    if source in tape.steps:
        return tape.steps[source].scalar
    known = all(entry.value is not None for entry in operands)
    hints = {x.name: x.value for x in operands}
    value = _run(source, hints) if known else _sample(source, operands)
    if type(value) not in SCALAR_TYPES:
        return None
    kinds = {isinstance(each, float | torch.SymFloat) for each in values}
    int_or_float = name in _KEEP_TYPE and (
        any(entry.int_or_float for entry in operands) or (name in ("min", "max") and len(kinds) > 1)
    )
    kind = float if int_or_float else type(value)
    # Integers are exact in sympy, and torch must see what a program checks of a size from data.
    # A remainder is ours all the same: it can be a size where its dividend exceeds int64.
    if known:
        hidden = any(entry.bare for entry in operands)
    else:
        hidden = name == "mod" and any(entry.bare for entry in ancestors(operands))
    exact = whole and kind is not float and not hidden
    plain = name in _TORCH_KNOWS and not any(entry.bare for entry in operands)
    scalar = _sympy_result(by_torch, kind, value if known else None) if exact or plain else None
    # torch merges nodes that sympy takes for equal, as it does `v` and `v + 1e17 - 1e17`.
    rounds = kind is float and name in ("add", "sub", "mul", "truediv")
    bare = scalar is None or (rounds and _is_taken(tape, scalar))
    if bare:
        hint = kind(value) if known else None
        scalar = symbolic.new_symbol(_node_class(), tape.env, kind, hint, f"n{len(tape.entries)}")
    entry = tape.steps[source] = tape.add(
        scalar,
        value if known else None,
        source=source,
        operands=operands,
        call=(function, args),
        bare=bare,
        changed=any(entry.changed for entry in operands),
        int_or_float=int_or_float,
    )
    if known:
        _guard_against_raising(tape, entry, name, args)
    if known and not bare and not exact and kind is int:
        tape.add_guard(entry, f"{entry.name} == {symbolic.python_source(scalar, tape.origin)}")
    return entry.scalar


def _run(source: str, values: dict[str, Any]) -> Any:
    return eval(source, {"math": math}, values)


def _sample(source: str, operands: tuple[Entry, ...]) -> Any:
    """Return a value of the type that a step has, when tensor data decides its operands."""
    for sample in (0.5, 1.5):
        values = {x.name: sample if isinstance(x.scalar, torch.SymFloat) else 2 for x in operands}
        values |= {x.name: True for x in operands if isinstance(x.scalar, torch.SymBool)}
        with contextlib.suppress(ArithmeticError, ValueError):
            return _run(source, values)
    return None


def _sympy_result(
    by_torch: Callable[[], object] | None, kind: type, value: object
) -> Symbolic | None:
    """Return torch's expression for a step, unless it has lost something on the way."""
    if by_torch is None:
        return None
    try:
        scalar = by_torch()
    except Exception:
        return None  # it needs a value that tensor data decides, as for `int` of a bool
    if not isinstance(scalar, SYMBOLIC) or scalar.node.pytype is not kind:
        return None
    if not scalar.node.expr.free_symbols:
        return None
    if kind is int and value is not None:
        hints = scalar.node.shape_env.backed_var_to_val
        source = symbolic.python_source(scalar, lambda s: f"({hints[s]})")
        if _run(source, {"torch": torch}) != value:
            return None
    return symbolic.with_new_node(scalar)


def _is_taken(tape: Tape, scalar: Symbolic) -> bool:
    floats = (entry.scalar for entry in tape.entries if isinstance(entry.scalar, torch.SymFloat))
    return any(each.node.expr == scalar.node.expr for each in floats)


def _guard_against_raising(tape: Tape, entry: Entry, name: str, args: Args) -> None:
    """Guard a step that can raise, so that a call in which it does is traced as such."""
    if not entry.bare and not from_int_input(entry.scalar):
        return  # it follows from sizes alone, as in a graph without the pass
    by_literal = name in ("truediv", "floordiv", "mod") and type(args[1]) in SCALAR_TYPES
    may_be_huge = any(x.bare and isinstance(x.scalar, torch.SymInt) for x in entry.operands)
    if name == "pow":  # the result may turn complex
        kinds = "int, float" if entry.int_or_float else f"{type(entry.value).__name__},"
        tape.add_guard(entry, f"isinstance({entry.name}, ({kinds}))")
    elif may_be_huge or not (by_literal or name in _NEVER_RAISE or name in COMPARISONS):
        tape.add_guard(entry, "")


@functools.cache
def _node_class() -> type:
    """Return the `SymNode` of our scalars, for the arithmetic and guards of torch's own code."""
    base = private.SymNode

    def evaluate(self: Any, *args: object, **kwargs: object) -> Number:
        entry = getattr(self, "float8_scalar_entry", None)
        tape = tape_of(self.shape_env)
        if entry is not None and entry.value is not None:
            return tape.specialise(entry)
        try:
            return base.evaluate(self, *args, **kwargs)
        except private.GuardOnDataDependentSymNode as error:
            if tape.blamed is not None:
                raise
            # Dynamo breaks the graph at `if v > 0`, but would fail at `if v`.
            raise private.UserError(private.UserErrorType.ANTI_PATTERN, str(error)) from error

    def wrap(method: str) -> Callable[..., Any]:
        def literal(self: SymNode, value: object) -> SymNode:
            node = getattr(base, method)(self, value)
            node.__class__ = type(self)
            return node

        return literal

    def arithmetic(method: str, function: Function) -> Function:
        name = python_name(*name_of_function(function))
        assert name is not None

        def step(*nodes: Any) -> SymNode:
            # Dynamo checks that each scalar equals itself. The program's own test never gets here.
            trivial = method in ("eq", "ne") and nodes[0] is nodes[1]
            # A size from data gets torch's expression, as it will when the graph is traced again.
            whole = method not in _MAKE_FLOATS and all(node.pytype is not float for node in nodes)
            from_data = whole and any(node.hint is None for node in nodes)
            if not trivial and not from_data and private.get_proxy_mode() is None:
                with nodes[0].shape_env.ignore_fresh_unbacked_symbols():
                    scalar = record_call(name, function, tuple(map(private.wrap_node, nodes)), {})
                if scalar is not None:
                    return scalar.node
            node = getattr(base, method)(*nodes)
            if from_data and type(node) is base:
                node.__class__ = type(nodes[0])  # so that a branch on it breaks the graph
            return node

        return step

    members = {method: arithmetic(method, function) for method, function in _METHODS.items()}
    members |= {method: wrap(method) for method in ("wrap_int", "wrap_float")}
    return type("PythonNode", (base,), {**members, "evaluate": evaluate})
