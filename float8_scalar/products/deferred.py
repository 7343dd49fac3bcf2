"""A tensor whose values are computed only if an op asks for them."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.kernels import Computed
from float8_scalar.kernels.compat import unsafe_view
from float8_scalar.products.casting import Operands

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class Deferred(Tensor):
    """It has no memory. What `compute` reads must be out of reach of any write until then.

    A product need not ask for the values if one of the other attributes stands in for them.
    """

    compute: Callable[[], Tensor]
    known: Tensor | None = None
    matrix: Computed | None = None  # an input, as a cast can compute it
    cast: tuple[object, Operands] | None = None  # a gradient: the node that it is cast for
    product: Callable[[], Tensor] | None = None  # a right factor: the product that it stands in

    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(
        cls: type["Deferred"],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        compute: Callable[[], Tensor],
    ) -> "Deferred":
        self = compat.make_wrapper(cls, shape, dtype=dtype, device=device)
        self.compute = compute
        compat.refuse_address(self)
        return self

    def __init__(self, *_: object) -> None:
        """Everything is set up in `__new__`."""

    def values(self) -> Tensor:
        """From now on these are the tensor, and may be written to."""
        if self.known is None:
            self.known = unsafe_view(self.compute().contiguous(), self.shape)
            self.matrix = self.cast = None
            del self.compute
        return self.known

    @classmethod
    @compat.never_traced
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        op: compat.OpOverload,
        types: tuple[type, ...],
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if op in _PRODUCTS and isinstance(args[-1], Deferred) and args[-1].product is not None:
            return args[-1].product()
        args, named = compat.tree_map_only(Deferred, lambda x: x.values(), (args, kwargs or {}))
        return op(*args, **named)
