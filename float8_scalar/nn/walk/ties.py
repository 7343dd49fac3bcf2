"""Which tensors are one and the same."""

from collections.abc import Hashable

from torch import Tensor
from torch.nn import Module

from float8_scalar.tensor import Float8Tensor

Place = tuple[str, Module, str]  # a module's name, the module, and its attribute


def identity(t: Tensor) -> Hashable:
    """Equal for tied tensors, for as long as they are alive."""
    opaque = hasattr(t, "__tensor_flatten__") and not isinstance(t, Float8Tensor)
    if opaque or hasattr(t, "materialize") or t.is_meta or t.is_sparse or t.numel() == 0:
        return id(t)
    flags = (t.is_conj(), t.is_neg(), id(t._base_state) if isinstance(t, Float8Tensor) else None)
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), flags


def tied_places(model: Module) -> list[list[Place]]:
    """For each parameter, where the model holds it. The result keeps no tensor alive."""
    places: dict[Hashable, list[Place]] = {}
    for name, module in model.named_modules():
        for attribute, p in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(identity(p), []).append((name, module, attribute))
    return list(places.values())
