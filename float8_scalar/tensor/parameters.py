"""Refusing the writes that update a float8 parameter, or a copy of one.

Neighbouring float8 values are 6% or more apart, so rounding would drop most of an optimizer's step
or of a merged adapter. Other writes, such as a fill or new values, land as on any tensor.
"""

import re
from functools import cache

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.generic.residuals import residual_of
from float8_scalar.tensor.base import BaseState

_ADDS = re.compile(r"add|sub|lerp|_reduce|^_fused_")
_LOST = (
    "this would update a float8 weight, and rounding would lose most of the change. To train the "
    "weight, use f8.optim.AdamW, or call f8.revert(model) first. To merge adapters into it, call "
    "float8_scalar.integrations.peft.merge. Add adapters that rewrite it, such as PiSSA's, before "
    "f8.quantize_. To replace it, use load_state_dict, or write the result of f8.quantize"
)


@cache
def _adds(op: compat.OpOverload) -> bool:
    return op.namespace == "aten" and bool(_ADDS.search(op.overloadpacket.__name__))


def refuse_addition(op: compat.OpOverload, accumulates: bool) -> None:
    """For an op that both reads and writes a parameter."""
    if accumulates or _adds(op):
        raise RuntimeError(_LOST)


def refuse_update(old: Scaled, values: Tensor, new: Scaled, is_partial: bool = False) -> None:
    """For `values` that take the place of a parameter's, and round to `new`. They are an update if
    they lie closer to the old values than zero does, and float8 does not hold them.

    Of a write that `is_partial`, as a clamp is, only the changed values count, and only if rounding
    spoils a good part of the change.
    """
    before, after = (kernels.dequantize(each, values.dtype).float() for each in (old, new))
    counts = values.float() != before if is_partial else True
    change, error = (((values.float() - each) * counts).norm() for each in (before, after))
    is_update = (change < (before * counts).norm()) & (error > change / (4 if is_partial else 256))
    if compat.is_traced(is_update):
        compat.require(~is_update, _LOST)
    elif not is_update.is_meta and is_update:
        raise RuntimeError(_LOST)


def keep_lost(base: BaseState, old: Scaled, values: Tensor, new: Scaled, is_partial: bool) -> None:
    """Of a write to `old`, a box in a trained weight, as a sharded load or an initializer makes it.
    The optimizer takes the residuals over."""
    if not base.is_trained or base.data is None or compat.is_traced(values) or values.is_meta:
        return
    part, lost = lost_under(base, old.qdata), residual_of(values, new)
    part.copy_(
        lost.where(values != kernels.dequantize(old, values.dtype), part) if is_partial else lost
    )


def pass_lost_on(source: BaseState, codes: Tensor, base: BaseState, target: Tensor) -> None:
    """After `codes` were copied to `target`, as when FSDP2 pads a shard."""
    if not base.is_trained or base.data is None or compat.is_traced(target):
        return
    if source.lost is not None:
        lost_under(base, target).copy_(lost_under(source, codes).clone())
    elif base.lost is not None:
        lost_under(base, target).zero_()


def lost_under(base: BaseState, codes: Tensor) -> Tensor:
    """The part of `base.lost` for a view of its codes."""
    assert base.data is not None
    if base.lost is None:
        base.lost = torch.zeros_like(base.data.qdata, dtype=torch.int8)
    start = codes.storage_offset() - base.data.qdata.storage_offset()
    return base.lost.as_strided(codes.shape, codes.stride(), start)
