"""Casting FSDP shards, and putting the gathered bytes together as a `Float8Tensor`.

Scales of single rows travel with the bytes. Scales that span ranks come from one all-reduce of
all layers' amaxes, at the first gather of each forward pass.
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn import Module

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE, Grid, count, scale_shape
from float8_scalar.cast import DYNAMIC_RULES, Cast, cast_on, for_transpose
from float8_scalar.formats import scale_dtype
from float8_scalar.integrations.distributed.weight import MasterWeight
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.scales import from_exponents, refine_dim, to_exponents
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.products.casting import stored_scale
from float8_scalar.products.plans import plan_of
from float8_scalar.tensor import gathering
from float8_scalar.tensor.dtensors import group_names, local, shard_size
from float8_scalar.tensor.subclass import gathered


def weight_cast(layer: Any, name: str, device: torch.device | None = None) -> Cast:
    """The forward cast of the stored weight, if backward can do with that alone."""
    plan = plan_of(layer.recipe, device)
    forward, backward = plan.weight.along_rows, plan.weight.along_columns
    if forward is None or forward.scaling == "delayed":
        reason = "does not round the weight with a scale of the current step"
    elif backward is None or not (
        plan.recipe.recast_weight or _gives_same_values(forward, backward)
    ):
        reason = "needs the unrounded weight in backward"
    else:
        return for_transpose(forward) if is_transposed(layer) else forward
    raise ValueError(
        f"the recipe of {name or 'the model'} {reason}, so its weight cannot be sent as float8; "
        "leave the layer out with filter, or use a named recipe or recast_weight=True"
    )


def is_transposed(layer: Module) -> bool:
    stacks = stacks_of(layer, "experts")
    return stacks[0].transposed if stacks else bool(getattr(layer, "transposed", False))


def _gives_same_values(forward: Cast, backward: Cast) -> bool:
    are_pow2 = forward.scaling == backward.scaling == "pow2"
    return forward is backward or (are_pow2 and forward.dtype == backward.dtype)


class Gatherer:
    """Shared by the float8 layers of one model."""

    def __init__(self, layers: dict[str, Any]) -> None:
        self.names = {layer: name for name, layer in layers.items()}
        self.shards: dict[Any, DTensor] = {}
        self.amaxes: dict[Any, Tensor] = {}
        self.sent: set[Any] | None = None  # the layers of this forward pass; None between passes

    def check(self, layer: Any) -> None:
        """Called by `fully_shard`, once it has sharded the layer."""
        name, weight = self.names[layer], layer.weight
        if not isinstance(weight, DTensor):  # FSDP was told to ignore it
            return
        dim = next((p.dim for p in weight.placements if hasattr(p, "dim")), 0)
        if dim != 0:
            raise ValueError(
                f"{name or 'the model'} is sharded along dimension {dim}, and the float8 "
                "all-gather needs dimension 0; change shard_placement_fn, or leave the layer out "
                "with filter"
            )
        if compat.reshards_to_a_subgroup():
            raise ValueError(
                "FSDP cannot use a float8 all-gather with an integer reshard_after_forward; pass "
                "True or False"
            )

    @compat.not_compiled
    def end_pass(self, *_: Any) -> None:
        self.sent = None

    def send(
        self, layer: Any, shard: Tensor, mesh: Any, size: torch.Size, dtype: torch.dtype | None
    ) -> tuple[tuple[Tensor, ...], Any]:
        if len(size) == 3:
            return send_stack(layer, shard, mesh, size, dtype)
        if compat.backward_pass_id() != -1 and self.shards:
            self.sent = None  # backward repeats the scales of forward; an optimizer step follows
        else:
            if self.sent is None or layer in self.sent:
                self._agree()
                self.sent = set()
            self.sent.add(layer)

        cast = weight_cast(layer, "a layer", shard.device)
        shard = shard.reshape(len(shard), size[1]).to(dtype or shard.dtype)
        rows = shard_size(size[0], mesh.size())
        if layer not in self.amaxes and cast.scaling in DYNAMIC_RULES:
            qdata, scale, _ = kernels.quantize(shard.contiguous(), cast)
            if mesh.size() == 1:  # FSDP then passes on the first part alone
                return (qdata.view(torch.uint8),), partial(_receive, cast, size, scale)
            packed = cast.scale != "amax" and scale.dtype == torch.float32
            payload = qdata.view(torch.uint8), to_exponents(scale) if packed else scale.contiguous()
            return payload, partial(_receive, cast, size, None)

        scale = self._scale(layer, cast, shard)
        own = _own_scale(scale, cast.grid, size[0], rows * mesh.get_local_rank(), len(shard))
        qdata = kernels.quantize(shard.contiguous(), cast_on(cast.dtype, *own)).qdata
        raw = qdata.view(torch.uint8)
        if len(raw) < rows:
            raw = torch.nn.functional.pad(raw, (0, 0, 0, rows - len(raw)))
        return (raw,), partial(_receive, cast, size, scale)

    def _scale(self, layer: Any, cast: Cast, shard: Tensor) -> Tensor:
        if cast.scaling == "fixed":
            return stored_scale(cast.scale, shard)
        # Rounding is monotonic, so this is the amax of the weight in FSDP's param_dtype.
        largest = _used_here(self.amaxes[layer]).to(shard.dtype).to(scale_dtype(shard.dtype))
        return kernels.scale_from_amax(largest, cast.dtype, cast.scaling)

    def _agree(self) -> None:
        self.amaxes, users = {}, defaultdict(list)
        for layer, name in self.names.items():
            weight = layer.weight  # FSDP swaps it for the gathered one while the layer is in use
            if isinstance(weight, DTensor) and isinstance(local(weight), MasterWeight):
                self.shards[layer] = weight
            cast = weight_cast(layer, name)
            if layer in self.shards and cast.scaling in DYNAMIC_RULES:
                amax, groups = _contribution(self.shards[layer], cast.grid)
                for group in groups:
                    self.amaxes[layer] = amax
                    users[group].append(layer)
        for (_, group_name), layers in sorted(users.items(), key=lambda item: item[0][0]):
            amaxes = [self.amaxes[layer] for layer in layers]
            joined = compat.all_max(torch.cat([part.flatten() for part in amaxes]), [group_name])
            pieces = joined.split([part.numel() for part in amaxes])
            for layer, piece, part in zip(layers, pieces, amaxes, strict=True):
                self.amaxes[layer] = piece.view(part.shape)


def _contribution(weight: DTensor, grid: Grid) -> tuple[Any, list[tuple[int, str]]]:
    """This rank's amaxes in the scale of the gathered weight, and the groups to reduce them over.
    There are none if each rank can work out its own scales."""
    mesh, names = weight.device_mesh, group_names(weight.device_mesh)
    dims = [getattr(placement, "dim", None) for placement in weight.placements]
    fsdp = next(i for i, dim in enumerate(dims) if dim is not None)
    axes, groups, height, even = grid or (WHOLE, WHOLE), [(0, names[fsdp])], weight.shape[0], True
    for i, dim in enumerate(dims):
        if i > fsdp and dim is not None:  # tensor parallelism
            groups += [(i, names[i])] if axes[dim] == WHOLE else []
            if dim == 0:
                even, step = even and height % mesh.size(i) == 0, shard_size(height, mesh.size(i))
                height = max(min(step, height - step * mesh.get_local_rank(i)), 0)
    # FSDP takes scales beside the bytes only where no shard needs padding.
    if axes[0] == EACH and len(groups) == 1 and even and height % mesh.size(fsdp) == 0:
        return None, []
    # An offloaded shard is measured on the accelerator, which is far faster, copy included.
    shard = local(weight).plain.to(mesh.device_type, non_blocking=mesh.device_type != "cpu")
    if grid is None or axes[0] == WHOLE:
        return kernels.amax(shard, grid), groups
    block = axes[0][0] or 1
    start = shard_size(height, mesh.size(fsdp)) * mesh.get_local_rank(fsdp)
    own = reference.amax(shard, ((block, start % block), axes[1]))
    whole = own.new_zeros(count(height, axes[0]), own.shape[1])
    if len(shard):
        whole[start // block : start // block + len(own)] = own
    return whole, groups


def _own_scale(
    scale: Tensor, grid: Grid, height: int, start: int, rows: int
) -> tuple[Grid, Tensor]:
    """The part of the gathered weight's scale for this rank's rows."""
    if grid is None or grid[0] == WHOLE:
        return grid, scale
    return (EACH, grid[1]), refine_dim(scale, 0, height, grid[0], EACH)[start : start + rows]


def _used_here(x: Tensor) -> Tensor:
    """FSDP casts shards on a stream of its own. Without this mark, the allocator could hand the
    memory of `x` out again on that stream while the current one still has to read it."""
    if x.is_cuda:
        x.record_stream(torch.cuda.current_stream(x.device))
    return x


def _receive(
    cast: Cast,
    size: torch.Size,
    scale: Tensor | None,
    payload: tuple[Tensor, ...],
    dtype: torch.dtype,
    out: Any,
) -> Any:
    """The bytes stay in FSDP's buffer, which it frees and fills again between uses."""
    if scale is None:
        scale = from_exponents(payload[1]) if payload[1].dtype == torch.uint8 else payload[1]
    else:
        scale = _used_here(scale)
    scale = scale.reshape(scale_shape(size, cast.grid)).clone()
    whole = Scaled(payload[0][: size[0]].view(cast.dtype), scale, cast.grid)
    return gathered(whole, (scale,), dtype, out)


def _received(
    receive: gathering.Receive, payload: gathering.Payload, dtype: torch.dtype, out: Tensor | None
) -> object:
    return gathered(*receive(payload), dtype, out)


def send_stack(
    layer: Module, shard: Tensor, mesh: DeviceMesh, size: torch.Size, dtype: torch.dtype | None
) -> tuple[gathering.Payload, object]:
    """Each rank holds whole experts, and so has their scales."""
    cast = weight_cast(layer, "a stack of experts", shard.device)
    grid = EACH, *(cast.grid or (WHOLE, WHOLE))
    shard = shard.reshape(len(shard), *size[1:]).to(dtype or shard.dtype)
    rounded = kernels.quantize(shard, cast_on(cast.dtype, grid, cast.scale))
    payload, receive = gathering.send(rounded, cast.scale != "amax", mesh, size)
    return payload, partial(_received, receive)
