"""Recognising DTensors, and agreeing on scales across their shards."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import Grid

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(x: object) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")  # too slow to import for nothing
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any) -> Any:
    """This rank's part of `x`, outside autograd."""
    if not is_dtensor(x):
        return x
    # In inference mode, a DTensor that was made outside it cannot be detached.
    return x.detach().to_local() if torch.is_grad_enabled() else x.to_local().detach()  # type: ignore[attr-defined]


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


def refuse_scatter() -> None:
    """Called on every rank when a buffer is made like a `Float8Tensor`."""
    if compat.in_dtensor_scatter():
        raise ValueError(
            "torch cannot scatter a Float8Tensor from one rank; give every rank the same weights, "
            "and pass src_data_rank=None to parallelize_module or distribute_tensor"
        )


def group_names(mesh: Any) -> tuple[str, ...]:
    return tuple(mesh.get_group(dim).group_name for dim in range(mesh.ndim))


def shard_size(size: int, ranks: int) -> int:
    """The size of the first shard. Later ones may be smaller, or empty."""
    return -(-size // ranks)


def splitting_shard(size: int, cuts: Iterable[int], block: int) -> int | None:
    """The size of a shard that ends inside a block, if cutting `size` among each number of ranks
    in turn gives one. Every rank knows the global sizes, so every rank gets the same answer."""
    for ranks in cuts:
        size = shard_size(size, ranks)
        if ranks > 1 and size % block:
            return size
    return None


def cuts_of(x: Any, dim: int) -> list[int]:
    """The mesh dimensions that shard dimension `dim` of `x`."""
    return [i for i, placement in enumerate(x.placements) if getattr(placement, "dim", None) == dim]


def agreed_amax(x: Any, grid: Grid) -> Tensor:
    """The largest magnitude in each of this rank's blocks, over all ranks that hold part of it."""
    mesh, names, groups = x.device_mesh, group_names(x.device_mesh), []
    for dim, size in enumerate(x.shape):
        block, cuts = None if grid is None else grid[dim][0], cuts_of(x, dim)
        if block is None:
            groups += [names[i] for i in cuts if mesh.size(i) > 1]
        elif shard := splitting_shard(size, map(mesh.size, cuts), block):
            raise ValueError(
                f"dimension {dim} is cut into shards of {shard}, which splits blocks of {block}; "
                "use a block that divides the shard, or shard another dimension"
            )
    return compat.all_max(kernels.amax(local(x), grid), groups)
