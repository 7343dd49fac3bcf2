"""What the float8 operators of a thunder trace run: the casts and products of `nn/products.py`.

A rounded operand travels through the trace as a `Float8Tensor`. Thunder sees a plain tensor, so one
trace serves every granularity that an input may arrive in.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.casts import quantize
from float8_scalar.inference.modules import QuantizedLinear, _as_matrix
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.nn import delayed
from float8_scalar.nn.functional import _parse
from float8_scalar.nn.products import GRAD, Scales, _cast, _weight_for_backward
from float8_scalar.tensor import Float8Tensor, new, scaled

Fixed = Sequence[Tensor | None]


def cast(
    x: Tensor, matrix: int, columns: bool, plan: str, fixed: Fixed, history: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`x` as a matrix, rounded along rows and along columns, and what delayed scaling saw."""
    flat = _as_matrix(plain(x) if matrix == GRAD else x)
    first, second, seen = _cast(_parse(plan), _scales(fixed, history), matrix, flat, True, columns)
    return _carried(first, flat), _carried(second, flat), seen


def recast_weight(
    weight: Tensor, plan: str, fixed: Fixed, history: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The weight for the input's gradient. As in eager, forward does not keep its cast."""
    operand, seen = _weight_for_backward(_parse(plan), _scales(fixed, history), weight)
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
    size = torch.Size(shape[:-1]).numel(), shape[-1]
    bias = None if bias is None else plain(bias).to(dtype)
    return kernels.matmul(left, right, dtype, bias, size, fast_accum).view(shape)


def report(probe: Tensor, *seen: Tensor | None) -> Tensor:
    return delayed.report(seen, probe.device)


def quantize_input(x: Tensor, weight: Tensor, input_scale: Tensor | None, transposed: bool) -> Any:
    """The input of a layer from `quantize_`, whose cast depends on the weight's granularity."""
    layer: Any = SimpleNamespace(input_scale=input_scale, transposed=transposed)
    return quantize(_as_matrix(x), *QuantizedLinear._input_cast(layer, weight, x)).view(x.shape)


def plain(x: Any) -> Any:
    return x.dequantize() if isinstance(x, Float8Tensor) else x


def dequantize(x: Tensor) -> Tensor:
    if not isinstance(x, Float8Tensor) and x.dtype != torch.float32:
        raise TypeError(
            f"dequantize() of a plain {x.dtype} tensor changes its dtype, which a thunder trace "
            "cannot follow; call float() instead"
        )
    return x.dequantize()


def _scales(fixed: Fixed, history: Tensor | None) -> Scales:
    return Scales(fixed, None if history is None else history.amax(1))


def _carried(operand: Any, source: Tensor) -> Tensor:
    if not isinstance(operand, Scaled):
        return operand
    is_source = isinstance(source, Float8Tensor) and operand.qdata is source.qdata
    return source if is_source else new(operand, source.dtype)


def _operand(x: Tensor, letter: str) -> Operand:
    operand = scaled(x) if isinstance(x, Float8Tensor) else x
    return operand.t() if letter == "t" else operand
