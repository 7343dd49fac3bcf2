"""Products of groups of tokens, each group with its own matrix, under rowwise scales.

Both operands have the summed dimension last, and `ends` says where each group ends. Two forms:
  - a (T, K) with scales (T,), and b (E, N, K) with scales (E, N), give (T, N);
  - a (M, T) with scales (E, M), and b (N, T) with scales (E, N), give (E, M, N). Here each group
    must hold a positive multiple of 16 tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.kernels import compat, probes, registered, routing
from float8_scalar.kernels.cuda import cards, trust
from float8_scalar.kernels.cuda.scaled_mm import aligned
from float8_scalar.kernels.padding import pad, round_up
from float8_scalar.kernels.scaled import Scaled

_MAX_GROUPS = 1023  # the CUDA kernel sets its groups up in one thread block
_BAD_OFFSETS = "offsets must be each expert's end: a running total of tokens, at most the rows of x"


def _result_shape(a: Tensor, b: Tensor, ends: Tensor) -> tuple[int, ...]:
    return (a.shape[0], b.shape[1]) if b.ndim == 3 else (ends.shape[0], a.shape[0], b.shape[0])


def _per_row(qdata: Tensor, scale: Tensor) -> Scaled:
    return Scaled(qdata, scale[:, None], (EACH, WHOLE))


def _one_by_one(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, dtype: torch.dtype
) -> Tensor:
    """Reads `ends` on the host, which on a GPU is a sync."""
    bounds = [0, *ends.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > a.shape[0 if b.ndim == 3 else 1]:
        raise ValueError(f"{_BAD_OFFSETS}, {a.shape[0]}; got {bounds[1:]}")
    out = a.new_zeros(_result_shape(a, b, ends), dtype=dtype)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        if b.ndim == 2:
            left, right = _per_row(a[:, span], a_scale[group]), _per_row(b[:, span], b_scale[group])
            out[group] = routing.matmul(left, right.t(), dtype)
        elif span.start < span.stop:
            left, right = _per_row(a[span], a_scale[span]), _per_row(b[group], b_scale[group])
            out[span] = routing.matmul(left, right.t(), dtype)
    return out


def _on_card(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[-2]
    depth, width = round_up(k, 16), round_up(n, 16)
    a, b = aligned(pad(a, (m, depth))), pad(b, (*b.shape[:-2], width, depth))
    b = aligned(b.reshape(-1, depth)).view(b.shape)
    b_scale = aligned(pad(b_scale, (len(ends), width), 1))
    if b.ndim == 3:
        valid = (ends.diff(prepend=ends.new_zeros(1)) >= 0).all() & (ends[-1] <= m)
        compat.assert_async(valid, _BAD_OFFSETS)
    out = compat.scaled_grouped_mm(
        *(a, b.mT, aligned(a_scale.reshape(-1)), b_scale if b.ndim == 3 else b_scale.view(-1)),
        offs=ends.to(torch.int32).contiguous(),
        out_dtype=torch.bfloat16,
    )[..., :n].contiguous()
    if b.ndim == 3:  # the kernel does not write the rows after the last group
        out.masked_fill_(torch.arange(m, device=a.device)[:, None] >= ends[-1], 0)
    return out


def _matches_on(device: torch.device, per_expert_weights: bool) -> bool:
    if per_expert_weights:
        shapes, ends = [(50, 64), (50,), (3, 48, 64), (3, 48)], [7, 7, 45]
    else:
        shapes, ends = [(50, 96), (3, 50), (48, 96), (3, 48)], [16, 64, 80]
    probe = [probes.normal(shape, seed) for seed, shape in enumerate(shapes)]
    a, b = (each.to(torch.float8_e4m3fn) for each in probe[::2])
    here = (a, probe[1].abs(), b, probe[3].abs(), torch.tensor(ends, device="cpu"))
    actual = _on_card(*(each.to(device) for each in here))
    return probes.same_product(actual, _one_by_one(*here, torch.bfloat16))


def _has_kernel(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> bool:
    card = cards.card_of(a)
    if card is None or card.sm != 90 or not card.cutlass or dtype != torch.bfloat16:
        return False
    return ends.shape[0] <= _MAX_GROUPS and not compat.is_known(a.numel() * b.numel() == 0)


def _kernel(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, dtype: torch.dtype
) -> Tensor:
    arguments, out = (a, a_scale, b, b_scale, ends), None
    if _has_kernel(a, b, ends, dtype):
        out = trust.run_if_trusted(
            trust.Variant(a.device, "scaled_grouped_mm", b.ndim),
            lambda: _matches_on(a.device, b.ndim == 3),
            lambda: _on_card(*arguments),
        )
    if out is None and a.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "grouped_mm can be captured in a CUDA graph only in bfloat16 on SM 9.0, after one "
            "uncaptured step; otherwise it reads the offsets on the host, so call it outside"
        )
    return _one_by_one(*arguments, dtype) if out is None else out


def _define(name: str, *tags: torch.Tag) -> Callable[..., Tensor]:
    return registered.define(
        f"{name}(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor ends, "
        "ScalarType dtype) -> Tensor",
        _kernel,
        lambda a, _, b, __, ends, dtype: a.new_empty(_result_shape(a, b, ends), dtype=dtype),
        *tags,
    )


_grouped = _define("grouped_matmul")
# Inductor cannot see a sync inside an op. The tag keeps this one out of its CUDA graphs.
_grouped_with_sync = _define("grouped_matmul_with_sync", torch.Tag.cudagraph_unsafe)


def grouped_matmul(
    a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, ends: Tensor, dtype: torch.dtype
) -> Tensor:
    syncs = cards.card_of(a) is not None and not _has_kernel(a, b, ends, dtype)
    return (_grouped_with_sync if syncs else _grouped)(a, a_scale, b, b_scale, ends, dtype)
