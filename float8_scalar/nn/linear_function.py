"""The three products of a linear layer, and the autograd function that runs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.bound import like_input
from float8_scalar.kernels.computed import Matrix, evaluate
from float8_scalar.kernels.scales import from_exponents, to_exponents
from float8_scalar.nn import delayed, sharing
from float8_scalar.nn.casting import LayerState, cast_matrix, weight_for_backward
from float8_scalar.nn.checks import refuse_double_backward, refuse_forward_mode
from float8_scalar.nn.plans import Plan
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad


class CastInput(NamedTuple):
    """A layer's input, for the forward product and as backward keeps it."""

    rows: Operand
    shape: tuple[int, int]
    kept: tuple[Tensor | None, ...]  # the data, its scale, and the amax for the history
    grid: Any
    is_exponent: bool  # an MX scale is kept as its exponent byte


def cast_input(plan: Plan, state: LayerState, x: Matrix, keep: bool) -> CastInput:
    rows, columns, amax = cast_matrix(plan, state, plan.input, x, True, keep)
    if not keep or not isinstance(columns, Scaled):
        return CastInput(rows, x.shape, (columns if keep else None, None, amax), None, False)  # type: ignore[arg-type]
    qdata, scale, grid = columns
    cast = plan.input.along_columns
    is_mx = not isinstance(x, Float8Tensor) and cast is not None and cast.scaling == "mx"
    packs = is_mx and scale.dtype == torch.float32
    kept = qdata, to_exponents(scale) if packs else scale, amax
    return CastInput(rows, x.shape, kept, grid, packs)  # type: ignore[arg-type]


def as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.ndim != 2:
        x = x.flatten(0, -2) if x.ndim > 2 else x.unsqueeze(0)
    return x if x.dtype == dtype else x.to(dtype)


class Products(NamedTuple):
    """What the backward of one linear product knows, beside the tensors that were saved for it."""

    plan: Plan
    state: LayerState
    dtype: torch.dtype  # of the activations. The weight's gradient has it too, as under autocast
    sizes: tuple[int, int, int]  # M, N and K
    grid: Any
    is_exponent: bool

    def backward(
        self, saved: Sequence[Any], weight: Matrix, grad: Matrix, needs: Sequence[bool]
    ) -> tuple[Any, ...]:
        """The gradients of the input, weight, bias and probe, as far as `needs` asks for them."""
        plan, state, dtype, (m, n, k), grid, is_exponent = self
        data, scale, x_amax, weight_scale = saved
        needs_x, needs_weight, needs_bias, needs_probe = needs
        grad_x = grad_weight = grad_bias = report = w_amax = None
        g_rows, g_columns, g_amax = cast_matrix(plan, state, plan.grad, grad, needs_x, needs_weight)
        if needs_x or (needs_probe and plan.weight.is_delayed):
            w_columns, w_amax = weight_for_backward(plan, state, weight, weight_scale)
        if needs_x:
            grad_x = kernels.matmul(g_rows, w_columns, dtype, None, (m, k))
        if needs_weight:
            if scale is not None:
                data = Scaled(data, from_exponents(scale) if is_exponent else scale, grid)
            grad_weight = kernels.matmul(g_columns.t(), data, dtype, None, (n, k))
        if needs_bias:
            grad_bias = evaluate(grad).sum(0, dtype=scale_dtype(dtype))
        if needs_probe:
            report = delayed.report([x_amax, w_amax, g_amax], grad.device)
        return grad_x, grad_weight, grad_bias, report


def forward_product(
    plan: Plan,
    state: LayerState,
    x: CastInput,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Products, tuple[Tensor | None, ...]]:
    """The output, what backward needs to know, and the four tensors to save for it. The caller
    saves the weight, not its cast: that costs no memory, and FSDP can free it meanwhile."""
    (m, k), n = x.shape, weight.shape[0]
    rounded = cast_matrix(plan, state, plan.weight, weight, True, False)[0]
    keeps_scale = plan.keeps_weight_scale and not isinstance(weight, Float8Tensor)
    bias = bias if bias is None or bias.dtype == dtype else bias.to(dtype)
    output = kernels.matmul(x.rows, rounded.t(), dtype, bias, (m, n), plan.fast_accum)
    products = Products(plan, state, dtype, (m, n, k), x.grid, x.is_exponent)
    return output, products, (*x.kept, rounded.scale if keeps_scale else None)


class Call(NamedTuple):
    """The arguments of `Float8Linear` that have no gradient."""

    plan: Plan
    state: LayerState
    dtype: torch.dtype
    keep_input: bool
    sibling: sharing.Sibling | None


class Float8Linear(torch.autograd.Function):
    """The output and all gradients are plain tensors. `probe` is explained in `delayed.py`."""

    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, probe: Tensor | None, call: Call
    ) -> Tensor:
        plan, state, dtype, keep, sibling = call
        casts = plan.input.along_rows and plan.input.along_columns
        if sibling is None or casts is None:  # a plain input is shared as it is
            rounded = cast_input(plan, state, as_rows(x, dtype), keep)
        else:
            rounded = sharing.shared(
                x, sibling, (dtype, keep), lambda: cast_input(plan, state, as_rows(x, dtype), keep)
            )
        output, ctx.products, saved = forward_product(plan, state, rounded, weight, bias, dtype)
        ctx.save_for_backward(weight, *saved)
        ctx.shape = x.shape
        return like_input(output, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_double_backward()
        weight, *saved = ctx.saved_tensors
        with compat.no_autocast(grad.device):
            grad = as_rows(dequantize_no_grad(grad), grad.dtype)
            grad_x, *rest = ctx.products.backward(saved, weight, grad, ctx.needs_input_grad[:4])
        return None if grad_x is None else grad_x.view(*ctx.shape), *rest, None
