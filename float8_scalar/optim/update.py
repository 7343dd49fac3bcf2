"""One AdamW update of one parameter, and the op that stands for it in graphs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.casts import LIBRARY
from float8_scalar.dtensors import is_dtensor
from float8_scalar.kernels import Scaled
from float8_scalar.optim import moments
from float8_scalar.tensor import Float8Tensor, scaled

# Eager mode works through a large parameter in pieces, which bounds the temporaries.
PIECE = 2**22


def update(
    param: Any, grad: Any, mean: Any, rms: Any, step: Tensor, settings: Tensor, code: str = ""
) -> None:
    """`settings` is float64: the learning rate, both betas, eps, weight decay, and the gradient's
    sign. `rms` is the root of Adam's second moment, which needs half the exponent range."""
    if is_dtensor(param):
        grad = grad.redistribute(param.device_mesh, param.placements)
        param, grad, mean, rms = (t.to_local() for t in (param, grad, mean, rms))
    step.add_(1)
    lr, beta1, beta2, eps, decay, sign = settings.unbind()
    correction = (1 - beta2**step).sqrt()
    factors = [beta1, (1 - beta1) * sign, beta2.sqrt(), (1 - beta2).sqrt()]
    factors += [1 - lr * decay, lr * correction / (1 - beta1**step), eps * correction]
    wide = mean.scale.dtype
    keep1, take1, keep2, take2, shrink, size, floor = torch.stack(factors).to(wide).unbind()
    for p, g, m, r in _pieces(param, grad, mean, rms):
        g = g.to(wide)
        new_m = kernels.dequantize(m, wide) * keep1 + g * take1
        # hypot squares nothing, so a gradient of 1e-25 does not vanish.
        new_r = torch.hypot(kernels.dequantize(r, wide) * keep2, g * take2)
        p.copy_(p.to(wide) * shrink - size * new_m / (new_r + floor))
        threshold = moments.dither(step, new_m)
        for old, values, positive in ((m, new_m, False), (r, new_r, True)):
            encoded = moments.encode(values, old.grid, threshold, positive)
            old.qdata.copy_(encoded.qdata)
            old.scale.copy_(encoded.scale)


def _pieces(
    param: Tensor, grad: Tensor, mean: Float8Tensor, rms: Float8Tensor
) -> Iterator[tuple[Tensor, Tensor, Scaled, Scaled]]:
    block = mean.block and mean.block[0]
    if type(mean.qdata) is not Tensor or param.numel() <= PIECE or not block:
        yield param, grad, scaled(mean), scaled(rms)
        return
    rows = max(PIECE * len(param) // param.numel() // block, 1) * block
    for start in range(0, len(param), rows):
        part = slice(start, start + rows)
        yield param[part], grad[part], scaled(mean[part]), scaled(rms[part])  # type: ignore[arg-type]


# Dynamo records this op and does not look inside; AOTAutograd then traces through it.
LIBRARY.define(
    "adamw_(Tensor(a!) param, Tensor grad, Tensor(b!) mean, Tensor(c!) rms, Tensor(d!) step, "
    "Tensor settings, str code) -> ()"
)
LIBRARY.impl("adamw_", update, "CompositeImplicitAutograd")
