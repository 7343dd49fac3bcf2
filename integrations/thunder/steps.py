"""What the float8 operators of a thunder trace run: the casts and products of eager mode.

A rounded operand travels through the trace as a `Float8Tensor`. Thunder sees a plain tensor, so one
trace serves every granularity that an input may arrive in.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.scaled import as_rows
from float8_scalar.nn.quantized import recipe_beside
from float8_scalar.products import casting, delayed
from float8_scalar.products.plans import Call, plan_of
from float8_scalar.products.product import rounded_input
from float8_scalar.products.recipe_args import recipe_from
from float8_scalar.tensor import Float8Tensor, maybe_dequantize, new, scaled


def cast(
    x: Tensor,
    matrix: str,
    columns: bool,
    recipe: str,
    scales: Sequence[Tensor],
    past: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`x` as a matrix, rounded along rows and along columns, and what delayed scaling saw.
    `matrix` is "input", "weight" or "grad"."""
    flat = as_rows(maybe_dequantize(x) if matrix == "grad" else x)
    call = Call(plan_of(recipe_from(recipe, scales), x.device), x.dtype, past)
    first, second, seen = casting.cast_matrix(call, getattr(call.plan, matrix), flat, True, columns)
    return _carried(first, flat), _carried(second if columns else flat, flat), seen


def recast_weight(
    weight: Tensor, recipe: str, scales: Sequence[Tensor], past: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The weight for the input's gradient. As in eager, forward does not keep its cast."""
    plan = plan_of(recipe_from(recipe, scales), weight.device)
    _, operand, seen = casting.weight_for_backward(Call(plan, weight.dtype, past), weight)
    return _carried(operand, weight), seen


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    layout: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """`a @ b + bias`, viewed as `shape`. `layout` has a "t" for each operand to transpose."""
    left, right = (_operand(x, letter) for x, letter in zip((a, b), layout, strict=True))
    bias = None if bias is None else maybe_dequantize(bias).to(dtype)
    return kernels.matmul(left, right, dtype, bias, tuple(shape), fast_accum)


def quantize_input(
    rows: Tensor, weight: Tensor, transposed: bool, rule: str | None, scale: Tensor | None
) -> Tensor:
    """As a quantized layer rounds it, which only the weight itself can tell."""
    return rounded_input(rows, recipe_beside(weight, None, transposed, rule, scale))


def report(probe: Tensor, *seen: Tensor | None) -> Tensor:
    return delayed.report(seen, probe.device)


def dequantize(x: Tensor) -> Tensor:
    if not isinstance(x, Float8Tensor) and x.dtype != torch.float32:
        raise TypeError(
            f"dequantize() of a plain {x.dtype} tensor changes its dtype, which a thunder trace "
            "cannot follow; call float() instead"
        )
    return x.dequantize()


def _carried(operand: Operand | None, source: Tensor) -> Tensor:
    assert operand is not None
    if not isinstance(operand, Scaled):
        return operand
    is_source = isinstance(source, Float8Tensor) and operand.qdata is source.qdata
    return source if is_source else new(operand, source.dtype)


def _operand(x: Tensor, letter: str) -> Operand:
    operand = scaled(x) if isinstance(x, Float8Tensor) else x
    return operand.t() if letter == "t" else operand
