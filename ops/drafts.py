"""How a write lands: decode the blocks that it may touch, edit them, and encode what changed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Grid
from float8_scalar.geometry import Geometry, place
from float8_scalar.kernels import Encoding, Scaled, reference
from float8_scalar.kernels.scales import reduce_blocks, spread
from float8_scalar.roots import Root, geometry_of
from float8_scalar.tensor import Float8Tensor


def root_data(t: Float8Tensor) -> Scaled:
    if t._root.data is None:
        raise RuntimeError(
            "cannot write to this view of a Float8Tensor: it crossed the boundary of a compiled "
            "graph without its base, whose scales the write may change. Pass or return the whole "
            "tensor and take the view where you write, or write to a clone()"
        )
    if t._root.refusal is not None:
        raise RuntimeError(t._root.refusal)
    return t._root.data


def store(root: Root, target: Scaled, qdata: Tensor | None, scale: Tensor) -> None:
    """Overwrite `target`, which is the data of `root` or a box of its blocks."""
    if qdata is not None:
        traced = compat.is_functional(target.qdata)
        target.qdata.copy_(_in_own_buffer(qdata, target.qdata) if traced else qdata)
    target.scale.copy_(scale)
    for reference_ in root.traced_views:
        view = reference_()
        if view is not None and view._root is root and view._scale_is_copy:
            view._scale = view._current_scale()


def _in_own_buffer(qdata: Tensor, target: Tensor) -> Tensor:
    """`qdata`, in a form for which Inductor must allocate a buffer with the strides of `target`.

    A graph may return a view of an input that it wrote to. AOTAutograd rebuilds that view at the
    offset of the compiled result, which is right only in such a buffer. Inductor drops plain
    copies, but it keeps the xor, and it honours `as_strided`.
    """
    raw = torch.empty_like(target, dtype=torch.uint8).copy_(qdata.view(torch.uint8)) ^ 0
    return raw.as_strided(target.shape, target.stride()).view(target.dtype)


def store_blocks(root: Root, target: Scaled, new: Scaled, changed: Tensor) -> None:
    """Take from `new` each block in which an element has `changed`."""
    touched = _any(changed, target.grid)
    mask = spread(touched, changed.shape, target.grid)
    raw = torch.where(mask, new.qdata.view(torch.uint8), target.qdata.view(torch.uint8))
    store(root, target, raw.view(new.qdata.dtype), torch.where(touched, new.scale, target.scale))


def encode(values: Tensor, encoding: Encoding) -> Scaled:
    """Only the reference kernels take a grid with offsets."""
    has_offsets = any(offset for _, offset in encoding.grid or ())
    return (reference if has_offsets else kernels).quantize(values, encoding)


class Draft:
    """A plain copy of what `targets`, which share a root, can reach. Ops edit it in place."""

    def __init__(self, targets: Sequence[Float8Tensor]) -> None:
        self.root, self.dtype = targets[0]._root, targets[0].dtype
        self.box = _box(root_data(targets[0]), targets)
        self.exact = kernels.dequantize(self.box, self.box.scale.dtype)
        self.values = self.exact.to(self.dtype, copy=True)
        self.cropped = self.box is not self.root.data

    def view(self, t: Float8Tensor) -> Tensor:
        """The part of the draft that stands for `t`."""
        if not t._is_part:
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

    def commit(self) -> None:
        qdata, _, grid = self.box
        before, after = self.exact.to(self.dtype), self.values
        same = (before == after) | (before.isnan() & after.isnan())
        merged = torch.where(same, self.exact, after.to(self.exact.dtype))
        scale = self._scale_for(merged, _any(same & (self.exact != 0), grid))
        store_blocks(self.root, self.box, encode(merged, Encoding(qdata.dtype, grid, scale)), ~same)

    def _scale_for(self, merged: Tensor, keeps_values: Tensor) -> Tensor:
        """A block that keeps some of its values moves its scale by a power of two, which leaves
        those exact unless they become subnormal. Any other block gets a fresh scale."""
        qdata, old, grid = self.box
        largest = reference.amax(merged, grid)
        fresh = reference.scale_from_amax(
            largest, qdata.dtype, "pow2" if self.root.pow2 else "amax"
        )
        # The slack stops a rounding error in an unchanged maximum from doubling the scale.
        moved = old * reference.ceil_pow2(fresh / old.abs() * (1 - 2.0**-12))
        return torch.where(keeps_values & moved.isfinite() & (moved != 0), moved, fresh)


def _any(mask: Tensor, grid: Grid) -> Tensor:
    return reduce_blocks(mask.to(torch.uint8), grid) != 0


def _box(data: Scaled, targets: Sequence[Float8Tensor]) -> Scaled:
    """The smallest box of whole blocks around the targets, or else `data` itself."""
    qdata, scale, grid = data
    if grid is None or compat.is_traced(qdata) or not all(t._is_part for t in targets):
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
