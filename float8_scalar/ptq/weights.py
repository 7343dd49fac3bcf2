"""Rounding one weight, with scales from a rule or from a search for the least error."""

from collections.abc import Callable

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE, Block, Grid, block_of, grid_of, scale_shape
from float8_scalar.cast import SCALE_RULES, cast_on
from float8_scalar.formats import check_high_precision, format_of
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.scales import reduce_blocks
from float8_scalar.ptq.gptq import Moments, corrected
from float8_scalar.tensor import Float8Tensor, new, scaled

WEIGHT_SCALES = (*SCALE_RULES, "mse")
ROUNDINGS = ("nearest", "gptq")
# Doubling a scale changes exponents only, so one octave holds every distinct rounding.
_CANDIDATES = 32
# Elements searched at a time. They stay in a CPU's cache; a GPU wants fewer, larger launches.
_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**24


def check_options(block: object, dtype: object, scale: object, rounding: object) -> None:
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise ValueError(f"rounding is {rounding!r}; accepted are {', '.join(ROUNDINGS)}")
    grid_of(block, 2)
    format_of(dtype)
    if not isinstance(scale, str) or scale not in WEIGHT_SCALES:
        raise ValueError(f"scale is {scale!r}; accepted are {', '.join(WEIGHT_SCALES)}")


def stored_block(block: Block, transposed: bool, rank: int = 2) -> Block:
    """`block`, which is for (out_features, in_features), as the weight is laid out. Stacked
    experts share no scale."""
    full = block_of(grid_of(block, 2))
    full = full[::-1] if full and transposed else full
    return (1, *(full or (None, None))) if rank == 3 else full


def quantize_weight(
    weight: Tensor,
    block: Block,
    dtype: torch.dtype,
    scale: str,
    transposed: bool = False,
    importance: Tensor | None = None,
    moments: Callable[[int], Moments | None] | None = None,
) -> Float8Tensor:
    """`importance` weighs each input feature's squared error in the search of `scale="mse"`. With
    `moments`, which gives those of each expert's inputs, GPTQ chooses the codes."""
    check_high_precision(weight.dtype, "the dtype of a weight")
    weight = weight.detach()
    grid = grid_of(stored_block(block, transposed, weight.ndim), weight.ndim)
    chosen: str | Tensor = "amax" if scale == "mse" else scale
    if scale == "mse" and weight.numel() and not weight.is_meta:
        matrices = weight if weight.ndim == 3 else weight[None]
        matrices = matrices.mT if transposed else matrices
        found = torch.stack([_search(m, grid_of(block, 2), dtype, importance) for m in matrices])
        found = found.mT if transposed and found.ndim == 3 else found
        chosen = found.reshape(scale_shape(weight.shape, grid)).contiguous()
    rounded = kernels.quantize(weight, cast_on(dtype, grid, chosen))
    if moments is not None and weight.numel() and not weight.is_meta:
        _correct(weight, rounded, transposed, moments)
    return new(rounded, weight.dtype, scale in ("pow2", "mx"))


def _correct(
    weight: Tensor, rounded: Scaled, transposed: bool, moments: Callable[[int], Moments | None]
) -> None:
    codes, scale, grid = rounded
    for i, matrix in enumerate(weight if weight.ndim == 3 else [weight]):
        own = Scaled(codes[i], scale[i], grid and grid[1:]) if weight.ndim == 3 else rounded
        matrix, own = (matrix.t(), own.t()) if transposed else (matrix, own)
        with compat.no_autocast(weight.device):
            if (found := moments(i)) is not None and len(found.fitted) == matrix.shape[1]:
                own.qdata.copy_(corrected(matrix, own, found))


def quantize_channels(weight: Tensor, dim: int, dtype: torch.dtype, scale: str) -> Float8Tensor:
    """A convolution's weight, with a scale for each index of `dim`."""
    grid = tuple(EACH if each == dim else WHOLE for each in range(weight.ndim))
    rows = quantize_weight(weight.detach().movedim(dim, 0).flatten(1), (1, None), dtype, scale)
    chosen = rows.scale.reshape(scale_shape(weight.shape, grid))
    rounded = kernels.quantize(weight.detach(), cast_on(dtype, grid, chosen))
    return new(rounded, weight.dtype, rows._base_state.pow2)


def moved_to(weight: Float8Tensor, values: Tensor, noise: torch.Generator) -> Float8Tensor:
    """`values`, rounded stochastically. A scale that must grow doubles, so that each weight which
    has not changed keeps its value."""
    codes, scale, grid = scaled(weight)
    needed = kernels.scale_from_amax(kernels.amax(values, grid), codes.dtype)
    growth = reference.ceil_pow2((needed.double() / scale * (1 - 2**-20)).clamp(min=1))
    scale = (scale * growth).to(scale.dtype)
    threshold = torch.rand(values.shape, generator=noise, dtype=values.dtype).to(values.device)
    codes = reference.encode_stochastically(values, scale, grid, codes.dtype, threshold)
    return new(Scaled(codes, scale, grid), weight.dtype, weight._base_state.pow2)


def _search(weight: Tensor, grid: Grid, dtype: torch.dtype, importance: Tensor | None) -> Tensor:
    """Each block's candidate scale of least squared error. The first is that of "amax"."""
    first = kernels.scale_from_amax(kernels.amax(weight, grid), dtype)
    factors = 2 ** (torch.arange(_CANDIDATES).to(first) / _CANDIDATES)
    height = grid[0][0] if grid else None
    step = max((_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // weight.shape[1], 1)
    if height is None:  # every block spans all rows
        errors = sum(
            _errors(c, first, factors, grid, dtype, importance) for c in weight.split(step)
        )
        return first * factors[torch.as_tensor(errors).argmin(0, keepdim=True)][0]
    blocks = max(step // height, 1)
    for rows, scales in zip(weight.split(blocks * height), first.split(blocks), strict=True):
        scales *= factors[_errors(rows, scales, factors, grid, dtype, importance).argmin(0)]
    return first


def _errors(
    rows: Tensor,
    first: Tensor,
    factors: Tensor,
    grid: Grid,
    dtype: torch.dtype,
    importance: Tensor | None,
) -> Tensor:
    rows = rows.to(first.dtype).nan_to_num(0.0, 0.0, 0.0).contiguous()
    errors = []
    for factor in factors:
        rounded = kernels.quantize(rows, cast_on(dtype, grid, first * factor))
        squares = kernels.dequantize(rounded, rows.dtype).sub_(rows).square_()
        if importance is not None:
            squares *= importance
        errors.append(reduce_blocks(squares, grid, torch.sum))
    return torch.stack(errors)
