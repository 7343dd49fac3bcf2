"""Python's arithmetic on floats, as arithmetic on 0-dim float64 tensors.

It serves the floats that only the graph has, such as the `.item()` of a loss.
"""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from ..codegen import COMPARISONS, python_name
from ..compat import dispatcher
from ..nodes import name_of, value_of


def _whole(rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    # Python returns an int, which has no negative zero.
    return lambda a: torch.where((whole := rounding(a)) == 0, 0.0, whole)


def _test(test: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: test(*operands).to(torch.float64)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """Return `a % b`. It starts from `fmod`, which is exact, where a compiler would divide."""
    rest = torch.fmod(a, b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Return `a // b`, which is 9 for `1 // 0.1` although the quotient rounds to 10."""
    rest = torch.fmod(a, b)
    quotient = (a - rest) / b
    quotient = torch.where((rest != 0) & ((rest < 0) != (b < 0)), quotient - 1, quotient)
    whole = torch.floor(quotient)
    whole = torch.where(quotient - whole > 0.5, whole + 1, whole)
    rounded = a / b
    whole = torch.where(quotient == 0, whole.copysign(rounded), whole)
    return torch.where((b == 0) | (rounded.isinf() & a.isfinite()), rounded, whole)


def _modulo(a: Tensor, b: Tensor) -> Tensor:
    return remainder(a, b).copysign(b)  # Python gives a zero the divisor's sign too


# These give Python's result to the last bit.
EXACT: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "truediv": torch.div,
    "neg": torch.neg,
    "pos": torch.clone,
    "float": torch.clone,
    "abs": torch.abs,
    "fabs": torch.abs,
    # Python keeps the first operand unless the second beats it, also for NaN and signed zeros.
    "max": lambda a, b: torch.where(b > a, b, a),
    "min": lambda a, b: torch.where(b < a, b, a),
}
# These may differ in the last bit.
APPROXIMATE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in (
        *("pow", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "erf"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    )
}
# These are exact, but would turn an error in the last bit of an operand into a large one.
DISCONTINUOUS: dict[str, Callable[..., Tensor]] = {
    "floordiv": floor_divide,
    "mod": _modulo,
    "int": _whole(torch.trunc),
    **{name: _whole(getattr(torch, name)) for name in ("floor", "ceil", "trunc", "round")},
    **{name: _test(getattr(operator, name)) for name in COMPARISONS},
    **{name: _test(getattr(torch, name)) for name in ("isnan", "isinf", "isfinite")},
}
OPERATIONS = EXACT | APPROXIMATE | DISCONTINUOUS

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "max", "min", *COMPARISONS)


def compute(name: str, *operands: Tensor) -> Tensor:
    """Return the result of one of `OPERATIONS`. The graph raises where Python would."""
    result = OPERATIONS[name](*operands)
    if name in ("truediv", "floordiv", "mod"):
        dispatcher.check(operands[1] != 0, _message("is a divisor of zero"))
    elif name in ("int", "floor", "ceil", "trunc", "round"):
        dispatcher.check(operands[0].isfinite(), _message("is rounded, but is not finite"))
    elif name in APPROXIMATE:
        a, b = operands[0], operands[-1]
        overflows = result.isinf() & a.isfinite() & b.isfinite()
        undefined = result.isnan() & ~a.isnan() & ~b.isnan()
        dispatcher.check(~(overflows | undefined), _message(f"has no finite real {name}"))
    return result


def _message(fault: str) -> str:
    return f"a float that comes from .item() {fault}; for inf or NaN, compute with the tensor"


def operation_of(node: Node) -> str | None:
    """Return the key in `OPERATIONS` for a node that computes a scalar from scalars."""
    name = (python_name(*name_of(node)) or "").removeprefix("math.")
    if name not in OPERATIONS or len(node.args) != 1 + (name in _BINARY) or node.kwargs:
        return None
    # A float64 holds an integer that came from a float, but not all the digits of a sum of two.
    loses_digits = name in _BINARY and isinstance(value_of(node), torch.SymInt)
    return None if loses_digits else name
