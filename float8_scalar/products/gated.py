"""`activation(gate) * up` as an operand that the next product's cast computes.

Autograd gets the two nodes that the model's own ops would make, so hooks and other uses of either
value work as usual. The nodes keep only gate and up. Where both came from products, backward
computes both gradients inside one cast.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Computed, Operand, Scaled
from float8_scalar.kernels.computed import (
    COMPACT_GRID,
    activate,
    activation_backward,
    evaluate,
    values_of,
)
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.scaled import Prepared, as_rows
from float8_scalar.products import checks
from float8_scalar.products.casting import state_of
from float8_scalar.products.deferred import Deferred
from float8_scalar.products.formula import Product


class Gate(NamedTuple):
    """What `multiplied` needs to know of the activation's input."""

    rows: Tensor
    kept: tuple[Tensor, Tensor | None]  # for backward: its values, or their bytes and scales
    activation: str
    compact: bool
    node: object  # that made it, for autograd


def activated(gate: Tensor, activation: str, compact: bool) -> tuple[Deferred, Gate]:
    """With `compact`, backward gets gate in float8. No write may reach `gate` while the result, or
    that of `multiplied`, is still deferred."""
    rows, compact = as_rows(gate.detach()), compact and torch.is_grad_enabled()
    kept = _kept(rows, compact and gate.requires_grad)
    known = Gate(rows, kept, activation, compact and gate.requires_grad, gate.grad_fn)
    return _Activation.apply(gate, known), known


def multiplied(activation: Deferred, gate: Gate, up: Tensor) -> Deferred:
    """The result of `activated` times `up`, which has its shape and dtype."""
    return _Multiplication.apply(activation, up, gate, up.grad_fn)


def _kept(rows: Tensor, compact: bool) -> tuple[Tensor, Tensor | None]:
    if not compact:
        return rows, None
    format = gpus.native_format(torch.float8_e4m3fn, gpus.gpu_at(rows.device))
    return kernels.quantize(rows, cast_on(format, COMPACT_GRID))[:2]


def _restored(data: Tensor, scale: Tensor | None) -> Operand:
    return data if scale is None else Scaled(data, scale, COMPACT_GRID)


class _Gradient(Deferred):
    """That of the activation, which brings that of gate along."""

    through: Deferred


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: compat.Context, x: Tensor, gate: Gate) -> Deferred:
        ctx.save_for_backward(*gate.kept)
        ctx.activation = gate.activation
        return Deferred(x.shape, x.dtype, x.device, lambda: activate(gate.rows, gate.activation))

    @staticmethod
    @compat.outside_graphs
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor, None]:
        if isinstance(grad, _Gradient) and grad.known is None:
            return grad.through, None
        checks.refuse_double_backward()
        gate = values_of(_restored(*ctx.saved_tensors), grad.dtype).view(grad.shape)
        return activation_backward(grad, gate, ctx.activation), None


class _Multiplication(torch.autograd.Function):
    @staticmethod
    def forward(ctx: compat.Context, _: Deferred, up: Tensor, gate: Gate, node: object) -> Deferred:
        matrix, shape = Computed(gate.rows, as_rows(up.detach()), gate.activation), up.shape
        ctx.save_for_backward(*gate.kept, *_kept(as_rows(up.detach()), gate.compact))
        ctx.activation, ctx.nodes = gate.activation, (gate.node, node)
        result = Deferred(shape, up.dtype, up.device, lambda: evaluate(matrix, matrix.dtype)[0])
        result.matrix = matrix
        return result

    @staticmethod
    @compat.outside_graphs
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        saved, shape, dtype = ctx.saved_tensors, grad.shape, grad.dtype
        gate, up = _restored(*saved[:2]), _restored(*saved[2:])
        rows = as_rows(grad)
        both = Computed(gate, up, ctx.activation, rows)

        def of_activation() -> Tensor:
            return (rows * values_of(up, dtype)).view(shape)

        def of_up() -> Tensor:
            return (rows * activate(values_of(gate, dtype), both.activation)).view(shape)

        if type(grad) not in compat.PLAIN_TYPES or not (casts := _cast_for(ctx.nodes, both)):
            return of_activation(), of_up(), None, None
        first = _Gradient(shape, dtype, grad.device, of_activation)
        first.through = Deferred(shape, dtype, grad.device, lambda: evaluate(both, dtype)[0])
        second = Deferred(shape, dtype, grad.device, of_up)
        first.through.cast, second.cast = zip(ctx.nodes, casts, strict=True)
        return first, second, None, None


def _cast_for(nodes: tuple[compat.Context, compat.Context], both: Computed) -> list[Prepared]:
    """The gradients of gate and up as these nodes would cast them, if one cast can do that."""
    if not all(compat.is_node_of(node, Product) for node in nodes) or compat.in_compiled_autograd():
        return []
    (first, needs), (second, others) = ((node.call, node.needs_input_grad[:3]) for node in nodes)
    matrix = first.plan.grad
    if matrix.is_given or first.plan.serves or needs != others or needs[2]:  # a bias reads values
        return []
    rows, columns = (
        matrix.along_rows if needs[0] else None,
        matrix.along_columns if needs[1] else None,
    )
    is_alike = first.plan.recipe.margin == second.plan.recipe.margin and matrix == second.plan.grad
    is_alike &= (first.guesses is None) == (second.guesses is None)
    is_alike &= first.offsets is None and second.offsets is None
    if not is_alike or needs[:2] != (rows is not None, columns is not None) or not any(needs):
        return []
    states = state_of(first, matrix), state_of(second, matrix)
    return kernels.prepare_each(both, rows, columns, *states)
