"""SymNodes, their sympy expressions, and the ShapeEnv."""

import math
from collections.abc import Callable
from typing import Any

import torch

from . import private
from .kinds import Number, ShapeEnv, Symbol, Symbolic


def is_float_symbol(symbol: Symbol) -> bool:
    return symbol.name.startswith(("zf", "zuf"))


def is_int_input(symbol: Symbol, env: ShapeEnv) -> bool:
    """Whether `symbol` is an integer that the program was given, and not the size of a tensor."""
    sources = env.var_to_sources.get(symbol)
    kinds = private.TensorPropertySource, private.ConstantSource  # the second is the tape's
    is_size = not sources or any(isinstance(each, kinds) for each in sources)
    return not is_size and not is_float_symbol(symbol)


def python_source(scalar: Any, read: Callable[[Symbol], str], original: bool = False) -> str:
    """Return torch's expression for a scalar as Python. `read` gives the source of a symbol."""

    class Printer(private.PythonPrinter):  # type: ignore[name-defined]
        def _print_Symbol(self, symbol: Symbol) -> str:
            return read(symbol)

        def _print_Float(self, literal: float) -> str:
            return repr(float(literal))  # sympy prints 15 digits, and a float64 needs 17

    return Printer().doprint(scalar.node._expr if original else scalar.node.expr)


def new_symbol(
    node_class: type, env: ShapeEnv, kind: type, hint: Number | None, name: str
) -> Symbolic:
    """Return a scalar that is a bare symbol to torch. With no `hint`, tensor data decides it."""
    import sympy

    if hint is None:
        make = env.create_unbacked_symfloat if kind is float else env.create_unbacked_symint
        symbol = make().node.expr
    else:
        value = int(hint) if kind is not float else hint if math.isfinite(hint) else 1.0
        source = private.ConstantSource(f"float8_scalar_{name}")
        symbol = env.create_unspecified_symbol(value, source, private.DimDynamic.DYNAMIC)
    node = node_class(sympy.Eq(symbol, 1) if kind is bool else symbol, env, kind, hint)
    return private.wrap_node(node)


def with_new_node(scalar: Symbolic) -> Symbolic:
    """Return an equal scalar with a node of its own."""
    node = scalar.node
    return type(scalar)(private.SymNode(node._expr, node.shape_env, node.pytype, node.hint))


def set_hint(scalar: Symbolic, value: float) -> None:
    scalar.node._hint = value


def size_hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 0


def symbols_of(scalar: Symbolic) -> set[Symbol]:
    """Return the symbols of a symbolic scalar, also those that a guard has since fixed."""
    return scalar.node._expr.free_symbols
