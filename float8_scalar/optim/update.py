"""One AdamW update of many parameters, and the op that stands for it in graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from float8_scalar.formats import scale_dtype
from float8_scalar.kernels.generic.adamw_reference import Slot
from float8_scalar.kernels.works.adamw import adamw_step
from float8_scalar.tensor import LIBRARY, Float8Tensor, dequantize_no_grad, scaled
from float8_scalar.tensor.dtensors import is_dtensor


def update(
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    rms: list[Tensor],
    steps: list[Tensor],
    residuals: list[Tensor],
    settings: Tensor,
    code: str,
) -> None:
    """The op below. `residuals` are those of the float8 parameters, `settings` is that of
    `adamw_step`, and `code` only keys compile caches."""
    remaining = iter(residuals)
    slots = [_coded(slot, remaining) for slot in map(_slot, params, grads, means, rms)]
    adamw_step(slots, steps, settings)
    if type(settings) is Tensor:  # the kernels write behind autograd's back
        torch.autograd.graph.increment_version(params)


def _slot(param: Any, grad: Any, mean: Any, rms: Any) -> Slot:
    if is_dtensor(param):
        grad = grad.redistribute(param.device_mesh, param.placements)
        param, grad, mean, rms = (t.to_local() for t in (param, grad, mean, rms))
        grad = grad.wait() if hasattr(grad, "trigger_wait") else grad
    # A weight that is marked for a float8 all-gather holds a plain one.
    param, grad = (getattr(t, "plain", t) for t in (param, dequantize_no_grad(grad)))
    # The kernels trust these, and would write out of bounds.
    wanted = param.shape, scale_dtype(param.dtype), param.device
    for moment in (mean, rms):
        if (moment.shape, moment.scale.dtype, moment.device) != wanted or grad.shape != param.shape:
            raise ValueError(
                f"a parameter is now {param.dtype} of shape {tuple(param.shape)} on "
                f"{param.device}, with a gradient of shape {tuple(grad.shape)}, but its state is "
                f"{moment.scale.dtype} of shape {tuple(moment.shape)} on {moment.device}; after "
                "resizing, casting or moving a model, clear its gradients and make a new optimizer"
            )
    return Slot(param, grad, mean.qdata, mean.scale, rms.qdata, rms.scale)


def _coded(slot: Slot, residuals: Iterator[Tensor]) -> Slot:
    if not isinstance(slot.param, Float8Tensor):
        return slot
    residual = next(residuals)
    codes, scale, grid = scaled(slot.param)
    residual = residual.to_local() if is_dtensor(residual) else residual
    return slot._replace(param=codes, residual=residual, scale=scale, grid=grid)


# Dynamo records this op and does not look inside; AOTAutograd then traces through it.
LIBRARY.define(
    "adamw_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] means, Tensor(c!)[] rms, "
    "Tensor(d!)[] steps, Tensor(e!)[] residuals, Tensor settings, str code) -> ()"
)
LIBRARY.impl("adamw_", update, "CompositeImplicitAutograd")
