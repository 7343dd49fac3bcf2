"""Matrix products. The result is a plain tensor."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.compat import OpOverload
from float8_scalar.kernels.compat import tracer_of
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.works.grouped import grouped_matmul, has_grouped_kernel
from float8_scalar.ops.common import aten
from float8_scalar.tensor import Float8Tensor, dequantize_no_grad, kernel_weight, scaled
from float8_scalar.tensor.dispatch import rule


def _fit(a: Tensor, b: Tensor, *others: Tensor) -> bool:
    """Whether the kernels take these matrices. If not, torch's own op reports what is wrong."""
    alike = all(
        (x.dtype, x.device, x.layout) == (a.dtype, a.device, torch.strided) for x in (a, b, *others)
    )
    return alike and a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    left, right = (scaled(x) if isinstance(x, Float8Tensor) else x for x in (a, b))
    return kernels.matmul(left, right, dtype, bias)


@rule(aten.mm.default, result="plain")
def mm(op: OpOverload, a: Tensor, b: Tensor) -> Tensor:
    return (
        _product(a, b, a.dtype) if _fit(a, b) else op(dequantize_no_grad(a), dequantize_no_grad(b))
    )


@rule(aten.addmm.default, result="plain")
def addmm(op: OpOverload, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    bias = dequantize_no_grad(bias)
    is_row = bias.ndim == 1 and b.ndim == 2 and bias.shape[0] == b.shape[1]
    if is_row and _fit(a, b, bias) and beta == 1 and alpha == 1:
        return _product(a, b, a.dtype, bias)
    return op(bias, dequantize_no_grad(a), dequantize_no_grad(b), beta=beta, alpha=alpha)


@rule(aten.linear.default, result="plain")
def linear(op: OpOverload, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """It arrives whole under `inference_mode`, and one rule takes less time than its parts."""
    if type(weight) is not Float8Tensor or type(x) is not Tensor or weight.qdata.ndim != 2:
        return NotImplemented
    if x.is_nested or x.layout != torch.strided or x.dtype != weight.dtype or x.ndim == 0:
        return NotImplemented
    if x.shape[-1] != weight.shape[1] or x.device != weight.device:
        return NotImplemented
    if bias is not None:
        bias = dequantize_no_grad(bias)
        if (bias.shape, bias.dtype, bias.device) != (weight.shape[:1], x.dtype, x.device):
            return NotImplemented
    return kernels.linear(x, kernel_weight(weight, False), bias)


@rule(aten.mv.default, result="plain")
def mv(op: OpOverload, a: Tensor, vector: Tensor) -> Tensor:
    if vector.ndim == 1 and _fit(a, vector.unsqueeze(1)):
        return _product(vector.unsqueeze(0), a.t(), a.dtype).squeeze(0)
    return op(dequantize_no_grad(a), dequantize_no_grad(vector))


def _in_one_kernel(a: Tensor, stack: Tensor, ends: Tensor) -> Tensor | None:
    """Groups of the rows of `a` times the matrices of `stack`, if a GPU kernel takes them."""
    if not isinstance(stack, Float8Tensor) or ends.device != a.device or not _fit(a, stack[0]):
        return None
    left = scaled(a) if isinstance(a, Float8Tensor) else a
    arguments = left, scaled(stack.mT), ends, a.dtype  # type: ignore[arg-type]
    return grouped_matmul(*arguments) if has_grouped_kernel(*arguments) else None


@rule(aten.bmm.default, result="plain")
def bmm(op: OpOverload, a: Tensor, b: Tensor) -> Tensor:
    """One kernel call where the batch shares its right operand, as in `matmul(x, weight)`."""
    batched = a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0] > 0
    if (
        batched
        and isinstance(b, Float8Tensor)
        and (b.shape[0] == 1 or b.stride(0) == 0)
        and _fit(a[0], b[0])
    ):
        return _product(a.flatten(0, 1), b[0], a.dtype).view(*a.shape[:2], b.shape[2])
    if batched and gpus.gpu_at(a.device) is not None:
        # transformers' `batched_mm` puts each token, as a column, after its own expert.
        is_flipped = isinstance(a, Float8Tensor) and b.shape[2] == 1
        x, stack = (b.mT, a.mT) if is_flipped else (a, b)
        ends = torch.arange(1, x.shape[0] + 1, device=x.device) * x.shape[1]
        if (out := _in_one_kernel(x.flatten(0, 1), stack, ends)) is not None:
            return out.view(*a.shape[:2], b.shape[2])
    return op(dequantize_no_grad(a), dequantize_no_grad(b))


@rule(aten._grouped_mm.default, result="plain")
def grouped_mm(
    op: OpOverload, a: Tensor, b: Tensor, offs: Any = None, *args: Any, **kw: Any
) -> Any:
    """Only the experts that have tokens are read: by one GPU kernel, or one by one on a CPU."""
    per_expert = a.ndim == 2 and b.ndim == 3 and offs is not None and offs.shape == b.shape[:1]
    per_expert = per_expert and len(b) > 0 and not (args or kw)
    if per_expert and offs.dtype == torch.int32 and (out := _in_one_kernel(a, b, offs)) is not None:
        return out
    if per_expert and offs.is_cpu and tracer_of(offs) is None:
        ends = [0, *offs.tolist()]
        if _fit(a, b[0]) and ends == sorted(ends) and ends[-1] <= len(a):
            out = a.new_zeros(len(a), b.shape[2])
            for expert, span in enumerate(map(slice, ends, ends[1:])):
                if span.start < span.stop:
                    out[span] = _product(a[span], b[expert], a.dtype)
            return out
    return op(dequantize_no_grad(a), dequantize_no_grad(b), offs, *args, **kw)


@rule(aten.baddbmm.default, aten.dot.default, result="plain")
def without_kernel(op: OpOverload, *args: Tensor, **kwargs: Any) -> Tensor:
    return op(*map(dequantize_no_grad, args), **kwargs)
