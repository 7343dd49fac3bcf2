"""Ops that put a float into a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compat import private
from .op import Op, Operand
from .table import rule


def _check_options(options: dict[str, object]) -> None:
    if options.get("requires_grad") or options.get("pin_memory"):
        raise NotImplementedError("the new tensor is pinned or requires grad")


def _writable_copy(input: Tensor) -> Tensor:
    # A quantized subclass's `clone` would round what is written to it. Its `zeros_like` is plain.
    if private.is_traceable_wrapper_subclass(input):
        return torch.zeros_like(input).copy_(input)
    return input.clone()


@rule("full", floats="fill_value", integers=True, nonfinite=True)
def full(op: Op, size: Sequence[int], fill_value: Operand, **options: object) -> Tensor:
    _check_options(options)
    return op.fitted(fill_value).expand(size).clone(memory_format=torch.contiguous_format)


@rule("new_full", floats="fill_value", integers=True, nonfinite=True)
def new_full(
    op: Op, input: Tensor, size: Sequence[int], fill_value: Operand, **options: Any
) -> Tensor:
    _check_options(options)
    return input.new_empty(size, **options).copy_(op.fitted(fill_value))


@rule("full_like", floats="fill_value", integers=True, nonfinite=True)
def full_like(op: Op, input: Tensor, fill_value: Operand, **options: Any) -> Tensor:
    _check_options(options)
    return torch.zeros_like(input, **options).copy_(op.fitted(fill_value))


@rule("fill", floats="value", writes=True, integers=True, nonfinite=True)
def fill(op: Op, input: Tensor, value: Operand) -> Tensor:
    return (input if op.in_place else _writable_copy(input)).copy_(op.fitted(value))


@rule(
    "tensor", "as_tensor", "asarray", "scalar_tensor", floats="data", integers=True, nonfinite=True
)
def tensor(
    op: Op, data: object, dtype: Any = None, device: Any = None, **options: object
) -> Tensor:
    _check_options(options)
    if isinstance(data, list | tuple):
        return torch.stack([tensor(op, element) for element in data])
    if not op.is_scalar(data):
        raise NotImplementedError("the data mixes floats and tensors")
    return op.tensor(data).clone()


@rule("new_tensor", floats="data", integers=True, nonfinite=True)
def new_tensor(op: Op, input: Tensor, data: object, **options: object) -> Tensor:
    return tensor(op, data, **options)


@rule("setitem", floats="value", writes=True, integers=True, nonfinite=True)
def setitem(op: Op, input: Tensor, index: Any, value: Operand) -> Tensor:
    op.require_fits(value, op.operand_limit)
    input[index] = op.tensor(value)
    return input


@rule("index_fill", floats="value", integers=True, nonfinite=True)
def index_fill(op: Op, input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    # Not a mask and `where`: Inductor can schedule the read of a scattered mask before its write.
    where = (*(slice(None),) * (dim % input.ndim), index)
    return setitem(op, _writable_copy(input), where, op.fitted(value))


@rule("scatter", floats="value", integers=True, nonfinite=True)
def scatter(op: Op, input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return input.scatter(dim, index, op.fitted(value).expand_as(index))


@rule("index_add", floats="alpha")
def index_add(
    op: Op, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand
) -> Tensor:
    op.require_fits(alpha, op.dtype)
    return input.index_add(dim, index, (op.wide(source) * op.wide(alpha)).to(op.dtype))


@rule("constant_pad_nd", floats="value", integers=True, nonfinite=True)
def constant_pad(op: Op, input: Tensor, pad: Sequence[int], value: Operand) -> Tensor:
    inside = F.pad(torch.ones_like(input, dtype=torch.bool), pad)
    return torch.where(inside, F.pad(input, pad), op.fitted(value))


@rule("pad", floats="value", integers=True, nonfinite=True)
def pad(
    op: Op, input: Tensor, pad: Sequence[int], mode: str = "constant", value: Operand = None
) -> Tensor:
    if mode != "constant":
        raise NotImplementedError("only constant padding takes a value")
    return constant_pad(op, input, pad, value)


@rule("linspace", floats="start end")
def linspace(op: Op, start: Operand, end: Operand, steps: int, **options: object) -> Tensor:
    _check_options(options)
    if not op.dtype.is_floating_point:
        raise NotImplementedError("the result is not a real floating tensor")
    op.require_fits(start, op.dtype)
    op.require_fits(end, op.dtype)
    weights = torch.linspace(0, 1, steps, dtype=op.compute, device=op.device)
    return torch.lerp(op.tensor(start, op.compute), op.tensor(end, op.compute), weights)
