"""How the input of a quantized layer is rounded."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar.blocks import Block, Grid, block_of, grid_of
from float8_scalar.cast import Cast, cast_on
from float8_scalar.formats import scale_dtype
from float8_scalar.tensor import Float8Tensor, quantize
from float8_scalar.tensor.dtensors import local

InputCast = tuple[torch.dtype, Block, Tensor | str]  # the arguments of `quantize`


def input_format(weights: torch.dtype) -> torch.dtype:
    fnuz = weights in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    return torch.float8_e4m3fnuz if fnuz else torch.float8_e4m3fn


def input_rule(width: int | None) -> str:
    return "pow2" if width == 32 else "amax"  # MX kernels take exponents


def input_cast(x: Tensor, weight: Tensor, scale: Tensor | None, transposed: bool) -> InputCast:
    dtype, block, weight = torch.float8_e4m3fn, None, local(weight)
    if isinstance(weight, Float8Tensor):
        dtype, block = weight.qdata.dtype, weight.block
    return _cast_beside(x, dtype, block, scale, transposed)


@cache
def dynamic_input_cast(weights: torch.dtype, grid: Grid) -> Cast:
    """With no calibrated scale. `grid` is the weight's, as (in_features, out_features)."""
    dtype, block, rule = _dynamic_cast(weights, block_of(grid), transposed=True)
    return cast_on(dtype, grid_of(block, 2), rule)


def _cast_beside(
    x: Tensor, weights: torch.dtype, block: Block, scale: Tensor | None, transposed: bool
) -> InputCast:
    if scale is not None:
        return input_format(weights), None, scale.to(scale_dtype(x.dtype))
    return _dynamic_cast(weights, block, transposed)


def _dynamic_cast(weights: torch.dtype, block: Block, transposed: bool) -> InputCast:
    """Inputs are cut along their features as the weight is, which is what GPU kernels take."""
    dtype = input_format(weights)
    if block is None:
        return dtype, None, "amax"
    width = block[0 if transposed else 1]
    return dtype, (1, width), input_rule(width)


def quantize_input(rows: Tensor, weight: Tensor, scale: Tensor | None, transposed: bool) -> Tensor:
    return quantize(rows, *input_cast(rows, weight, scale, transposed))


def traced_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    activations: bool,
    scale: Tensor | None,
    weight_format: tuple[torch.dtype, Block] | None = None,
) -> Tensor:
    """The layer's product by torch's own ops, which every tracer and transform understands.
    `weight_format` is what a weight was, if an offload to disk has made it plain."""
    matrix = weight.t() if transposed else weight
    if not activations:
        return F.linear(x, matrix, bias)
    rows = x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)
    if weight_format is not None and type(weight) is torch.nn.Parameter:
        rows = quantize(rows, *_cast_beside(x, *weight_format, scale, transposed))
    else:
        rows = quantize_input(rows, weight, scale, transposed)
    return F.linear(rows, matrix, bias).view(*x.shape[:-1], matrix.shape[0])
