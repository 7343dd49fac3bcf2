"""Activations with a float parameter. Each has eager's gradient at its kinks too."""

import torch
from torch import Tensor

from .op import Op, Operand, is_constant
from .table import rule


@rule("leaky_relu", floats="negative_slope", nonfinite=True)
def leaky_relu(op: Op, input: Tensor, negative_slope: Operand, inplace: bool = False) -> Tensor:
    x = op.wide(input)
    op.require_fits(negative_slope, op.compute)
    return x * torch.where(x > 0, 1.0, op.wide(negative_slope))


def _expm1(x: Tensor) -> Tensor:
    """Inductor's `expm1` on a CPU is `exp(x) - 1`, which loses a small `x`."""
    small = x.clamp(-1, 1)
    return torch.where(x.abs() < 1, (small / 2).tanh() * (small.exp() + 1), x.exp() - 1)


@rule("aten.elu", floats="alpha scale input_scale")
def scaled_elu(
    op: Op, input: Tensor, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1
) -> Tensor:
    x = op.wide(input)
    # The branch not taken must stay finite, or its gradient is inf * 0.
    expm1 = torch.expm1 if is_constant(input_scale, 1) else _expm1
    negative = expm1(torch.where(x > 0, 0.0, x) * op.wide(input_scale))
    if op.differentiable and op.is_from_data(alpha) and is_constant(input_scale, 1):
        # Finite factors stand for an infinite one, so that 0 stays 0 with an infinite gradient.
        largest = torch.finfo(op.compute).max
        large = torch.where(op.wide(alpha).isinf(), op.tensor(largest, op.compute), 1.0)
        negative = negative * large * large * op.wide(alpha).clamp(-largest, largest)
    else:
        negative = negative * op.wide(alpha)
    linear = (x > 0) | ((x == 0) & negative.isnan())  # eager keeps a zero whatever alpha is
    return torch.where(linear, x, negative) * op.wide(scale)


@rule("elu", floats="alpha")
def elu(op: Op, input: Tensor, alpha: Operand, inplace: bool = False) -> Tensor:
    return scaled_elu(op, input, alpha)


@rule("celu", floats="alpha")
def celu(op: Op, input: Tensor, alpha: Operand, inplace: bool = False) -> Tensor:
    if op.differentiable and op.compute == torch.float64:
        raise NotImplementedError("eager's gradient rounds alpha to float32")
    op.require(lambda alpha: alpha != 0, alpha)
    return scaled_elu(op, input, alpha, 1, 1 / alpha)


@rule("softplus", floats="beta threshold")
def softplus(op: Op, input: Tensor, beta: Operand = 1.0, threshold: Operand = 20.0) -> Tensor:
    x, beta = op.wide(input), op.tensor(beta, op.compute)
    # Autograd would divide by beta and multiply by it again, which is NaN for these.
    extreme = beta.isinf() | (beta == 0)
    z = torch.where(extreme, x.detach() * beta, x * torch.where(extreme, 1.0, beta))
    linear = z > op.wide(threshold)
    z = torch.where(linear, 0.0, z)
    curved = z.exp().log1p() / beta
    if op.differentiable:
        zero = torch.where(extreme & x.isfinite(), x.detach() - x, 0.0)
        curved = curved - zero * z.detach().sigmoid()
    return torch.where(linear, x, curved)


@rule("hardtanh", floats="min_val max_val")
def hardtanh(
    op: Op, input: Tensor, min_val: Operand = -1.0, max_val: Operand = 1.0, inplace: bool = False
) -> Tensor:
    op.require(lambda low, high: low <= high, min_val, max_val, nan=True)
    low, high = op.fitted(min_val), op.fitted(max_val)
    input = op.compared_with(input, min_val, max_val)
    clamped = torch.where(input <= low, low, torch.where(input >= high, high, input))
    # A NaN bound makes every value NaN, but not the gradient.
    return clamped - torch.where(low.isnan() | high.isnan(), low + high, 0.0)


@rule("threshold", "_threshold", floats="threshold value")
def threshold(
    op: Op, input: Tensor, threshold: Operand, value: Operand, inplace: bool = False
) -> Tensor:
    if not input.is_floating_point():
        raise NotImplementedError("the input is not a floating tensor")
    return torch.where(op.wide(input) <= op.wide(threshold), op.fitted(value), input)


@rule("hardshrink", floats="lambd")
def hardshrink(op: Op, input: Tensor, lambd: Operand) -> Tensor:
    return torch.where(input.abs() <= op.fitted(lambd), 0.0, op.compared_with(input, lambd))


@rule("softshrink", floats="lambd")
def softshrink(op: Op, input: Tensor, lambd: Operand) -> Tensor:
    op.require(lambda lambd: lambd >= 0, lambd)
    op.require(lambda lambd: lambd <= torch.finfo(op.dtype).max, lambd)
    x, lambd = op.wide(op.compared_with(input, lambd)), op.wide(lambd)
    return torch.where(x.abs() <= lambd, 0.0, x - x.sign() * lambd)
