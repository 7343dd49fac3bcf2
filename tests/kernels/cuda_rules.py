"""The rules of torch's CUDA float8 products, which the CPU and meta kernels do not enforce.

They follow aten/src/ATen/native/cuda/ScaledBlas.cpp and cuBLAS's layouts. Each function checks
its arguments as the GPU would, then computes the product from the layout that it was given.
"""

import math

import torch

from float8_scalar.kernels import compat, selection
from float8_scalar.kernels.checks import self_check
from float8_scalar.kernels.cuda import (
    block_casts,
    few_tokens,
    folded_casts,
    gpus,
    grouped_product,
    tensor_casts,
    token_cast,
)

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Refused(BaseException):
    """Not an Exception, so that the library's fall-backs cannot hide it."""


def require(condition, rule):
    if not condition:
        raise Refused(rule)


def require_aligned(*tensors):
    require(
        all(t.storage_offset() * t.element_size() % 16 == 0 for t in tensors), "16-byte aligned"
    )


def has_layout(scale, shape, strides):
    pairs = zip(shape, scale.stride(), strides, strict=False)
    return scale.shape == shape and all(size <= 1 or got == wanted for size, got, wanted in pairs)


def unswizzled(scale, rows, blocks):
    """cuBLAS keeps the scale of (row, block) in 512-byte tiles of 128 rows by 4 blocks."""
    across = math.ceil(blocks / 4)
    require(scale.numel() == math.ceil(rows / 128) * across * 512, "padded MX scales")
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)[None, :]
    index = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    return 2.0 ** (scale.view(torch.uint8).flatten()[index].double() - 127)


def kind_and_scales(data, scale):
    """The kind of scaling, and each element's scale, with the summed dimension last."""
    rows, k = data.shape
    blocks = math.ceil(k / 128)
    if scale.dtype == torch.float8_e8m0fnu:
        require(scale.is_contiguous() and k % 32 == 0, "contiguous MX scales of whole blocks")
        return "1x32", unswizzled(scale, rows, k // 32).repeat_interleave(32, 1)
    require(scale.dtype == torch.float32, "float32 scales")
    if scale.numel() == 1 and scale.ndim < 2:
        return "tensorwise", scale
    if has_layout(scale, (rows, 1), (1, 1)):
        return "rowwise", scale
    if has_layout(scale, (rows, blocks), (1, rows)):
        require(rows % 4 == 0, "1x128 scales in aligned columns")
        return "1x128", scale.repeat_interleave(128, 1)[:, :k]
    require(has_layout(scale, (math.ceil(rows / 128), blocks), (blocks, 1)), "a known scale layout")
    require(blocks % 4 == 0, "128x128 scales padded to 4")
    return "128x128", scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :k]


def check_operands(gpu, a, b):
    require(a.dtype in gpu.formats and b.dtype in gpu.formats, "the GPU's formats")
    require(gpu.formats[0] in (a.dtype, b.dtype), "not e5m2 by e5m2")
    require(a.shape[-1] == b.shape[-2] and a.shape[-1] % 16 == b.shape[-1] % 16 == 0, "K, N by 16")
    require(
        a.stride(-1) == 1 and a.stride(-2) % 16 == 0 and a.stride(-2) >= a.shape[-1], "A row-major"
    )
    require(
        b.stride(-2) == 1 and b.stride(-1) % 16 == 0 and b.stride(-1) >= b.shape[-2],
        "B column-major",
    )


def scaled_mm(gpu, calls, a, b, scale_a, scale_b, *, bias, out_dtype, use_fast_accum):
    require(a.ndim == b.ndim == 2, "matrices")
    check_operands(gpu, a, b)
    require_aligned(a, b, scale_a, scale_b)
    require(a.device == b.device == scale_a.device == scale_b.device, "one device")
    require(out_dtype in (torch.float32, torch.bfloat16, torch.float16), "a known result dtype")
    (left, left_scales), (right, right_scales) = (
        kind_and_scales(a, scale_a),
        kind_and_scales(b.t(), scale_b.t()),
    )
    kinds = {left, right}
    if kinds == {"rowwise"}:
        in_cublas = gpu.sm == 90 and gpu.cuda >= (12, 9)
        require(b.dtype == gpu.formats[0], "rowwise: e4m3 B")
        require(
            out_dtype != torch.float32 or in_cublas or torch.__version__ >= "2.14", "a half result"
        )
        require(gpu.sm or out_dtype == torch.bfloat16, "bfloat16 on ROCm")
        require(gpu.cutlass or in_cublas, "a rowwise kernel")
    elif kinds == {"1x32"}:
        require(gpu.sm >= 100, "MX on SM 10.0 or later")
    elif kinds != {"tensorwise"}:
        require(kinds in ({"1x128"}, {"1x128", "128x128"}), f"{left} does not pair with {right}")
        require(gpu.sm == 90 and gpu.cuda >= (12, 9), "blocks on SM 9.0 with cuBLAS 12.9")
        require(not use_fast_accum, "no fast accumulation with blocks")
    product = (a.double() * left_scales) @ (b.t().double() * right_scales).t()
    if bias is not None:
        require(bias.dtype == out_dtype != torch.float32, "a half bias of the result's dtype")
        require(bias.shape == b.shape[1:] and bias.is_contiguous(), "a dense bias of N")
        require_aligned(bias)
        product = product + bias
    calls.append(left if left == right else "blockwise")
    return product.to(out_dtype)


