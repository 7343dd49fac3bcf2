"""`quantize` and `dequantize`, and the torch ops that stand for them in graphs."""

from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Block, block_of, check_block, grid_of
from float8_scalar.cast import SCALE_RULES, Cast, cast_on
from float8_scalar.formats import check_high_precision, format_of
from float8_scalar.kernels.restriction import run_portably
from float8_scalar.tensor import dtensors, overflow
from float8_scalar.tensor.dispatch import rule
from float8_scalar.tensor.scale_checks import check_usable, checked_scale
from float8_scalar.tensor.subclass import Float8Tensor, dequantize_no_grad, maybe_dequantize, new

LIBRARY = torch.library.Library("float8_scalar", "FRAGMENT")


def quantize(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    block: Block = None,
    scale: Tensor | float | str | None = None,
) -> Float8Tensor:
    """Round a tensor to float8, with one scale per block.

    Args:
        x: A floating-point tensor. Its gradient is that of the result, unchanged.
        dtype: The float8 format.
        block: The extent that shares a scale, in each dimension, where None stands for the whole
            dimension. `(1, None)` gives a matrix a scale per row, and `block=None` one in all.
        scale: By default, or with "amax", each scale maps its block's largest finite magnitude to
            the format's maximum. "pow2" rounds that up to a power of two, and "mx" picks the power
            of two of the OCP MX specification. A float or a tensor is the scale itself, and values
            beyond its range saturate.

    Returns:
        A `Float8Tensor` with the shape and dtype of `x`. An inf or a NaN stays non-finite.

    Raises:
        TypeError: `x` is not a floating-point tensor, or `dtype` is not a float8 format.
        ValueError: `block` or `scale` is invalid, or does not fit `x`.

    Example:
        >>> t = f8.quantize(torch.tensor([[448.0, 17.0], [896.0, 3.0]]), block=(1, None))
        >>> t.scale.tolist(), t.tolist()
        ([[1.0], [2.0]], [[448.0, 16.0], [896.0, 3.0]])
    """
    if not isinstance(x, Tensor):
        hint = "; for a model, call f8.quantize_" if isinstance(x, torch.nn.Module) else ""
        raise TypeError(f"x is a {type(x).__name__}; accepted is a torch.Tensor{hint}")
    format_of(dtype)
    check_high_precision(x.dtype, "the dtype of x")
    block = check_block(block)
    if isinstance(scale, str) and scale not in SCALE_RULES:
        raise ValueError(
            f"scale is {scale!r}; accepted are None, a float, a tensor and {', '.join(SCALE_RULES)}"
        )
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        if scale is not None and not isinstance(scale, (str, Tensor)):
            scale = torch.full((), scale, dtype=torch.float64, device=x.device)
        return torch.ops.float8_scalar.quantize(
            x,
            dtype,
            None if block is None else [extent or 0 for extent in block],
            scale if isinstance(scale, Tensor) else None,
            scale if isinstance(scale, str) else "amax",
            kernels.compile_key(),
        )
    return quantize_checked(x, dtype, block, "amax" if scale is None else scale)


def quantize_checked(
    x: Tensor, dtype: torch.dtype, block: Block, scale: Tensor | float | str
) -> Any:
    if compat.in_func_transform():
        return _QuantizeInTransform.apply(x, dtype, block, scale)
    if dtensors.is_dtensor(x):
        return _quantize_shards(dtensors.summed(x), dtype, block, scale)
    if isinstance(x, Float8Tensor):
        x = x.dequantize()
    elif hasattr(x, "trigger_wait"):  # a collective's pending result
        x = x.clone()
    elif hasattr(x, "__tensor_flatten__"):
        raise TypeError(
            f"x is a {type(x).__name__}; accepted are plain tensors, Float8Tensors and DTensors"
        )
    if isinstance(scale, str):
        cast, pow2 = cast_on(dtype, grid_of(block, x.ndim), scale), scale != "amax"
    else:
        check_usable(scale)
        stored, grid = checked_scale(scale, x, x.dtype, block)
        cast = cast_on(dtype, grid, stored.detach())
        pow2 = getattr(scale, "dtype", None) == torch.float8_e8m0fnu
    t = _Quantize.apply(x, cast, pow2)
    compat.record_call(quantize_checked, (x, dtype, block, scale), t)
    return t


