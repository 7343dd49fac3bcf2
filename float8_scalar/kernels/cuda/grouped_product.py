"""Grouped products on Triton. Only the GPU reads the offsets, and only groups that have tokens."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.kernels import compat
from float8_scalar.kernels.cuda import dot_operands, launching, tiled_product
from float8_scalar.kernels.generic.per_group import BAD_OFFSETS
from float8_scalar.kernels.scaled import Operand, Scaled
from float8_scalar.kernels.scales import with_float_scale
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


class _Plan(NamedTuple):
    kernel: Any
    programs: int
    shape: list[int]
    sizes: tuple[object, ...]  # the arguments after the operands' layouts
    constants: dict[str, int]


@lru_cache(maxsize=1024)
def _plan(signature: GroupedSignature, tma: bool) -> _Plan:
    gpu, a, b, groups = signature.gpu, signature.a, signature.b, signature.groups
    assert gpu is not None and groups is not None
    (m, k), n = a.shape, b.shape[-2]
    constants = dot_operands.tile_constants(gpu, a, b, tile_rows(signature))
    constants["FAST_ACCUM"] = signature.fast_accum
    constants |= {"TILE_M": 128, "TILE_N": 128, "num_warps": 8} if tma else {}
    height, across = constants["TILE_M"], -(-n // constants["TILE_N"])
    sizes: tuple[object, ...] = ()
    if signature.sums_tokens:
        name, shape, down = "grouped_sums", [groups, m, n], groups * -(-m // height)
    else:
        # Each group, and the rows after the last, may end in a ragged tile.
        name, shape, down = "grouped_rows", [m, n], min(m // height + groups + 1, m)
        block, offset = b.grid[0] if b.grid else WHOLE
        sizes = (b.strides[0], b.scale_strides[0] if block else 0, block or 1, offset), groups
        constants["GROUPS"] = padded_groups(groups)
    kernel = launching.triton_kernel("triton_grouped", name)
    return _Plan(kernel, down * across if k else 0, shape, (*sizes, m, n, k), constants)


def _for_tma(signature: GroupedSignature, a: Operand, b: Scaled) -> tuple[Scaled, Scaled] | None:
    """Both operands as matrices, if there are enough tokens to repay the making of descriptors."""
    assert signature.gpu is not None
    if not isinstance(a, Scaled) or not a.grid or not b.grid or tile_rows(signature) < 128:
        return None
    qdata, scale, grid, rows = b.qdata, b.scale, b.grid, b.qdata.shape[-2]
    if signature.sums_tokens:  # a copy has no mask, so a group must end where a tile does
        fits = a.grid[1] == grid[1] != WHOLE
    else:
        height, offset = grid[1]
        fits = a.grid[0] == grid[0] == EACH and qdata.stride(0) == rows * qdata.stride(1)
        fits &= height is not None and not offset and rows % height == 0
    if not fits or 0 in (*a.qdata.shape, *qdata.shape):
        return None
    pair = (
        with_float_scale(a),
        with_float_scale(Scaled(qdata.flatten(0, -2), scale.flatten(0, -2), grid[-2:])),
    )
    return pair if all(dot_operands.suits_tma(signature.gpu, x.qdata) for x in pair) else None


def run(signature: GroupedSignature, a: Operand, b: Scaled, ends: Tensor, *_: object) -> Tensor:
    assert signature.gpu is not None
    native, device = (
        dot_operands.is_native(signature.gpu, signature.a, signature.b),
        signature.device,
    )
    pair = _for_tma(signature, a, b) if native else None
    kernel, programs, shape, sizes, constants = _plan(signature, pair is not None)
    if not programs:
        return torch.zeros(shape, dtype=signature.dtype, device=device)
    out = torch.empty(shape, dtype=signature.dtype, device=device)
    tensors: Sequence[object]
    layouts: Sequence[object]
    if pair is None:
        tensors = *dot_operands.pointers(a, not native), *dot_operands.pointers(b, not native)
        layouts = dot_operands.layout(signature.a), dot_operands.layout(signature.b)
    else:
        given, more = tiled_product.arguments_of(*pair, True, True)
        tensors, layouts, constants = (*given[:2], *given[3:5]), given[2::3], constants | more
    checks = [] if signature.sums_tokens else [torch.empty((), dtype=torch.bool, device=device)]
    arguments = *tensors, ends.contiguous(), out, *checks, *layouts, *sizes
    launching.launch(kernel, device, programs, *arguments, **constants)
    for is_valid in checks:
        compat.assert_async(is_valid, BAD_OFFSETS)
    return out
