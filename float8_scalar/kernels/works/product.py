"""The work of multiplying two matrices, either of which may be float8."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import scale_shape
from float8_scalar.cast import Cast
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cuda import few_tokens, gpus
from float8_scalar.kernels.entries import Fields, Work
from float8_scalar.kernels.generic import dequantized_product
from float8_scalar.kernels.padding import padded_shape
from float8_scalar.kernels.scaled import Operand, Scaled, as_rows, data_of, tensors_of
from float8_scalar.kernels.selection import Choice, explain, keep, recall, run, settled
from float8_scalar.kernels.signatures import (
    UNKNOWN,
    OperandMeta,
    ProductSignature,
    dense_strides,
    static,
)
from float8_scalar.kernels.works import argument_checks
from float8_scalar.kernels.works.custom_ops import OpArgument, define, flattened, unflattened


def matmul(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    shape: tuple[int, ...] | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`a @ b + bias` as a contiguous matrix of `dtype`, for any sizes, strides, formats and grids.

    Either operand may be a plain matrix. Scales may be zero, negative or expanded. `bias` is a
    vector. `shape` is the result's, given when the operands come from `prepare` and so may be
    padded. It may split the rows over several dimensions, as then may a plain `a`. `fast_accum`
    allows the faster, less exact accumulation of some GPU kernels.
    """
    left = a[:2] if isinstance(a, Scaled) else (a,)
    right = b[:2] if isinstance(b, Scaled) else (b,)
    grids = isinstance(a, Scaled) and a.grid, isinstance(b, Scaled) and b.grid
    tensors = left + right if bias is None else (*left, *right, bias)
    key = grids, bias is None, shape or (left[0].shape, right[0].shape), dtype, fast_accum
    if bound := recall(key, tensors):
        return bound(a, b, bias)
    arguments = *_as_matrices(a, b, bias, shape), dtype, fast_accum
    out = run(PRODUCT, fields_of(*arguments), *arguments)
    if bound := bound_product(a, b, dtype, bias, shape, fast_accum):
        keep(key, tensors, bound)
    return with_shape(out, shape) if shape else out


def _as_matrices(
    a: Operand, b: Operand, bias: Tensor | None, shape: tuple[int, ...] | None
) -> tuple[Operand, Operand, Tensor | None, tuple[int, int] | None]:
    if shape is None:
        return a, b, bias, None
    return as_rows(a) if isinstance(a, Tensor) else a, b, bias, (math.prod(shape[:-1]), shape[-1])


