"""Stop Dynamo from specialising a float before the back end has seen it.

Two Dynamo functions are wrapped when the pass is first used. Each wrapper acts only while
Dynamo traces for this back end. They only keep floats symbolic: the back end still guards
every float that it cannot turn into a tensor.
"""

import functools
import inspect
import math
import operator
import re
import threading
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from . import compat, rules
from .arithmetic import operation_of
from .nodes import SYMBOLIC, hint_of, leaves

# sympy would rewrite `(s + 1e17) - 1e17` to `s`, and Dynamo then merges the two nodes. It has no
# symbolic exp or log at all.
_EXACT: dict[str, tuple[Callable[..., float], str]] = {
    "add": (operator.add, "({} + {})"),
    "mul": (operator.mul, "({} * {})"),
    "exp": (math.exp, "math.exp{}"),
    "log": (math.log, "math.log{}"),
}
_lock = threading.Lock()


class Traced:
    """Base class of the back ends that the hooks act for."""

    every_float_changes = False

    def enabled(self) -> bool:
        raise NotImplementedError


def install() -> None:
    with _lock:
        _install()


@functools.cache
def _install() -> None:
    run_node, wrap_symfloat = compat.run_node, compat.wrap_symfloat

    @functools.wraps(run_node)
    def run_node_hook(tracer: Any, node: Node, args: Any, kwargs: Any, nnmodule: Any) -> Any:
        if _backend(tracer) and any(map(_depends_on_float, leaves((args, kwargs)))):
            if (number := _symbolic_result(node, args)) is not None:
                return number
            if node.target is torch.ops.higher_order.cond:
                args = _without_float_operands(*args)
            args, kwargs = _with_plain_floats(node, args, kwargs)
        return run_node(tracer, node, args, kwargs, nnmodule)

    @functools.wraps(wrap_symfloat)
    def wrap_symfloat_hook(self: Any, value: float) -> Any:
        backend = _backend(self.tx.output)
        if backend is None:
            return wrap_symfloat(self, value)
        at_once = backend.every_float_changes or _is_argument(self.name, self.tx.output.root_tx)
        settings = compat.dynamo_config
        # `dynamic=False` turns automatic_dynamic_shapes off, and asks for constants.
        static = settings.assume_static_by_default and not (
            at_once and settings.automatic_dynamic_shapes
        )
        # A float first read inside a subgraph would be out of reach for the rest of the program.
        with (
            compat.tracing_root_graph(self.tx.output),
            compat.patch_dynamo_config(assume_static_by_default=static),
        ):
            return wrap_symfloat(self, value)

    compat.dynamo_utils.run_node = run_node_hook
    compat.VariableBuilder.wrap_symfloat = wrap_symfloat_hook


def _backend(output_graph: Any) -> Traced | None:
    backend = compat.backend_of(output_graph)
    return backend if isinstance(backend, Traced) and backend.enabled() else None


def _is_argument(source: str, frame: Any) -> bool:
    """Whether Dynamo's `source` names an argument of the frame, and not something inside one."""
    named, varargs, varkw = inspect.getargs(frame.f_code)
    found = re.fullmatch(r"L\['(\w+)'\](\[[^\]]+\])?", source)
    return found is not None and found[1] in ((varargs, varkw) if found[2] else named)


def _depends_on_float(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and any(
        map(compat.is_float_symbol, compat.symbols_of(value))
    )


@functools.cache
def _sympy_function(name: str) -> Any:
    return compat.sympy_function(name, *_EXACT[name])


def _symbolic_result(node: Node, args: Any) -> torch.SymFloat | None:
    """Return the result of float arithmetic that torch would simplify, guard on or refuse."""
    name = operation_of(node)
    if name is None or not all(
        type(arg) in (int, float, torch.SymInt, torch.SymFloat) for arg in args
    ):
        return None
    if name == "pow":
        return _power(*args)
    if name == "sub":
        name, args = "add", (args[0], -args[1])
    is_float = name in ("exp", "log") or any(isinstance(a, float | torch.SymFloat) for a in args)
    if name not in _EXACT or not is_float:
        return None
    numbers = [torch.sym_float(arg) for arg in args]
    hints = [hint_of(number) for number in numbers]
    hint = None if None in hints else _EXACT[name][0](*hints)
    terms = [n.node.expr if isinstance(n, torch.SymFloat) else sympy.Float(n) for n in numbers]
    env = next(n.node.shape_env for n in numbers if isinstance(n, torch.SymFloat))
    return torch.SymFloat(compat.SymNode(_sympy_function(name)(*terms), env, float, hint))


def _power(base: Any, exponent: Any) -> torch.SymFloat | None:
    # torch insists on a base that is not negative, lest the result be complex. A whole exponent
    # needs no such check, and a check on tensor data would keep its `.item()` in the graph.
    if not isinstance(base, torch.SymFloat):
        return None
    whole = isinstance(exponent, int | torch.SymInt) or (
        isinstance(exponent, float) and exponent.is_integer()
    )
    return base.__float_pow__(exponent) if whole or hint_of(base) is None else None


def _with_plain_floats(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Swap the floats that a rule covers for plain ones, which torch's C++ cannot guard on.

    Dynamo runs the call only to learn the result's shape and dtype, and no float that a rule
    covers affects those.
    """
    match = rules.match(node, args, kwargs)
    if match is None or all(isinstance(arg, (int, float, *SYMBOLIC)) for arg in args):
        return args, kwargs
    fixed = {id(leaf) for leaf in leaves(match.fixed)}

    def plain(value: Any) -> Any:
        if not isinstance(value, torch.SymFloat) or id(value) in fixed:
            return value
        return 0.5 if hint_of(value) is None else float(hint_of(value))

    def swap(value: Any) -> Any:
        has_float = any(isinstance(leaf, torch.SymFloat) for leaf in leaves(value))
        return map_aggregate(value, plain) if has_float else value

    return tuple(map(swap, args)), {key: swap(value) for key, value in kwargs.items()}


def _without_float_operands(predicate: Any, on_true: Any, on_false: Any, operands: Any) -> Any:
    """Hide the floats that `cond` captures. It refuses them, and will get tensors in the end."""
    floats = {i: value for i, value in enumerate(operands) if isinstance(value, torch.SymFloat)}

    def closed(branch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: branch(*(floats.get(i, arg) for i, arg in enumerate(args)))

    others = tuple(0 if i in floats else value for i, value in enumerate(operands))
    return predicate, closed(on_true), closed(on_false), others
