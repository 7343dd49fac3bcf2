"""A served layer's cast and product, with one look-up for both: for one token, each counts."""

from torch import Tensor

from float8_scalar.cast import Cast
from float8_scalar.kernels.scaled import NO_STATE, Scaled
from float8_scalar.kernels.selection import keep, recall
from float8_scalar.kernels.works.operands import bound_cast, prepare
from float8_scalar.kernels.works.product import bound_product, matmul


def linear(
    x: Tensor,
    weight: Scaled,
    bias: Tensor | None = None,
    cast: Cast | None = None,
    rounded: Scaled | None = None,
) -> Tensor:
    """`x @ weight + bias` for an `x` of any rank, whose rows `cast` rounds. `rounded` is that cast,
    if it has been made."""
    qdata, scale, grid = weight
    tensors = (x, qdata, scale) if bias is None else (x, qdata, scale, bias)
    is_whole = rounded is None and (cast is None or type(cast.scale) is str)
    key = x.shape, qdata.shape, grid, cast and cast.key, bias is None
    if is_whole and (bound := recall(key, tensors)):
        return bound(x, weight, bias)
    (*leading, width), (k, n) = key[:2]
    if width != k:  # a kernel would take a small difference for padding
        raise RuntimeError(
            f"an input of shape {tuple(x.shape)} cannot be multiplied by a weight with {k} input "
            "features"
        )
    arguments = rounded or prepare(x, cast, None).rows or x, weight, x.dtype, bias, (*leading, n)
    out = matmul(*arguments)
    if is_whole and (multiply := bound_product(*arguments)):
        if cast is None:
            keep(key, tensors, multiply)
        elif first := bound_cast(x, cast, None, NO_STATE):
            rest = cast, None, NO_STATE
            keep(key, tensors, lambda x, w, bias: multiply(first(x, *rest)[0][0], w, bias))
    return out
