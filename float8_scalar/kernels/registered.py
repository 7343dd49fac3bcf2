"""The tuned kernels as torch custom ops, which is how tracers and dispatch modes see them.

Each op works with or without the C extension and Triton, because a cached graph may outlive them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import Grid, scale_shape
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import reference
from float8_scalar.kernels.checks import check_encoding, check_grid, check_product, check_scale
from float8_scalar.kernels.cpu import casts
from float8_scalar.kernels.cpu import products as cpu_products
from float8_scalar.kernels.cuda import cards, operands
from float8_scalar.kernels.cuda import casts as cuda_casts
from float8_scalar.kernels.cuda import products as cuda_products
from float8_scalar.kernels.padding import pad, unpadded
from float8_scalar.kernels.scaled import Encoding, Operand, Product, Scaled

_library = torch.library.Library("float8_kernels", "FRAGMENT")


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: torch.Tag
) -> Any:
    name = schema.partition("(")[0]
    tags = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag, *tags)
    _library.define(schema, tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.float8_kernels, name).default


def _flat(grid: Grid) -> list[int]:
    return [number for block, offset in grid or () for number in (block or 0, offset)]


def grid_from(flat: list[int]) -> Grid:
    return tuple((flat[i] or None, flat[i + 1]) for i in range(0, len(flat), 2)) or None


def _like(result: Tensor, x: Tensor) -> Tensor:
    """`result` in the layout that the fake kernel promised, which the reference may not keep."""
    if result.stride() == x.stride():
        return result
    promised = torch.empty_like(x, dtype=result.dtype)
    return result if result.stride() == promised.stride() else promised.copy_(result)


def _amax_kernel(x: Tensor, grid: list[int]) -> Tensor:
    check_grid(x, grid_from(grid))
    return (casts if x.is_cpu else reference).amax(x, grid_from(grid)).contiguous()


def _new_scale(x: Tensor, grid: list[int]) -> Tensor:
    return x.new_empty(scale_shape(x.shape, grid_from(grid)), dtype=scale_dtype(x.dtype))


def _quantize_kernel(
    x: Tensor, dtype: torch.dtype, grid: list[int], scale: str | Tensor
) -> tuple[Tensor, Tensor]:
    encoding = Encoding(dtype, grid_from(grid), scale)
    check_encoding(x, encoding)
    card = cards.card_of(x)
    scaled = cuda_casts.quantize(x, encoding, card) if card else None
    if scaled is None:
        scaled = (casts if x.is_cpu else reference).quantize(x, encoding)
    return _like(scaled.qdata, x), scaled.scale.contiguous()


def _dequantize_kernel(qdata: Tensor, scale: Tensor, grid: list[int], dtype: torch.dtype) -> Tensor:
    check_scale(qdata, scale, grid_from(grid))
    scaled, card = Scaled(qdata, scale, grid_from(grid)), cards.card_of(qdata)
    decoded = cuda_casts.dequantize(scaled, dtype, card) if card else None
    if decoded is None:
        decoded = (casts if qdata.is_cpu else reference).dequantize(scaled, dtype)
    return _like(decoded, qdata)


def operand_from(data: Tensor, scale: Tensor | None, grid: list[int]) -> Operand:
    return data if scale is None else Scaled(data, scale, grid_from(grid))


def _matmul_kernel(*arguments: Any) -> Tensor:
    a, b = operand_from(*arguments[:3]), operand_from(*arguments[3:6])
    dtype, bias, (m, n), fast_accum = arguments[6:]
    check_product(a, b, bias, (m, n))
    if card := cards.card_of(arguments[0]):
        return cuda_products.matmul(Product(a, b, dtype, bias, (m, n), fast_accum), card)
    return cpu_products.matmul(*unpadded(a, b, (m, n)), dtype, bias)


def prepare_kernel(
    x: Tensor, dtype: torch.dtype, grid: list[int], rule: str, column_major: bool
) -> Any:
    encoding, card = Encoding(dtype, grid_from(grid), rule), cards.card_of(x)
    check_encoding(x, encoding)
    assert card is not None
    qdata, scale, _ = operands.padded_casts(x, [encoding], (column_major,), card)[0]
    return qdata, scale.contiguous()


def _prepare_fake(
    x: Tensor, dtype: torch.dtype, grid: list[int], rule: str, column_major: bool
) -> Any:
    shape = operands.padded_shape(x)
    qdata = x.new_empty_strided(
        shape, (1, shape[0]) if column_major else (shape[1], 1), dtype=dtype
    )
    return qdata, x.new_empty(scale_shape(shape, grid_from(grid)), dtype=scale_dtype(x.dtype))


_prepare = define(
    "prepare(Tensor x, ScalarType dtype, int[] grid, str rule, bool column_major) "
    "-> (Tensor, Tensor)",
    prepare_kernel,
    _prepare_fake,
)
_amax = define("amax(Tensor x, int[] grid) -> Tensor", _amax_kernel, _new_scale)
_quantize = define(
    "quantize(Tensor x, ScalarType dtype, int[] grid, str rule) -> (Tensor, Tensor)",
    _quantize_kernel,
    lambda x, dtype, grid, rule: (torch.empty_like(x, dtype=dtype), _new_scale(x, grid)),
)
_encode = define(
    "encode(Tensor x, ScalarType dtype, int[] grid, Tensor scale) -> Tensor",
    lambda *arguments: _quantize_kernel(*arguments)[0],
    lambda x, dtype, grid, scale: torch.empty_like(x, dtype=dtype),
)
_dequantize = define(
    "dequantize(Tensor qdata, Tensor scale, int[] grid, ScalarType dtype) -> Tensor",
    _dequantize_kernel,
    lambda qdata, scale, grid, dtype: torch.empty_like(qdata, dtype=dtype),
)
_matmul = define(
    "matmul(Tensor a, Tensor? a_scale, int[] a_grid, Tensor b, Tensor? b_scale, int[] b_grid, "
    "ScalarType dtype, Tensor? bias, SymInt[] shape, bool fast_accum) -> Tensor",
    _matmul_kernel,
    lambda *arguments: arguments[0].new_empty(arguments[8], dtype=arguments[6]),
)


def amax(x: Tensor, grid: Grid) -> Tensor:
    return _amax(x, _flat(grid))


def quantize(x: Tensor, encoding: Encoding) -> Scaled:
    dtype, grid, scale = encoding
    if isinstance(scale, Tensor):
        return Scaled(_encode(x, dtype, _flat(grid), scale), scale, grid)
    qdata, found = _quantize(x, dtype, _flat(grid), scale)
    return Scaled(qdata, found, grid)


def padded_casts(
    x: Tensor, encodings: list[Encoding], column_major: tuple[bool, ...], card: cards.Card
) -> list[Scaled]:
    """`operands.padded_casts`, one op each."""
    made = []
    for (dtype, grid, rule), flag in zip(encodings, column_major, strict=True):
        if isinstance(rule, str):
            qdata, scale = _prepare(x, dtype, _flat(grid), rule, flag)
        else:
            padded = pad(x, operands.padded_shape(x))
            padded = padded.t().contiguous().t() if flag else padded.contiguous()
            scale = pad(rule, scale_shape(padded.shape, grid), 1)
            qdata = _encode(padded, dtype, _flat(grid), scale)
        made.append(Scaled(qdata, scale, grid))
    return made


def dequantize(scaled: Scaled, dtype: torch.dtype) -> Tensor:
    return _dequantize(scaled.qdata, scaled.scale, _flat(scaled.grid), dtype)


def _arguments(operand: Operand) -> tuple[Tensor, Tensor | None, list[int]]:
    if isinstance(operand, Tensor):
        return operand, None, []
    return operand.qdata, operand.scale, _flat(operand.grid)


def matmul(product: Product) -> Tensor:
    return _matmul(*_arguments(product.a), *_arguments(product.b), *product[2:])
