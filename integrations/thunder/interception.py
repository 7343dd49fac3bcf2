"""What thunder's interpreter does when it meets this library. Only thunder's tables change."""

from collections.abc import Callable
from functools import partial
from typing import Any

import thunder.torch as ltorch
import torch
import torch.nn.functional as F
from thunder import clang
from thunder.core import dtypes, interpreter, jit_ext
from thunder.core.interpreter import unwrap, wrap_const
from thunder.core.proxies import AnyProxy, NumberProxy, TensorProxy
from thunder.torch.langctx import register_method
from torch.fx import GraphModule

from float8_scalar.diagnostics.watching import after_forward
from float8_scalar.integrations.distributed.gather import Gatherer
from float8_scalar.integrations.thunder import steps, symbols
from float8_scalar.integrations.thunder.floats import unknown_floats
from float8_scalar.nn.functional import linear, stateless
from float8_scalar.nn.fuse import norms, sealing
from float8_scalar.nn.fuse.marks import Fusion
from float8_scalar.nn.linear import join_ddp
from float8_scalar.nn.quantized import QuantizedLinear
from float8_scalar.products.product import Projection, product
from float8_scalar.recipe import Recipe, as_recipe, name_of
from float8_scalar.tensor import Float8Tensor, maybe_dequantize, quantize


def install() -> None:
    table = jit_ext._general_jit_lookaside_map
    table[quantize] = _lookaside(_quantize)
    table[linear] = _lookaside(_linear)
    table[product] = _lookaside(_product)
    table[Fusion.product] = _lookaside(lambda _, *args: _product(*args))  # thunder has its own
    for hook in (*sealing.HOOKS, *norms.HOOKS):
        table[hook] = _lookaside(lambda *_: None)
    # These ask what a tensor holds, which a trace can do only as it runs.
    table[QuantizedLinear.forward] = partial(interpreter._interpret_call, _served)
    table[steps.quantize_input] = interpreter.interpreter_needs_wrap(symbols.quantize_input)
    table[maybe_dequantize] = interpreter.interpreter_needs_wrap(symbols.maybe_dequantize)
    table[join_ddp] = _lookaside(join_ddp)
    # FSDP gathers all weights of a traced model at once, so the next gather starts a new pass.
    table[Gatherer.end_pass] = _lookaside(lambda *_: None)
    table[after_forward] = _lookaside(lambda *_: None)  # the report lists the layer as unseen
    table[Float8Tensor] = _lookaside(_construct)
    table[isinstance] = _checked_isinstance(table[isinstance])
    table[torch.Tensor.dequantize] = interpreter.interpreter_needs_wrap(symbols.dequantize)
    register_method("dequantize", symbols.dequantize)
    _guard_the_classes_of_layers()


def _guard_the_classes_of_layers() -> None:
    """`convert`, `quantize_` and `revert` change a layer's class, which thunder does not check."""
    event = interpreter.INTERPRETER_CALLBACKS.WRAP_CALLBACK
    stock = jit_ext.general_jit_callbacks[event]

    def on_wrap(wrapped: interpreter.WrappedValue) -> object:
        result, value = stock(wrapped), wrapped.value
        is_layer = isinstance(value, torch.nn.Module) and not isinstance(value, GraphModule)
        if is_layer and vars(value).get("_parameters"):
            _guard(wrapped, _OfClass(type(value)))
        return result

    jit_ext.general_jit_callbacks[event] = on_wrap


def _lookaside(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` gets values that know where they came from, and returns a plain proxy."""

    def lookaside(*args: Any, **kwargs: Any) -> Any:
        return interpreter.interpreter_needs_wrap(lambda: function(*args, **kwargs))()

    return lookaside


class _Expected:
    """Thunder's prologue compares with this; it would take a dataclass apart."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        holds_scales = isinstance(self.value, Recipe) and name_of(self.value) == "fixed"
        return other is self.value or (not holds_scales and other == self.value)


class _OfClass:
    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind


def _guard(wrapped: interpreter.WrappedValue, expected: _Expected | _OfClass) -> None:
    if jit_ext.should_register_for_prologue(wrapped.provenance):
        proxy = AnyProxy(wrapped.value, history=wrapped.provenance)
        jit_ext.get_jit_ctx()._constraints.append((clang.check_literal_like, proxy, expected))


def _guarded(wrapped: Any) -> Any:
    """The value, which the prologue will check. Thunder itself checks only numbers and strings."""
    value = unwrap(wrapped)
    is_checked = isinstance(value, (str, int, float, NumberProxy, TensorProxy))
    if isinstance(wrapped, interpreter.WrappedValue) and not is_checked:
        _guard(wrapped, _Expected(value))
    return value


def _quantize(
    x: Any, dtype: Any = torch.float8_e4m3fn, block: Any = None, scale: Any = None
) -> Any:
    format = _guarded(dtype)
    if isinstance(format, dtypes.dtype):
        format = dtypes.to_torch_dtype(format)
    return symbols.quantize(unwrap(x), format, _guarded(block), _guarded(scale))


def _linear(x: Any, weight: Any, bias: Any = None, recipe: Any = "tensorwise") -> Any:
    stateless(unwrap(recipe))
    return _product(x, Projection(unwrap(weight), unwrap(bias)), recipe)


def _product(x: Any, layer: Any, recipe: Any, offsets: Any = None) -> Any:
    def scale_tensor(index: int) -> Any:
        return unwrap(interpreter._interpret_call(_scale_at, recipe, wrap_const(index)))

    if unwrap(offsets) is not None:
        raise NotImplementedError(
            "thunder cannot trace a grouped float8 product; compile experts with f8.compile"
        )
    weight, bias, history, probe, _, transposed = unwrap(layer)
    weight = ltorch.t(weight) if transposed else weight
    chosen = as_recipe(_guarded(recipe))
    return symbols.linear(unwrap(x), weight, bias, chosen, scale_tensor, history, probe)


def _served(layer: QuantizedLinear, input: torch.Tensor) -> torch.Tensor:
    """Thunder interprets this in place of the layer's forward."""
    weight = layer.weight.t() if layer.transposed else layer.weight
    if not layer.activations:
        return F.linear(input, weight, layer.bias)
    rows = input.unsqueeze(0) if input.ndim == 1 else input.flatten(0, -2)
    settings = layer.transposed, layer.input_rule, layer.input_scale
    rows = steps.quantize_input(rows, layer.weight, *settings)
    return F.linear(rows, weight, layer.bias).view(*input.shape[:-1], weight.shape[0])


def _scale_at(recipe: Any, index: int) -> Any:
    return (recipe.output, recipe.grad_input, recipe.grad_weight)[index // 2][index % 2].scale


def _construct(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(
        "thunder cannot trace the construction of a Float8Tensor; build it outside and pass it "
        "in, or call f8.quantize"
    )


def _checked_isinstance(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Thunder would answer False to both questions, and so take the wrong branch."""

    def refuse() -> None:
        raise NotImplementedError(
            "thunder cannot tell a Float8Tensor from a plain tensor while it traces; move the "
            "isinstance check out of the compiled function"
        )

    def lookaside(obj: Any, cls: Any) -> Any:
        value, kinds = unwrap(obj), unwrap(cls)
        if isinstance(value, TensorProxy):
            if issubclass(Float8Tensor, kinds) and not issubclass(torch.Tensor, kinds):
                return _lookaside(refuse)()
        elif isinstance(value, NumberProxy) and unknown_floats.get():
            return wrap_const(issubclass(value.python_type, kinds))
        return stock(obj, cls)

    return lookaside
