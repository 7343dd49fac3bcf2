"""How FSDP2 gathers a trained float8 weight: as its stored codes, with each rank's scales."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.blocks import EACH, WHOLE, Grid, scale_shape
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.scales import from_exponents, to_exponents
from float8_scalar.tensor.dtensors import shard_size

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Payload = tuple[Tensor, ...]
# It gives the whole weight, and those of its tensors that are not in FSDP's own buffers.
Receive = Callable[[Payload], tuple[Scaled, Payload]]


def send(
    shard: Scaled, pow2: bool, mesh: "DeviceMesh", size: torch.Size
) -> tuple[Payload, Receive]:
    (codes, scale, grid), ranks = shard, mesh.size()
    if codes.shape[1:] != size[1:]:
        raise ValueError(
            "a float8 weight must be sharded along dimension 0; change shard_placement_fn"
        )
    padded = shard_size(size[0], ranks), *size[1:]
    raw = _padded(codes.view(torch.uint8), padded[0], 0)
    scale = _padded(scale, scale_shape(padded, grid)[0], 1) if grid else scale.view(1)
    scale = to_exponents(scale) if pow2 else scale
    receive = partial(_receive, codes.dtype, grid, size, ranks)
    if ranks > 1 and size[0] % ranks == 0:
        return (raw, scale), partial(receive, None)
    # FSDP takes a second tensor only from several ranks, of which none needs padding.
    return (raw,), partial(receive, compat.all_gather(scale, 0, mesh.get_group().group_name, ranks))


def _padded(x: Tensor, rows: int, value: int) -> Tensor:
    missing = [0, 0] * (x.ndim - 1) + [0, rows - len(x)]
    return x.contiguous() if len(x) == rows else F.pad(x, missing, value=value)


def _receive(
    format: torch.dtype,
    grid: Grid,
    size: torch.Size,
    ranks: int,
    scale: Tensor | None,
    payload: Payload,
) -> tuple[Scaled, Payload]:
    codes, scale = payload[0].view(format), payload[1] if scale is None else scale
    scale = from_exponents(scale) if scale.dtype == torch.uint8 else scale.clone()
    axes = grid or (WHOLE,) * len(size)
    rows, height = len(codes) // ranks, axes[0][0]
    if ranks == 1 or (height is not None and rows % height == 0):
        shape = scale_shape(size, grid)
        scale = scale[: shape[0]] if grid else scale.view(())
        return Scaled(codes[: size[0]], scale, grid), (scale,)
    # A block spans ranks, and gets one scale. Between powers of two, that changes only subnormals.
    parts = codes.unflatten(0, (ranks, rows))
    scale = scale.view(scale_shape(parts.shape, (EACH, *axes)))
    values = kernels.dequantize(Scaled(parts, scale, (EACH, *axes)), torch.bfloat16)
    whole = kernels.quantize(values.flatten(0, 1)[: size[0]], cast_on(format, grid, "pow2"))
    return whole, whole[:2]
