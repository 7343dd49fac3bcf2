"""Collectives, DDP and FSDP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from float8_scalar.compat import stack

# `fully_shard` and `parallelize_module` end by setting these attributes on the modules they shard.
FSDP_MARK = "_is_fsdp_managed_module"
PARALLEL_MARK = "_distribute_module_applied"


def wait_for_collective(result: Any) -> None:
    """Wait for the work object among the results of a c10d op."""
    for item in tree_leaves(result):
        if isinstance(item, torch.ScriptObject):
            work = torch._C._distributed_c10d.Work.unbox(item)
            if work is not None:
                work.wait()


def all_max(x: Tensor, groups: Sequence[str]) -> Tensor:
    """The elementwise maximum over the ranks of the named process groups."""
    for name in groups:
        collectives = torch.ops._c10d_functional
        x = collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "max", name))
    return x


def all_gather(x: Tensor, dim: int, group: str, ranks: int) -> Tensor:
    collectives = torch.ops._c10d_functional
    joined = collectives.wait_tensor(
        collectives.all_gather_into_tensor(x.contiguous(), ranks, group)
    )
    return torch.cat(joined.unflatten(0, (ranks, x.shape[0])).unbind(), dim) if dim else joined


def reduce_scatter(x: Tensor, dim: int, group: str, ranks: int) -> Tensor:
    collectives = torch.ops._c10d_functional
    stacked = torch.cat(x.chunk(ranks, dim)) if dim else x.contiguous()
    return collectives.wait_tensor(collectives.reduce_scatter_tensor(stacked, "sum", ranks, group))


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, if any."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def reshards_to_a_subgroup() -> bool:
    """Whether the latest call of `fully_shard` had an integer `reshard_after_forward`."""
    from torch.distributed._composable_state import _module_state_mapping

    state: Any = [*_module_state_mapping.values()][-1]()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(group is not None and group._use_post_forward_mesh for group in groups)


def in_dtensor_scatter() -> bool:
    """Whether `distribute_tensor` is preparing a scatter. The dispatcher overlooks that op's nested
    list of inputs, so the Python stack is the one sign of it."""
    return any(
        frame.f_code.co_name == "_shard_tensor"
        and stack.module_of(frame) == "torch.distributed.tensor.placement_types"
        for frame in stack.frames(stack.NEARBY)
    )


def in_fsdp_sharding() -> bool:
    """Whether FSDP2 is making the padded buffer of a shard. It offers no hook for that."""
    return any(
        stack.module_of(frame) == "torch.distributed.fsdp._fully_shard._fsdp_param"
        for frame in stack.frames(stack.NEARBY)
    )
