"""The work of two products that have one signature, such as those of gate and up.

A kernel for it takes the arguments of a product's kernel, then the second `a`, `b` and `bias`.
The two weights stay where they are, so nothing is copied and nothing can go stale.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from float8_scalar.kernels import bound, restriction, selection
from float8_scalar.kernels.bound import Weight
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.generic import dequantized_product
from float8_scalar.kernels.scaled import Scaled, data_of
from float8_scalar.kernels.works.custom_ops import (
    define_with_results,
    flatten_operand,
    unflatten_operands,
)
from float8_scalar.kernels.works.product import PRODUCT, fields_of

Product = tuple[Weight, Tensor | None, Scaled | None]  # a weight, its bias, and the cast of `x`


def paired_linear(
    x: Tensor, first: Product, second: Product, dtype: Any = None
) -> Sequence[Tensor]:
    """`linear` of `x` with each of two weights; in one launch, where a kernel can do that."""
    key = bound.key_of(x, *first, dtype), bound.key_of(x, *second, dtype)
    found = selection.chosen.get(key)
    if found is not None and not restriction.records:
        return found(
            first[2] or x, first[0].data, first[1], second[2] or x, second[0].data, second[1]
        )
    one, other = (bound.arguments_of(x, *each, dtype) for each in (first, second))
    fields = fields_of(*one)
    if fields != fields_of(*other):
        return [bound.linear(x, *each, dtype) for each in (first, second)]
    results = selection.run(PAIRED_PRODUCT, fields, *one, *other[:3])
    if None not in key and (first[2] or x.is_contiguous()):
        bound.cache_bound(key, PAIRED_PRODUCT, fields, (*x.shape[:-1], results[0].shape[1]))
    return [bound.like_input(out, x.shape) for out in results]


def _each(arguments: Sequence[Any]) -> tuple[Any, Any]:
    return arguments[:6], (*arguments[6:], *arguments[3:6])


def run_in_turn(signature: Any, *arguments: Any) -> list[Tensor]:
    return [selection.run(PRODUCT, signature, *each) for each in _each(arguments)]


def bind_in_turn(signature: Any, shape: tuple[int, ...]) -> Callable[..., list[Tensor]]:
    product = bound.bind(selection.select(PRODUCT, signature), signature, shape)
    return lambda *arguments: [product(*arguments[:3]), product(*arguments[3:])]


def run_reference(signature: Any, *arguments: Any) -> list[Tensor]:
    return [dequantized_product.run_reference(signature, *each) for each in _each(arguments)]


def _probe(signature: Any) -> tuple[Any, ...]:
    """The second product has other values in each operand, so that no mix-up can pass."""
    a, b, bias, *options = PRODUCT.probe(signature)
    others = (
        probes.operand(each, 10**6 + i, signature.device) for i, each in enumerate(signature[3:5])
    )
    return a, b, bias, *options, *others, None if bias is None else bias.flip(0)


def _as_op(a: Any, b: Any, bias: Any, shape: Any, dtype: Any, _: bool, *second: Any) -> Any:
    shape = shape or (data_of(a).shape[0], data_of(b).shape[1])
    other = *flatten_operand(second[0]), *flatten_operand(second[1]), second[2]
    return _op(*flatten_operand(a), *flatten_operand(b), bias, *other, dtype, shape)


def _arguments(flat: Sequence[Any]) -> tuple[Any, ...]:
    options = tuple(flat[15]), flat[14], False
    return *unflatten_operands(flat), flat[6], *options, *unflatten_operands(flat[7:]), flat[13]


def _op_kernel(*flat: Any) -> Any:
    """A compiler may have laid the two out differently."""
    arguments = _arguments(flat)
    one, other = ((fields_of(*each), each) for each in _each(arguments))
    if one[0] != other[0]:
        return [selection.run(PRODUCT, fields, *each) for fields, each in (one, other)]
    return selection.run(PAIRED_PRODUCT, one[0], *arguments)


_PRODUCT = (
    "Tensor a{0}, Tensor? a_scale{0}, int[] a_grid{0}, "
    "Tensor b{0}, Tensor? b_scale{0}, int[] b_grid{0}, Tensor? bias{0}"
)
_op = define_with_results(
    f"paired_matmul({_PRODUCT.format(1)}, {_PRODUCT.format(2)}, ScalarType dtype, SymInt[] shape)"
    " -> Tensor[]",
    _op_kernel,
    lambda *flat: [flat[0].new_empty(flat[15], dtype=flat[14]) for _ in range(2)],
    lambda *flat: run_reference(None, *_arguments(flat)),
)


def _check(*arguments: Any) -> None:
    assert PRODUCT.check is not None
    for each in _each(arguments):
        PRODUCT.check(*each)


PAIRED_PRODUCT = selection.Work(
    "paired product",
    PRODUCT.signature,
    _as_op,
    PRODUCT.size_class,
    _probe,
    agree=lambda _, actual, expected: all(map(probes.same_product, actual, expected)),
    check=_check,
)
