"""Grouped products on torch's scaled kernel."""

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.kernels import compat
from float8_scalar.kernels.cuda import grouped_product
from float8_scalar.kernels.cuda.scaled_mm import aligned
from float8_scalar.kernels.generic.per_group import BAD_OFFSETS
from float8_scalar.kernels.padding import pad, round_up
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.signatures import UNSUITED, GroupedSignature

_MAX_GROUPS = 1023  # the CUDA kernel sets its groups up in one thread block


def refusal(signature: GroupedSignature) -> str | None:
    gpu = signature.gpu
    if gpu is None:
        return UNSUITED
    a, b = signature.a, signature.b
    if a.grid != (EACH, WHOLE) or b.grid not in ((EACH, WHOLE), (EACH, EACH, WHOLE)):
        return "it has only rowwise scales"
    if {a.dtype, b.dtype, a.scale_dtype, b.scale_dtype} != {torch.float8_e4m3fn, torch.float32}:
        return "it has only e4m3, with float32 scales"
    if gpu.sm != 90 or not gpu.cutlass or signature.dtype != torch.bfloat16:
        return "it needs SM 9.0, a build of torch that has it, and a bfloat16 result"
    if (signature.groups or 0) > _MAX_GROUPS or 0 in (*a.shape, *b.shape):
        return f"it takes up to {_MAX_GROUPS} groups, and no empty operand"
    if gpu.triton and grouped_product.tile_rows(signature) < 128:
        return "with few tokens for each group, its set-up takes longer than the product"
    return None


def run(signature: GroupedSignature, left: Scaled, right: Scaled, ends: Tensor) -> Tensor:
    a, b = left.qdata, right.qdata
    a_scale, b_scale = (x.t() if signature.sums_tokens else x[..., 0] for x in (left[1], right[1]))
    m, n = a.shape[0], b.shape[-2]
    k, width = round_up(a.shape[1], 16), round_up(n, 16)
    a, b = aligned(pad(a, (m, k))), pad(b, (*b.shape[:-2], width, k))
    if b.stride(-1) != 1 or any(each % 16 or not each for each in b.stride()[:-1]):
        b = b.contiguous()
    if b.storage_offset() % 16:
        b = b.clone()
    b_scale = aligned(pad(b_scale, (len(ends), width), 1))
    if b.ndim == 3:
        valid = (ends.diff(prepend=ends.new_zeros(1)) >= 0).all() & (ends[-1] <= m)
        compat.assert_async(valid, BAD_OFFSETS)
    out = compat.scaled_grouped_mm(
        *(a, b.mT, aligned(a_scale.reshape(-1)), b_scale if b.ndim == 3 else b_scale.view(-1)),
        offs=ends.to(torch.int32).contiguous(),
        out_dtype=torch.bfloat16,
        use_fast_accum=signature.fast_accum,
    )
    if n != width:
        out = out[..., :n].clone(memory_format=torch.contiguous_format)
    if b.ndim == 3:  # the kernel does not write the rows after the last group
        out.masked_fill_(torch.arange(m, device=a.device)[:, None] >= ends[-1], 0)
    return out
