"""The casts and products of stacked experts. Each expert rounds as a linear layer would.

Tokens are sorted by expert, and `offsets` says where each expert's end. No size depends on them,
so nothing waits for the device, and one graph serves any routing.
"""

import math

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE, Axes, replace, scale_shape
from float8_scalar.cast import Cast, cast_on
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.scaled import data_of
from float8_scalar.kernels.scales import with_float_scale
from float8_scalar.kernels.works.grouped import grouped_matmul
from float8_scalar.products.plans import Call
from float8_scalar.recipe import Recipe

_RUN = 16  # the CUDA kernel sums over groups of a multiple of this many tokens


def recipe_fault(recipe: Recipe) -> str | None:
    """Why experts cannot follow `recipe`, if they cannot."""
    if recipe.is_delayed:
        return "delayed scaling would need a history for each expert"
    blocks = [(cast and cast.block) or (None, None) for cast in recipe.casts]
    if any(blocks[i][0] not in (1, None) for i in (0, 2)):
        return "a block of several tokens would span two experts"
    if all(recipe.casts[4:]) and (blocks[4][1] is None) != (blocks[5][1] is None):
        return "their weights' gradient needs blocks of tokens in both operands, or in neither"
    return None


def cast_matrix(
    call: Call, x: Tensor, along_rows: Cast | None, along_columns: Cast | None, columns: bool
) -> tuple[Operand, Operand]:
    """A stack of weights, or the tokens of an input or a gradient. Those of the weights' gradient
    are regrouped, even if they are not cast."""
    assert call.offsets is not None
    rows: Operand = x
    if along_rows is not None:
        expert = None
        if x.ndim == 2 and (along_rows.grid is None or along_rows.grid[0] == WHOLE):
            token = torch.arange(x.shape[0], device=x.device)
            expert = (token[:, None] >= call.offsets).sum(1)
        rows = _laid_out(_cast(x, along_rows, 1, expert, call.offsets.shape[0] + 1))
    if x.ndim == 3 or not columns:
        return rows, _laid_out(
            _cast(x, along_columns, columns=True).t()
        ).t() if along_columns else x
    run = _run_length(call)
    x, expert = _regrouped(x, call.offsets, run)
    if along_columns is None:
        return rows, x
    made = _cast(x, along_columns, run, expert, len(call.offsets) + 1, columns=True)
    if along_columns.grid is None or along_columns.grid[0] == WHOLE:  # one scale for each expert
        first = _ends(call.offsets, run).roll(1).index_fill(0, expert.new_zeros(1), 0) // run
        made = Scaled(made.qdata, made.scale[first], replace(made.grid or (), 0, WHOLE))
    return rows, _laid_out(made.t()).t()


def _cast(
    x: Tensor,
    cast: Cast,
    run: int = 1,
    expert: Tensor | None = None,
    experts: int = 0,
    columns: bool = False,
) -> Scaled:
    """No scale spans two experts. `expert` is that of each `run` of tokens, where one would."""
    axes, scale = cast.grid or (WHOLE, WHOLE), cast.scale
    spans_tokens = expert is not None and axes[0] == WHOLE
    grid: Axes = (EACH, *axes) if x.ndim == 3 else ((run, 0), axes[1]) if spans_tokens else axes
    if isinstance(scale, Tensor):
        scale = scale.expand(scale_shape(x.shape, grid)).contiguous()
    elif expert is not None and spans_tokens:
        per_run = kernels.amax(x, grid)
        largest = per_run.new_zeros(experts, per_run.shape[1])
        largest = largest.scatter_reduce(0, expert[:, None].expand_as(per_run), per_run, "amax")
        scale = kernels.scale_from_amax(largest, cast.dtype, cast.scaling)[expert]
    cast = cast_on(cast.dtype, grid, scale)
    return (columns and _cast_by_columns(x, cast)) or kernels.quantize(x, cast)


def _cast_by_columns(x: Tensor, cast: Cast) -> Scaled | None:
    """On a GPU, in eager, the cast itself can write column-major bytes, which saves a copy."""
    grid, scale, (rows, width) = cast.grid, cast.scale, x.shape[-2:]
    if gpus.gpu_at(x.device) is None or compat.is_traced(x) or rows % _RUN or width % _RUN:
        return None
    assert grid is not None
    if x.ndim == 3:  # as one matrix, with a block of rows for each expert
        if grid[1] != WHOLE or not x.is_contiguous() or x.numel() == 0:
            return None
        scale = scale.flatten(0, 1) if isinstance(scale, Tensor) else scale
        cast = cast_on(cast.dtype, ((rows, 0), grid[2]), scale)
    made = kernels.prepare(x.flatten(0, -2), None, cast).columns
    assert made is not None
    scale = with_float_scale(made).scale.view(scale_shape(x.shape, grid))
    return Scaled(made.qdata.view(x.shape), scale, grid)


def _laid_out(x: Scaled) -> Scaled:
    """For kernels that sum along the last dimension: it is adjacent, which on a GPU Inductor fuses
    into the cast, and each row has a scale of its own."""
    qdata, scale, grid = x
    if grid is not None and grid[-2] == WHOLE:
        scale = scale.expand(*qdata.shape[:-1], scale.shape[-1]).contiguous()
        grid = replace(grid, len(grid) - 2, EACH)
    is_ready = gpus.gpu_at(qdata.device) is None or qdata.stride(-1) == 1
    return Scaled(qdata if is_ready else qdata.contiguous(), scale, grid)


def _run_length(call: Call) -> int:
    casts = call.plan.input.along_columns, call.plan.grad.along_columns
    return math.lcm(_RUN, *(cast.grid[0][0] or 1 for cast in casts if cast and cast.grid))


def _ends(offsets: Tensor, run: int) -> Tensor:
    """The offsets of regrouped tokens."""
    return (offsets.diff(prepend=offsets.new_zeros(1)) // run + 1).cumsum(0) * run


def _regrouped(x: Tensor, offsets: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """`x` with zero rows after each expert's tokens, to fill at least one whole run, and the expert
    of each run. The runs after the last expert's, which no product reads, count as one more."""
    counts, ends = offsets.diff(prepend=offsets.new_zeros(1)), _ends(offsets, run)
    start = torch.arange(x.shape[0] // run + offsets.shape[0], device=x.device) * run
    owner = (start[:, None] >= ends).sum(1)
    expert = owner.clamp(max=len(ends) - 1)
    start = start - (ends - (counts // run + 1) * run)[expert]
    place = start[:, None] + torch.arange(run, device=x.device)
    source = ((offsets - counts)[expert][:, None] + place).clamp(0, max(x.shape[0] - 1, 0))
    is_token = place < counts[expert][:, None]
    rows = x.index_select(0, source.view(-1)) if x.shape[0] > 0 else x.new_zeros(1, x.shape[1])
    if compat.is_traced(x) or x.shape[0] == 0:  # Inductor fuses this into the cast
        return torch.where(is_token.view(-1, 1), rows, 0), owner
    runs, last = rows.view(len(place), run, x.shape[1]), (ends // run - 1).clamp(0, len(place) - 1)
    runs[last] = torch.where(is_token[last, :, None], runs[last], 0)
    return rows, owner


def multiply(call: Call, a: Operand, b: Operand, fast_accum: bool) -> Tensor:
    """Each expert's part of `a @ b`. If `b` is no stack, the sum is over regrouped tokens."""
    assert call.offsets is not None
    ends = call.offsets if data_of(b).ndim == 3 else _ends(call.offsets, _run_length(call))
    return grouped_matmul(a, b.t() if isinstance(b, Scaled) else b.mT, ends, call.dtype, fast_accum)
