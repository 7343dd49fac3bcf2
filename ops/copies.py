"""Copies, moves and dtype changes, and ops that read a tensor's shape but not its values."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.blocks import grid_of, scale_shape
from float8_scalar.compat import OpOverload, tree_map_only
from float8_scalar.formats import HIGH_PRECISION, scale_dtype
from float8_scalar.kernels import Scaled
from float8_scalar.ops.common import aten, like
from float8_scalar.tensor import Float8Tensor, new
from float8_scalar.tensor.dispatch import rule
from float8_scalar.tensor.dtensors import refuse_scatter
from float8_scalar.tensor.overflow import is_on_host

_OVERFLOWS = "a scale of a float64 Float8Tensor overflows float32; call dequantize() first"


@rule(aten.clone.default, aten.alias_copy.default, aten.detach_copy.default, result="float8")
def clone(op: OpOverload, t: Float8Tensor, **kwargs: Any) -> Tensor:
    return _as_copy_of(t, _cloned(t, **kwargs))


def _as_copy_of(t: Float8Tensor, copy: Float8Tensor) -> Float8Tensor:
    copy._base_state.is_parameter = t._base_state.is_parameter
    copy._base_state.from_weights = t._base_state.from_weights
    copy._base_state.is_trained = t._base_state.is_trained
    return copy


def _cloned(t: Float8Tensor, **kwargs: Any) -> Float8Tensor:
    copy, scale = like(t, t.qdata.clone(**kwargs), t.scale, t._grid), t.scale
    base = t._base_state.data
    if kwargs or not compat.is_functional(scale) or base is None or base.scale is not scale:
        return copy
    if compat.surely_equal(scale.stride(), copy._scale.stride()):
        return copy
    # AOTAutograd returns a clone in place of an input that was written to. From torch 2.16 it
    # miscounts the outputs unless the clone's scale has the strides of the input's.
    scale = scale.new_empty_strided(scale.shape, scale.stride()).copy_(copy._scale)
    return new(Scaled(copy.qdata, scale, t._grid), t.dtype, t._base_state.pow2)


@rule(aten._to_copy.default, result="float8")
def to_copy(
    op: OpOverload, t: Float8Tensor, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    """Between floating-point dtypes only the outer one changes. Autocast arrives here."""
    if (dtype or t.dtype) not in HIGH_PRECISION or kwargs.get("layout") not in (None, t.layout):
        return NotImplemented
    scale = t.scale
    if t.dtype == torch.float64 and dtype not in (None, torch.float64):
        # An infinite scale would turn zeros into NaN.
        overflows = (scale.isfinite() & scale.float().isinf()).any()
        if is_on_host(scale) and overflows:
            return NotImplemented
        compat.require(~overflows, _OVERFLOWS)
    qdata = op(t.qdata, **kwargs)
    kwargs["memory_format"] = torch.contiguous_format
    # The copy may still be under way, so the new scale is not read again on the host.
    scale = op(scale, dtype=scale_dtype(dtype or t.dtype), **kwargs)
    return _as_copy_of(t, new(Scaled(qdata, scale, t._grid), dtype or t.dtype, t._base_state.pow2))


@rule(aten._pin_memory.default, result="float8")
def pin_memory(op: OpOverload, t: Float8Tensor, *args: object) -> Tensor:
    data = Scaled(op(t.qdata, *args), op(t.scale.contiguous(), *args), t._grid)
    return new(data, t.dtype, t._base_state.pow2)


@rule(aten.record_stream.default, result="plain")
def record_stream(op: OpOverload, t: Float8Tensor, stream: torch.Stream) -> None:
    for x in (t.qdata, t._scale):
        op(x, stream)


@rule(aten.is_pinned.default, aten.is_same_size.default, aten.is_set_to.default, result="plain")
def ask_bytes(op: OpOverload, *args: object) -> bool:
    return op(*tree_map_only(Float8Tensor, lambda t: t.qdata, args))


@rule(
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
    aten.rand_like.default,
    aten.randn_like.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    aten.new_ones.default,
    aten.new_full.default,
    result="plain",
)
def factory(
    op: OpOverload, t: Float8Tensor, *args: object, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    return op(t.qdata, *args, dtype=dtype or t.dtype, **kwargs)


@rule(aten.new_zeros.default, result="plain")
def new_zeros(op: OpOverload, t: Float8Tensor, size: list[int], **kwargs: Any) -> Tensor:
    """Float8 only for FSDP2's shard of a parameter whose values any blocks can hold."""
    if not (t._base_state.pow2 and compat.in_fsdp_sharding()):
        return factory(op, t, size, **kwargs)
    grid = grid_of(t.block, t.ndim)
    scale = t._scale.new_full(scale_shape(size, grid), torch.finfo(t._scale.dtype).tiny)
    return _as_copy_of(t, new(Scaled(t.qdata.new_zeros(size), scale, grid), t.dtype, pow2=True))


@rule(aten.empty_like.default, result="float8")
def empty_like(op: OpOverload, t: Float8Tensor, **kwargs: Any) -> Tensor:
    """Float8 only where `Module.to_empty` leaves the meta device. Any other caller wants a buffer
    for results, which must not be rounded."""
    if not t.is_meta:
        refuse_scatter()
    if not t.is_meta or kwargs.get("device") is None or kwargs.get("dtype") is not None:
        # `to_empty` assigns this to the parameter. Its leftovers could pass for an update.
        return factory(aten.zeros_like.default if t._base_state.is_parameter else op, t, **kwargs)
    qdata, grid = op(t.qdata, **kwargs), grid_of(t.block, t.ndim)
    scale = qdata.new_ones(scale_shape(t.shape, grid), dtype=t._scale.dtype)
    return _as_copy_of(t, like(t, qdata, scale, grid))
