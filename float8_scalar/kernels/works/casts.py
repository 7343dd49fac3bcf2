"""Three works on tensors of any rank: measuring, casting and dequantizing."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, scale_shape
from float8_scalar.cast import Cast, cast_on
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.entries import Fields, Work
from float8_scalar.kernels.layout import as_matrix
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.scales import with_float_scale
from float8_scalar.kernels.selection import keep, recall, run, settled
from float8_scalar.kernels.signatures import CastSignature, dense_strides
from float8_scalar.kernels.works import argument_checks
from float8_scalar.kernels.works.custom_ops import (
    define,
    define_with_results,
    flatten_grid,
    flattened,
    unflatten_grid,
)

R = TypeVar("R", Tensor, Scaled)


def amax(x: Tensor, grid: Grid) -> Tensor:
    """Each block's largest finite magnitude, in the shape and dtype of a scale."""
    return _run(AMAX, x, x.dtype, torch.float8_e5m2, grid, "amax", x, grid)


def quantize(x: Tensor, cast: Cast) -> Scaled:
    """Cast `x`, of any rank and strides. The bytes are laid out as `torch.empty_like(x)` is."""
    return _run(CAST, x, x.dtype, cast.dtype, cast.grid, cast.scale, x, cast)


def dequantize(scaled: Scaled, dtype: torch.dtype) -> Tensor:
    """Dequantize any grid, offsets included, into the layout of `torch.empty_like(qdata)`."""
    if scaled.scale.dtype is torch.uint8:
        scaled = with_float_scale(scaled)
    qdata, scale, grid = scaled
    return _run(DEQUANTIZE, qdata, dtype, qdata.dtype, grid, scale, scaled, dtype)


def _run(
    work: Work[CastSignature, R],
    x: Tensor,
    dtype: torch.dtype,
    format: torch.dtype,
    grid: Grid,
    scale: str | float | Tensor,
    *arguments: object,
) -> R:
    tensors, rule = ((x, scale), None) if isinstance(scale, Tensor) else ((x,), scale)
    key = work, x.shape, dtype, format, grid, rule
    if bound := recall(key, tensors):
        return bound(*arguments)
    fields = _fields_of(x, dtype, format, grid, scale)
    result = run(work, fields, *arguments)
    if found := settled(work, fields):
        keep(key, tensors, partial(found[0].run, found[1]))
    return result


def _fields_of(
    x: Tensor, dtype: torch.dtype, format: torch.dtype, grid: Grid, scale: object
) -> Fields:
    """Those of a `CastSignature`, and then what else the check of the arguments reads."""
    device = x.device
    if not isinstance(scale, Tensor):
        tracer, rule, checked = compat.tracer_of(x), scale, None
    else:
        tracer, rule = compat.tracer_of(x, scale), scale.dtype
        checked = None if tracer else (scale.shape, scale.device)
    geometry = (None, None) if tracer else (x.shape, x.stride())
    return device, gpus.gpu_at(device), tracer, dtype, format, grid, rule, *geometry, checked


def _size_class(signature: CastSignature) -> CastSignature:
    """Kernels on a GPU see the tensor as a matrix, so that is what the probe is."""
    matrix = as_matrix(signature.shape, signature.strides, signature.grid)
    assert matrix is not None
    shape = probes.size_class(*matrix.shape)
    return signature._replace(grid=matrix.grid, shape=shape, strides=dense_strides(shape))


def _values(signature: CastSignature) -> Tensor:
    return probes.values(signature.shape, signature.dtype).to(signature.device)


def _cast_probe(signature: CastSignature) -> tuple[object, ...]:
    rule, grid = signature.rule, signature.grid
    given = probes.scales(signature.shape, grid).to(signature.device)
    cast = cast_on(signature.format, grid, rule if isinstance(rule, str) else given)
    return _values(signature), cast


def _dequantize_probe(signature: CastSignature) -> tuple[object, ...]:
    codes = probes.codes(signature.shape, signature.format, signature.grid)
    return probes.moved(codes, signature.device), signature.dtype


