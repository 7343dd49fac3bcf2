"""What rules share: registering view rules, and building results."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import EACH, WHOLE, Axes, Grid, grid_of, scale_shape
from float8_scalar.compat import OpOverload
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import refine
from float8_scalar.tensor import Float8Tensor, adopt, new, view_of
from float8_scalar.tensor.dispatch import rule

aten = torch.ops.aten

# Takes the source, the view's bytes and the op's other arguments; gives the view's scale and grid.
ScaleRule = Callable[..., tuple[Tensor, Axes]]


def view_rule(*ops: OpOverload) -> Callable[[ScaleRule], ScaleRule]:
    """Register how a view op moves a scale that has the data's rank.

    The op runs on the bytes first, so its arguments are valid by the time the rule sees them.
    """

    def register(move: ScaleRule) -> ScaleRule:
        def handler(op: OpOverload, t: Float8Tensor, *args: object, **kwargs: Any) -> Tensor:
            return derive(t, op(t.qdata, *args, **kwargs), move, *args, **kwargs)

        register_view(handler, ops)
        return move

    return register


def derive(t: Float8Tensor, qdata: Tensor, move: ScaleRule, *args: object, **kwargs: Any) -> Tensor:
    grid, own = t._grid, t._scale
    if grid is None:  # the scale is 0-dim
        return view_of(t, Scaled(qdata, own, None), t._scale_is_copy)
    if compat.is_zero(qdata.numel()):
        # A rank whose shard of a parameter is empty still has to know its blocks.
        is_shard = t._base_state.is_parameter and qdata.ndim == t.ndim
        grid = grid_of(t.block, t.ndim) if is_shard else None
        return view_of(t, Scaled(qdata, own.new_ones(scale_shape(qdata.shape, grid)), grid), False)
    source = Scaled(t.qdata, t.scale if t._scale_is_copy else own, grid)
    scale, grid = move(source, qdata, *args, **kwargs)
    is_copy = t._scale_is_copy or not compat.is_alias(scale, own)
    return view_of(t, Scaled(qdata, scale, grid), is_copy)


def register_view(handler: Callable[..., object], ops: Iterable[OpOverload]) -> None:
    """Register a view op, and its `_copy` and in-place forms where torch has them."""
    for op in ops:
        rule(op, result="view")(handler)
        if (copying := sibling(op, "_copy")) is not None:
            rule(copying, result="float8")(_copying(handler, op))
        if (in_place := sibling(op, "_")) is not None:
            rule(in_place, result="view")(_in_place(handler, op))


def sibling(op: OpOverload, suffix: str) -> OpOverload | None:
    """The overload of `op`'s name plus `suffix` that takes the same arguments."""
    packet = getattr(aten, op.overloadpacket.__name__ + suffix, None)
    wanted = [(a.name, str(a.type)) for a in compat.arguments(op)]
    for name in packet.overloads() if packet is not None else ():
        if [(a.name, str(a.type)) for a in compat.arguments(getattr(packet, name))] == wanted:
            return getattr(packet, name)
    return None


def _copying(handler: Callable[..., object], view_op: OpOverload) -> Callable[..., object]:
    def copy(t: Float8Tensor) -> Tensor:
        return like(t, t.qdata.clone(memory_format=torch.contiguous_format), t.scale, t._grid)

    return lambda _, *args, **kwargs: compat.tree_map_only(
        Float8Tensor, copy, handler(view_op, *args, **kwargs)
    )


def _in_place(handler: Callable[..., Any], view_op: OpOverload) -> Callable[..., object]:
    return lambda _, t, *args, **kwargs: become(t, handler(view_op, t, *args, **kwargs))


def become(t: Float8Tensor, view: Float8Tensor) -> Float8Tensor:
    compat.set_geometry(t, view.shape, view.stride(), view.storage_offset())
    adopt(t, view)
    return t


def like(
    t: Float8Tensor,
    qdata: Tensor,
    scale: Tensor,
    grid: Grid,
    dtype: torch.dtype | None = None,
    pow2: bool = True,
) -> Float8Tensor:
    """A new tensor in the format of `t`, from new bytes (float8 or uint8) and a copy of `scale`."""
    dtype = dtype or t.dtype
    scale = scale.to(scale_dtype(dtype), copy=True, memory_format=torch.contiguous_format)
    if compat.is_functional(qdata):
        # Inductor drops plain copies, which would let two results share bytes or scales.
        qdata, scale = qdata.view(torch.uint8) ^ 0, scale.neg().neg()
    if qdata.dtype == torch.uint8:
        qdata = qdata.view(t.qdata.dtype)
    result = new(Scaled(qdata, scale, grid), dtype, pow2 and t._base_state.pow2)
    result._base_state.from_weights = t._base_state.is_parameter or t._base_state.from_weights
    return result


def raw(t: Float8Tensor) -> Tensor:
    """The bytes as uint8, which every op has a kernel for."""
    return t.qdata.view(torch.uint8)


def axes_of(data: Scaled) -> Axes:
    return data.grid or (WHOLE,) * data.qdata.ndim


def per_element(data: Scaled, dims: Iterable[int]) -> tuple[Tensor, Axes]:
    """The scale and grid with one scale per index along each of `dims`."""
    wanted = {dim % data.qdata.ndim for dim in dims}
    grid = tuple(EACH if dim in wanted else axis for dim, axis in enumerate(axes_of(data)))
    return refine(data.scale, data.qdata.shape, data.grid, grid), grid


def compact(scale: Tensor, grid: Axes) -> tuple[Tensor, Axes]:
    """Keep one scale along each dimension that the scale is only expanded over."""
    repeated = [dim for dim in range(scale.ndim) if scale.stride(dim) == 0 and scale.shape[dim] > 1]
    for dim in repeated:
        scale = scale.narrow(dim, 0, 1)
    return scale, tuple(WHOLE if dim in repeated else axis for dim, axis in enumerate(grid))
