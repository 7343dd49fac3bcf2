"""How a write lands: dequantize the blocks it may touch, edit them, and quantize what changed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.kernels import Scaled
from float8_scalar.ops.rounding import rounded
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.base import BaseState, geometry_of, permutation
from float8_scalar.tensor.geometry import Geometry, place
from float8_scalar.tensor.parameters import keep_lost, refuse_update


def base_data(t: Float8Tensor) -> Scaled:
    if t._base_state.data is None:
        raise RuntimeError(
            "cannot write to this view of a Float8Tensor: it crossed the boundary of a compiled "
            "graph without its base, whose scales the write may change. Pass or return the whole "
            "tensor and take the view where you write, or write to a clone()"
        )
    if t._base_state.refusal is not None:
        raise RuntimeError(t._base_state.refusal)
    return t._base_state.data


def whole_data(t: Tensor) -> Scaled | None:
    """The base's data as `t` sees it, if `t` is that base or a transpose of it."""
    if not isinstance(t, Float8Tensor):
        return None
    base = base_data(t)
    if not t._is_subview or t.qdata is base.qdata:
        return base
    dims = permutation(base, geometry_of(t.qdata), t._grid)
    if dims is None:
        return None
    return Scaled(t.qdata, base.scale.permute(dims) if base.grid else base.scale, t._grid)


def store(base: BaseState, target: Scaled, qdata: Tensor | None, scale: Tensor) -> None:
    """Overwrite `target`, which is the data of `base`, a transpose of it or a box of blocks."""
    if qdata is not None:
        traced = compat.is_functional(target.qdata)
        target.qdata.copy_(_in_own_buffer(qdata, target.qdata) if traced else qdata)
    target.scale.copy_(scale)
    for reference_ in base.traced_views:
        view = reference_()
        if view is not None and view._base_state is base and view._scale_is_copy:
            view._scale = view._current_scale()


def _in_own_buffer(qdata: Tensor, target: Tensor) -> Tensor:
    """`qdata`, in a form for which Inductor must allocate a buffer with the strides of `target`.

    A graph may return a view of an input that it wrote to. AOTAutograd rebuilds that view at the
    offset of the compiled result, which is right only in such a buffer. Inductor drops plain
    copies, but it keeps the xor, and it honours `as_strided`.
    """
    raw = torch.empty_like(target, dtype=torch.uint8).copy_(qdata.view(torch.uint8)) ^ 0
    return raw.as_strided(target.shape, target.stride()).view(target.dtype)


class WriteBuffer:
    """A plain copy of what `targets`, which share a base, can reach. Ops edit it in place."""

    def __init__(self, targets: Sequence[Float8Tensor]) -> None:
        self.base, self.dtype = targets[0]._base_state, targets[0].dtype
        data = base_data(targets[0])
        self.box = _box(data, targets) if self.base.vet is None else data
        self.values = kernels.dequantize(self.box, self.dtype)
        self.replaced = False  # whether a value that stays the same does so by chance
        self.cropped = self.box is not self.base.data

    def view(self, t: Float8Tensor) -> Tensor:
        """The part of the buffer that stands for `t`."""
        if not t._is_subview:
            return self.values.detach()  # an op may resize it
        size, stride, offset = geometry_of(t.qdata)
        box = geometry_of(self.box.qdata)
        if not self.cropped:
            return self.values.as_strided(size, stride, offset - box.offset)
        placement = place(Geometry(size, stride, offset), box)
        assert placement is not None, "the box was cut to hold every target"
        strides, moves = self.values.stride(), placement.moves
        return self.values.as_strided(
            size,
            [strides[moves[d][0]] * moves[d][1] if d in moves else 0 for d in range(t.ndim)],
            sum(index * step for index, step in zip(placement.first, strides, strict=True)),
        )

    def rounded(self) -> Scaled:
        """What the box is to hold. This raises if the values do not fit, and stores nothing."""
        result = rounded(self.box, self.values, self.base.pow2, self.replaced)
        if self.base.vet is not None:
            self.base.vet(self.box, self.values)
        if self.base.is_parameter or self.base.from_weights:
            refuse_update(self.box, self.values, result, is_partial=True)
            keep_lost(self.base, self.box, self.values, result, is_partial=True)
        return result


def _box(data: Scaled, targets: Sequence[Float8Tensor]) -> Scaled:
    """The smallest box of whole blocks around the targets, or else `data` itself."""
    qdata, scale, grid = data
    if grid is None or compat.is_traced(qdata) or not all(t._is_subview for t in targets):
        return data
    found = [place(geometry_of(t.qdata), geometry_of(qdata)) for t in targets if t.numel()]
    placements = [placement for placement in found if placement is not None]
    if len(placements) < len(targets):
        return data
    axes = list(grid)
    for dim, (block, offset) in enumerate(grid):
        if block is not None:
            first = (min(p.first[dim] for p in placements) + offset) // block
            end = (max(p.last[dim] for p in placements) + offset) // block + 1
            start = max(first * block - offset, 0)
            qdata = torch.ops.aten.slice(qdata, dim, start, end * block - offset)
            scale, axes[dim] = (
                scale.narrow(dim, first, end - first),
                (block, 0 if first else offset),
            )
    return Scaled(qdata, scale, tuple(axes))
