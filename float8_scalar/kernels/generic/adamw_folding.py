"""Folding a block of AdamW's moments whose range is wider than e4m3's 15 octaves.

One large gradient would leave its neighbours no code but the smallest, and they would stall. So the
roots of second moments below a *knee*, 6 octaves under the block's largest, are stored larger than
they are: `top`, the power of two above them, goes to half the knee, and each `slope` octaves below
it take one octave. A first moment gets the same factor, so the stored pair has the true ratio.

The scale of a folded block's roots is negative. Its mantissa holds the slope and the exponents of
`top` and the knee. A write that moves the scale by a power of two keeps them. The enlarged roots
have negative values, so that a copy without the scale cannot pass for the true ones.

A float's bits, read as an integer, serve as its logarithm, which every back end computes alike.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import Grid
from float8_scalar.kernels import reference
from float8_scalar.kernels.scales import reduce_blocks, spread

RANGE, KNEE, SPAN = 15, 6, 6  # octaves: that need no fold; above the knee; for all below it
MAX_SLOPE = 31


class _Layout(NamedTuple):
    integer: torch.dtype
    mantissa: int  # bits
    exponent: int


_LAYOUTS = {torch.float32: _Layout(torch.int32, 23, 8), torch.float64: _Layout(torch.int64, 52, 11)}


def unfold(mean: Tensor, rms: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The true moments, from the stored values and the scale of each element of `rms`."""
    integer, shift, width = _LAYOUTS[rms.dtype]
    octave, fields, stored = 1 << shift, scale.view(integer), rms.abs().view(integer)
    knee, top = (((fields >> at) & ((1 << width) - 1)) << shift for at in (0, width))
    slope = (fields >> 2 * width) & MAX_SLOPE
    depth = (knee - octave - stored).clamp(-octave, 8 * octave)
    # The upper bound matters only where an edit has garbled the fields.
    true = torch.minimum(top - depth * slope, stored + 5 * octave).clamp(min=octave).view(rms.dtype)
    is_low = (scale < 0) & (stored < knee - octave // 2)
    # A root that was masked no longer says by how much its first moment was enlarged.
    true_mean = torch.where(rms == 0, 0, mean / rms.abs() * true)
    return torch.where(is_low, true_mean, mean), torch.where(is_low & (rms != 0), true, rms)


def fold(mean: Tensor, rms: Tensor, grid: Grid, least: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The moments to store, and the scale of `rms`. Roots under `least` need not be told apart."""
    integer, shift, width = _LAYOUTS[rms.dtype]
    octave, largest = 1 << shift, reference.amax(rms, grid)
    peak, counts = largest.view(integer), (rms > 0) & (rms < math.inf)
    raised = torch.maximum(rms, least.clamp(min=torch.finfo(rms.dtype).tiny))
    bits = raised.view(integer)

    def each(x: Tensor) -> Tensor:
        return spread(x, rms.shape, grid)

    gap = reduce_blocks(torch.where(counts, each(peak) - bits, 0).clamp(min=0), grid)
    is_wide, knee = gap > RANGE * octave, (peak >> shift) - KNEE
    is_low = each(is_wide) & counts & (bits >> shift < each(knee))
    top = (reduce_blocks(torch.where(is_low, bits, 0), grid) >> shift) + 1
    slope = ((top - ((peak - gap) >> shift) + SPAN - 1) // SPAN).clamp(1, MAX_SLOPE)
    depth = (((each(top) << shift) - bits) // each(slope)).clamp(0, SPAN * octave)
    stored = (((each(knee) - 1) << shift) - depth).view(rms.dtype)

    plain = reference.scale_from_amax(largest, torch.float8_e4m3fn)
    fields = knee | top << width | slope << 2 * width
    # The least number with that mantissa which is no smaller than the plain scale.
    marked = ((plain.view(integer) - fields + octave - 1) & -octave) + fields
    return (
        torch.where(is_low, mean / raised * stored, mean),
        torch.where(is_low, -stored, rms),
        torch.where(is_wide, -marked.view(rms.dtype), plain),
    )
