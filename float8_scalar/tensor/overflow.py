"""Keeping finite values finite at the top of their dtype's range."""

import math

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.cast import Cast
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.compat import is_untraced


def quantize(x: Tensor, cast: Cast) -> Scaled:
    """`kernels.quantize`, with a result in which no finite value of `x` dequantizes to inf."""
    data = kernels.quantize(x, cast)
    if not isinstance(cast.scale, str) or cast.scale == "pow2":
        return kept_finite(data, x)
    if x.dtype == torch.float64:  # the scale of its largest value rounds up
        limit = math.nextafter(torch.finfo(x.dtype).max / FORMATS[cast.dtype].max, 0)
        return data._replace(scale=data.scale.clamp(max=limit))
    return data


def kept_finite(data: Scaled, x: Tensor) -> Scaled:
    """`data`, which encodes `x`, with the next code towards zero wherever a finite value was
    rounded up beyond the dtype of `x`."""
    qdata, scale, _ = data
    safe = torch.finfo(x.dtype).max / FORMATS[qdata.dtype].max * (1 - 2.0**-20)
    if is_on_host(scale) and not (scale.abs() > safe).any():
        return data
    beyond = kernels.dequantize(data, x.dtype).isinf() & (x.abs() < math.inf)
    return data._replace(qdata=(qdata.view(torch.uint8) - beyond.byte()).view(qdata.dtype))


def is_on_host(x: Tensor) -> bool:
    """Whether Python can branch on the values of `x`, with no wait and no tracer to miss it."""
    return x.is_cpu and is_untraced(x)
