"""Float arguments as numbers whose value a trace does not know.

Thunder marks such a number with the value None, and in places goes on to read that as False or as
a missing argument. Each such place raises here, and the caller falls back to a constant.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from thunder.core import interpreter, jit_ext
from thunder.core.proxies import NumberProxy
from thunder.core.transform_common import Transform

# True while a call with such arguments is traced.
unknown_floats = ContextVar("float8_scalar.unknown_floats", default=False)


def install() -> None:
    NumberProxy.__bool__ = _needing_value(NumberProxy.__bool__, "a branch", lambda: True)
    # Thunder's passes hash and print numbers too, but only after the function has been read.
    NumberProxy.__hash__ = _needing_value(NumberProxy.__hash__, "a look-up", _is_reading)
    NumberProxy.__format__ = _needing_value(NumberProxy.__format__, "a string", _is_reading)
    NumberProxy.__str__ = _needing_value(NumberProxy.__str__, "a string", _is_reading)
    jit_ext._general_jit_lookaside_map[type] = _type


def _is_reading() -> bool:
    return jit_ext._jit_ctx.get(None) is not None


def _needing_value(stock: Callable[..., Any], use: str, applies: Callable[[], bool]) -> Any:
    def method(number: Any, *args: Any) -> Any:
        if number.value is None and unknown_floats.get() and applies():
            raise NotImplementedError(f"{use} depends on its value")
        return stock(number, *args)

    return method


def _type(*args: Any, **kwargs: Any) -> Any:
    """`type(s)` is float in the user's code. Thunder's own code looks up the proxy's methods."""
    value = interpreter.unwrap(args[0]) if len(args) == 1 else None
    if isinstance(value, NumberProxy) and unknown_floats.get():
        frame = interpreter.get_interpreterruntimectx().peek_frame_stack()
        if not interpreter.unwrap(frame.globals).get("__name__", "").startswith("thunder."):
            return interpreter.wrap_const(value.python_type)
    return interpreter.default_lookaside(type)(*args, **kwargs)


class CheckUnknownFloats(Transform):
    def transform_traces_pre_prologue(
        self, prologue: Any, computation: Any, epilogue: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        if unknown_floats.get():
            _check(computation.bound_symbols)
        return prologue, computation, epilogue


def _check(calls: Iterable[Any]) -> None:
    for call in calls:
        unknown = _unknown(call)
        if not unknown:
            continue
        if any(isinstance(x, NumberProxy) and x.value is not None for x in call.flat_outs):
            raise NotImplementedError("a branch depends on its value")
        if call.subsymbols and unknown - set().union(*map(_unknown, call.subsymbols)):
            raise NotImplementedError(f"thunder's {call.sym.name} needs its value")
        _check(call.subsymbols)


def _unknown(call: Any) -> set[str]:
    return {x.name for x in call.flat_args if isinstance(x, NumberProxy) and x.value is None}
