"""Sends a product to the best kernel that its GPU has, and to the next if that one is faulty."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat, probes, reference
from float8_scalar.kernels.cuda import casts, paths, scaled_mm, trust
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.cuda.operands import with_exponent_scale, with_float_scale
from float8_scalar.kernels.padding import common_depth, trim_operand, unpadded
from float8_scalar.kernels.scaled import (
    Encoding,
    Operand,
    Path,
    Product,
    Scaled,
    data_of,
    tensors_of,
)


def matmul(product: Product, card: Card) -> Tensor:
    """For real tensors."""
    product = _at_one_depth(product)
    if not _only_decodes(product):
        sizes = product.shape[0], data_of(product.a).shape[1]
        for path in paths.candidates(*_encodings(product), *sizes, product.dtype, card):
            if path.name == "decode":
                break
            variant, matches = _trial(path, product, card)
            out = trust.run_if_trusted(variant, matches, partial(_run, path, product, card))
            if out is not None:
                return out
    return _decoded(product, card)


def as_torch_ops(product: Product, card: Card) -> Tensor | None:
    """For a tracer: None if no kernel of torch's serves every size, and has proved itself.

    A graph cannot fall back once it is built, so the comparison is made while tracing.
    """
    candidates = paths.for_any_size(*_encodings(product), product.dtype, card)
    if not candidates or _only_decodes(product):
        return None
    product = _at_one_depth(product)
    for path in candidates:
        if trust.is_trusted(*_trial(path, product, card)):
            return scaled_mm.matmul(path, product)
    return None


def _at_one_depth(product: Product) -> Product:
    a, b = product.a, product.b
    depth = common_depth(a, b)
    return product._replace(
        a=trim_operand(a, (data_of(a).shape[0], depth)),
        b=trim_operand(b, (depth, data_of(b).shape[1])),
    )


def _only_decodes(product: Product) -> bool:
    doubles = any(tensor.dtype == torch.float64 for tensor in tensors_of(product.a, product.b))
    sizes = (*product.shape, data_of(product.a).shape[1])
    return doubles or any(compat.is_known(size == 0) for size in sizes)


def _encodings(product: Product) -> tuple[Encoding | None, Encoding | None]:
    """As `paths` takes them, with the summed dimension last."""

    def described(operand: Operand, step: int) -> Encoding | None:
        if isinstance(operand, Tensor):
            return None
        qdata, scale, grid = operand
        rule = "pow2" if scale.dtype == torch.uint8 else "amax"
        return Encoding(qdata.dtype, grid and grid[::step], rule)

    return described(product.a, 1), described(product.b, -1)


def _exact_operands(product: Product) -> tuple[Operand, Operand]:
    return unpadded(with_float_scale(product.a), with_float_scale(product.b), product.shape)


def _run(path: Path, product: Product, card: Card) -> Tensor:
    if path in paths.IN_TORCH:
        return scaled_mm.matmul(path, product)
    from float8_scalar.kernels.cuda import triton_product

    a, b = _exact_operands(product)
    assert isinstance(b, Scaled)
    return triton_product.matmul(a, b.t(), product.dtype, product.bias, card)


def _decoded(product: Product, card: Card) -> Tensor:
    operands, dtype, bias = _exact_operands(product), product.dtype, product.bias
    # Beside a plain half-precision operand, float32 would give up the tensor cores for nothing.
    beside_plain = any(isinstance(x, Tensor) and x.dtype == dtype for x in operands)
    wide = dtype if beside_plain else scale_dtype(dtype)

    def decoded(x: Operand) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(wide)
        fast = casts.dequantize(x, wide, card) if compat.is_direct(x.qdata, x.scale) else None
        return reference.dequantize(x, wide) if fast is None else fast

    left, right = map(decoded, operands)
    return (left @ right if bias is None else torch.addmm(bias.to(wide), left, right)).to(dtype)


class _Probe(NamedTuple):
    """A product like the caller's in all that selects a kernel. A plain operand is its dtype."""

    a: Encoding | torch.dtype
    b: Encoding | torch.dtype
    dtype: torch.dtype
    bias: torch.dtype | None
    fast_accum: bool
    rows: int
    depth: int


def _trial(path: Path, product: Product, card: Card) -> tuple[trust.Variant, Callable[[], bool]]:
    a, b, dtype, bias, (rows, _), fast_accum = product
    sizes = 273, 1024
    if path not in paths.IN_TORCH:  # Triton builds a kernel for each tile, and for ragged sums
        ragged = data_of(a).shape[1] % 16
        sizes = 7 if rows <= 16 else 50 if rows <= 64 else 272, 1000 if ragged else 1024
    left, right = _encodings(product)
    kinds = left or data_of(a).dtype, right or data_of(b).dtype
    probe = _Probe(*kinds, dtype, None if bias is None else bias.dtype, fast_accum, *sizes)
    device = data_of(a).device
    return trust.Variant(device, path.name, probe), partial(_matches, path, probe, device, card)


def _matches(path: Path, probe: _Probe, device: torch.device, card: Card) -> bool:
    # New values each time: torch builds its kernels for other cards as empty functions, which
    # would leave an earlier probe's right answer in the result's memory.
    seed, (m, n, k) = 2 * len(trust.verdicts), (probe.rows, 272, probe.depth)
    a, b = _operand(probe.a, (m, k), seed), _operand(probe.b, (n, k), seed + 1)
    bias = None if probe.bias is None else probes.normal([n]).mul(32).to(probe.bias)
    expected = reference.matmul(with_float_scale(a), with_float_scale(b).t(), probe.dtype, bias)
    a, b = probes.moved(a, device), probes.moved(b, device)
    bias = None if bias is None else bias.to(device)
    product = Product(a, b.t(), probe.dtype, bias, (m, n), probe.fast_accum)
    return probes.same_product(_run(path, product, card), expected)


def _operand(kind: Encoding | torch.dtype, shape: tuple[int, int], seed: int) -> Operand:
    if isinstance(kind, torch.dtype):
        return probes.normal(shape, seed).to(kind)
    scaled = probes.factor(shape, kind.dtype, kind.grid, seed)
    return with_exponent_scale(scaled) if kind.scale == "pow2" else scaled
