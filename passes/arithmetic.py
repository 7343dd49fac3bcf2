"""Python's arithmetic on floats, as arithmetic on 0-dim float64 tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .nodes import name_of


def _whole(rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    # Python returns an int, which has no negative zero.
    return lambda a: rounding(a) + 0.0


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "truediv": torch.div,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "pow": torch.pow,
    "neg": torch.neg,
    "pos": torch.clone,
    "float": torch.clone,
    "abs": torch.abs,
    "fabs": torch.abs,
    "floor": _whole(torch.floor),
    "ceil": _whole(torch.ceil),
    "trunc": _whole(torch.trunc),
    "int": _whole(torch.trunc),
    "round": _whole(torch.round),
    # Python keeps the first operand unless the second beats it, also for NaN and signed zeros.
    "max": lambda a, b: torch.where(b > a, b, a),
    "min": lambda a, b: torch.where(b < a, b, a),
    **{
        name: getattr(torch, name)
        for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "asin", "acos", "atan")
    },
    **{name: getattr(torch, name) for name in ("sinh", "cosh", "tanh")},
}

# Where Python raises and a tensor would quietly give inf or NaN. These become guards.
DOMAINS: dict[str, Callable[..., Any]] = {
    "truediv": lambda a, b: b != 0,
    "floordiv": lambda a, b: b != 0,
    "mod": lambda a, b: b != 0,
    "pow": lambda a, b: b >= 0 or a != 0,
    "sqrt": lambda a: a >= 0,
    "log": lambda a: a > 0,
    "log2": lambda a: a > 0,
    "asin": lambda a: -1 <= a <= 1,
    "acos": lambda a: -1 <= a <= 1,
}

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "max", "min")


def operation_of(node: Node) -> str | None:
    """Return the key in `OPERATIONS` for a node that computes a number from numbers."""
    namespace, name = name_of(node)
    if name.startswith("__"):
        namespace = "operator"  # a method of the number, such as `__round__`
    name = name.strip("_").removeprefix("sym_")
    if namespace == "operator" and name.removeprefix("i") in _BINARY:
        name = name.removeprefix("i")
    arity = 2 if name in _BINARY else 1
    known = namespace in ("operator", "math", "builtins", "torch") and name in OPERATIONS
    return name if known and len(node.args) == arity and not node.kwargs else None
