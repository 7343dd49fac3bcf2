"""`cat` and `stack`: refine the inputs to a common grid, and join bytes and scales."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import Axis, common_axis, common_block, replace
from float8_scalar.compat import OpOverload
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import refine, refine_dim
from float8_scalar.ops.common import aten, axes_of, like, raw
from float8_scalar.tensor import Float8Tensor, scaled
from float8_scalar.tensor.dispatch import rule


def _one_format(tensors: Sequence[Tensor]) -> bool:
    formats = {t.qdata.dtype if isinstance(t, Float8Tensor) else None for t in tensors}
    return len(formats) == 1 and None not in formats


@rule(aten.cat.default, result="float8")
def cat(op: OpOverload, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    # A cache often starts as a plain empty tensor, which adds its dtype and nothing else.
    kept = [t for t in tensors if isinstance(t, Float8Tensor) or not compat.is_zero(t.numel())]
    dtype = reduce(torch.promote_types, (t.dtype for t in tensors))
    if not _one_format(kept) or not dtype.is_floating_point:
        return NotImplemented
    joined = op([raw(t) if isinstance(t, Float8Tensor) else t.byte() for t in tensors], dim)
    inputs = [scaled(t) for t in kept if not compat.is_zero(t.numel())]
    if not inputs:
        return like(kept[0], joined, kept[0]._scale.new_ones(()), None, dtype)
    dim %= joined.ndim
    others = tuple(reduce(common_axis, axes) for axes in zip(*map(axes_of, inputs), strict=True))
    axis = _joined_axis(inputs, dim)
    scales = [_on_grid(each, others, dim, axis) for each in inputs]
    pow2 = all(t._base_state.pow2 for t in kept)
    return like(kept[0], joined, torch.cat(scales, dim), replace(others, dim, axis), dtype, pow2)


def _joined_axis(inputs: Sequence[Scaled], dim: int) -> Axis:
    """The coarsest axis with a boundary at each joint, and wherever an input has one."""
    if len(inputs) == 1:
        return axes_of(inputs[0])[dim]
    sizes = [each.qdata.shape[dim] for each in inputs]
    cuts = sizes[:-1]
    for each in inputs:
        block, offset = axes_of(each)[dim]
        if block is not None:
            cuts += [block, offset]
    # A symbolic size becomes a constant here: other blocks than eager's would round a later write
    # in another way.
    first = axes_of(inputs[0])[dim][0] or int(sizes[0])
    return common_block(first, *cuts), 0


def _on_grid(each: Scaled, others: tuple[Axis, ...], dim: int, axis: Axis) -> Tensor:
    own, shape = axes_of(each)[dim], each.qdata.shape
    scale = refine(each.scale, shape, each.grid, replace(others, dim, own))
    return refine_dim(scale, dim, shape[dim], own, axis)


@rule(aten.stack.default, result="float8")
def stack(op: OpOverload, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not _one_format(tensors) or any(t.shape != tensors[0].shape for t in tensors):
        return NotImplemented
    return cat(aten.cat.default, [t.unsqueeze(dim) for t in tensors], dim)
