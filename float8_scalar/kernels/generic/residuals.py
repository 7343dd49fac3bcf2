"""A trained weight in two bytes: its e4m3 code, and a residual for what that rounding lost.

Together they are a float with 11 bits of mantissa. The code is its nearest float8 value, and the
residual the signed distance from there, in 256ths of a step. Scales are powers of two, so a new
scale changes neither the code's value nor the residual's meaning. Below e4m3's normal range the
code alone is finer than a typical weight's two bytes, and the residual is 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, count
from float8_scalar.kernels import reference
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.scales import reduce_blocks, refine, spread

FORMAT = torch.float8_e4m3fn
DROPPED = 12  # bits of a float32's mantissa
_STEP = 1 << 20  # from one code to the next, in a float32's bits
_SMALLEST_NORMAL = 2.0**-6
_LARGEST = 448 + 127 / 8  # the last code, with the last residual


class ScaleTable(NamedTuple):
    """A weight's scales before and after a step, for the weight seen as one matrix."""

    old: Tensor
    new: Tensor
    height: int  # of a block
    width: int


def joined(codes: Tensor, residual: Tensor) -> Tensor:
    """In float32, and before the scale. A zero stays one, whatever its residual."""
    values = codes.float()
    moved = (values.view(torch.int32) + (residual.int() << DROPPED)).view(torch.float32)
    return torch.where(values == 0, values, moved)


def precise(weight: Scaled, residual: Tensor) -> Tensor:
    """The weight that the two bytes stand for, in float32."""
    return joined(weight.qdata, residual) * spread(weight.scale, residual.shape, weight.grid)


def residual_of(values: Tensor, rounded: Scaled) -> Tensor:
    """For values that were rounded to the nearest codes. Those of bfloat16 come back exactly."""
    quotient = values.float().abs() / spread(rounded.scale, values.shape, rounded.grid)
    lost = quotient.view(torch.int32) - rounded.qdata.float().abs().view(torch.int32)
    residual = ((lost + (1 << DROPPED - 1)) >> DROPPED).clamp(-128, 127)
    has_one = (quotient >= _SMALLEST_NORMAL) & quotient.isfinite()
    return torch.where(has_one, residual, 0).to(torch.int8).contiguous()


def split(quotient: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Round stochastically to the two bytes, by `noise` below `2 ** DROPPED`. Ties between codes
    round up, since to even would need a residual of 128, and no small step could cross them."""
    size = quotient.abs().clamp(max=_LARGEST)
    fine = (size.view(torch.int32) + noise) & -(1 << DROPPED)
    nearest = (fine + _STEP // 2) & -_STEP
    lifted = ((size + _SMALLEST_NORMAL).view(torch.int32) + (noise << 8)) & -_STEP
    is_normal, is_finite = size >= _SMALLEST_NORMAL, quotient.isfinite()
    low = lifted.view(torch.float32) - _SMALLEST_NORMAL
    value = torch.where(is_normal, nearest.view(torch.float32), low).copysign(quotient)
    residual = torch.where(is_normal & is_finite, (fine - nearest) >> DROPPED, 0)
    return torch.where(is_finite, value, torch.nan).to(FORMAT), residual.to(torch.int8)


def next_scale(weight: Scaled, room: Tensor) -> Tensor:
    """One under which each weight can grow by `room`. A pass must know it before it writes."""
    codes, scale, grid = weight
    # As signed bytes the largest code is a positive one, and as unsigned bytes a negative one.
    positive = reduce_blocks(codes.view(torch.int8), grid).clamp(min=0).view(torch.uint8)
    top = torch.maximum(positive, reduce_blocks(codes.view(torch.uint8), grid) & 0x7F)
    largest = top.view(FORMAT).float().nan_to_num(448.0) * scale.abs() + room.to(scale.dtype)
    return reference.scale_from_amax(largest.nan_to_num(0.0), FORMAT, "pow2")


def scale_table(weight: Scaled, new: Tensor) -> ScaleTable:
    shape, own = weight.qdata.shape, weight.grid or (WHOLE,) * weight.qdata.ndim
    (width, shift), rows = own[-1], max(shape[:-1].numel(), 1)
    last = EACH if shift else own[-1]
    height, offset = own[-2] if len(shape) > 1 else WHOLE
    if all(axis == WHOLE for axis in own[:-1]):
        axes, height = own[:-1], rows
    elif offset or (len(shape) > 2 and shape[-2] % (height or shape[-2])):
        axes, height = (EACH,) * (len(shape) - 1), 1
    else:
        axes, height = (*[EACH] * (len(shape) - 2), own[-2]), height or shape[-2]
    old, new = (
        refine(each, shape, weight.grid, (*axes, last)).reshape(-1, count(shape[-1], last))
        for each in (weight.scale, new)
    )
    return ScaleTable(
        old.contiguous(), new.contiguous(), height, 1 if shift else width or shape[-1]
    )


def looked_up(table: ScaleTable, start: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The old and new scale of each element of some whole rows, which begin at element `start`."""
    width, device = like.shape[-1], like.device
    rows = (torch.arange(like.numel() // width, device=device) + start // width) // table.height
    columns = torch.arange(width, device=device) // table.width
    old, new = (each[rows[:, None], columns].view(like.shape) for each in table[:2])
    return old, new
