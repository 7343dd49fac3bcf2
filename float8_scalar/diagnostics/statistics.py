"""What one cast does to one matrix, as sums that add up over calls."""

import math

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.cast import Cast
from float8_scalar.formats import FORMATS
from float8_scalar.kernels.scales import spread

SUMS = ("count", "non_finite", "nonzero", "underflow", "saturated", "signal", "noise")


def measure(x: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
    """The largest finite magnitude and the `SUMS`, on the device of `x`, with no host sync."""
    limits = FORMATS[cast.dtype]
    scaled = kernels.quantize(x, cast)
    x = x.to(scaled.scale.dtype)
    finite = x.isfinite()
    error = torch.where(finite, kernels.dequantize(scaled, x.dtype) - x, 0)
    x = torch.where(finite, x, 0)
    size = (x / spread(scaled.scale, x.shape, scaled.grid)).abs()
    # Up to half a step above the maximum, a value would round down to it anyway.
    top = limits.max + 2.0 ** (math.floor(math.log2(limits.max)) - limits.mantissa_bits - 1)
    counts = [~finite, x != 0, (x != 0) & (size < 2.0 ** (1 - limits.bias)), size > top]
    sums = [torch.full((), x.numel(), device=x.device), *(mask.sum() for mask in counts)]
    sums += [torch.linalg.vector_norm(v, dtype=torch.float64) ** 2 for v in (x, error)]
    return kernels.amax(x, None), torch.stack([value.double() for value in sums])


def summarise(amax: Tensor, sums: Tensor) -> dict[str, float]:
    total = dict(zip(SUMS, sums.tolist(), strict=True))
    exact = total["noise"] == 0
    return {
        "amax": amax.item(),
        "underflow": total["underflow"] / max(total["nonzero"], 1),
        "saturated": total["saturated"] / max(total["nonzero"], 1),
        "snr_db": math.inf if exact else 10 * math.log10(total["signal"] / total["noise"]),
        "non_finite": total["non_finite"] / max(total["count"], 1),
    }
