"""AdamW on float8 moments in plain torch ops. This defines the state, and what the kernels do."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, Grid
from float8_scalar.kernels import reference
from float8_scalar.kernels.generic import residuals
from float8_scalar.kernels.generic.adamw_folding import fold, unfold
from float8_scalar.kernels.reference import encode_stochastically
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.scales import spread
from float8_scalar.kernels.signatures import AdamWSignature

FORMAT = torch.float8_e4m3fn
BLOCK = 128
PIECE = 2**22  # a large parameter is worked through in pieces, which bounds the temporaries
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32's mantissa


class Slot(NamedTuple):
    """A parameter and its state. `rms` is the root of Adam's second moment, which needs half the
    exponent range. The moments are contiguous, on the parameter's `moment_grid`."""

    param: Tensor
    grad: Tensor
    mean: Tensor
    mean_scale: Tensor
    rms: Tensor
    rms_scale: Tensor
    # Where the parameter is float8, `param` holds its codes. See `residuals.py`.
    residual: Tensor | None = None
    scale: Tensor | None = None
    grid: Grid = None
    table: residuals.ScaleTable | None = None  # made for the kernels

    def moments(self) -> tuple[Scaled, Scaled]:
        grid = moment_grid(self.param.shape)
        return Scaled(self.mean, self.mean_scale, grid), Scaled(self.rms, self.rms_scale, grid)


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


@lru_cache(maxsize=1024)
def moment_runs(shape: tuple[int, ...]) -> tuple[int, int]:
    """That grid in memory: runs of the first number of elements, each cut into blocks of the
    second, which is below 256. The last block of a run may be shorter."""
    axes = [pair for pair in zip(shape, moment_grid(shape) or (), strict=True) if pair[1] != EACH]
    length = math.prod(size for size, _ in axes)
    return length, math.prod(block or size for size, (block, _) in axes)


def dither(step: Tensor, columns: Tensor) -> Tensor:
    """Thresholds in [0, 1) that sweep the interval evenly as `step` counts up.

    They are a function of the step and the column, not random, so replicas stay identical and a
    resumed run repeats. The multipliers are 2 ** 24 over the golden ratio and the plastic number.
    """
    return ((step * 10_368_889 + columns * 12_664_745) & 0xFF_FFFF) * 2.0**-24


def encode_moments(
    mean: Tensor, rms: Tensor, grid: Grid, threshold: Tensor | float, eps: Tensor
) -> tuple[Scaled, Scaled]:
    """Both moments as they are stored. `eps` is what a step adds to `rms`."""
    mean, rms, rms_scale = fold(mean, rms, grid, eps / 16)
    negated = ((spread(rms_scale, rms.shape, grid) < 0) & ~(rms < 0)).to(torch.uint8) << 7
    rms = rms.abs()
    rms_codes = encode_stochastically(rms, rms_scale.abs(), grid, FORMAT, threshold, positive=True)
    # A step is a ratio, so the first moment follows the root's rounding, which then cancels.
    rounded = reference.dequantize(Scaled(rms_codes, rms_scale.abs(), grid), rms.dtype)
    mean = torch.where(rms > 0, mean * ((rounded + eps) / (rms + eps)), mean)
    mean_scale = reference.scale_from_amax(reference.amax(mean, grid), FORMAT)
    return (
        Scaled(encode_stochastically(mean, mean_scale, grid, FORMAT, threshold), mean_scale, grid),
        Scaled((rms_codes.view(torch.uint8) | negated).view(FORMAT), rms_scale, grid),
    )


def _noise(x: Tensor, bits: int, step: Tensor, start: int) -> Tensor:
    """From a 32-bit hash of the step and of each element's index, which begins at `start`."""
    index = torch.arange(start, start + x.numel(), device=x.device).view(x.shape)
    mixed = ((index + step * 0x632B_E5AB) & 0xFFFF_FFFF) * 0x2C1B_3C6D & 0xFFFF_FFFF
    mixed = (mixed ^ (mixed >> 15)) * 0x297A_2D39 & 0xFFFF_FFFF
    return (mixed >> (32 - bits)).int()


