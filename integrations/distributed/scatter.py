"""FSDP2's reduce-scatter in float8. A sum in transit would round at each hop, so each rank is sent
its parts, and sums them itself."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.blocks import EACH
from float8_scalar.cast import cast_on
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Scaled

_BLOCK = 128
_CAST = cast_on(torch.float8_e4m3fn, (EACH, (_BLOCK, 0)))


class Float8ReduceScatter:
    """It has the two methods that FSDP2 calls."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        if op != dist.ReduceOp.SUM:
            raise ValueError(
                "the float8 reduce-scatter only sums; leave set_force_sum_reduction_for_comms on"
            )
        parts, wide = input_tensor.view(group.size(), -1), scale_dtype(input_tensor.dtype)
        codes, scale, grid = kernels.quantize(parts, _CAST)
        # The scales come first in each part, and the padding keeps those of the next aligned.
        raw = F.pad(codes.view(torch.uint8), (0, -codes.shape[1] % 16))
        sent = torch.cat([scale.contiguous().view(torch.uint8), raw], 1)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        start = scale.shape[1] * wide.itemsize
        codes = received[:, start : start + parts.shape[1]].view(_CAST.dtype)
        values = kernels.dequantize(Scaled(codes, received[:, :start].view(wide), grid), wide)
        values[group.rank()] = parts[group.rank()]  # this one need not be rounded
        output_tensor.copy_(values.sum(0))