def with_shape(out: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh product, with its rows split. Autograd must not take it for a view."""
    if len(shape) == 2:
        return out
    return compat.unsafe_view(out, shape) if compat.tracer_of(out) else out.resize_(shape)


def bound_product(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    bias: Tensor | None,
    shape: tuple[int, ...] | None,
    fast_accum: bool = False,
) -> Callable[..., Tensor] | None:
    """The kernel that this `matmul` has settled on, as a function of (a, b, bias)."""
    data = data_of(a)
    if compat.tracer_of(*tensors_of(a, b, bias)) or not (data.ndim == 2 or data.is_contiguous()):
        return None
    found = settled(PRODUCT, fields_of(*_as_matrices(a, b, bias, shape), dtype, fast_accum))
    if found is None:
        return None
    kernel, signature = found
    sizes = tuple(shape or (signature.a.shape[0], signature.b.shape[1]))
    if kernel.bind is not None:
        return kernel.bind(signature, sizes)

    def call(a: Operand, b: Operand, bias: Tensor | None) -> Tensor:
        a = as_rows(a) if isinstance(a, Tensor) else a
        out = kernel.run(signature, a, b, bias, signature.shape, dtype, fast_accum)
        return out if len(sizes) == 2 else out.resize_(sizes)

    return call


def fields_of(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Fields:
    """Those of a `ProductSignature`."""
    tensors: list[Tensor] = []
    metas = meta_of(a, tensors), meta_of(b, tensors)
    added = None if bias is None else meta_of(bias, tensors)
    device, tracer = tensors[0].device, compat.tracer_of(*tensors)
    for tensor in tensors:
        if tensor.device != device:
            argument_checks.check_product(a, b, bias, shape)
    sizes: tuple[int, ...] | None = shape
    if tracer:
        metas, added = (_traced(metas[0]), _traced(metas[1])), added and _traced(added)
        sizes = shape and static(shape)
    return device, gpus.gpu_at(device), tracer, *metas, dtype, added, sizes, fast_accum


def explain_product(
    a: Cast | None,
    b: Cast | Scaled | None,
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    gpu: gpus.Gpu | None,
    work: Work | None = None,
) -> Choice:
    """The kernel for (M, K) by (K, N) operands from `prepare`. None stands for a plain one, and
    `b` may be the operand itself. `work` is one with the product's signature."""
    (m, k, n), metas = sizes, []
    for cast, shape, transposed in ((a, (m, k), False), (b, (k, n), True)):
        if isinstance(cast, Scaled):
            metas.append(OperandMeta._make(meta_of(cast, [])))
            continue
        meta = OperandMeta(dtype, UNKNOWN, UNKNOWN)
        if cast is not None:
            is_mx = gpus.takes_exponent_scales(gpu, dtype, cast, transposed)
            scales = torch.uint8 if is_mx else scale_dtype(dtype)
            meta = OperandMeta(cast.dtype, UNKNOWN, UNKNOWN, cast.grid, scales)
        metas.append(_dense(meta, padded_shape(shape) if gpu and cast else shape, transposed))
    signature = ProductSignature(device, gpu, None, *metas, dtype, None, (m, n), False)  # type: ignore[call-arg,arg-type]
    return explain(work or PRODUCT, signature)


def meta_of(x: Operand, tensors: list[Tensor]) -> Fields:
    """The fields of an `OperandMeta`. Its tensors are added to `tensors`."""
    if isinstance(x, Scaled):
        qdata, scale, grid = x
        tensors += qdata, scale
        data = qdata.dtype, qdata.shape, qdata.stride()
        return *data, grid, scale.dtype, scale.shape, scale.stride()
    tensors.append(x)
    return x.dtype, x.shape, x.stride(), None, None, None, None


def _traced(fields: Fields) -> OperandMeta:
    meta = OperandMeta._make(fields)
    return meta._replace(
        shape=static(meta.shape), strides=UNKNOWN, scale_shape=UNKNOWN, scale_strides=UNKNOWN
    )


def _signature(fields: Fields) -> ProductSignature:
    plain = ProductSignature._make(fields)
    a, b, bias = (each and OperandMeta._make(each) for each in (plain.a, plain.b, plain.bias))
    return plain._replace(a=a, b=b, bias=bias)  # type: ignore[arg-type]


def _dense(meta: OperandMeta, shape: tuple[int, ...], transposed: bool = False) -> OperandMeta:
    """`meta` at another size, dense. `transposed` makes its first dimension the adjacent one."""

    def strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
        order = -1 if transposed else 1
        return dense_strides(sizes[::order])[::order] if sizes else ()

    meta = meta._replace(shape=shape, strides=strides(shape))
    if meta.scale_dtype is None:
        return meta
    scales = scale_shape(shape, meta.grid)
    return meta._replace(scale_shape=scales, scale_strides=strides(scales))


def _size_class(signature: ProductSignature) -> ProductSignature:
    """Triton builds a kernel for each tile and layout, for ragged sizes, and for a K that is split.
    Sums of 128x128 blocks that are no multiple of 512 take another call of cuBLAS."""
    a, b, gpu = signature.a, signature.b, signature.gpu
    (m, n), k = signature.shape or (a.shape[0], b.shape[1]), a.shape[1]
    rows = 273 if m is None or m > 128 else 1 if m == 1 else max(16, 1 << (m - 1).bit_length()) - 9
    k = k and min(k, b.shape[0] or k)
    k = 1024 if k is None or k % 512 == 0 else 1000 if k % 16 else 896 if k % 128 == 0 else 912
    k += few_tokens.GEMV_TILE[1] * (m == 1)
    n = 267 if n and n % 16 else 272
    if gpu is not None and few_tokens.takes_one_launch(signature):
        gpu = gpu._replace(sms=1)  # which a probe's few tiles fill, as the call's fill the real one
    return signature._replace(
        gpu=gpu,
        a=_dense(a, (rows, k), transposed=a.strides is not None and a.strides[1] != 1),
        b=_dense(b, (k, n), transposed=b.strides is None or b.strides[0] == 1),
        bias=signature.bias and _dense(signature.bias, (n,)),
        shape=UNKNOWN,
    )


def _timed_size(signature: ProductSignature) -> ProductSignature | None:
    """Powers of two, up to where every kernel has reached its rate. On a GPU no rival comes near
    the kernels for a few tokens, which read each weight once."""
    a, b = signature.a, signature.b
    if signature.tracer or (signature.gpu and a.shape[0] <= few_tokens.MAX_TOKENS):
        return None
    limits = (4096, 4096, 4096) if signature.gpu else (512, 2048, 2048)
    sizes = zip((*a.shape, b.shape[1]), limits, strict=True)
    m, k, n = (min(1 << (size - 1).bit_length(), limit) for size, limit in sizes)
    return signature._replace(
        a=_dense(a, (m, k), transposed=a.strides[1] != 1),
        b=_dense(b, (k, n), transposed=b.strides[0] == 1),
        bias=signature.bias and _dense(signature.bias, (n,)),
        shape=UNKNOWN,
    )


def _probe(signature: ProductSignature) -> tuple[object, ...]:
    # New values each time: torch builds its kernels for other GPUs as empty functions, which
    # would leave an earlier probe's right answer in the result's memory.
    seed, device = 2 * len(self_check.faults), signature.device
    a, b = (probes.operand(each, seed + i, device) for i, each in enumerate(signature[3:5]))
    bias = None
    if signature.bias is not None:
        bias = probes.normal(signature.bias.shape).mul(32).to(device, signature.bias.dtype)
    return a, b, bias, None, signature.dtype, signature.fast_accum


def _as_op(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    shape = shape or (data_of(a).shape[0], data_of(b).shape[1])
    return _matmul_op(*flattened(a, b), dtype, bias, shape, fast_accum)


def _decomposed(*flat: OpArgument) -> Tensor:
    (a, b), (dtype, bias, shape, fast_accum) = unflattened(flat[:6]), flat[6:]
    return dequantized_product.run_reference(None, a, b, bias, tuple(shape), dtype, fast_accum)


_matmul_op = define(
    "matmul(Tensor a, Tensor? a_scale, int[] a_grid, Tensor b, Tensor? b_scale, int[] b_grid, "
    "ScalarType dtype, Tensor? bias, SymInt[] shape, bool fast_accum) -> Tensor",
    lambda *x: matmul(*unflattened(x[:6]), x[6], x[7], tuple(x[8]), x[9]),  # type: ignore[call-arg,arg-type,misc]
    lambda *x: x[0].new_empty(x[8], dtype=x[6]),
    _decomposed,
)

PRODUCT: Work[ProductSignature, Tensor] = Work(
    "product",
    _signature,
    _as_op,
    _size_class,
    _probe,
    agree=lambda _, actual, expected: probes.same_product(actual, expected),
    timed_size=_timed_size,
    compiles=lambda s: s.gpu is None or all(_has_type(s.gpu, each) for each in (s.a, s.b)),
    check=lambda a, b, bias, shape, *_: argument_checks.check_product(a, b, bias, shape),
)


def _has_type(gpu: gpus.Gpu, meta: OperandMeta) -> bool:
    return meta.scale_dtype is None or gpu.has_triton_type(meta.dtype)
