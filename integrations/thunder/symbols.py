"""This library's operators as thunder symbols, with their gradients.

A linear is split into casts and products, so that thunder drops a gradient that nobody needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import dtypes, prims
from thunder.core.compile_data import get_compile_data
from thunder.core.proxies import TensorProxy, numberproxy
from thunder.core.symbol import Symbol
from thunder.core.transforms import register_grad
from thunder.extend import OperatorExecutor

from float8_scalar import tensor
from float8_scalar.formats import HIGH_PRECISION, scale_dtype
from float8_scalar.integrations.thunder import steps
from float8_scalar.products.checks import shape_mismatch
from float8_scalar.products.in_flight import past_of
from float8_scalar.products.plans import plan_of
from float8_scalar.products.recipe_args import fixed_casts, recipe_from, recipe_text
from float8_scalar.recipe import Recipe, name_of

# A symbol that names its executor runs whether or not that executor is passed to thunder.jit.
_OWNER = OperatorExecutor("float8_scalar_operators")


def _operator(name: str, fn: Callable[..., Any], meta: Callable[..., Any]) -> Any:
    return _OWNER.register_operator(name, meta=meta, fn=fn)


def _like(x: Any, **changes: Any) -> Any:
    return TensorProxy(like=x, requires_grad=False, **changes)


def _seen(x: Any, matrix: str, recipe: str, scales: Any) -> Any:
    if not getattr(plan_of(recipe_from(recipe, scales)), matrix).is_delayed:
        return None
    return _like(x, shape=(), dtype=dtypes.to_dtype(scale_dtype(torch_dtype(x))))


def _cast_meta(x: Any, matrix: str, columns: bool, recipe: str, scales: Any, past: Any) -> Any:
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    return _like(x, shape=shape), _like(x, shape=shape), _seen(x, matrix, recipe, scales)


_cast = _operator("float8_cast", steps.cast, _cast_meta)
_recast_weight = _operator(
    "float8_recast_weight",
    steps.recast_weight,
    lambda weight, recipe, scales, past: (_like(weight), _seen(weight, "weight", recipe, scales)),
)
_product = _operator(
    "float8_product",
    steps.product,
    lambda a, b, bias, layout, shape, dtype, fast_accum: _like(
        a, shape=tuple(shape), dtype=dtypes.to_dtype(dtype)
    ),
)
# Backward gets these two results, not the tensors that they were read from, which may change.
_past_of = _operator("float8_past_of", past_of, lambda history: _like(history, shape=(3,)))
_copy = _operator("float8_copy", torch.clone, lambda scale: _like(scale))
_report = _operator("float8_report", steps.report, lambda probe, *seen: _like(probe))
quantize = _operator("float8_quantize", tensor.quantize, lambda x, dtype, block, scale: _like(x))
dequantize = _operator("float8_dequantize", steps.dequantize, lambda x: _like(x))
quantize_input = _operator("float8_quantize_input", steps.quantize_input, lambda x, *_: _like(x))
maybe_dequantize = _operator("float8_maybe_dequantize", tensor.maybe_dequantize, lambda x: _like(x))
read_float = _operator("float_argument", torch.Tensor.item, lambda x: numberproxy(float, None))


def _straight_through(symbol: Any) -> Callable[..., Any]:
    def gradient(x: Any, *args: Any) -> Any:
        result = symbol(x, *args)
        prims.put_grad(x, prims.get_grad(result))
        return result

    return gradient


for _symbol in (quantize, quantize_input, dequantize, maybe_dequantize):
    register_grad(_symbol.id, _straight_through(_symbol))
register_grad(read_float.id, read_float)


def torch_dtype(x: Any) -> torch.dtype:
    return dtypes.to_torch_dtype(x.dtype)


def _forward(
    x: Any, weight: Any, bias: Any, recipe: str, scales: Any, past: Any, keep: bool
) -> tuple[Any, Any, Any]:
    rows, columns, seen = _cast(x, "input", keep, recipe, scales, past)
    rounded = _cast(weight, "weight", False, recipe, scales, past)[0]
    shape, fast_accum = (*x.shape[:-1], weight.shape[0]), recipe_from(recipe, scales).fast_accum
    return _product(rows, rounded, bias, "nt", shape, torch_dtype(x), fast_accum), columns, seen


def float8_linear(
    x: Any, weight: Any, bias: Any, recipe: str, scales: Any, history: Any, probe: Any, name: str
) -> Any:
    """`name` is the recipe's, for reports."""
    past = None if history is None else _past_of(history)
    return _forward(x, weight, bias, recipe, scales, past, False)[0]


