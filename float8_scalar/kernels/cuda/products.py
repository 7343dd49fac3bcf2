"""Sends a product to the best kernel that its GPU has."""

from collections.abc import Callable

import torch
from torch import Tensor

from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import compat, probes, reference
from float8_scalar.kernels.cuda import casts, paths, scaled_mm, trust
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.cuda.operands import with_exponent_scale, with_float_scale
from float8_scalar.kernels.padding import common_depth, trim_operand, unpadded
from float8_scalar.kernels.scaled import Encoding, Operand, Path, Scaled, data_of, tensors_of

_Kernel = Callable[[Operand, Scaled, Tensor | None, tuple[int, int]], Tensor]


def _described(operand: Operand) -> Encoding | None:
    if isinstance(operand, Tensor):
        return None
    rule = "pow2" if operand.scale.dtype == torch.uint8 else "amax"
    return Encoding(operand.qdata.dtype, operand.grid, rule)


def _float_scaled(operand: Operand) -> Operand:
    return with_float_scale(operand) if isinstance(operand, Scaled) else operand


def _only_decodes(a: Operand, b: Operand, shape: tuple[int, int]) -> bool:
    doubles = any(tensor.dtype == torch.float64 for tensor in tensors_of(a, b))
    return doubles or any(size == 0 for size in (*shape, data_of(a).shape[1]))


def is_traceable(a: Operand, b: Operand, dtype: torch.dtype, card: Card) -> bool:
    """Whether a graph should hold this product as torch's ops, not as one op of ours."""
    return paths.choose_for_any_size(_described(a), _described(b.t()), dtype, card) is not None


def _decoded_product(
    a: Operand, b: Operand, dtype: torch.dtype, bias: Tensor | None, card: Card
) -> Tensor:
    # Beside a plain half-precision operand, float32 would give up the tensor cores for nothing.
    beside_plain = any(isinstance(x, Tensor) and x.dtype == dtype for x in (a, b))
    wide = dtype if beside_plain else scale_dtype(dtype)

    def decoded(x: Operand) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(wide)
        fast = casts.dequantize(x, wide, card) if compat.is_direct(x.qdata, x.scale) else None
        return reference.dequantize(x, wide) if fast is None else fast

    left, right = decoded(a), decoded(b)
    return (left @ right if bias is None else torch.addmm(bias.to(wide), left, right)).to(dtype)


def _probe_like(operand: Operand, shape: tuple[int, int], seed: int) -> Operand:
    if isinstance(operand, Tensor):
        return probes.normal(shape, seed).to(operand.dtype)
    probe = probes.factor(shape, operand.qdata.dtype, operand.grid, seed)
    return with_exponent_scale(probe) if operand.scale.dtype == torch.uint8 else probe


def _run_checked(
    path: Path,
    kernel: _Kernel,
    a: Operand,
    b: Scaled,
    dtype: torch.dtype,
    bias: Tensor | None,
    shape: tuple[int, int],
) -> Tensor | None:
    """Run `kernel`, which computes `a @ b.t()`, if it matches the reference on a like problem."""
    data = data_of(a)
    m = 7 if shape[0] <= 16 else 50 if shape[0] <= 64 else 272
    n, k = 272, 1024 if data.shape[1] % 16 == 0 else 1000

    def matches() -> bool:
        left, right = _probe_like(a, (m, k), 3), _probe_like(b, (n, k), 4)
        added = None if bias is None else probes.normal([n]).mul(32).to(bias.dtype)
        expected = reference.matmul(_float_scaled(left), _float_scaled(right).t(), dtype, added)
        there = probes.moved(right, data.device)
        assert isinstance(there, Scaled)
        added = None if added is None else added.to(data.device)
        actual = kernel(probes.moved(left, data.device), there, added, (m, n))
        return probes.same_product(actual, expected)

    variant = (_described(a) or data.dtype, _described(b), dtype, bias is not None, m, k)
    return trust.run_if_trusted(
        path.name, variant, data, matches, lambda: kernel(a, b, bias, shape)
    )


def matmul(
    a: Operand,
    b: Operand,
    dtype: torch.dtype,
    bias: Tensor | None,
    shape: tuple[int, int],
    fast_accum: bool,
    card: Card,
) -> Tensor:
    def library(x: Operand, w: Scaled, added: Tensor | None, size: tuple[int, int]) -> Tensor:
        assert isinstance(x, Scaled)
        return scaled_mm.matmul(path, x, w, dtype, added, size, fast_accum)

    def triton(x: Operand, w: Scaled, added: Tensor | None, size: tuple[int, int]) -> Tensor:
        from float8_scalar.kernels.cuda import triton_product

        x, exact = unpadded(_float_scaled(x), with_float_scale(w).t(), size)
        assert isinstance(exact, Scaled)
        return triton_product.matmul(x, exact.t(), dtype, added, card)

    depth = common_depth(a, b)
    a = trim_operand(a, (data_of(a).shape[0], depth))
    weights = trim_operand(b, (depth, data_of(b).shape[1])).t()
    result = None
    if isinstance(weights, Scaled) and not _only_decodes(a, b, shape):
        kinds = _described(a), _described(weights)
        if found := paths.choose_for_any_size(*kinds, dtype, card):
            path = found
            return library(a, weights, bias, shape)
        path = paths.choose(*kinds, shape[0], depth, dtype, card)
        if path in (paths.BLOCKWISE, paths.MX):
            result = _run_checked(path, library, a, weights, dtype, bias, shape)
            path = paths.choose_without_libraries(*kinds, shape[0], dtype, card)
        if result is None and path.name != "decode":
            result = _run_checked(path, triton, a, weights, dtype, bias, shape)
    if result is not None:
        return result
    a, b = unpadded(_float_scaled(a), _float_scaled(weights.t()), shape)
    return _decoded_product(a, b, dtype, bias, card)
