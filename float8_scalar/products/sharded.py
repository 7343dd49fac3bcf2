"""The linear product on DTensors: tensor and sequence parallelism.

Each rank runs the ordinary float8 product on its shards, with any scale that spans a sharded
dimension agreed across ranks. So the casts are those of one process.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import Cast, cast_on
from float8_scalar.kernels import Scaled
from float8_scalar.products.casting import stored_scale
from float8_scalar.products.plans import Plan
from float8_scalar.tensor import Float8Tensor, new
from float8_scalar.tensor.dtensors import cuts_of, group_names, splitting_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

M, N, K = range(3)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: Plan,
    local_linear: Callable[[Tensor, Tensor, Tensor | None, Plan], Tensor],
) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not (
        isinstance(x, DTensor) and isinstance(weight, DTensor) and isinstance(bias, DTensor | None)
    ):
        raise TypeError(
            "a float8 linear got both DTensors and plain tensors; make the input, weight and bias "
            "all DTensors, as parallelize_module does. After fully_shard, call the sharded module "
            "itself, so that its weights are gathered"
        )
    mesh, last, whole = weight.device_mesh, x.ndim - 1, Replicate()
    # Per mesh dimension: what is split, then the placements of x, its gradient, the weight, its
    # gradient and the output.
    rows: list[tuple[int | None, Placement, Placement, Placement, Placement, Placement]] = []
    for on_x, on_weight in zip(x.placements, weight.placements, strict=True):
        if on_weight == Shard(0):
            rows.append((N, whole, Partial(), on_weight, on_weight, Shard(last)))
        elif on_weight == Shard(1):
            rows.append((K, Shard(last), Shard(last), on_weight, on_weight, Partial()))
        elif type(on_x) is Shard and on_x.dim < last:
            rows.append((M, on_x, on_x, whole, Partial(), on_x))
        else:
            rows.append((None, whole, whole, whole, whole, whole))
    split, x_on, x_grad_on, weight_on, weight_grad_on, output_on = zip(*rows, strict=True)
    names = group_names(mesh)
    shards = (tuple(g for g, s in zip(names, split, strict=True) if s == d) for d in (M, N, K))
    plan = plan.sharded(*shards)
    check_blocks(plan, weight)

    if split == (N,) and _can_gather_bytes(x, weight, plan):
        local_x = _GatherBytes.apply(
            x.to_local(),
            x.placements[0].dim,  # type: ignore[attr-defined]
            plan.input.along_rows,
            names[0],
            mesh.size(),
        )
    else:
        local_x = _waited(x.redistribute(mesh, x_on).to_local(grad_placements=x_grad_on))
    local_weight = _waited(
        weight.redistribute(mesh, weight_on).to_local(grad_placements=weight_grad_on)
    )
    local_bias = None
    if bias is not None:
        bias_on = [Shard(0) if s == N else whole for s in split]
        grad_on = [Partial() if s == M else on for s, on in zip(split, bias_on, strict=True)]
        local_bias = _waited(bias.redistribute(mesh, bias_on).to_local(grad_placements=grad_on))
        if any(s == K and mesh.get_local_rank(dim) for dim, s in enumerate(split)):
            local_bias = local_bias - local_bias.detach()  # one rank adds it; all get its gradient
    output = local_linear(local_x, local_weight, local_bias, plan)
    shape = torch.Size((*x.shape[:-1], weight.shape[0]))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(output, mesh, output_on, shape=shape, stride=stride)


def _waited(x: Tensor) -> Tensor:
    return x.wait() if hasattr(x, "wait") and not x.requires_grad else x


def check_blocks(plan: Plan, weight: "DTensor", transposed: bool = False) -> None:
    """Raise if tensor parallelism has cut `weight` through a block of any cast."""
    for dim, name, other in ((0, "output", plan.grad), (1, "input", plan.input)):
        users = [(plan.weight, dim), (other, 1)]
        casts = [(cast, d) for m, d in users for cast in (m.along_rows, m.along_columns)]
        blocks = {e.grid[d][0] or 1 for e, d in casts if e is not None and e.grid}
        stored = 1 - dim if transposed else dim
        size, cuts = weight.shape[stored], cuts_of(weight, stored)
        for block in sorted(blocks, reverse=True):
            if shard := splitting_shard(size, map(weight.device_mesh.size, cuts), block):
                raise ValueError(
                    f"tensor parallelism cuts {size} {name} features into shards of {shard}, which "
                    f"splits this recipe's blocks of {block}; use shards that are a multiple of "
                    "the block, or the tensorwise or rowwise recipe"
                )


def _can_gather_bytes(x: "DTensor", weight: "DTensor", plan: Plan) -> bool:
    """Whether each rank can cast its own tokens and send those, with no change to any result."""
    on, rows = x.placements[0], plan.input.along_rows
    if not on.is_shard() or on.dim == x.ndim - 1 or x.shape[on.dim] % x.device_mesh.size():  # type: ignore[attr-defined]
        return False
    if rows is None or rows.scaling == "delayed" or isinstance(x.to_local(), Float8Tensor):
        return False
    if torch.is_grad_enabled() and weight.requires_grad and plan.input.along_columns is not rows:
        return False
    return rows.grid is None or rows.grid[0][0] == 1


class _GatherBytes(torch.autograd.Function):
    """Cast a shard of tokens and all-gather it. Backward reduce-scatters the plain gradient."""

    @staticmethod
    def forward(
        ctx: compat.Context, x: Tensor, dim: int, cast: Cast, group: str, ranks: int
    ) -> Tensor:
        ctx.dim, ctx.group, ctx.ranks = dim, group, ranks
        dtype, grid, scale = cast.dtype, cast.grid, cast.scale
        if grid is not None:
            grid = ((1, 0),) * (x.ndim - 1) + grid[1:]
        elif isinstance(scale, str):
            scale = kernels.scale_from_amax(
                compat.all_max(kernels.amax(x, None), [group]), dtype, scale
            )
        else:
            scale = stored_scale(scale, x)
        qdata, scale, _ = kernels.quantize(x, cast_on(dtype, grid, scale))
        qdata = compat.all_gather(qdata.view(torch.uint8), dim, group, ranks).view(dtype)
        scale = scale if grid is None else compat.all_gather(scale, dim, group, ranks)
        return new(Scaled(qdata, scale, grid), x.dtype)

    @staticmethod
    def backward(ctx: compat.Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return compat.reduce_scatter(grad, ctx.dim, ctx.group, ctx.ranks), None, None, None, None
