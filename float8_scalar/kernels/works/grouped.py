"""The work of multiplying groups of tokens, each group with its own matrix.

Either operand may be plain. Both have the summed dimension last, and `ends` says where each
group ends. Two forms:
  - a (T, K) and b (E, N, K) give (T, N). Rows after the last group are zeros.
  - a (M, T) and b (N, T) give (E, M, N). Each group must hold a positive multiple of 16 tokens, and
    whole blocks. With no blocks along T, each group has its own scales: (M, E) and (N, E).
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, scale_shape
from float8_scalar.cast import Cast
from float8_scalar.kernels import compat, reference
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cuda import gpus, grouped_product
from float8_scalar.kernels.entries import Work
from float8_scalar.kernels.generic.per_group import result_shape
from float8_scalar.kernels.scaled import Operand, Scaled, data_of, tensors_of
from float8_scalar.kernels.selection import Choice, explain, run
from float8_scalar.kernels.signatures import (
    UNKNOWN,
    GroupedSignature,
    OperandMeta,
    dense_strides,
    static,
)
from float8_scalar.kernels.works.custom_ops import OpArgument, define, flattened, unflattened

SYNCING = ("per_group", "reference")


def grouped_matmul(
    a: Operand, b: Operand, ends: Tensor, dtype: torch.dtype, fast_accum: bool = False
) -> Tensor:
    """The products as one contiguous tensor of `dtype`. `fast_accum` is as in `matmul`."""
    signature = _signature(a, b, ends, dtype, fast_accum)
    if signature.tracer is None and not ends.is_meta:
        return run(GROUPED_PRODUCT, signature, a, b, ends)
    op = _op_with_sync if signature.gpu and _syncs(signature) else _op
    return op(*flattened(a, b), ends, dtype, fast_accum)


def has_grouped_kernel(a: Operand, b: Operand, ends: Tensor, dtype: torch.dtype) -> bool:
    """Whether `grouped_matmul` would take these in one GPU kernel, with no sync."""
    if gpus.gpu_at(ends.device) is None:
        return False
    signature = _signature(a, b, ends, dtype, False)
    return signature.tracer != "transform" and not _syncs(signature)


def _syncs(signature: GroupedSignature) -> bool:
    return explain(GROUPED_PRODUCT, signature._replace(tracer=None)).name in SYNCING


def _meta_of(x: Operand) -> OperandMeta:
    data = data_of(x)
    plain = data.dtype, static(data.shape), static(data.stride())
    if isinstance(x, Tensor):
        return OperandMeta(*plain)
    return OperandMeta(*plain, x.grid, x.scale.dtype, UNKNOWN, static(x.scale.stride()))


def _signature(
    a: Operand, b: Operand, ends: Tensor, dtype: torch.dtype, fast_accum: bool
) -> GroupedSignature:
    device, tracer = data_of(a).device, compat.tracer_of(*tensors_of(a, b), ends)
    where, (groups,) = (device, gpus.gpu_at(device), tracer), static(ends.shape)
    return GroupedSignature(*where, _meta_of(a), _meta_of(b), dtype, groups, fast_accum)


def explain_grouped(
    inputs: Cast | None,
    stack: Operand,
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
    gpu: gpus.Gpu | None,
) -> Choice:
    """The kernel for tokens that are cast as `inputs` says, and a stack of (E, N, K)."""
    groups, _, k = data_of(stack).shape
    a = OperandMeta(dtype, (tokens, k), (k, 1))
    if inputs is not None:
        grid = EACH, inputs.grid[1] if inputs.grid else WHOLE
        a = a._replace(dtype=inputs.dtype, grid=grid, scale_dtype=torch.float32)
    signature = GroupedSignature(device, gpu, None, a, _meta_of(stack), dtype, groups, False)
    return explain(GROUPED_PRODUCT, signature)


def _resized(meta: OperandMeta, shape: tuple[int, ...], groups: int | None = None) -> OperandMeta:
    """Dense, with the same one of the last two dimensions adjacent."""
    strides = dense_strides(shape)
    if meta.strides[-1] != 1:
        strides = (*strides[:-2], 1, shape[-2])
    elif len(shape) == 3 and (meta.strides[0] or 0) < (meta.strides[1] or 0):  # side by side
        strides = shape[2], shape[0] * shape[2], 1
    meta = meta._replace(shape=shape, strides=strides)
    if meta.scale_dtype is None:
        return meta
    scales = scale_shape(shape, meta.grid)
    if groups and meta.grid and meta.grid[1] == WHOLE:
        scales = scales[0], groups
    return meta._replace(scale_strides=dense_strides(scales) if scales else ())


def _size_class(signature: GroupedSignature) -> GroupedSignature:
    """Triton builds a kernel for each tile and layout, for ragged sizes, and for many groups."""
    a, b = signature.a, signature.b
    n = 139 if (b.shape[-2] or 0) % 16 else 144 if (b.shape[-2] or 0) % 128 else 256
    if signature.sums_tokens:
        m = 139 if (a.shape[0] or 0) % 16 else 144
        return signature._replace(a=_resized(a, (m, 640), 3), b=_resized(b, (n, 640), 3), groups=3)
    k = 300 if (a.shape[1] or 0) % 16 else 304
    groups = max(3, grouped_product.padded_groups(signature.groups or 1) // 8)
    rows = grouped_product.tile_rows(signature) * groups // 2 - 1
    return signature._replace(
        a=_resized(a, (rows, k)), b=_resized(b, (groups, n, k)), groups=groups
    )


def _probe(signature: GroupedSignature) -> tuple[object, ...]:
    """Of the rows, one group has several tiles, most have none, and some belong to no group."""
    seed, device, groups = 2 * len(self_check.faults), signature.device, signature.groups or 1
    operands: Any = [probes.operand(x, seed + i, device) for i, x in enumerate(signature[3:5])]
    if not signature.sums_tokens:
        counts = [3, *[0] * (groups - 2), signature.a.shape[0] - 8]
        return *operands, torch.tensor([*itertools.accumulate(counts)], device=device)
    in_blocks = operands[0].grid[1] != WHOLE
    for i, (qdata, _, grid) in enumerate([] if in_blocks else operands):
        scale = probes.normal((len(qdata), groups), seed + i).abs().to(device)
        operands[i] = Scaled(qdata, scale, grid)
    return *operands, torch.tensor([128, 384, 512] if in_blocks else [16, 352, 624], device=device)


def _dequantized(*flat: OpArgument) -> Tensor:
    (a, b), (ends, dtype, _) = unflattened(flat[:6]), flat[6:]
    if data_of(b).ndim == 2:
        return NotImplemented
    left, right = (reference.dequantize(x, dtype) if isinstance(x, Scaled) else x for x in (a, b))
    return torch.nn.functional.grouped_mm(left, right.mT, offs=ends.int())


def _define(name: str, *tags: torch.Tag) -> Callable[..., Tensor]:
    def kernel(*flat: OpArgument) -> Tensor:
        a, b = unflattened(flat[:6])
        return run(
            GROUPED_PRODUCT, _signature(a, b, *flat[6:])._replace(tracer=None), a, b, flat[6]
        )

    return define(
        f"{name}(Tensor a, Tensor? a_scale, int[] a_grid, Tensor b, Tensor? b_scale, int[] b_grid, "
        "Tensor ends, ScalarType dtype, bool fast_accum) -> Tensor",
        kernel,
        lambda *x: x[0].new_empty(result_shape(x[0], x[3], x[6]), dtype=x[7]),
        _dequantized,
        tags=tags,
    )


_op = _define("grouped_matmul")
# Inductor cannot see a sync inside an op. The tag keeps this one out of its CUDA graphs.
_op_with_sync = _define("grouped_matmul_with_sync", torch.Tag.cudagraph_unsafe)

GROUPED_PRODUCT: Work[GroupedSignature, Tensor] = Work(
    "grouped product",
    GroupedSignature._make,
    _op,
    _size_class,
    _probe,
    agree=lambda _, actual, expected: probes.same_product(actual, expected),
)
