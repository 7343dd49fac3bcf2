"""Write a call on scalars as the Python source that the program had."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .compat.kinds import Kwargs

SCALAR_TYPES = (bool, int, float)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
    "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_PREFIX = {"neg": "-", "pos": "+", "invert": "~", "not": "not "}
_BUILTINS = ("abs", "bool", "float", "int", "max", "min", "round", "sum")
_METHODS = ("is_integer", "conjugate", "bit_length")


def python_name(namespace: str, name: str) -> str | None:
    """Return Python's name for a function of scalars: `add` for `iadd`, `math.cos` for torch's."""
    if namespace == "math":
        return f"math.{name}"
    if namespace == "torch" and "sym_" not in name:
        return None
    if namespace not in ("operator", "builtins", "torch", "Tensor"):  # any method is a "Tensor"'s
        return None
    name = name.strip("_").removeprefix("sym_")
    if name not in _INFIX and name.removeprefix("i") in _INFIX:
        name = name.removeprefix("i")
    if name in _INFIX or name in _PREFIX or name in _BUILTINS or name in _METHODS:
        return name
    return f"math.{name}" if hasattr(math, name) else None


def call_source(
    name: str, args: Sequence[object], kwargs: Kwargs, variable: Callable[[Any], str]
) -> str:
    """Return the source of a call. `variable` names each operand that is no literal."""

    def source(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(source, value))}]"
        return literal(value) if value is None or type(value) in SCALAR_TYPES else variable(value)

    parts = [*map(source, args), *(f"{key}={source(value)}" for key, value in kwargs.items())]
    if name in _INFIX and len(parts) == 2:
        return f" {_INFIX[name]} ".join(parts)
    if name in _PREFIX:
        return _PREFIX[name] + parts[0]
    if name in _METHODS:
        return f"{parts[0]}.{name}()"
    return f"{name}({', '.join(parts)})"


def literal(value: object) -> str:
    if not isinstance(value, int | float):
        return repr(value)
    is_float = isinstance(value, float)
    text = f"math.{abs(value)}" if is_float and not math.isfinite(value) else repr(value)
    negative = math.copysign(1, value) < 0 if is_float else value < 0
    return f"(-{text.removeprefix('-')})" if negative else text


def equality_guard(name: str, value: object) -> str:
    """Return a condition that only `value` meets. `==` confuses the zeros and misses NaN."""
    if isinstance(value, bool):
        return name if value else f"not {name}"
    if isinstance(value, float) and (value == 0 or math.isnan(value)):
        return f"repr({name}) == '{value!r}'"
    return f"{name} == {literal(value)}"
