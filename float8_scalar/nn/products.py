"""The three products of a linear layer, as one autograd function on matrices.

With x (M, K), weight (N, K) and gradient (M, N), each matrix is cast twice: for a product that
sums along its rows, and for one that sums along its columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Grid, grid_of
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Encoding, Operand, Scaled
from float8_scalar.nn import delayed
from float8_scalar.tensor import Float8Tensor, decode, plain, scaled

Groups = tuple[str, ...]  # the names of the process groups that a dimension is sharded over
X, WEIGHT, GRAD = range(3)
# Per matrix, the places in `Recipe.casts` of its cast along rows and of that along columns.
SLOTS = {X: (0, 5), WEIGHT: (1, 3), GRAD: (2, 4)}


class Plan(NamedTuple):
    """All that is static about a call. Its `repr` is a literal, so it can stand in a graph."""

    casts: tuple[tuple[str, Any, str] | None, ...]  # format, block and scaling, as `Recipe.casts`
    margin: int
    recast_weight: bool
    fast_accum: bool
    shards: tuple[Groups, Groups, Groups] = ((), (), ())  # of M, N and K

    def encoding(self, matrix: int, side: int) -> Encoding | None:
        """The cast of `matrix` along rows (side 0) or columns (1), oriented as the matrix is."""
        cast = self.casts[SLOTS[matrix][side]]
        if cast is None:
            return None
        name, block, scaling = cast
        grid = grid_of(block and (block[::-1] if side else block), 2)
        return Encoding(getattr(torch, name), grid, scaling)

    def groups(self, matrix: int, grid: Grid) -> Groups:
        """The groups over which the blocks of `matrix` extend."""
        m, n, k = self.shards
        dims = {X: (m, k), WEIGHT: (n, k), GRAD: (m, n)}[matrix]
        return tuple(g for d in (0, 1) if grid is None or grid[d][0] is None for g in dims[d])


class Scales(NamedTuple):
    """The scales that do not follow from the data."""

    fixed: Sequence[Tensor | None]  # as `Recipe.casts`
    past: Tensor | None  # per matrix, the largest magnitude in the history


def _resolve(plan: Plan, given: Scales, matrix: int, side: int, x: Tensor, seen: Any) -> Any:
    """The encoding, with its scale worked out unless the cast kernel can do that alone."""
    encoding = plan.encoding(matrix, side)
    if encoding is None:
        return None
    dtype, grid, scaling = encoding
    groups = plan.groups(matrix, grid)
    if scaling == "fixed":
        scale = given.fixed[SLOTS[matrix][side]]
        assert scale is not None
        scale = scale.to(x.device, scale_dtype(x.dtype), copy=True).reshape(())
    elif scaling == "delayed":
        assert given.past is not None
        largest = delayed.expected_amax(given.past[matrix], seen[0], plan.margin)
        scale = kernels.scale_from_amax(largest, dtype)
    elif groups:
        assert isinstance(scaling, str)
        scale = kernels.scale_from_amax(
            compat.all_max(kernels.amax(x, grid), groups), dtype, scaling
        )
    else:
        return encoding
    return Encoding(dtype, grid, scale)


def _same_cast(plan: Plan, given: Scales, matrix: int) -> bool:
    first, second = SLOTS[matrix]
    return (
        plan.encoding(matrix, 0) == plan.encoding(matrix, 1)
        and given.fixed[first] is given.fixed[second]
    )


def _cast(
    plan: Plan, given: Scales, matrix: int, x: Tensor, rows: bool, columns: bool
) -> tuple[Operand, Operand, Tensor | None]:
    """`x` for each of its two products, and what delayed scaling has to learn from it."""
    if isinstance(x, Float8Tensor):
        # Already rounded: use it as it is wherever the recipe would not round it another way.
        ready, report = scaled(x), None
        other: Operand = ready
        if columns and plan.encoding(matrix, 1) is not None and not _same_cast(plan, given, matrix):
            _, other, report = _cast(plan, given, matrix, decode(x), False, True)
        return ready, other, report
    seen = None
    if any(
        cast is not None and cast[2] == "delayed"
        for cast in map(plan.casts.__getitem__, SLOTS[matrix])
    ):
        seen = compat.all_max(delayed.observe(x), plan.groups(matrix, None))
    first = _resolve(plan, given, matrix, 0, x, seen) if rows else None
    if rows and columns and _same_cast(plan, given, matrix):
        second = first
    else:
        second = _resolve(plan, given, matrix, 1, x, seen) if columns else None
    a, b = kernels.prepare(x, first, second) if first or second else (None, None)
    return a or x, b or x, seen


def to_exponents(scale: Tensor) -> Tensor:
    """A float32 power of two as one byte."""
    return (scale.view(torch.int32) >> 23).to(torch.uint8)


def from_exponents(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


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


def refuse_double_backward() -> None:
    """`once_differentiable` would drop second derivatives silently if `grad` is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "a float8 product has no second derivative, so create_graph=True cannot pass through "
            "it; leave this layer in high precision, with the filter of f8.convert"
        )


class Float8Linear(torch.autograd.Function):
    """The output and all gradients are plain tensors. `probe` is explained in `delayed.py`."""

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
        x_rows, x_columns, x_seen = _cast(plan, given, X, x, True, keep_input)
        w_rows, _, _ = _cast(plan, given, WEIGHT, weight, True, False)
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
            g_rows, g_columns, g_seen = _cast(plan, given, GRAD, grad, needs_x, needs_weight)
            if needs_x or (needs_probe and "delayed" in (plan.encoding(WEIGHT, 0) or ())):
                w_columns, w_seen = _weight_for_backward(plan, given, weight)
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


def _weight_for_backward(plan: Plan, given: Scales, weight: Tensor) -> tuple[Operand, Any]:
    if plan.recast_weight and not isinstance(weight, Float8Tensor):
        used, _, seen = _cast(plan, given, WEIGHT, weight, True, False)
        if isinstance(used, Scaled):
            rounded = kernels.dequantize(used, weight.dtype)[: weight.shape[0], : weight.shape[1]]
            return _cast(plan, given, WEIGHT, rounded, False, True)[1], seen
    return _cast(plan, given, WEIGHT, weight, False, True)[1:]
