"""The formula in the tensor's own ops, for `torch.func` and for second derivatives.

It has the roundings of `formula.py`, and takes each as having a slope of 1. It keeps the input in
high precision, shares no cast, and moves no history.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import Cast
from float8_scalar.kernels.reference import delayed_scale
from float8_scalar.products.plans import Call, MatrixCasts
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.quantization import quantize_checked


def _rounded(call: Call, matrix: MatrixCasts, cast: Cast | None, x: Tensor) -> Tensor:
    if cast is None:
        return x
    # What a transform did not get as an input must not keep its wrapper.
    scale = compat.unwrapped(cast.scale) if isinstance(cast.scale, Tensor) else cast.scale
    if cast.scaling == "delayed":
        past = None if call.past is None else compat.unwrapped(call.past).view(3)[matrix.row]
        scale = delayed_scale(
            past, kernels.amax(x.detach(), None), call.plan.recipe.margin, cast.dtype
        )
    return quantize_checked(x, cast.dtype, cast.block, scale)


def _weight(call: Call, weight: Tensor, is_backward: bool) -> Tensor:
    casts = call.plan.weight
    is_stored = isinstance(compat.unwrapped(weight), Float8Tensor)
    if not is_stored and (not is_backward or call.plan.recipe.recast_weight):
        weight = _rounded(call, casts, casts.along_rows, weight)
    if is_backward and not (is_stored and casts.along_columns is casts.along_rows):
        weight = _rounded(call, casts, casts.along_columns, weight)
    return weight.to(call.dtype)


def gradients(
    call: Call, grad: Tensor, rounded_input: Tensor | None, weight: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """That of the input, if `weight` is given, and that of the weight, if the input is."""
    casts, of_input, of_weight = call.plan.grad, None, None
    if weight is not None:
        of_input = _rounded(call, casts, casts.along_rows, grad) @ _weight(call, weight, True)
    if rounded_input is not None:
        of_weight = _rounded(call, casts, casts.along_columns, grad).t() @ rounded_input
    return of_input, of_weight


class Transformable(torch.autograd.Function):
    """For an input that is a matrix, with no bias."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, given: Callable[[], Call]) -> Tensor:
        call = given()  # torch would look inside a tuple
        casts = call.plan.input
        return _rounded(call, casts, casts.along_rows, x) @ _weight(call, weight, False).t()

    @staticmethod
    def setup_context(
        ctx: compat.Context, inputs: tuple[Tensor, Tensor, Callable[[], Call]], _: Tensor
    ) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.call = inputs[2]()

    @staticmethod
    @compat.never_traced
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), casts = ctx.saved_tensors, ctx.call.plan.input
        of_input, of_weight = ctx.needs_input_grad[:2]
        with compat.no_autocast(grad.device):
            x = _rounded(ctx.call, casts, casts.along_columns, x) if of_weight else None
            return *gradients(ctx.call, grad, x, weight if of_input else None), None

    @staticmethod
    def jvp(ctx: compat.Context, of_input: Tensor, of_weight: Tensor, _: None) -> Tensor:
        (x, weight), call = ctx.saved_tensors, ctx.call
        x = _rounded(call, call.plan.input, call.plan.input.along_rows, x)
        return of_input @ _weight(call, weight, False).t() + x @ of_weight.to(call.dtype).t()
