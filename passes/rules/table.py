"""The table of rules, and how a node finds its rule."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx import Node

from ..compat.kinds import Args, Kwargs
from ..nodes import name_of, value_of

Function = TypeVar("Function", bound=Callable[..., object])


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    signature: inspect.Signature  # without the leading `op`
    floats: frozenset[str]
    writes: bool
    integers: bool
    nonfinite: bool


@dataclasses.dataclass(frozen=True)
class Match:
    rule: Rule
    bound: inspect.BoundArguments
    in_place: bool
    written: Any  # what the call overwrites, or None

    @property
    def fixed(self) -> list[object]:
        """The arguments that the rule needs as they are."""
        return [v for name, v in self.bound.arguments.items() if name not in self.rule.floats]


RULES: dict[str, Rule] = {}
_SAME_IN_PRIMS = ("add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge", "where", "full")


def rule(
    *names: str, floats: str, writes: bool = False, integers: bool = False, nonfinite: bool = False
) -> Callable[[Function], Function]:
    """Register `function(op, ...)` for the ops called `names`.

    A bare name covers the function, method, operator and ATen op, and their in-place and `out=`
    forms. Where parameters differ, `Tensor.name`, `F.name` or `aten.name` covers one spelling.

    Args:
        floats: The parameters that may be dynamic floats, separated by spaces. These arrive as
            0-dim float64 tensors. Their values must not affect the result's shape or dtype.
        writes: The function handles `op.in_place` itself, and returns its first argument then.
        integers: The function is right for an integer or boolean result too.
        nonfinite: The function, and its gradient, are right for infinite and NaN floats too.
            Calls with these, or with an integer result, otherwise go on to the next route.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
        if unknown := set(floats.split()) - set(signature.parameters):
            raise ValueError(f"{function.__name__} has no parameter {sorted(unknown)}")
        if taken := RULES.keys() & names:
            raise ValueError(f"there is already a rule for {sorted(taken)}")
        entry = Rule(function, signature, frozenset(floats.split()), writes, integers, nonfinite)
        RULES.update(dict.fromkeys(names, entry))
        return function

    return register


def match(node: Node, args: Args, kwargs: Kwargs) -> Match | None:
    """Return the rule for a call with these arguments, bound to them, if there is one."""
    return match_name(*name_of(node), args, kwargs)


def match_name(namespace: str, name: str, args: Args, kwargs: Kwargs) -> Match | None:
    if namespace not in ("torch", "Tensor", "F", "aten", "prims", "operator"):
        return None
    if name.startswith("__"):
        namespace, name = "operator", name.strip("_")
        if name not in RULES and name.startswith("r"):
            name, args = name[1:], args[::-1]
    in_place = name.endswith("_") or name == "setitem"
    if namespace == "operator" and name.startswith("i"):
        # `s += t` makes a new tensor, where `t += s` writes to one.
        name, in_place = name[1:], _is_tensor(args[0])
    name = name.removesuffix("_")
    shared = namespace != "prims" or name in _SAME_IN_PRIMS
    found = RULES.get(f"{namespace}.{name}") or (shared and RULES.get(name))
    if not found:
        return None
    kwargs = {"input" if key == "self" else key: value for key, value in kwargs.items()}
    out = kwargs.pop("out", None)
    try:
        bound = found.signature.bind(*args, **kwargs)
    except TypeError:
        return None
    in_place = in_place or bool(bound.arguments.get("inplace"))
    return Match(found, bound, in_place, bound.args[0] if in_place else out)


def _is_tensor(value: object) -> bool:
    return isinstance(value_of(value), torch.Tensor)
