"""The one autograd formula: three times over, cast two matrices and multiply them."""

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import WHOLE, Grid
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.compat import tracer_of
from float8_scalar.kernels.computed import values_of
from float8_scalar.kernels.scaled import as_rows
from float8_scalar.kernels.scales import from_exponents, spread, to_exponents
from float8_scalar.kernels.works.product import with_shape
from float8_scalar.products import checks, delayed, differentiable, groups
from float8_scalar.products.casting import Operands, cast_matrix, weight_for_backward
from float8_scalar.products.deferred import Deferred
from float8_scalar.products.plans import Call
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad


class Residuals(NamedTuple):
    """What backward needs. Autograd saves the tensors, which come first."""

    weight: Tensor  # not its cast: this costs no memory, and FSDP can free it meanwhile
    weight_scale: Tensor | None
    weight_amax: Tensor | None
    input: Tensor | None  # for the weight's gradient: its bytes, unless the recipe leaves it
    input_scale: Tensor | None
    input_amax: Tensor | None
    offsets: Tensor | None
    input_link: Tensor | None  # an output with no values, whose gradient goes to the input
    call: Call
    input_shape: torch.Size
    input_grid: Grid
    is_exponent: bool  # an MX scale is kept as its exponent byte


_SAVED = Residuals._fields.index("call")

# The casts of one input, by how they were made. Whoever hands this to several products vouches
# that the input has not changed between them.
SharedCasts = dict[Hashable, object]


