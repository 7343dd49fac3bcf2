"""The three products of a linear layer, as one autograd function on matrices."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.scales import from_exponents, to_exponents
from float8_scalar.nn import delayed
from float8_scalar.nn.checks import refuse_double_backward, refuse_forward_mode
from float8_scalar.nn.operands import cast, weight_for_backward
from float8_scalar.nn.plans import GRAD, SLOTS, WEIGHT, Plan, Scales, X
from float8_scalar.tensor import Float8Tensor, plain


def _pack(operand: Operand, is_mx: bool) -> tuple[Tensor, Tensor | None, Any]:
    """Two tensors to save, and how to read them. An MX scale is kept as its exponent byte."""
    if not isinstance(operand, Scaled):
        return operand, None, None
    qdata, scale, grid = operand
    if is_mx and scale.dtype == torch.float32:
        return qdata, to_exponents(scale), (grid, True)
    return qdata, scale, (grid, False)


def _unpack(data: Tensor, scale: Tensor | None, how: Any) -> Operand:
    if scale is None:
        return data
    grid, is_exponent = how
    return Scaled(data, from_exponents(scale) if is_exponent else scale, grid)


class Float8Linear(torch.autograd.Function):
    """The output and all gradients are plain tensors. `probe` is explained in `delayed.py`."""

    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        probe: Tensor | None,
        plan: Plan,
        given: Scales,
        keep_input: bool,
    ) -> Tensor:
        shape = x.shape[0], weight.shape[0]
        x_rows, x_columns, x_seen = cast(plan, given, X, x, True, keep_input)
        w_rows, _, _ = cast(plan, given, WEIGHT, weight, True, False)
        is_mx = not isinstance(x, Float8Tensor) and "mx" in (plan.encoding(X, 1) or ())
        data, scale, ctx.packing = _pack(x_columns, is_mx) if keep_input else (None, None, None)
        # The weight is kept, not its cast: that costs no memory, and FSDP can free it meanwhile.
        ctx.save_for_backward(weight, data, scale, x_seen, given.past, *given.fixed)
        ctx.plan, ctx.sizes = plan, (*shape, x.shape[1])
        ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        ctx.shared = [given.fixed[a] is given.fixed[b] for a, b in SLOTS.values()]
        bias = None if bias is None else bias.to(x.dtype)
        return kernels.matmul(x_rows, w_rows.t(), x.dtype, bias, shape, plan.fast_accum)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_double_backward()
        weight, data, scale, x_seen, past, *fixed = ctx.saved_tensors
        for (first, second), shared in zip(SLOTS.values(), ctx.shared, strict=True):
            fixed[second] = fixed[first] if shared else fixed[second]
        plan, given, (m, n, k) = ctx.plan, Scales(fixed, past), ctx.sizes
        needs_x, needs_weight, needs_bias, needs_probe = ctx.needs_input_grad[:4]
        grad = plain(grad)
        grad_x = grad_weight = grad_bias = report = w_seen = None
        with compat.no_autocast(grad.device):
            g_rows, g_columns, g_seen = cast(plan, given, GRAD, grad, needs_x, needs_weight)
            if needs_x or (needs_probe and plan.delays(WEIGHT)):
                w_columns, w_seen = weight_for_backward(plan, given, weight)
            if needs_x:
                grad_x = kernels.matmul(g_rows, w_columns, ctx.dtypes[0], None, (m, k))
            if needs_weight:
                x_columns = _unpack(data, scale, ctx.packing)
                # The product is in the activations' dtype, as autocast's is.
                product = kernels.matmul(g_columns.t(), x_columns, ctx.dtypes[0], None, (n, k))
                grad_weight = product.to(ctx.dtypes[1])
            if needs_bias:
                grad_bias = grad.sum(0, dtype=scale_dtype(grad.dtype)).to(ctx.dtypes[2])
            if needs_probe:
                report = delayed.report([x_seen, w_seen, g_seen], grad.device)
        return grad_x, grad_weight, grad_bias, report, None, None, None
