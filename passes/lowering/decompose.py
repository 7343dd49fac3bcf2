"""Replace a call by torch's own decomposition of it, if that needs only ops with rules."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from .. import fake_calls, rules
from ..codegen import python_name
from ..compat import dispatcher, fakes, private
from ..compat.kinds import Args, Function, Kwargs
from ..nodes import leaves, name_of_function, replace, tensors_in, value_of
from ..tape import Tape, entry_of, is_bare_symbol
from ..tracing.sym_nodes import record_call
from .node_tracer import NodeTracer

_OVERRIDE_CHECKS = [f"has_torch_function{kind}" for kind in ("", "_unary", "_variadic")]
_DEEPEST = 8


class _Decomposer(NodeTracer):
    """Records calls. One that takes a float and has no rule is opened up in turn."""

    kernels = False  # whether C++ kernels may be opened up, and not only functions in Python
    grad_enabled = False
    depth = 0

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> object:
        if torch.is_grad_enabled() != self.grad_enabled:
            raise NotImplementedError("it switches gradients on or off")
        if not any(map(is_bare_symbol, leaves((args, kwargs)))):
            return super().call(function, args, kwargs)
        if not tensors_in((args, kwargs)) and (name := python_name(*name_of_function(function))):
            return record_call(name, function, args, kwargs)
        match = rules.match_name(*name_of_function(function), args, kwargs)
        if match is None or any(map(is_bare_symbol, leaves(match.fixed))):
            return self.expand(function, args, kwargs)
        plain, options = map_aggregate(
            (args, kwargs),
            lambda each: fake_calls.example_scalar(each) if is_bare_symbol(each) else each,
        )
        result = function(*plain, **options)
        fakes.forget_constant(result)
        return self.note(function, args, kwargs, result)

    def expand(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        body = _python_body(function) or (self.kernels and dispatcher.decomposition(function))
        if not body or self.depth == _DEEPEST:
            raise NotImplementedError(f"{name_of_function(function)[1]} has no rule")
        self.depth += 1
        with self.mode():
            result = body(*args, **kwargs)
        self.depth -= 1
        return result

    def _fake_like(self, tensor: Tensor) -> Tensor:
        if not fakes.is_plain(tensor):
            raise NotImplementedError("a subclass may have its own version of the op")
        with torch.enable_grad():
            fresh = super()._fake_like(tensor)
            return fresh.requires_grad_().clone() if tensor.requires_grad else fresh


def _python_body(function: Function) -> Function | None:
    """Return a function of torch's that is written in Python, less its check for overrides."""
    if not isinstance(function, types.FunctionType) or not function.__module__.startswith("torch."):
        return None
    scope = function.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *args: False)
    body = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def decompose(node: Node, tape: Tape, kernels: bool) -> list[Node]:
    """Replace `node`, and return the nodes that took its place. If this raises, `node` stays.

    A function in Python is its own decomposition. That of a C++ kernel is used only if `kernels`
    allows it, and only for plain values: it has other gradients at kinks, and other draws.
    """
    call, traced = fake_calls.Call.of(node), value_of(node)
    function = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
    decomposer = _Decomposer(node, private.TracingContext.try_get().fake_mode, aten=False)
    decomposer.grad_enabled = any(tensor.requires_grad for tensor in tensors_in(traced))
    if kernels and not decomposer.grad_enabled and not call.autocast:
        effects = fake_calls.effects_of(call)
        decomposer.kernels = not effects.random and not effects.written
    args, kwargs = call.bind([decomposer.read(arg) for arg in node.all_input_nodes])
    before = len(tape.guards)
    try:
        with (
            decomposer.rollback_on_error(),
            call.fake_mode(),
            fakes.quiet_fake_errors(),
            torch.set_grad_enabled(decomposer.grad_enabled),
            fake_calls.autocast(call.autocast),
        ):
            result = decomposer.expand(function, args, kwargs)
            tape.take_over_guards()
            if any(c.specialises and type(c.entry.value) is not bool for c in tape.guards[before:]):
                raise NotImplementedError("its decomposition needs the float's value")
            if _layouts(result) != _layouts(traced) or any(map(entry_of, leaves(result))):
                raise NotImplementedError("its decomposition has another layout")
            replacement = decomposer.nodes(result)
    except Exception:
        del tape.guards[before:]
        raise
    replace(node, replacement)
    return decomposer.added


def _layouts(result: object) -> tuple[list[object], list[list[str]]]:
    strides = [
        [str(stride) for size, stride in zip(t.shape, t.stride(), strict=True) if str(size) != "1"]
        for t in tensors_in(result)
    ]
    return fake_calls.layouts(result), strides
