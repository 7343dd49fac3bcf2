"""What all float8 layers share. A layer stays the same object, and gets a subclass of its class."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.nn import adapters
from float8_scalar.nn.offloading import follow_class
from float8_scalar.tensor import Float8Tensor

LAYER_VERSION = 2
CONVOLUTIONS = (
    *(torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d),
    *(torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d),
)


class Float8Module(Module):
    """Such classes are made at run time, so a pickle names the function that makes them."""

    original_class: type[Module]  # what the layer was
    derive: Callable[[type], type]
    _settings: tuple[str, ...] = ()  # the attributes and buffers that it gains
    _unsaved: tuple[str, ...] = ()  # those that a copy or a pickle starts without

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), self._describe()]))

    def _describe(self) -> str:
        return ""

    def _is_revertible(self) -> bool:
        """Sharding and parametrizing derive a class in turn."""
        return "original_class" in vars(type(self))

    def _revert(self) -> None:
        follow_class(self)
        for name in self._settings:
            vars(self).pop(name, None)
            self._buffers.pop(name, None)
        self.__class__ = self.original_class  # type: ignore[assignment]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch swaps a subclass for its moved copy, and cannot while a graph refers to it."""
        stored = float8_in(self)
        self._parameters.update(dict.fromkeys(stored))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(stored)  # type: ignore[arg-type]
        for p in stored.values():
            with torch.no_grad():
                moved, grad, p.grad = fn(p), None if p.grad is None else fn(p.grad), None
            if moved.is_meta != p.is_meta or not isinstance(moved, Float8Tensor):
                compat.swap(p, torch.nn.Parameter(moved, p.requires_grad))
            elif moved is not p:
                lost, p.data = p._base_state.lost, moved
                if lost is not None and moved.qdata.stride() == lost.stride():
                    p._base_state.lost = lost.to(moved.device)
            p.grad = grad
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        state = {name: x for name, x in self.__getstate__().items() if name not in self._unsaved}
        kind = type(self)
        how = (kind.original_class, kind.derive) if self._is_revertible() else (kind, None)
        return blank_layer, (LAYER_VERSION, *how), state


def float8_in(layer: Module) -> dict[str, Float8Tensor]:
    return {name: p for name, p in layer._parameters.items() if isinstance(p, Float8Tensor)}  # type: ignore[misc]


def derived(
    prefix: str, base: type[Float8Module], original: type, derive: Callable[[type], type]
) -> type:
    """A subclass of `original`, so that `isinstance` checks on a layer keep holding."""
    adapters.watch_copies()
    attributes = {"original_class": original, "derive": staticmethod(derive)}
    if is_conv1d_class(original):
        attributes |= {"transposed": True, "__repr__": Module.__repr__}
    return type(prefix + original.__name__, (base, original), attributes)


def is_conv1d_class(kind: type) -> bool:
    """Hugging Face's Conv1D is a linear layer with a transposed weight."""
    found = (each for each in kind.__mro__ if each.__module__.startswith("transformers."))
    return any(each.__name__ == "Conv1D" for each in found)


def forward_owner(kind: type) -> type:
    return next(each for each in kind.__mro__ if "forward" in vars(each))


def blank_layer(version: int, kind: type, derive: Callable[[type], type] | None) -> Module:
    if version != LAYER_VERSION:
        raise ValueError(
            f"this float8 layer was saved in format version {version!r}, and this release reads "
            f"versions up to {LAYER_VERSION}; upgrade float8-scalar"
        )
    return object.__new__(kind if derive is None else derive(kind))
