"""Writes that can skip the buffer, because they replace or rescale a whole tensor."""

from typing import Any

from torch import Tensor

from float8_scalar.blocks import is_refinement
from float8_scalar.compat import OpOverload
from float8_scalar.kernels.scales import refine
from float8_scalar.ops.arithmetic import block_factor, rescaled
from float8_scalar.ops.common import aten, sibling
from float8_scalar.ops.fallback import run_dequantized
from float8_scalar.ops.rounding import rounded
from float8_scalar.ops.write_buffer import store, whole_data
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad
from float8_scalar.tensor.dispatch import RULES, rule
from float8_scalar.tensor.parameters import keep_lost, pass_lost_on, refuse_update


def _holds_exactly(t: Float8Tensor, source: Float8Tensor) -> bool:
    return (
        source.qdata.dtype == t.qdata.dtype
        and source._scale.dtype == t._scale.dtype
        and is_refinement(t._grid, source._grid)
        and (source._base_state.pow2 or not t._base_state.pow2)
    )


@rule(aten.copy_.default, result="write")
def copy_(op: OpOverload, t: Any, source: Any, non_blocking: bool = False) -> Tensor:
    result = _copied(op, t, source, non_blocking)
    if isinstance(t, Float8Tensor) and isinstance(source, Float8Tensor):
        pass_lost_on(source._base_state, source.qdata, t._base_state, t.qdata)
    return result


def _copied(op: OpOverload, t: Any, source: Any, non_blocking: bool) -> Tensor:
    data = whole_data(t)
    if data is None or not isinstance(source, Tensor) or source.shape != t.shape:
        return run_dequantized(op, (t, source, non_blocking), {})
    if isinstance(source, Float8Tensor) and _holds_exactly(t, source):
        scale = refine(source.scale, t.shape, source._grid, t._grid) if t._grid else source.scale
        store(t._base_state, data, source.qdata, scale.reshape(data.scale.shape).clone())
    elif t._base_state.vet is not None:
        return run_dequantized(op, (t, source, non_blocking), {})
    elif not (t.is_meta and not source.is_meta):
        values = dequantize_no_grad(source).to(t.device, t.dtype)
        # DDP, for one, copies a tensor's own values back into it. That must not round them again.
        result = rounded(data, values, t._base_state.pow2, replace=True)
        if t._base_state.is_parameter and not isinstance(source, Float8Tensor):
            refuse_update(data, values, result)
            keep_lost(t._base_state, data, values, result, is_partial=False)
        store(t._base_state, data, *result[:2])
    return t


@rule(aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar, result="write")
def rescale_(op: OpOverload, t: Any, other: Any) -> Tensor:
    data = whole_data(t)
    found = None if data is None or t._base_state.pow2 else block_factor(t, other)
    apply = aten.mul.Tensor if op.overloadpacket is aten.mul_ else aten.div.Tensor
    scale = None if found is None else rescaled(apply, t.scale, found[0])
    if data is None or scale is None:
        return run_dequantized(op, (t, other), {})
    if t._base_state.vet is not None:
        t._base_state.vet(data, None)
    store(t._base_state, data, None, scale)
    return t


_SIGN_OPS = {sibling(op, "_"): op for op in (aten.neg.default, aten.abs.default, aten.relu.default)}


@rule(*_SIGN_OPS, result="write")
def change_sign_(op: OpOverload, t: Float8Tensor) -> Tensor:
    if (data := whole_data(t)) is None or t._base_state.vet is not None:
        return run_dequantized(op, (t,), {})
    result = RULES[_SIGN_OPS[op]].handler(_SIGN_OPS[op], t)
    store(t._base_state, data, result.qdata, result.scale)
    return t


@rule(
    aten.fill_.Scalar,
    aten.fill_.Tensor,
    aten.zero_.default,
    aten.index_put_.default,
    result="write",
)
def assign(op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """These only store values, so `strict` allows them."""
    return run_dequantized(op, args, kwargs)
