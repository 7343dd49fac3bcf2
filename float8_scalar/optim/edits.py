"""Edits of the moments between steps, in blocks that are folded.

There both moments are stored enlarged, and only the stored root says by how much. Masking either,
scaling the mean, and moving or replacing both keep that meaning. Any other edit is refused.
"""

import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from float8_scalar import kernels
from float8_scalar.blocks import Grid, scale_shape
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.generic.adamw_folding import unfold
from float8_scalar.kernels.generic.adamw_reference import FORMAT, moment_grid
from float8_scalar.kernels.scales import reduce_blocks, spread
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad

_APART = (
    "a block of this parameter has one gradient far larger than the rest, so its two moments are "
    "stored enlarged by a factor that only the pair holds, and this edit would lose it. Mask the "
    "moments, or assign new tensors to both, or clear all of that parameter's state"
)


class Scales(NamedTuple):
    """Those of a parameter's last step. A plain copy of a moment, masked or back from the CPU,
    holds folded values and not the scale that unfolds them."""

    mean: Tensor
    rms: Tensor


last_scales = WeakIdKeyDictionary()


def watch(param: Tensor, mean: Float8Tensor, rms: Float8Tensor) -> None:
    """Take these as the moments of `param` from now on."""
    last_scales[param] = Scales(mean._scale, rms._scale)
    mean._base_state.vet = partial(_vet_mean, rms._scale)
    rms._base_state.vet = partial(_vet_rms, weakref.ref(mean))


def are_watched(param: Tensor, mean: Float8Tensor, rms: Float8Tensor) -> bool:
    last = last_scales.get(param)
    return last is not None and last.mean is mean._scale and last.rms is rms._scale


def _any(flags: Tensor, grid: Grid) -> Tensor:
    return reduce_blocks(flags.byte(), grid) != 0


def _refuse(blocks: Tensor) -> None:
    if not blocks.is_meta and blocks.any():
        raise ValueError(_APART)


def _check_masked(old: Scaled, values: Tensor, is_folded: Tensor) -> None:
    is_changed = values != kernels.dequantize(old, values.dtype)
    _refuse(is_folded & _any(is_changed & (values != 0), old.grid))


def _vet_mean(rms_scale: Tensor, old: Scaled, values: Tensor | None) -> None:
    if values is not None:
        _check_masked(old, values, rms_scale < 0)


def _vet_rms(mean: weakref.ref[Float8Tensor], old: Scaled, values: Tensor | None) -> None:
    """A block of zeros gets a fresh scale, so the kernels could not tell that it was folded."""
    is_folded, partner = old.scale < 0, mean()
    if values is None:
        return _refuse(is_folded)
    _check_masked(old, values, is_folded)
    if partner is not None:
        is_cleared = spread(is_folded & ~_any(values != 0, old.grid), values.shape, old.grid)
        partner.qdata.view(torch.uint8).masked_fill_(is_cleared, 0)


def _has_codes(values: Tensor, scale: Tensor, grid: Grid) -> Tensor:
    """For each block, whether its values are codes times `scale`, as a copy of a moment's are."""
    each = spread(scale, values.shape, grid)
    nearest = (values / each).to(FORMAT).to(values.dtype) * each
    tolerance = torch.finfo(torch.bfloat16).eps / 2
    return ~_any(~torch.isclose(values, nearest, rtol=tolerance, atol=0), grid)


def keep_their_meaning(mean: Tensor, rms: Tensor, last: Scales | None) -> bool:
    """Whether these are float8 moments that were moved or replaced as a pair, or had no fold."""
    if not (isinstance(mean, Float8Tensor) and isinstance(rms, Float8Tensor)):
        return False
    if last is None or rms.is_meta or not mean._scale.shape == rms._scale.shape == last.rms.shape:
        return True
    old_mean, old_rms = (each.to(rms.device) for each in last)
    return not ((old_rms < 0) & (rms._scale != old_rms) & (mean._scale == old_mean)).any()


def refuse_multiple(rms: Float8Tensor, last: Scales | None) -> None:
    """A multiple of the last roots has its factor in the scale, whose bits describe the fold."""
    if last is not None and rms._scale.shape == last.rms.shape and last.rms.numel():
        old = last.rms.to(rms.device)
        ratios = rms._scale / old
        is_multiple = torch.isclose(ratios, ratios.max(), rtol=1e-6, atol=0).all() & (ratios > 0)
        _refuse(is_multiple & (ratios != 1) & (old < 0))


def true_moments(mean: Tensor, rms: Tensor, last: Scales | None) -> tuple[Tensor, Tensor]:
    """Of moments in any form. `rms` may also be the root of an assigned `exp_avg_sq`."""
    m, r, grid = dequantize_no_grad(mean), dequantize_no_grad(rms), moment_grid(mean.shape)
    scale = r.new_ones(())
    if isinstance(rms, Float8Tensor):
        scale = spread(rms.scale, rms.shape, rms._grid)
    if last is None or r.is_meta or keep_their_meaning(mean, rms, last):
        return unfold(m, r, scale)
    if last.rms.shape != scale_shape(r.shape, grid):  # where the folded blocks went is unknown
        if isinstance(mean, Float8Tensor) != isinstance(rms, Float8Tensor):
            _refuse((last.rms < 0).any().to(m.device) & (m != 0) & (r != 0))
        return unfold(m, r, scale)
    old_mean, old_rms = (each.to(r) for each in last)
    is_stored = _has_codes(r, old_rms, grid)
    is_enlarged = _has_codes(m, old_mean, grid) | isinstance(mean, Float8Tensor)
    _refuse((old_rms < 0) & (is_stored != is_enlarged) & _any(m != 0, grid) & _any(r != 0, grid))
    is_kept = (old_rms < 0) & is_stored & (is_enlarged | _any(r != 0, grid))
    kept = spread(torch.where(is_kept, old_rms, 1), r.shape, grid)
    return unfold(m, r, torch.where(scale < 0, scale, kept))
