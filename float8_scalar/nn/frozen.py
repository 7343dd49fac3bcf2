"""Linear layers whose float8 weight is frozen: serving, and fine-tuning with adapters."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE, Block, grid_of
from float8_scalar.cast import cast_on
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.compat import tracer_of
from float8_scalar.kernels.scales import spread
from float8_scalar.nn import sharing
from float8_scalar.nn.frozen_inputs import (
    dynamic_input_cast,
    input_cast,
    input_format,
    input_rule,
    traced_linear,
)
from float8_scalar.nn.linear_function import as_rows
from float8_scalar.tensor import LIBRARY, Float8Tensor, dequantize_no_grad, kernel_weight

_PLAIN = (Tensor, torch.nn.Parameter, *compat.TRACING_TYPES)
_AUTOCAST = {torch.float32, torch.bfloat16, torch.float16}


class FrozenLayer(torch.nn.Module):
    """The forward of a quantized linear layer."""

    weight: Tensor
    bias: Tensor | None
    input_scale: Tensor | None  # calibrated; None where scales follow from each input
    activations = False  # whether the input is quantized, and the output's gradient
    transposed = False  # the weight is (in_features, out_features)
    _weight_format: tuple[torch.dtype, Block] | None = None  # outlasts an offload to disk
    _place: tuple[int, int] | None = None  # among the siblings that share casts; set by `fuse`

    def forward(self, input: Tensor) -> Tensor:
        arguments = self._arguments(input)
        if not takes(*arguments):
            return traced_linear(*arguments, weight_format=self._weight_format)
        if not torch.compiler.is_compiling():
            return frozen_linear(*arguments, place=self._place)
        if compat.is_exporting():
            return traced_linear(*arguments)
        return torch.ops.float8_scalar.frozen_linear(*arguments, self._place, kernels.compile_key())

    def _arguments(self, x: Tensor) -> tuple[Tensor, Any, Any, bool, bool, Any]:
        own: Any = self._parameters
        try:  # `Module.__getattr__` takes as long as a small product
            weight, bias, scale = own["weight"], own["bias"], self._buffers["input_scale"]
        except KeyError:
            weight, bias, scale = self.weight, self.bias, self.input_scale
        return x, weight, bias, self.transposed, self.activations, scale


def takes(x: Any, weight: Any, bias: Any, *_: Any) -> bool:
    """Whether `frozen_linear` serves these. Otherwise torch's own ops do, or say what is wrong."""
    if type(weight) is not Float8Tensor or weight.requires_grad or type(x) not in _PLAIN:
        return False
    if x.is_nested or x.layout is not torch.strided or x.ndim == 0:
        return False
    if bias is None:
        return True
    return type(bias) in _PLAIN and bias.ndim == 1 and (bias.numel() > 1 or weight.shape[0] == 1)


def needs_grad(x: Tensor, bias: Tensor | None) -> bool:
    return (
        x.requires_grad or (bias is not None and bias.requires_grad)
    ) and torch.is_grad_enabled()


def result_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """None where only torch's own ops will do: for dtypes that do not match, and under the
    transforms that a backward of our own would defeat."""
    if compat.in_func_transform() or compat.in_forward_ad() or compat.bare_make_fx_mode():
        return None
    dtypes = {x.dtype, weight.dtype, x.dtype if bias is None else bias.dtype}
    if compat.is_autocasting(x.device) and dtypes <= _AUTOCAST:
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype if len(dtypes) == 1 else None


def frozen_linear(
    x: Tensor,
    weight: Float8Tensor,
    bias: Tensor | None,
    transposed: bool,
    activations: bool,
    input_scale: Tensor | None,
    place: Any,
) -> Tensor:
    """The arguments are a `FrozenLayer`'s attributes."""
    dtype: Any = x.dtype
    is_alike = dtype is weight.dtype and (bias is None or bias.dtype is dtype)
    if is_alike and not needs_grad(x, bias) and compat.is_unobserved():
        matrix = kernel_weight(weight, transposed)
        if activations and input_scale is None and place is None:
            cast = dynamic_input_cast(matrix.data[0].dtype, matrix.data[2])
            return kernels.cast_and_linear(x, matrix, bias, cast)
        rounded = rounded_input(x, weight, transposed, input_scale, place) if activations else None
        return kernels.linear(x, matrix, bias, rounded)
    if (dtype := result_dtype(x, weight, bias)) is None:
        return traced_linear(x, weight, bias, transposed, activations, input_scale)
    call = transposed, activations, input_scale, place, dtype
    with compat.no_autocast(x.device):
        if needs_grad(x, bias):
            return _FrozenLinear.apply(x, weight, bias, call)
        return _product(x, weight, bias, *call)


def gate_and_up(x: Tensor, gate: FrozenLayer, up: FrozenLayer) -> Sequence[Tensor]:
    """The outputs of two layers that round their input alike, and are not transposed."""
    first, second = gate._arguments(x), up._arguments(x)
    if not (takes(*first) and takes(*second)) or compat.is_exporting():
        return gate.forward(x), up.forward(x)
    arguments: Any = x, *([first[i], second[i]] for i in (1, 2, 5)), gate.activations
    if torch.compiler.is_compiling():
        return torch.ops.float8_scalar.frozen_pair(*arguments, kernels.compile_key())
    return _frozen_pair(*arguments)


