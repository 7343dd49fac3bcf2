"""Keeping a running average in float8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.blocks import EACH, WHOLE, Grid, scale_shape
from float8_scalar.formats import FORMATS, scale_dtype
from float8_scalar.kernels import Encoding, Scaled
from float8_scalar.kernels.reference import floor_pow2
from float8_scalar.kernels.scales import spread
from float8_scalar.tensor import Float8Tensor, new

DTYPE = torch.float8_e4m3fn
BLOCK = 128
_LIMITS = FORMATS[DTYPE]
_SMALLEST_NORMAL = 2.0 ** (1 - _LIMITS.bias)
_SPACING = 2.0**-_LIMITS.mantissa_bits


def moment_grid(shape: Sequence[int]) -> Grid:
    """Blocks of about `BLOCK` neighbours, taken from the trailing dimensions."""
    axes, covered = [], 1
    for size in reversed(shape):
        if covered >= BLOCK * 3 // 4:
            axes.append(EACH)
        elif covered * size < 2 * BLOCK:
            axes.append(WHOLE)
            covered *= max(size, 1)
        else:
            axes.append((-(-BLOCK // covered), 0))
            covered = BLOCK
    return tuple(reversed(axes)) or None


def zeros_like(param: Tensor) -> Float8Tensor:
    grid, dtype = moment_grid(param.shape), scale_dtype(param.dtype)
    scale = param.new_ones(scale_shape(param.shape, grid), dtype=dtype)
    return new(Scaled(param.new_zeros(param.shape, dtype=DTYPE), scale, grid), dtype)


def dither(step: Tensor, like: Tensor) -> Tensor:
    """Thresholds in [0, 1) that sweep the interval evenly as `step` counts up.

    They are a function of the step and the column, not random, so replicas stay identical and a
    resumed run repeats. The multipliers are 2 ** 24 over the golden ratio and the plastic number.
    """
    columns = torch.arange(like.shape[-1] if like.ndim else 1, device=like.device)
    phase = (step.long() * 10_368_889 + columns * 12_664_745) & 0xFF_FFFF
    return (phase.to(like.dtype) * 2.0**-24).reshape(like.shape[-1:])


def encode(values: Tensor, grid: Grid, threshold: Tensor | float, positive: bool) -> Scaled:
    """Round up with a probability that is the distance from the value below.

    Rounding to nearest would undo any change under 3%, so a slow average would never move. With
    `positive`, a value above zero stays above zero.
    """
    scale = kernels.scale_from_amax(kernels.amax(values, grid), DTYPE)
    quotient = values / spread(scale, values.shape, grid)
    spacing = floor_pow2(quotient.abs().clamp(_SMALLEST_NORMAL, _LIMITS.max)) * _SPACING
    steps = (quotient / spacing + threshold).floor()
    if positive:
        steps = torch.where(values > 0, steps.clamp(min=1), steps)
    qdata = kernels.quantize(steps * spacing, Encoding(DTYPE, None, scale.new_ones(()))).qdata
    return Scaled(qdata, scale, grid)