def linear_with_gradients(
    x: Any, weight: Any, bias: Any, recipe: str, scales: Any, history: Any, probe: Any, name: str
) -> Any:
    past = None if history is None else _past_of(history)
    scales = tuple(map(_copy, scales))
    output, x_columns, x_seen = _forward(x, weight, bias, recipe, scales, past, True)
    grad, dtype = prims.get_grad(output), torch_dtype(x)
    rows, columns, grad_seen = _cast(grad, "grad", True, recipe, scales, past)
    rounded, weight_seen = _recast_weight(weight, recipe, scales, past)
    prims.put_grad(x, _product(rows, rounded, None, "nn", tuple(x.shape), dtype, False))
    grad_weight = _product(columns, x_columns, None, "tn", tuple(weight.shape), dtype, False)
    prims.put_grad(weight, _as(grad_weight, torch_dtype(weight)))
    if bias is not None:
        matrix = ltorch.reshape(grad, (math.prod(grad.shape[:-1]), grad.shape[-1]))
        prims.put_grad(
            bias, _as(ltorch.sum(matrix, 0, dtype=scale_dtype(dtype)), torch_dtype(bias))
        )
    if probe is not None:
        prims.put_grad(probe, _report(probe, x_seen, weight_seen, grad_seen))
    return output


LINEAR = Symbol(name="float8_linear", id="float8_linear", meta=float8_linear)
register_grad(LINEAR.id, linear_with_gradients)


def _as(x: Any, dtype: torch.dtype) -> Any:
    return x if torch_dtype(x) == dtype else prims.convert_element_type(x, dtypes.to_dtype(dtype))


def obstacle(x: Any, weight: Any, bias: Any = None) -> str | None:
    """Why these operands cannot be multiplied in float8, if they cannot."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    kinds = [torch_dtype(t) for t in tensors]
    if any(kind not in HIGH_PRECISION for kind in kinds):
        return f"its dtypes are {', '.join(map(str, kinds))}; accepted are floating-point dtypes"
    if len(set(kinds)) > 1 and _autocast_dtype(tensors) is None:
        return f"its dtypes are {', '.join(map(str, kinds))}; give them one, or use autocast"
    if mismatch := shape_mismatch(x.shape, weight.shape, None if bias is None else bias.shape):
        return mismatch
    if any(type(t) is not TensorProxy for t in tensors):
        return "an operand is a DTensor; use f8.convert with torch.compile"
    return None


def _autocast_dtype(tensors: Sequence[Any]) -> torch.dtype | None:
    if any(torch_dtype(t) == torch.float64 for t in tensors):
        return None
    stack = get_compile_data().autocast_stack
    dtype = stack.get_dtype_for_device_if_enabled(tensors[0].device.type)
    return None if dtype is None else dtypes.to_torch_dtype(dtype)


def linear(
    x: Any,
    weight: Any,
    bias: Any,
    recipe: Recipe,
    scale_tensor: Callable[[int], Any] | None = None,
    history: Any = None,
    probe: Any = None,
) -> Any:
    """Record a float8 linear. As in eager, autocast converts the input and not the weight."""
    if reason := obstacle(x, weight, bias):
        raise ValueError(f"this linear cannot run in float8: {reason}")
    dtype = _autocast_dtype([x, weight] if bias is None else [x, weight, bias])
    text, scales = static_arguments(recipe, x, scale_tensor)
    x = x if dtype is None else _as(x, dtype)
    return LINEAR(x, weight, bias, text, scales, history, probe, name_of(recipe))


def static_arguments(
    recipe: Recipe, x: Any, scale_tensor: Callable[[int], Any] | None = None
) -> tuple[str, tuple[Any, ...]]:
    """`recipe_args`, traced. `scale_tensor(i)` traces the tensor in `recipe.casts[i]`."""

    def trace(cast: Any) -> Any:
        if isinstance(cast.scale, (int, float)):
            return ltorch.full((), cast.scale, dtype=torch.float64, device=x.device)
        assert scale_tensor is not None
        return scale_tensor(next(i for i, each in enumerate(recipe.casts) if each is cast))

    return recipe_text(recipe), tuple(map(trace, fixed_casts(recipe)))
