"""Collectives and gathered bytes in one FSDP2 step, on a fake process group of any size.

python -m benchmarks.collectives
"""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import float8_scalar as f8
from benchmarks.timing import row, table
from examples.train_lm import RECIPES
from float8_scalar.integrations.distributed import (
    enable_float8_all_gather,
    enable_float8_reduce_scatter,
)


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # subclasses unwrap themselves, and their collectives come back
        if "c10d" in op.namespace:
            name = op.name().replace("_", "")
            self.counts.update(k for k in ("allgather", "allreduce", "reducescatter") if k in name)
            if "allgather" in name:
                self.counts["bytes"] += args[0].nbytes
            elif "reducescatter" in name or "alltoall" in name:
                self.counts["gradient bytes"] += args[1].nbytes
        return op(*args, **(kwargs or {}))


def measure(recipe, ranks, width=1024, layers=4, weights=None):
    """The second step's counts. `recipe=None` gathers in bfloat16. With `weights`, gradients
    travel in float8 too."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width, False) for _ in range(layers)))
        if recipe is not None:
            enable_float8_all_gather(f8.convert(model, recipe, weights=weights))
        mesh, policy = init_device_mesh("cpu", (ranks,)), MixedPrecisionPolicy(torch.bfloat16)
        for module in (*model, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        if weights:
            enable_float8_reduce_scatter(model)
        for _ in range(2):
            with Traffic() as traffic:
                model(torch.randn(2, width)).sum().backward()
        return traffic.counts
    finally:
        dist.destroy_process_group()


def main():
    columns = "Weights", "Ranks", "Gathered bytes / bf16", "All-gathers", "All-reduces"
    table("One step of four 1024 x 1024 layers", *columns, "Reduce-scatters")
    for ranks in (4, 512):
        full = measure(None, ranks)
        for recipe in (None, *RECIPES):
            counts = full if recipe is None else measure(recipe, ranks)
            calls = (counts[kind] for kind in ("allgather", "allreduce", "reducescatter"))
            row(recipe or "bf16", ranks, counts["bytes"] / full["bytes"], *calls)
    table("Float8 weights and gradients", "Ranks", "Gathered bytes / bf16", "Gradient bytes / bf16")
    for ranks in (4, 512):
        ours, full = measure("rowwise", ranks, weights="float8"), measure(None, ranks)
        row(ranks, *(ours[kind] / full[kind] for kind in ("bytes", "gradient bytes")))


if __name__ == "__main__":
    main()
