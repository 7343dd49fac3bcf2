"""The work of two products of one input with two weights of one kind, such as gate and up.

A kernel for it takes the arguments of a product's kernel, then the second `b` and `bias`. The two
weights stay where they are, so nothing is copied and nothing can go stale.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.entries import Work
from float8_scalar.kernels.generic import dequantized_product
from float8_scalar.kernels.scaled import Operand
from float8_scalar.kernels.selection import run
from float8_scalar.kernels.signatures import ProductSignature
from float8_scalar.kernels.works.custom_ops import (
    OpArgument,
    define_with_results,
    flattened,
    unflattened,
)
from float8_scalar.kernels.works.product import PRODUCT, fields_of


def paired_matmul(
    a: Operand,
    weights: Sequence[Operand],
    dtype: torch.dtype,
    biases: Sequence[Tensor | None],
    shape: tuple[int, int],
) -> list[Tensor]:
    """`matmul` of `a` with each of two weights; in one launch, where a kernel can do that."""
    first, second = ((a, weights[i], biases[i], shape, dtype, False) for i in (0, 1))
    fields, others = fields_of(*first), fields_of(*second)
    if fields != others:
        return [run(PRODUCT, fields, *first), run(PRODUCT, others, *second)]
    return run(PAIRED_PRODUCT, fields, *first, weights[1], biases[1])


def _twice(product: Callable[..., Tensor], signature: object, *arguments: object) -> list[Tensor]:
    second = arguments[0], *arguments[6:], *arguments[3:6]
    return [product(signature, *arguments[:6]), product(signature, *second)]


run_in_turn = partial(_twice, partial(run, PRODUCT))
run_reference = partial(_twice, dequantized_product.run_reference)


def _probe(signature: ProductSignature) -> tuple[object, ...]:
    """The second product has other values, so that no mix-up can pass."""
    a, b, bias, *options = PRODUCT.probe(signature)
    other = probes.operand(signature.b, 10**6, signature.device)
    return a, b, bias, *options, other, bias.flip(0) if isinstance(bias, Tensor) else None


def _as_op(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
    fast_accum: bool,
    other: Operand,
    other_bias: Tensor | None,
) -> list[Tensor]:
    return _op(*flattened(a, b, other), [bias, other_bias], dtype, shape)


def _op_kernel(*flat: OpArgument) -> list[Tensor]:
    (a, *weights), (biases, dtype, shape) = unflattened(flat[:9]), flat[9:]
    return paired_matmul(a, weights, dtype, biases, tuple(shape))


def _decomposed(*flat: OpArgument) -> list[Tensor]:
    (a, b, other), (biases, dtype, shape) = unflattened(flat[:9]), flat[9:]
    return run_reference(None, a, b, biases[0], tuple(shape), dtype, False, other, biases[1])


_OPERANDS = ", ".join(f"Tensor {x}, Tensor? {x}_scale, int[] {x}_grid" for x in "abc")
_op = define_with_results(
    f"paired_matmul({_OPERANDS}, Tensor?[] biases, ScalarType dtype, SymInt[] shape) -> Tensor[]",
    _op_kernel,
    lambda *flat: [flat[0].new_empty(flat[11], dtype=flat[10]) for _ in range(2)],
    _decomposed,
)
PAIRED_PRODUCT: Work[ProductSignature, list[Tensor]] = Work(
    "paired product",
    PRODUCT.signature,
    _as_op,
    PRODUCT.size_class,
    _probe,
    agree=lambda _, actual, expected: all(map(probes.same_product, actual, expected)),
    check=PRODUCT.check,
)