def round_stochastically(x: Tensor, dtype: torch.dtype, step: Tensor, start: int) -> Tensor:
    """To one of the two neighbours in a 16-bit `dtype`, so that a small step counts on average."""
    noise = _noise(x, DROPPED_BITS[dtype], step, start)
    # Subnormal numbers are spaced as those of the lowest octave are, so they are rounded there.
    tiny = torch.finfo(dtype).tiny
    lift = (x.abs() < tiny) * (tiny if dtype == torch.float16 else 0.0)
    rounded = ((x.abs() + lift).view(torch.int32) + noise) & -(1 << DROPPED_BITS[dtype])
    return torch.where(x == x, (rounded.view(x.dtype) - lift).copysign(x), x)


def update(slot: Slot, grid: Grid, step: Tensor, factors: Tensor, start: int) -> None:
    keep1, take1, keep2, take2, shrink, size, floor = factors.unbind()
    param, wide, shape = slot.param, factors.dtype, slot.param.shape
    grad = slot.grad.to(wide)
    mean, old = unfold(
        reference.dequantize(Scaled(slot.mean, slot.mean_scale, grid), wide),
        reference.dequantize(Scaled(slot.rms, slot.rms_scale, grid), wide),
        spread(slot.rms_scale, shape, grid),
    )
    mean, old = mean * keep1 + grad * take1, (old * keep2).abs()
    # A hypotenuse that squares neither side, so a gradient of 1e-25 does not vanish.
    new = (grad * take2).abs()
    larger = torch.maximum(old, new)
    ratio = torch.minimum(old, new) / larger.clamp(min=torch.finfo(wide).tiny)
    rms = larger * (1 + ratio * ratio).sqrt()
    change = size * mean / (rms + floor)
    if slot.residual is not None and slot.table is not None:
        before, after = residuals.looked_up(slot.table, start, param)
        moved = residuals.joined(param, slot.residual) * before * shrink - change
        noise = _noise(moved, residuals.DROPPED, step, start)
        moved, residual = residuals.split(moved / after, noise)
        slot.residual.copy_(residual)
    else:
        moved = param.to(wide) * shrink - change
    if param.dtype in DROPPED_BITS:
        moved = round_stochastically(moved, param.dtype, step, start)
    param.copy_(moved)
    columns = torch.arange(shape[-1] if shape else 1, device=param.device).view(shape[-1:])
    threshold = dither(step, columns).to(wide)
    new_mean, new_rms = encode_moments(mean, rms, grid, threshold, floor)
    for target, source in zip(slot[2:6], (*new_mean[:2], *new_rms[:2]), strict=True):
        target.copy_(source)


def _pieces(slot: Slot, grid: Grid) -> Iterator[tuple[Slot, int]]:
    """Rows that hold whole blocks, each with the index of its first element."""
    param, block = slot.param, grid and grid[0][0]
    if param.ndim < 2 or param.numel() <= PIECE or not block:
        yield slot, 0
        return
    width = param.numel() // len(param)
    rows = max(PIECE // width // block, 1) * block
    for start in range(0, len(param), rows):
        data, scales = slice(start, start + rows), slice(start // block, (start + rows) // block)
        indices = data, data, data, scales, data, scales
        parts = (x[index] for x, index in zip(slot[:6], indices, strict=True))
        piece = Slot(*parts)  # type: ignore[arg-type]
        residual = None if slot.residual is None else slot.residual[data]
        yield piece._replace(residual=residual, table=slot.table), start * width


def run(signature: AdamWSignature, slots: list[Slot], steps: Tensor, factors: Tensor) -> list[Slot]:
    for slot, step, own in zip(slots, steps, factors, strict=True):
        grid = moment_grid(slot.param.shape)
        for piece, start in _pieces(slot, grid):
            update(piece, grid, step, own, start)
    return slots