def scaled_mm_v2(gpu, calls, a, b, scale_a, kind_a, scale_b, kind_b, *, output_dtype):
    """Only its block scales. Those of 128x128 are (K / 128 padded to 4, rows / 128), K adjacent."""
    require(gpu.sm == 90 and gpu.cuda >= (12, 9), "blocks on SM 9.0 with cuBLAS 12.9")
    check_operands(gpu, a, b)
    require_aligned(a, b, scale_a, scale_b)
    values = []
    for data, scale, kind in ((a, scale_a, kind_a), (b.t(), scale_b, kind_b)):
        (rows, k), blocks = data.shape, math.ceil(data.shape[1] / 128)
        if kind == torch.nn.functional.ScalingType.BlockWise128x128:
            padded = math.ceil(blocks / 4) * 4
            require(has_layout(scale, (padded, math.ceil(rows / 128)), (1, padded)), "128x128")
            scale = scale.t().repeat_interleave(128, 0)[:rows]
        else:
            require(has_layout(scale, (rows, blocks), (1, rows)) and rows % 4 == 0, "1x128")
        values.append(data.double() * scale.repeat_interleave(128, 1)[:, :k])
    calls.append("padded blockwise")
    return (values[0] @ values[1].t()).to(output_dtype)


def scaled_grouped_mm(gpu, calls, a, b, scale_a, scale_b, *, offs, out_dtype, use_fast_accum):
    """Rows that no group covers are left uninitialised on a GPU, and are NaN here."""
    require(gpu.sm == 90 and a.dtype == b.dtype == E4M3, "e4m3 on SM 9.0")
    require(gpu.cutlass, "a build with the grouped kernel")
    require(out_dtype == torch.bfloat16 and a.ndim == 2, "a bfloat16 result")
    require(offs.dtype == torch.int32 and offs.is_contiguous(), "dense int32 offsets")
    require(len(offs) < 1024, "fewer than 1024 groups")
    require(scale_a.dtype == scale_b.dtype == torch.float32, "float32 scales")
    require(scale_a.is_contiguous() and scale_b.is_contiguous(), "dense scales")
    check_operands(gpu, a, b)
    require_aligned(a, b, scale_a, scale_b)
    groups, (m, _), n = len(offs), a.shape, b.shape[-1]
    spans = list(zip([0, *offs.tolist()], offs.tolist(), strict=False))
    calls.append("fast grouped" if use_fast_accum else "grouped")
    if b.ndim == 3:
        require(
            scale_a.shape == (m,) and scale_b.shape == (groups, n), "a scale per row and column"
        )
        out = torch.full((m, n), math.nan, dtype=out_dtype)
        for i, (start, end) in enumerate(spans):
            out[start:end] = (
                a[start:end].float() @ b[i].float() * scale_a[start:end, None] * scale_b[i]
            )
        return out
    require(scale_a.shape == (groups * m,) and scale_b.shape == (groups * n,), "scales per group")
    require(all(end > start and end % 16 == 0 for start, end in spans), "summed groups by 16")
    products = torch.stack([a[:, s:e].float() @ b[s:e].float() for s, e in spans])
    return (products * scale_a.view(groups, m, 1) * scale_b.view(groups, 1, n)).to(out_dtype)


def forget(monkeypatch):
    monkeypatch.setattr(self_check, "faults", {})
    monkeypatch.setattr(self_check, "seconds", {})
    monkeypatch.setattr(selection, "chosen", {})
    folded_casts._launcher.cache_clear()
    grouped_product._plan.cache_clear()
    for module in (tensor_casts, block_casts, token_cast, few_tokens):
        module.bind.cache_clear()


def assume_sound(monkeypatch):
    """For tensors that have no values to compare."""
    forget(monkeypatch)
    monkeypatch.setattr(selection, "_matches", lambda *_: True)
    monkeypatch.setattr(selection, "_fastest", lambda work, signature, kernels: kernels[0])
    monkeypatch.setattr(self_check, "in_own_thread", lambda device, function: function())
    monkeypatch.setattr(gpus, "is_capturing", lambda device: False)


def pretend(monkeypatch, gpu):
    """Sends CPU tensors down `gpu`'s paths, as on a first use of it.

    Returns the list of the library kernels called, other than by comparisons with the reference.
    """
    calls, compare = [], self_check.in_own_thread

    def unlisted(*arguments):
        before = len(calls)
        try:
            return compare(*arguments)
        finally:
            del calls[before:]

    forget(monkeypatch)
    monkeypatch.setattr(self_check, "in_own_thread", unlisted)
    monkeypatch.setattr(self_check, "time_of", lambda device, function: 0.0)  # so the first wins
    monkeypatch.setattr(compat, "mm_to_float32", lambda a, b: a.float() @ b.float())
    monkeypatch.setattr(compat, "scaled_mm_v2", lambda *a, **k: scaled_mm_v2(gpu, calls, *a, **k))
    monkeypatch.setattr(gpus, "gpu_at", lambda device: gpu)
    monkeypatch.setattr(compat, "scaled_mm", lambda *a, **k: scaled_mm(gpu, calls, *a, **k))
    monkeypatch.setattr(
        compat, "scaled_grouped_mm", lambda *a, **k: scaled_grouped_mm(gpu, calls, *a, **k)
    )
    return calls
