"""The work of multiplying groups of tokens, each group with its own matrix.

Both operands have the summed dimension last, and `ends` says where each group ends. Two forms:
  - a (T, K) with scales (T,), and b (E, N, K) with scales (E, N), give (T, N);
  - a (M, T) with scales (E, M), and b (N, T) with scales (E, N), give (E, M, N). Here each group
    must hold a positive multiple of 16 tokens.

Those scales are rowwise. Blockwise ones have a grid's shape: 1x128 on a matrix, and 128x128 on each
of a stack. In the second form each group then holds a multiple of 128 tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar.kernels import compat, probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.custom_ops import define
from float8_scalar.kernels.per_group import result_shape
from float8_scalar.kernels.selection import Choice, Work, explain, run
from float8_scalar.kernels.signatures import GroupedSignature


def grouped_matmul(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    ends: Tensor,
    dtype: torch.dtype,
    blockwise: bool,
) -> Tensor:
    signature = _signature(a, b, ends, dtype, blockwise)
    syncs = signature.gpu and explain(GROUPED_PRODUCT, signature).name in ("per_group", "reference")
    return (_op_with_sync if syncs else _op)(a, a_scale, b, b_scale, ends, dtype, blockwise)


def _signature(
    a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype, blockwise: bool
) -> GroupedSignature:
    is_empty = compat.is_known(a.numel() * b.numel() == 0)
    groups = len(ends) if isinstance(ends.shape[0], int) else 1
    gpu = gpus.gpu_at(a.device)
    return GroupedSignature(a.device, gpu, None, dtype, blockwise, b.ndim == 2, groups, is_empty)


def explain_grouped(
    dtype: torch.dtype, blockwise: bool, groups: int, device: torch.device, gpu: gpus.Gpu | None
) -> Choice:
    signature = GroupedSignature(device, gpu, None, dtype, blockwise, False, groups, False)
    return explain(GROUPED_PRODUCT, signature)


def _probe(signature: GroupedSignature) -> tuple[Any, ...]:
    shapes: list[tuple[int, ...]]
    if signature.sums_tokens:
        shapes, ends = [(50, 96), (3, 50), (48, 96), (3, 48)], [16, 64, 80]
    else:
        shapes, ends = [(50, 64), (50,), (3, 48, 64), (3, 48)], [7, 7, 45]
    probe = [probes.normal(shape, seed) for seed, shape in enumerate(shapes)]
    a, b = (each.to(torch.float8_e4m3fn) for each in probe[::2])
    here = (a, probe[1].abs(), b, probe[3].abs(), torch.tensor(ends, device="cpu"))
    return tuple(each.to(signature.device) for each in here)


def _define(name: str, *tags: torch.Tag) -> Callable[..., Tensor]:
    return define(
        f"{name}(Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor ends, "
        "ScalarType dtype, bool blockwise) -> Tensor",
        lambda *x: run(GROUPED_PRODUCT, _signature(x[0], x[2], *x[4:]), *x[:5]),
        lambda a, _, b, __, ends, dtype, ___: a.new_empty(result_shape(a, b, ends), dtype=dtype),
        tags=tags,
    )


_op = _define("grouped_matmul")
# Inductor cannot see a sync inside an op. The tag keeps this one out of its CUDA graphs.
_op_with_sync = _define("grouped_matmul_with_sync", torch.Tag.cudagraph_unsafe)

GROUPED_PRODUCT = Work(
    "grouped product",
    GroupedSignature._make,
    _op,
    lambda signature: signature._replace(groups=3, is_empty=False),
    _probe,
    agree=lambda _, actual, expected: probes.same_product(actual, expected),
)