class Product(torch.autograd.Function):
    """The output and all gradients are plain tensors. `probe` is explained in `delayed.py`."""

    jvp = staticmethod(checks.refuse_forward_mode)  # type: ignore[assignment]

    @staticmethod
    def forward(
        ctx: compat.Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        probe: Tensor | None,
        call: Call,
        keeps_input: bool,
        shared: SharedCasts | None,
    ) -> tuple[Tensor, Tensor | None]:
        plan, shape = call.plan, x.shape
        rows, data, scale, amax, grid, is_exponent = _cast_input(call, x, keeps_input, shared)
        rounded, _, weight_amax = cast_matrix(call, plan.weight, weight, True, False)
        assert rows is not None and rounded is not None
        bias = bias if bias is None or bias.dtype is call.dtype else bias.to(call.dtype)
        sizes = *shape[:-1], weight.shape[-2]
        right = rounded.t() if isinstance(rounded, Scaled) else rounded.mT
        output = multiply(call, rows, right, sizes, shape[-1], bias, plan.recipe.fast_accum)

        is_kept = plan.keeps_weight_scale and call.offsets is None
        weight_scale = rounded[1] if is_kept and not isinstance(weight, Float8Tensor) else None
        link = None
        if keeps_input and ctx.needs_input_grad[0] and type(output) is Tensor:
            link = output.new_empty_strided(shape, [0] * len(shape))
        tensors = weight, weight_scale, weight_amax, data, scale, amax, call.offsets, link
        kept = Residuals(*tensors, call, shape, grid, is_exponent)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept[:_SAVED])
        ctx.call, ctx.rest = call, kept[_SAVED:]
        return output, link

    @staticmethod
    @compat.outside_graphs
    def backward(
        ctx: compat.Context, grad: Tensor | None, of_link: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if grad is None:
            return of_link, *[None] * 6
        kept = Residuals(*ctx.saved_tensors, *ctx.rest)
        cast = None
        if isinstance(grad, Deferred) and grad.cast and grad.cast[0] is ctx:
            cast = grad.cast[1]
        elif type(grad) is not Tensor:
            grad = grad.values() if isinstance(grad, Deferred) else dequantize_no_grad(grad)
        with compat.no_autocast(grad.device) if compat.any_autocast() else compat.NO_CONTEXT:
            grad_x, *others = _gradients(kept, grad, cast, *ctx.needs_input_grad[:4])
        return (
            grad_x if of_link is None or grad_x is None else of_link + grad_x,
            *others,
            None,
            None,
            None,
        )


class _Linked(torch.autograd.Function):
    """The values of the saved input, in the place of the input in the graph."""

    @staticmethod
    def forward(ctx: compat.Context, values: Tensor, link: Tensor) -> Tensor:
        ctx.shape = link.shape
        return values.clone()

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad.reshape(ctx.shape)


class _CastInput(NamedTuple):
    rows: Operand | None
    data: Tensor | None
    scale: Tensor | None
    amax: Tensor | None
    grid: Grid = None
    is_exponent: bool = False


def _cast_input(call: Call, x: Tensor, keeps: bool, shared: SharedCasts | None) -> _CastInput:
    casts = call.plan.input
    if shared is not None and not casts.is_delayed and not casts.is_given:  # by each layer's state
        key = casts.along_rows, keeps and casts.along_columns, keeps, call.dtype
        if key not in shared:
            shared[key] = _cast_input(call, x, keeps, None)
        return shared[key]  # type: ignore[return-value]
    matrix = x.matrix if isinstance(x, Deferred) and x.dtype is call.dtype else None
    values = matrix or (x if x.dtype is call.dtype else x.to(call.dtype))
    rows, columns, amax = cast_matrix(call, casts, values, True, keeps)
    if not keeps or not isinstance(columns, Scaled):
        return _CastInput(rows, columns if keeps else None, None, amax)  # type: ignore[arg-type]
    qdata, scale, grid = columns
    cast = None if isinstance(x, Float8Tensor) else casts.along_columns
    packs = cast is not None and cast.key[2] == "mx" and scale.dtype is torch.float32
    return _CastInput(rows, qdata, to_exponents(scale) if packs else scale, amax, grid, packs)


def _gradients(
    kept: Residuals,
    grad: Tensor,
    cast: Operands | None,
    of_x: bool,
    of_weight: bool,
    of_bias: bool,
    of_probe: bool,
) -> tuple[Tensor | None, ...]:
    """`cast` is that of `grad`, if it has been made."""
    call, plan, weight, shape = kept.call, kept.call.plan, kept.weight, kept.input_shape
    m, (n, k), device = math.prod(shape[:-1]), weight.shape[-2:], grad.device
    grad_x = grad_weight = grad_bias = report = None
    if of_bias:
        grad_bias = as_rows(grad).sum(0, dtype=torch.promote_types(call.dtype, torch.float32))
    is_frozen = plan.serves and not of_weight and call.offsets is None
    if is_frozen and (torch.is_grad_enabled() or tracer_of(grad) == "transform"):
        return grad @ weight.to(grad.dtype) if of_x else None, None, grad_bias, None
    if torch.is_grad_enabled() and call.offsets is None:
        x = values_of(_saved_input(kept), call.dtype)[:m, :k] if of_weight else None
        x = x if kept.input_link is None else _Linked.apply(x, kept.input_link)
        grad_x, grad_weight = differentiable.gradients(
            call, as_rows(grad), x, weight if of_x else None
        )
        return None if grad_x is None else grad_x.view(shape), grad_weight, grad_bias, None
    checks.refuse_double_backward()

    right = weight_for_backward(call, weight, kept.weight_scale).columns if of_x else None
    if cast is None:
        if is_frozen and plan.grad.along_rows and isinstance(right, Scaled):
            grad, right = with_row_scales_moved(as_rows(grad), right)
        cast = cast_matrix(call, plan.grad, grad, of_x, of_weight)
    if of_x:
        assert cast.rows is not None and right is not None
        grad_x = multiply(call, cast.rows, right, shape, n)
    if of_weight:
        assert cast.columns is not None
        grad_weight = multiply(call, cast.columns.t(), _saved_input(kept), (n, k), m)
    if of_probe:
        report = delayed.report([kept.input_amax, kept.weight_amax, cast.amax], device)
    return grad_x, grad_weight, grad_bias, report


def _saved_input(kept: Residuals) -> Operand:
    assert kept.input is not None
    if (scale := kept.input_scale) is None:
        return kept.input
    return Scaled(kept.input, from_exponents(scale) if kept.is_exponent else scale, kept.input_grid)


def with_row_scales_moved(grad: Tensor, weight: Scaled) -> tuple[Tensor, Scaled]:
    """The input's gradient sums over the weight's rows, and float8 kernels take no scale for each
    term of a sum. So a weight that is not cast again hands its row scales to the gradient."""
    qdata, scale, grid = weight
    if grid is None or grid[0] == WHOLE or grid[1] != WHOLE:
        return grad, weight
    return grad * spread(scale, qdata.shape, grid).t(), Scaled(qdata, scale.new_ones(()), None)


def multiply(
    call: Call,
    a: Operand,
    b: Operand,
    shape: tuple[int, ...],
    k: int,
    bias: Tensor | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`a @ b + bias`, which has `shape` and sums over `k` terms. Neither counts any padding."""
    is_watched = compat.count_dispatch_modes() and compat.is_watched_by_a_mode()
    if not is_watched and call.offsets is None:
        return kernels.matmul(a, b, call.dtype, bias, shape, fast_accum)
    m, n = math.prod(shape[:-1]), shape[-1]
    if call.offsets is not None:
        product = partial(groups.multiply, call, a, b, fast_accum)
    else:
        product = partial(kernels.matmul, a, b, call.dtype, bias, (m, n), fast_accum)
    if not is_watched:
        return product()

    # Tools that count or keep products know only torch's own, so they are shown one of those.
    def factor(x: Operand, rows: int, columns: int) -> Deferred:
        def compute() -> Tensor:
            values = values_of(x, call.dtype)
            return (values[0] if values.ndim == 3 else values)[:rows, :columns]

        return Deferred(
            (rows, columns), call.dtype, (x if isinstance(x, Tensor) else x[0]).device, compute
        )

    left, right = factor(a, m, k), factor(b, k, n)
    right.product = product
    out = torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)
    return with_shape(out, shape)
