"""Grouped products on Triton. Only the GPU reads the offsets, and only groups that have tokens."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE
from float8_scalar.kernels import compat
from float8_scalar.kernels.cuda import dot_operands, launching
from float8_scalar.kernels.generic.per_group import BAD_OFFSETS
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.signatures import GroupedSignature

_MAX_GROUPS = 2047  # every program holds all the offsets in registers


def refusal(signature: GroupedSignature) -> str | None:
    if refusal := launching.triton_refusal(signature):
        return refusal
    if signature.b.scale_dtype is None or (signature.sums_tokens and not signature.a.scale_dtype):
        return "it needs float8 weights, and for their gradient two float8 operands"
    if (signature.groups or 0) > _MAX_GROUPS:
        return f"it takes up to {_MAX_GROUPS} groups"
    return dot_operands.refusal(signature.a, signature.b, signature.dtype)


def tile_rows(signature: GroupedSignature) -> int:
    """Twice the mean group, since routing is uneven and a second tile reads the weights again."""
    rows = signature.a.shape[0]
    if signature.sums_tokens or rows is None:
        return 128
    wanted = min(2 * rows // (signature.groups or 1), rows)
    return min(max(16, 1 << (wanted - 1).bit_length()), 128)


def padded_groups(groups: int) -> int:
    """With the rows after the last, as one of the few lengths that kernels are built for."""
    return next(size for size in (32, 256, _MAX_GROUPS + 1, groups + 1) if size > groups)


@lru_cache(maxsize=1024)
def _plan(signature: GroupedSignature) -> tuple[Any, ...]:
    gpu, a, b, groups = signature.gpu, signature.a, signature.b, signature.groups
    assert gpu is not None and groups is not None
    (m, k), n = a.shape, b.shape[-2]
    constants = dot_operands.tile_constants(gpu, a, b, tile_rows(signature))
    constants["FAST_ACCUM"] = signature.fast_accum
    height, across = constants["TILE_M"], -(-n // constants["TILE_N"])
    sizes: tuple[object, ...] = dot_operands.layout(a), dot_operands.layout(b)
    if signature.sums_tokens:
        name, shape, down = "grouped_sums", [groups, m, n], groups * -(-m // height)
    else:
        # Each group, and the rows after the last, may end in a ragged tile.
        name, shape, down = "grouped_rows", [m, n], min(m // height + groups + 1, m)
        block, offset = b.grid[0] if b.grid else WHOLE
        sizes += (b.strides[0], b.scale_strides[0] if block else 0, block or 1, offset), groups
        constants["GROUPS"] = padded_groups(groups)
    kernel, as_bytes = (
        launching.triton_kernel("triton_grouped", name),
        not dot_operands.is_native(gpu, a, b),
    )
    return kernel, down * across if k else 0, shape, (*sizes, m, n, k), constants, as_bytes


def run(signature: GroupedSignature, a: Operand, b: Scaled, ends: Tensor, *_: object) -> Tensor:
    kernel, programs, shape, sizes, constants, as_bytes = _plan(signature)
    device = signature.device
    if not programs:
        return torch.zeros(shape, dtype=signature.dtype, device=device)
    out = torch.empty(shape, dtype=signature.dtype, device=device)
    tensors = *dot_operands.pointers(a, as_bytes), *dot_operands.pointers(b, as_bytes)
    tensors += ends.contiguous(), out
    if signature.sums_tokens:
        launching.launch(kernel, device, programs, *tensors, *sizes, **constants)
        return out
    is_valid = torch.empty((), dtype=torch.bool, device=device)
    launching.launch(kernel, device, programs, *tensors, is_valid, *sizes, **constants)
    compat.assert_async(is_valid, BAD_OFFSETS)
    return out
