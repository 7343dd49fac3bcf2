"""A linear layer's product with a float8 weight, for callers that repeat it.

For one token, choosing a kernel and taking views cost more than a small product. So what follows
from the weight is worked out once, and each shape of input keeps its kernel, bound to that shape.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from torch import Tensor

from float8_scalar.cast import Cast
from float8_scalar.kernels import compat, restriction, selection
from float8_scalar.kernels.entries import Kernel
from float8_scalar.kernels.scaled import NO_STATE, Operand, Scaled
from float8_scalar.kernels.signatures import ProductSignature
from float8_scalar.kernels.works import operands
from float8_scalar.kernels.works.product import PRODUCT, fields_of, meta_of


class Weight:
    """A matrix of (in_features, out_features). The values may change, but not the memory."""

    __slots__ = ("data", "kind")

    def __init__(self, data: Scaled) -> None:
        self.data = data
        is_real = compat.tracer_of(data.qdata, data.scale) is None
        devices = data.qdata.device, data.scale.device
        self.kind = _interned((devices, meta_of(data, []))) if is_real else None


@lru_cache(maxsize=4096)
def _interned(fields: Hashable) -> object:
    """Stands for `fields` in a key, and takes no time to hash."""
    return object()


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, rounded: Scaled | None = None
) -> Tensor:
    """`x @ weight + bias` for an `x` of any rank. `rounded`, from `cast_rows`, stands in for it."""
    key = _key_of(x, weight, bias, rounded)
    found = selection.chosen.get(key)
    if found is not None and not restriction.records:
        return found(rounded or x, weight.data, bias)
    m, (k, n) = math.prod(x.shape[:-1]), weight.data.qdata.shape
    if x.shape[-1] != k:  # a kernel would take a small difference for padding
        raise RuntimeError(
            f"an input of shape {tuple(x.shape)} cannot be multiplied by a weight with {k} input "
            "features"
        )
    a, shape = (x.reshape(m, k), None) if rounded is None else (rounded, (m, n))
    arguments = a, weight.data, bias, shape, x.dtype, False
    fields = fields_of(*arguments)
    out = selection.run(PRODUCT, fields, *arguments)
    settled = selection.chosen.get((PRODUCT, restriction.current, fields))
    if key is not None and settled and (rounded or x.is_contiguous()):
        selection.chosen[key] = _bind(settled[0], settled[1], (*x.shape[:-1], n))
    return like_input(out, x.shape)


def cast_rows(x: Tensor, cast: Cast) -> Scaled:
    """`prepare` of the rows of an `x` of any rank, for `linear`."""
    key = _cast_key(x, cast)
    found = selection.chosen.get(key)
    if found is not None and not restriction.records:
        return found(x)
    rows = x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)
    made = operands.prepare(rows, cast, None).rows
    assert made is not None
    if key is not None and made.scale.is_floating_point():  # `prepare` makes the exponent bytes
        fields = operands.fields_of(rows, cast, None, NO_STATE)
        settled = selection.chosen.get((operands.OPERAND_CAST, restriction.current, fields))
        if settled and settled[0].bind:
            selection.chosen[key] = settled[0].bind(settled[1])
    return made


def _cast_key(x: Tensor, cast: Cast) -> Hashable:
    if type(cast.scale) is not str or compat.tracer_of(x) or not x.is_contiguous():
        return None
    return cast.key, restriction.current, x.shape, x.dtype, x.device


def cast_and_linear(x: Tensor, weight: Weight, bias: Tensor | None, cast: Cast) -> Tensor:
    """`linear` of `cast_rows`, with one look-up for both kernels."""
    key = _key_of(x, weight, bias, None), cast.key
    found = selection.chosen.get(key)
    if found is not None and not restriction.records:
        return found[1](found[0](x), weight.data, bias)
    rounded = cast_rows(x, cast)
    out = linear(x, weight, bias, rounded)
    if key[0] is not None and (bound_cast := selection.chosen.get(_cast_key(x, cast))):
        product = selection.chosen.get(_key_of(x, weight, bias, rounded))
        selection.chosen[key] = product and (bound_cast, product)
    return out


def _key_of(x: Tensor, weight: Weight, bias: Tensor | None, rounded: Scaled | None) -> Hashable:
    """All that the signature follows from. None where a tracer must see the call."""
    if weight.kind is None or compat.tracer_of(x, bias):
        return None
    added = None if bias is None else (bias.dtype, bias.shape, bias.stride(), bias.device)
    layout = x.stride() if rounded is None else meta_of(rounded, [])
    return weight.kind, restriction.current, x.shape, x.dtype, x.device, layout, added


def like_input(out: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh product with the input's leading sizes. Autograd must not take it for a view."""
    if len(shape) == 2:
        return out
    sizes = *shape[:-1], out.shape[1]
    return compat.unsafe_view(out, sizes) if compat.tracer_of(out) else out.resize_(sizes)


def _bind(
    kernel: Kernel[ProductSignature, Tensor], signature: ProductSignature, shape: tuple[int, ...]
) -> Callable[..., object]:
    if kernel.bind is not None:
        return kernel.bind(signature, shape)
    options = signature.shape, signature.dtype, signature.fast_accum

    def call(a: Operand, b: Scaled, bias: Tensor | None) -> Tensor:
        a = a.view(signature.a.shape) if isinstance(a, Tensor) else a
        return kernel.run(signature, a, b, bias, *options).resize_(shape)

    return call
