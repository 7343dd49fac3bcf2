"""GPTQ: rounding a weight column by column, and correcting the remaining ones for each error.

The method is that of Frantar et al., 2022. The scales are chosen first, so any blocks will do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import spread

# Of the inputs' mean square. The paper's 0.01 overfits a narrow calibration text.
_DAMPING = 0.1
_BATCH = 64  # columns whose corrections reach the later ones in one product


class Moments(NamedTuple):
    """Sums of `x.T @ x` over a layer's inputs, in two parts."""

    fitted: Tensor
    held_out: Tensor


def corrected(weight: Tensor, nearest: Scaled, moments: Moments) -> Tensor:
    """Codes for an (out, in) matrix under the scales of `nearest`. They are its own, unless others
    give the held-out inputs a smaller error."""
    weight, fitted = weight.float(), moments.fitted
    mean_square = fitted.diagonal().mean()
    if not (mean_square > 0 and fitted.isfinite().all() and weight.isfinite().all()):
        return nearest.qdata
    # In the reverse order, the lower Cholesky factor is an upper one.
    order = fitted.diagonal().argsort(stable=True)
    damped = fitted[order[:, None], order].div_(mean_square)
    damped.diagonal().add_(_DAMPING)
    lower, failed = torch.linalg.cholesky_ex(damped)
    if failed:
        return nearest.qdata
    order, upper = order.flip(0), lower.flip(0, 1)  # the largest inputs first
    scales = spread(nearest.scale, weight.shape, nearest.grid).float().expand(weight.shape)
    codes = torch.empty_like(nearest.qdata)
    columns = _rounded(weight.t()[order], scales.t()[order], upper, codes.dtype)
    codes.view(torch.uint8)[:, order] = columns.t().view(torch.uint8)

    def error(candidate: Tensor) -> Tensor:
        lost = kernels.dequantize(nearest._replace(qdata=candidate), torch.float32).sub_(weight)
        return (lost @ moments.held_out).mul_(lost).sum()

    return codes if error(codes) < error(nearest.qdata) else nearest.qdata


def _rounded(columns: Tensor, scales: Tensor, upper: Tensor, format: torch.dtype) -> Tensor:
    """The moments are `upper @ upper.T`. So a column's best value, once the earlier ones are
    rounded, is its own plus their errors, weighted by its column of `upper` over the diagonal."""
    feedback, limit = (upper / upper.diagonal()).t(), FORMATS[format].max
    codes, errors = torch.empty_like(columns, dtype=format), torch.empty_like(columns)
    for start in range(0, len(columns), _BATCH):
        end = start + _BATCH
        targets = torch.addmm(columns[start:end], feedback[start:end, :start], errors[:start])
        for i, target in enumerate(targets, start):
            target.addmv_(errors[start:i].t(), feedback[i, start:i])
            codes[i] = code = target.div_(scales[i]).clamp_(-limit, limit).to(format)
            torch.addcmul(columns[i], code.float(), scales[i], value=-1, out=errors[i])
    return codes