def _like(result: Tensor, x: Tensor) -> Tensor:
    """`result` in the layout that the fake kernel promised, which the reference may not keep."""
    if result.stride() == x.stride():
        return result
    promised = torch.empty_like(x, dtype=result.dtype)
    return result if result.stride() == promised.stride() else promised.copy_(result)


def _new_scale(x: Tensor, grid: list[int]) -> Tensor:
    return x.new_empty(scale_shape(x.shape, unflatten_grid(grid)), dtype=scale_dtype(x.dtype))


def _quantize_kernel(
    x: Tensor, dtype: torch.dtype, grid: list[int], scale: str | Tensor
) -> tuple[Tensor, Tensor]:
    qdata, found, _ = quantize(x, cast_on(dtype, unflatten_grid(grid), scale))
    return _like(qdata, x), found.contiguous()


_amax_op = define(
    "amax(Tensor x, int[] grid) -> Tensor",
    lambda x, grid: amax(x, unflatten_grid(grid)).contiguous(),
    _new_scale,
    lambda x, grid: reference.amax(x, unflatten_grid(grid)),
)
_quantize_op = define_with_results(
    "quantize(Tensor x, ScalarType dtype, int[] grid, str rule) -> (Tensor, Tensor)",
    _quantize_kernel,
    lambda x, dtype, grid, rule: (torch.empty_like(x, dtype=dtype), _new_scale(x, grid)),
    lambda x, dtype, grid, rule: reference.quantize(x, cast_on(dtype, unflatten_grid(grid), rule))[
        :2
    ],
)
_encode_op = define(
    "encode(Tensor x, ScalarType dtype, int[] grid, Tensor scale) -> Tensor",
    lambda *arguments: _quantize_kernel(*arguments)[0],
    lambda x, dtype, grid, scale: torch.empty_like(x, dtype=dtype),
    lambda x, dtype, grid, scale: reference.encode(x, scale, unflatten_grid(grid), dtype),
)
_dequantize_op = define(
    "dequantize(Tensor qdata, Tensor scale, int[] grid, ScalarType dtype) -> Tensor",
    lambda q, scale, grid, dtype: _like(
        dequantize(Scaled(q, scale, unflatten_grid(grid)), dtype), q
    ),
    lambda q, scale, grid, dtype: torch.empty_like(q, dtype=dtype),
    lambda q, scale, grid, dtype: reference.dequantize(
        Scaled(q, scale, unflatten_grid(grid)), dtype
    ),
)


def _cast_as_op(x: Tensor, cast: Cast) -> Scaled:
    dtype, grid, scale = cast.dtype, cast.grid, cast.scale
    if isinstance(scale, Tensor):
        return Scaled(_encode_op(x, dtype, flatten_grid(grid), scale), scale, grid)
    qdata, found = _quantize_op(x, dtype, flatten_grid(grid), scale)
    return Scaled(qdata, found, grid)


def _work(
    name: str,
    as_op: Callable[..., R],
    probe: Callable[[CastSignature], tuple[object, ...]],
    check: Callable[..., None],
) -> Work[CastSignature, R]:
    return Work(
        name,
        lambda fields: CastSignature._make(fields[:-1]),
        as_op,
        _size_class,
        probe,
        agree=lambda _, actual, expected: probes.identical(actual, expected),
        same_bytes=lambda _: True,
        compiles=lambda s: s.gpu is None or s.gpu.has_triton_type(s.format),
        check=check,
    )


AMAX: Work[CastSignature, Tensor] = _work(
    "amax",
    lambda x, grid: _amax_op(x, flatten_grid(grid)),
    lambda s: (_values(s), s.grid),
    argument_checks.check_grid,
)
CAST = _work("cast", _cast_as_op, _cast_probe, argument_checks.check_cast)
DEQUANTIZE: Work[CastSignature, Tensor] = _work(
    "dequantize",
    lambda scaled, dtype: _dequantize_op(*flattened(scaled), dtype),
    _dequantize_probe,
    lambda scaled, _: argument_checks.check_scale(*scaled),
)