def _quantize_shards(
    x: Any, dtype: torch.dtype, block: Block, scale: str | float | Tensor
) -> Tensor:
    """A DTensor of float8 shards, rounded as the whole tensor would be."""
    if isinstance(scale, str):
        largest = dtensors.agreed_amax(x, grid_of(block, x.ndim))
        scale = kernels.scale_from_amax(largest, dtype, scale)
    return dtensors.from_local(quantize_checked(x.to_local(), dtype, block, scale), x)


class _Quantize(torch.autograd.Function):
    @staticmethod
    @compat.never_traced
    def forward(ctx: compat.Context, x: Tensor, cast: Cast, pow2: bool) -> Tensor:
        return new(overflow.quantize(x.detach(), cast), x.dtype, pow2)

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return maybe_dequantize(grad), None, None

    @staticmethod
    def jvp(ctx: compat.Context, tangent: Tensor, *_: object) -> Tensor:
        return tangent.clone()


class _QuantizeInTransform(_Quantize):
    """The form that `torch.func` needs. It costs more per call, so only transforms use it."""

    @staticmethod
    def forward(x: Tensor, dtype: torch.dtype, block: Block, scale: str | float | Tensor) -> Tensor:  # type: ignore[override]
        return quantize_checked(x, dtype, block, scale)

    @staticmethod
    def setup_context(ctx: compat.Context, inputs: tuple[object, ...], output: Tensor) -> None:
        """The gradient needs nothing from the forward pass."""

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_Quantize.backward(ctx, grad), None

    @staticmethod
    def vmap(
        info: compat.Context,
        dims: tuple[int, ...],
        x: Tensor,
        dtype: torch.dtype,
        block: Block,
        scale: str | float | Tensor,
    ) -> Any:
        """Each sample gets the scales that it would get alone."""
        size, scale_dim = info.batch_size, dims[3]
        x = x.expand(size, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
        if isinstance(scale, Tensor):
            scales = [scale] * size if scale_dim is None else scale.unbind(scale_dim)
            samples = [quantize_checked(x[i], dtype, block, scales[i]) for i in range(size)]
            return torch.stack(samples), 0
        extents = block_of(grid_of(block, x.ndim - 1)) or (None,) * (x.ndim - 1)
        return quantize_checked(x, dtype, (1, *extents), scale), 0


def _quantize_op(
    x: Tensor, dtype: torch.dtype, block: list[int] | None, scale: Tensor | None, how: str, _: str
) -> Tensor:
    extents = None if block is None else tuple(extent or None for extent in block)
    arguments = x, dtype, extents, how if scale is None else scale
    if torch.compiler.is_exporting():
        return run_portably(quantize_checked, *arguments)
    return quantize_checked(*arguments)


# Dynamo records this op and does not look inside; AOTAutograd then traces through it. The last
# argument ties the compile caches to the code that was traced.
LIBRARY.define(
    "quantize(Tensor x, ScalarType dtype, int[]? block, Tensor? scale, str rule, str code)"
    " -> Tensor"
)
LIBRARY.impl("quantize", _quantize_op, "CompositeImplicitAutograd")

LIBRARY.define("dequantize(Tensor t) -> Tensor")
LIBRARY.impl("dequantize", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("float8_scalar::dequantize", lambda _, grad: grad, lib=LIBRARY)


@rule(torch.ops.float8_scalar.dequantize.default, result="plain")
def dequantize(op: compat.OpOverload, t: Float8Tensor) -> Tensor:
    return dequantize_no_grad(t)
