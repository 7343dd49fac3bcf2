"""The byte beside each float8 weight, on its way from the weight to the optimizer's state.

Whoever rounds precise values into a parameter leaves what was lost on it, and the next step takes
that over. Weights that all began on their codes would have to cross half a gap before any moved.
"""

from collections.abc import Mapping, MutableMapping

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.blocks import Grid
from float8_scalar.cast import cast_on
from float8_scalar.kernels.generic import residuals
from float8_scalar.tensor import Float8Tensor, new, scaled
from float8_scalar.tensor.dtensors import is_dtensor, local, map_local
from float8_scalar.tensor.parameters import lost_under

KEY = "residual"  # in the optimizer's state
_LEFT = "_float8_residual"  # on a parameter. Pickled models hold this name


def is_float8(param: Tensor | None) -> bool:
    return isinstance(local(param), Float8Tensor)


def rounded(values: Tensor, grid: Grid) -> Float8Tensor:
    cast = cast_on(residuals.FORMAT, grid, "pow2")
    weight = new(kernels.quantize(values.detach().contiguous(), cast), values.dtype, pow2=True)
    weight._base_state.is_trained = True
    return weight


def lost(values: Tensor, weight: Float8Tensor) -> Tensor | None:
    """The residual of `values`, which were rounded to `weight`. None on the meta device."""
    residual = residuals.residual_of(values.detach(), scaled(weight))
    return None if residual.is_meta else residual


def leave(param: Tensor, residual: Tensor | None) -> None:
    vars(param).pop(_LEFT, None)
    if residual is not None:
        vars(param)[_LEFT] = residual


def left_on(param: Tensor | None) -> Tensor | None:
    return getattr(param, _LEFT, None)


def forget(param: Tensor) -> None:
    """All that is waiting for the optimizer."""
    leave(param, None)
    local(param)._base_state.lost = None


def prepare(param: Tensor, state: MutableMapping[str, Tensor]) -> None:
    """Make the residual in `state` ready for a step, in place."""
    state[KEY] = current(param, state)
    forget(param)


def current(param: Tensor, state: Mapping[str, Tensor]) -> Tensor:
    """The one that was left, or else the state's, with that of any later write over it."""
    residual = state.get(KEY) if (left := left_on(param)) is None else left
    if residual is None:
        residual = map_local(param, lambda x: x.new_zeros(x.shape, dtype=torch.int8))
    if residual.shape != param.shape:
        raise ValueError(
            f"a parameter has shape {tuple(param.shape)} and its residual {tuple(residual.shape)}; "
            "after resizing a model, make a new optimizer"
        )
    if residual.dtype != torch.int8 or residual.device != param.device:
        residual = residual.to(param.device, torch.int8)
    if is_dtensor(param) and not is_dtensor(residual):
        from torch.distributed.tensor import distribute_tensor

        sharding = param.device_mesh, param.placements
        residual = distribute_tensor(residual, *sharding, src_data_rank=None).clone()
    if (shard := local(param))._base_state.lost is not None:
        written = lost_under(shard._base_state, shard.qdata)
        residual = map_local(residual, lambda old: written.where(written != 0, old))
    return residual.contiguous()


def precise(param: Float8Tensor, state: Mapping[str, Tensor]) -> Tensor:
    """The weight that training holds, in the parameter's dtype."""
    if KEY not in state and left_on(param) is None and param._base_state.lost is None:
        return param.detach().dequantize()
    return residuals.precise(scaled(param), current(param, state)).to(param.dtype)