def _frozen_pair(x: Tensor, *arguments: Any) -> Sequence[Tensor]:
    weights, biases, scales, activations = arguments[:4]
    dtype = result_dtype(x, weights[0], biases[0])
    is_alike = dtype is not None and dtype is result_dtype(x, weights[1], biases[1])
    if not is_alike or needs_grad(x, biases[0]) or needs_grad(x, biases[1]):
        return [
            frozen_linear(x, weights[i], biases[i], False, activations, scales[i], (i, 2))
            for i in (0, 1)
        ]
    rounded: Any = [None, None]
    with compat.no_autocast(x.device):
        if activations:
            rounded[0] = rounded[1] = rounded_input(x, weights[0], False, scales[0], None)
            formats = [(weight.qdata.dtype, weight.block) for weight in weights]
            if scales[0] is not None or scales[1] is not None or formats[0] != formats[1]:
                rounded[1] = rounded_input(x, weights[1], False, scales[1], None)
        first, second = (
            (kernel_weight(weights[i], False), _in(biases[i], dtype), rounded[i]) for i in (0, 1)
        )
        return kernels.paired_linear(x if activations else _in(x, dtype), first, second, dtype)


def _in(x: Any, dtype: Any) -> Any:
    return x if x is None or x.dtype is dtype else x.to(dtype)


def rounded_input(
    x: Tensor, weight: Tensor, transposed: bool, scale: Tensor | None, place: Any
) -> Scaled:
    """The cast of the rows of `x`. Siblings share it, unless each has a calibrated scale."""
    dtype, block, rule = input_cast(x, weight, scale, transposed)
    cast = cast_on(dtype, grid_of(block, 2), rule)

    if place is None or scale is not None:
        return kernels.cast_rows(x, cast)
    rounded = partial(kernels.cast_rows, x, cast)
    return sharing.shared(x, sharing.Sibling(place[0], place[1], cast), None, rounded)


def _product(x: Tensor, weight: Any, bias: Tensor | None, *call: Any) -> Tensor:
    transposed, activations, input_scale, place, dtype = call
    rounded = rounded_input(x, weight, transposed, input_scale, place) if activations else None
    x, bias = x if activations else _in(x, dtype), _in(bias, dtype)
    return kernels.linear(x, kernel_weight(weight, transposed), bias, rounded, dtype)


class _FrozenLinear(torch.autograd.Function):
    """It keeps the weight, which the layer holds anyway, and nothing else."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Any) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.transposed, ctx.activations, ctx.shape = call[0], call[1], x.shape
        return _product(x, weight, bias, *call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weight,), grad_x, grad_bias = ctx.saved_tensors, None, None
        grad = as_rows(dequantize_no_grad(grad), grad.dtype)
        with compat.no_autocast(grad.device):
            if ctx.needs_input_grad[0]:
                grad_x = _input_gradient(grad, weight, ctx.transposed, ctx.activations)
                grad_x = grad_x.view(ctx.shape)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum(0, dtype=scale_dtype(grad.dtype))
        return grad_x, None, grad_bias, None


def _input_gradient(grad: Tensor, weight: Any, transposed: bool, activations: bool) -> Tensor:
    # A hook on saved tensors may hand back plain values. `create_graph` and vmap need torch's op.
    is_transformed = torch.is_grad_enabled() or tracer_of(grad) == "transform"
    if is_transformed or not isinstance(weight, Float8Tensor):
        return grad @ (weight.t() if transposed else weight).to(grad.dtype)
    matrix = kernel_weight(weight, not transposed).data
    left, right = _float8_operands(grad, matrix) if activations else (grad, matrix)
    return kernels.matmul(left, right, grad.dtype, None, (grad.shape[0], matrix.qdata.shape[1]))


def _float8_operands(grad: Tensor, weight: Scaled) -> tuple[Operand, Scaled]:
    """This product sums over the weight's rows, and float8 kernels take no scale for each term of
    a sum. So row scales are folded into the gradient before it is cast. Where they also change
    along each row, as with 1x128 blocks, nothing can be folded, and the gradient stays as it is."""
    (height, offset), columns = weight.grid or (WHOLE, WHOLE)
    if height is not None and columns == WHOLE:
        grad = grad * spread(weight.scale, weight.qdata.shape, weight.grid).t()
        weight, height = Scaled(weight.qdata, weight.scale.new_ones(()), None), None
    elif height == 1 or offset:
        return grad, weight
    cast = cast_on(input_format(weight.qdata.dtype), (EACH, (height, 0)), input_rule(height))
    return kernels.prepare(grad, cast, None).rows, weight  # type: ignore[return-value]


# Dynamo records these ops, and AOTAutograd traces through them. `code` is `kernels.compile_key()`.
LIBRARY.define(
    "frozen_linear(Tensor x, Tensor weight, Tensor? bias, bool transposed, bool activations, "
    "Tensor? input_scale, int[]? place, str code) -> Tensor"
)
LIBRARY.impl("frozen_linear", lambda *args: frozen_linear(*args[:-1]), "CompositeImplicitAutograd")
LIBRARY.define(
    "frozen_pair(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor?[] input_scales, "
    "bool activations, str code) -> Tensor[]"
)
LIBRARY.impl("frozen_pair", _frozen_pair, "CompositeImplicitAutograd")
