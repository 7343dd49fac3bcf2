"""Tell 0.0 from -0.0 where a float becomes a constant. torch's guards compare with `==`."""

from collections.abc import Iterable
from typing import Any

import sympy

from . import compat
from .nodes import hint_of


def constant_of(number: Any) -> Any:
    """Return the value of a number, under a guard. sympy alone would drop a zero's sign."""
    hint, guarded = hint_of(number), compat.guard_scalar(number)
    return hint if isinstance(hint, float) and hint == guarded else guarded


def guard_sign(source: Any) -> None:
    """Hold the float that Dynamo reads from `source` to its exact value."""
    if not compat.is_constant_source(source):
        digits = compat.CallSource(compat.AttrSource(source, "hex"))
        compat.install_guard(digits.make_guard(compat.match_constant))


def guard_specialised_zeros(constants: Iterable[Any]) -> None:
    """Cover each zero that an equality holds, and the inputs of each zero among `constants`."""
    env = compat.shape_env()
    if env is None:  # the back end was called by hand, so there is nothing to guard
        return
    held = (g.expr.free_symbols for g in env.guards if isinstance(g.expr, sympy.Eq))
    symbols = {s for s in set().union(*held) if float(env.backed_var_to_val.get(s, 1)) == 0}
    for number in constants:
        if isinstance(hint_of(number), float) and hint_of(number) == 0:
            symbols |= compat.symbols_of(number)
    for symbol in filter(compat.is_float_symbol, symbols):
        for source in env.var_to_sources.get(symbol, ()):
            guard_sign(source)
