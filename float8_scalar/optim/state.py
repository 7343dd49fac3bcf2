"""A parameter's state in the form that the kernels need, from whatever was loaded or put there."""

from collections.abc import Mapping

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.blocks import scale_shape
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.generic.adamw_reference import FORMAT, encode_moments, moment_grid
from float8_scalar.optim import edits
from float8_scalar.tensor import Float8Tensor, new
from float8_scalar.tensor.dtensors import from_local, is_dtensor, local, map_local

KEYS = ("exp_avg", "exp_avg_rms", "step")


def prepare(param: Tensor, state: dict[str, Tensor], eps: float | Tensor) -> None:
    """Make `state` ready for a step, in place."""
    if not state:
        state.update(_initial(param))
    elif not _is_ready(param, state):
        state.update(adopted(param, state, eps))
        state.pop("exp_avg_sq", None)
    mean, rms = local(state["exp_avg"]), local(state["exp_avg_rms"])
    if not edits.are_watched(param, mean, rms):
        edits.watch(param, mean, rms)


def _initial(param: Tensor) -> dict[str, Tensor]:
    return {
        "step": torch.zeros((), dtype=torch.int64, device=param.device),
        "exp_avg": map_local(param, _zero_moment),
        "exp_avg_rms": map_local(param, _zero_moment),
    }


def _is_ready(param: Tensor, state: Mapping[str, Tensor]) -> bool:
    """Whether the kernels can read and write `state` in place, if it still fits `param`."""
    mean, rms, step = map(state.get, KEYS)
    if not isinstance(step, Tensor) or "exp_avg_sq" in state or mean is rms:
        return False
    counts = step.dtype == torch.int64 and step.ndim == 0 and step.device == param.device
    if not (counts and _is_stored(mean) and _is_stored(rms)):
        return False
    pair = local(mean), local(rms)
    if edits.are_watched(param, *pair):
        return True
    last = edits.last_scales.get(param)
    edits.refuse_multiple(pair[1], last)
    return edits.keep_their_meaning(*pair, last)


def adopted(param: Tensor, state: Mapping[str, Tensor], eps: float | Tensor) -> dict[str, Tensor]:
    """A ready state, in new memory, with the values of `state`, which may be torch's AdamW's."""
    mean, second = state.get("exp_avg"), state.get("exp_avg_sq", state.get("exp_avg_rms"))
    if "step" not in state or mean is None or second is None:
        raise _misfit(param, state)
    if not mean.shape == second.shape == param.shape:
        raise _misfit(param, state)
    wide = scale_dtype(param.dtype)
    moments = [local(x).detach().to(param.device, wide, copy=True) for x in (mean, second)]
    if "exp_avg_sq" in state:
        moments[1] = moments[1].sqrt()
    last = edits.last_scales.get(param)
    if not all(map(_is_stored, moments)) or not edits.keep_their_meaning(
        moments[0], moments[1], last
    ):
        moments = _encoded(moments[0], moments[1], eps, last)
    if is_dtensor(param):
        moments = [from_local(moment, param) for moment in moments]
    step = torch.as_tensor(state["step"]).to(param.device, torch.int64, copy=True).reshape(())
    return {"step": step, "exp_avg": moments[0], "exp_avg_rms": moments[1]}


def _misfit(param: Tensor, state: Mapping[str, Tensor]) -> ValueError:
    found = {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
    return ValueError(
        f"the state of a parameter of shape {tuple(param.shape)} is {found}; accepted is the state "
        "of f8.optim.AdamW or torch.optim.AdamW for the same model. To start anew, clear all of "
        "that parameter's state"
    )


def _zero_moment(param: Tensor) -> Float8Tensor:
    grid, dtype = moment_grid(param.shape), scale_dtype(param.dtype)
    scale = param.new_ones(scale_shape(param.shape, grid), dtype=dtype)
    return new(kernels.Scaled(param.new_zeros(param.shape, dtype=FORMAT), scale, grid), dtype)


def _is_stored(moment: Tensor | None) -> bool:
    x = local(moment) if is_dtensor(moment) else moment
    if not isinstance(x, Float8Tensor) or x._scale_is_copy or x.qdata.dtype != FORMAT:
        return False
    is_dense = x.qdata.is_contiguous() and x._scale.is_contiguous()
    return is_dense and x._grid == moment_grid(x.qdata.shape) and not x._base_state.pow2


def _encoded(
    mean: Tensor, rms: Tensor, eps: float | Tensor, last: edits.Scales | None
) -> list[Tensor]:
    values, grid = edits.true_moments(mean, rms, last), moment_grid(mean.shape)
    if not rms.is_meta and (values[1] < 0).any():
        raise ValueError(
            "exp_avg_rms has negative entries, which stand for small roots beside a large one, and "
            "this plain copy has lost the scale that decodes them; move, index and save the "
            "Float8Tensor itself, or clear all of that parameter's state"
        )
    # No step adds less than this, for any beta2 up to 0.9999.
    least = torch.as_tensor(eps, dtype=mean.dtype, device=mean.device) / 100
    true_mean, true_rms = (x.contiguous() for x in values)
    stored = encode_moments(true_mean, true_rms, grid, 0.5, least)
    return [new(moment, mean.dtype) for moment in stored]
