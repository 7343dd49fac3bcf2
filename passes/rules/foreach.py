"""The `_foreach` forms, as optimizers use them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..nodes import tensors_in
from . import pointwise
from .op import Op, Operand, is_constant
from .table import rule

Tensors = list[Tensor]


def _spread(value: Operand | Sequence[Operand], count: int) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value] * count


def _each(op: Op, function: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensors:
    """Apply a single-tensor rule to each position of the lists."""
    count = len(op.results)
    rows = zip(*(_spread(arg, count) for arg in (*args, *kwargs.values())), strict=True)
    return [
        function(
            op.element(i), *row[: len(args)], **dict(zip(kwargs, row[len(args) :], strict=True))
        )
        for i, row in enumerate(rows)
    ]


def _uniform(op: Op, *operands: object) -> bool:
    """Whether the lists need no casts. They then stay lists, which Inductor runs as one kernel."""
    tensors = [t for t in tensors_in(operands) if not op.is_dynamic(t)]
    return all(t.dtype == op.compute and t.device == op.device for t in tensors)


def _tensors(op: Op, value: Operand | Sequence[Operand]) -> Tensors:
    if not isinstance(value, list | tuple):
        return [op.tensor(value)] * len(op.results)
    return [op.tensor(element) if op.is_scalar(element) else element for element in value]


def _foreach(name: str, *args: object) -> Tensors:
    return getattr(torch, f"_foreach_{name}")(*args)


def _finish(op: Op, name: str, inputs: Any, *args: object) -> Tensors:
    if not op.in_place:
        return _foreach(name, inputs, *args)
    _foreach(f"{name}_", inputs, *args)
    return inputs


def _binary(name: str, single: Callable[..., Tensor], *aliases: str) -> None:
    @rule(
        *(f"_foreach_{n}" for n in (name, *aliases)),
        floats="input other",
        writes=True,
        nonfinite=True,
    )
    def binary(op: Op, input: Operand | Tensors, other: Operand | Sequence[Operand]) -> Tensors:
        if not isinstance(input, list | tuple) or not _uniform(op, input, other):
            return _each(op, single, input, other)
        return _finish(op, name, input, _tensors(op, other))


def _additive(name: str, single: Callable[..., Tensor]) -> None:
    @rule(f"_foreach_{name}", floats="other alpha", writes=True, nonfinite=True)
    def additive(
        op: Op, input: Tensors, other: Operand | Sequence[Operand], *, alpha: Operand = 1
    ) -> Tensors:
        if not _uniform(op, input, other):
            return _each(op, single, input, other, alpha)
        terms = _tensors(op, other)
        op.require_fits(alpha, op.dtype)
        if not is_constant(alpha, 1):
            terms = _foreach("mul", terms, _tensors(op, alpha))
        return _finish(op, name, input, terms)


def _fused(name: str, single: Callable[..., Tensor]) -> None:
    @rule(f"_foreach_addc{name}", floats="value scalars", writes=True, nonfinite=True)
    def fused(
        op: Op,
        input: Tensors,
        tensor1: Tensors,
        tensor2: Tensors,
        value: Operand | Sequence[Operand] = 1,
        scalars: Sequence[Operand] | None = None,
    ) -> Tensors:
        value = value if scalars is None else scalars
        if not _uniform(op, input, tensor1, tensor2):
            return _each(op, single, input, tensor1, tensor2, value=value)
        op.require_fits(value, op.dtype)
        scaled = _foreach("mul", tensor1, _tensors(op, value))
        return _finish(op, "add", input, _foreach(name, scaled, tensor2))


@rule("_foreach_lerp", floats="weight")
def lerp(op: Op, input: Tensors, tensors1: Tensors, weight: Operand | Sequence[Operand]) -> Tensors:
    return _each(op, pointwise.lerp, input, tensors1, weight)


_binary("mul", pointwise.mul)
_binary("div", pointwise.div)
_binary("pow", pointwise.power)
_binary("clamp_min", pointwise.clamp_min, "maximum")
_binary("clamp_max", pointwise.clamp_max, "minimum")
_additive("add", pointwise.add)
_additive("sub", pointwise.sub)
_fused("mul", pointwise.addcmul)
_fused("div", pointwise.addcdiv)
