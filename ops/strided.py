"""Aliases, and views whose dimensions do not map one to one."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import EACH, Axes
from float8_scalar.compat import OpOverload
from float8_scalar.kernels import Scaled
from float8_scalar.ops.common import aten, become, compact, per_element, register_view, view_rule
from float8_scalar.tensor import Float8Tensor, adopt, dequantize_no_grad, scaled, view_of
from float8_scalar.tensor.base import geometry_of, read_scale
from float8_scalar.tensor.dispatch import rule
from float8_scalar.tensor.geometry import Geometry, view_grid


@rule(aten.alias.default, aten.lift_fresh.default, result="view")
def alias(op: OpOverload, t: Float8Tensor) -> Float8Tensor:
    return view_of(t, scaled(t), t._scale_is_copy, t._is_subview)


@rule(aten.detach.default, result="view")
def detach(op: OpOverload, t: Float8Tensor) -> Tensor:
    """Autograd detaches a gradient to keep it as `.grad`, where later ones are added in place."""
    return dequantize_no_grad(t) if compat.is_storing_gradient() else alias(op, t)


@view_rule(aten.diagonal.default)
def diagonal(
    data: Scaled, view: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> tuple[Tensor, Axes]:
    dims = dim1 % data.qdata.ndim, dim2 % data.qdata.ndim
    scale, grid = per_element(data, dims)
    kept = (axis for dim, axis in enumerate(grid) if dim not in dims)
    return compact(scale.diagonal(offset, dim1, dim2), (*kept, EACH))


@view_rule(aten.unfold.default)
def unfold(data: Scaled, view: Tensor, dim: int, size: int, step: int) -> tuple[Tensor, Axes]:
    scale, grid = per_element(data, [dim])
    return compact(scale.unfold(dim, size, step), (*grid, EACH))


def as_strided(op: OpOverload, t: Float8Tensor, *args: object, **kwargs: Any) -> Float8Tensor:
    """The strides address the base's storage, so the scale comes from the base too."""
    qdata = op(t.qdata, *args, **kwargs)
    base = t._base_state.data or scaled(t)
    if compat.is_zero(qdata.numel()):
        return view_of(t, Scaled(qdata, t._scale.new_ones(()), None), False)
    if compat.surely_equal(_numbers(qdata), _numbers(t.qdata)):
        return alias(op, t)
    if base.grid is None and t._base_state.data is not None and _lies_within(qdata, base.qdata):
        return view_of(t, Scaled(qdata, base.scale, None), False)
    view, layout = _concrete(qdata), _concrete(base.qdata)
    grid = view_grid(view, layout, base.grid or ((None, 0),) * base.qdata.ndim)
    if grid is None:
        raise RuntimeError(
            f"as_strided{tuple(view)} reaches bytes that this Float8Tensor has no scale for; "
            "apply it to the whole tensor, or to .dequantize()"
        )
    grid = (base.grid and grid) or None
    return view_of(t, Scaled(qdata, read_scale(base, view, grid), grid), True)


register_view(as_strided, [aten.as_strided.default])


def _numbers(x: Tensor) -> tuple[Any, ...]:
    return *x.shape, *x.stride(), x.storage_offset()


def _lies_within(x: Tensor, dense: Tensor) -> bool:
    start = x.storage_offset() - dense.storage_offset()
    return start >= 0 and start + geometry_of(x).reach() < dense.numel()


def _concrete(x: Tensor) -> Geometry:
    size, stride, offset = geometry_of(x)
    return Geometry([int(n) for n in size], [int(n) for n in stride], int(offset))


@rule(aten.resize_.default, result="view")
def resize_(op: OpOverload, t: Float8Tensor, size: Sequence[int], **kwargs: Any) -> Tensor:
    if list(size) == list(t.shape) and kwargs.get("memory_format") is None:
        return t
    if math.prod(size) > t.numel() or not t.is_contiguous():
        raise RuntimeError(
            f"a Float8Tensor of shape {tuple(t.shape)} cannot be resized to {tuple(size)}: only a "
            "contiguous one can, and only to shrink; quantize a tensor of the new size instead"
        )
    stride = t.qdata.new_empty(0, device="meta").resize_(size, **kwargs).stride()
    return become(t, as_strided(aten.as_strided.default, t, size, stride))


@rule(aten.resize_as_.default, result="view")
def resize_as_(op: OpOverload, t: Tensor, other: Tensor, **kwargs: Any) -> Tensor:
    return aten.resize_(t, other.shape, **kwargs)


@rule(aten.set_.source_Tensor, result="view")
def set_(op: OpOverload, t: Tensor, source: Tensor) -> Tensor:
    if not (isinstance(t, Float8Tensor) and isinstance(source, Float8Tensor)):
        raise TypeError("set_ cannot share storage between float8 and plain tensors; use copy_")
    if (t.dtype, t.device) != (source.dtype, source.device):
        raise TypeError(
            f"set_ needs a source of {t.dtype} on {t.device}, not of {source.dtype} on "
            f"{source.device}; convert it with .to() first"
        )
    compat.share_storage(t, source)
    adopt(t, source)
    return become(t, source)
