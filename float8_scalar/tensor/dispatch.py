"""The table of op rules, and the switch that forbids dequantizing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeVar

from float8_scalar.compat import OpOverload, in_backward_formula

# What a rule returns: an alias of its input, a new float8 tensor, a plain tensor or other
# value, or the tensor that it changed.
Result = Literal["view", "float8", "plain", "write"]
Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)


class Rule(NamedTuple):
    handler: Handler  # called as handler(op, *args, **kwargs); NotImplemented means "dequantize"
    result: Result


RULES: dict[OpOverload | None, Rule] = {}  # the entry for None is the fallback

_strict = ContextVar("float8_scalar.strict", default=False)


def rule(*ops: OpOverload | None, result: Result) -> Callable[[H], H]:
    def register(handler: H) -> H:
        for op in ops:
            if op in RULES:
                raise ValueError(f"{op} already has a rule; change that one")
            RULES[op] = Rule(handler, result)
        return handler

    return register


def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = RULES.get(op)
    if found is not None:
        if found.result == "float8" and _is_temporary(op):
            with strict(False):
                return RULES[None].handler(op, *args, **kwargs)
        result = found.handler(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return RULES[None].handler(op, *args, **kwargs)


def _is_temporary(op: OpOverload) -> bool:
    """Derivative formulas write to their temporaries, and autograd adds to gradients in place.
    In float8 either would round. `to` is exempt: offloading hooks move weights during backward."""
    return in_backward_formula() and op.name() != "aten::_to_copy"


@contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """A context in which an op that would dequantize, for lack of a float8 rule, raises instead.

    Args:
        enabled: False lifts an enclosing `strict`.

    Raises:
        RuntimeError: From the op, which it names.

    Example:
        >>> t = f8.quantize(torch.ones(2, 2))
        >>> with f8.strict():
        ...     t.t().exp()  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        RuntimeError: ...exp...
    """
    token = _strict.set(enabled)
    try:
        yield
    finally:
        _strict.reset(token)


def check_may_dequantize(op: OpOverload) -> None:
    if _strict.get():
        raise RuntimeError(
            f"{op} has no float8 rule for these arguments, so it would dequantize a Float8Tensor, "
            "which f8.strict() forbids; call .dequantize() first, or move it out of strict()"
        )
