"""Recognising DTensors, and agreeing on scales across their shards."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Grid


def is_dtensor(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # too slow to import for nothing
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any) -> Any:
    """This rank's part of `x`, outside autograd."""
    if not is_dtensor(x):
        return x
    # In inference mode, a DTensor that was made outside it cannot be detached.
    return x.detach().to_local() if torch.is_grad_enabled() else x.to_local().detach()


def from_local(shard: Tensor, like: Any) -> Tensor:
    """A DTensor that is sharded as `like` is."""
    from torch.distributed.tensor import DTensor

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())


def map_local(x: Any, function: Callable[[Any], Tensor]) -> Tensor:
    """`function(x)` outside autograd; for a DTensor, that of its shard, sharded as `x` is."""
    result = function(local(x).detach())
    return from_local(result, x) if is_dtensor(x) else result


def summed(x: Any) -> Any:
    """`x` with no sum left pending across ranks."""
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])


def group_names(mesh: Any) -> tuple[str, ...]:
    return tuple(mesh.get_group(dim).group_name for dim in range(mesh.ndim))


def agreed_amax(x: Any, grid: Grid) -> Tensor:
    """The largest magnitude in each of this rank's blocks, over all ranks that hold part of it."""
    sizes, groups = list(x.shape), []
    names = group_names(x.device_mesh)
    for mesh_dim, placement in enumerate(x.placements):
        dim, ranks = getattr(placement, "dim", None), x.device_mesh.size(mesh_dim)
        if dim is None or ranks == 1:
            continue
        block = None if grid is None else grid[dim][0]
        sizes[dim] = -(-sizes[dim] // ranks)
        if block is None:
            groups.append(names[mesh_dim])
        elif sizes[dim] % block:
            raise ValueError(
                f"dimension {dim} is cut into shards of {sizes[dim]}, which splits blocks of "
                f"{block}; use a block that divides the shard, or shard another dimension"
            )
    return compat.all_max(kernels.amax(local(x), grid), groups)
