"""What a layer's class gains when its weight is float8."""

import copyreg
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.blocks import Block
from float8_scalar.compat import callers
from float8_scalar.inference.experts import RoundedInputs
from float8_scalar.nn.frozen import FrozenLayer
from float8_scalar.nn.frozen_inputs import input_format, input_rule
from float8_scalar.nn.modules import Float8Layer
from float8_scalar.nn.pickling import reduced
from float8_scalar.tensor import Float8Tensor, maybe_dequantize

SETTINGS = ("activations", "_weight_format", "_place")  # a layer gains these, and `input_scale`


class QuantizedLayer(Module):
    """A linear layer with a forward of its own gains only this."""

    original_class: type  # what the layer was

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self.__getstate__()
        if not callers.peft_copies_to_train():
            return reduced(self, quantized_class, state)
        state = {name: value for name, value in state.items() if name not in SETTINGS}
        state["_buffers"] = {n: t for n, t in self._buffers.items() if n != "input_scale"}
        state["_parameters"] = self._parameters | {
            name: torch.nn.Parameter(p.detach().dequantize())
            for name, p in _float8_in(self).items()
        }
        return copyreg.__newobj__, (self.original_class,), state  # type: ignore[attr-defined]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """torch swaps a subclass for its moved copy, and cannot while a graph refers to it."""
        frozen = {n: p for n, p in _float8_in(self).items() if not p.requires_grad}
        self._parameters.update(dict.fromkeys(frozen))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(frozen)
        for p in frozen.values():
            with torch.no_grad():
                moved = fn(p)
            if moved.is_meta != p.is_meta or not isinstance(moved, Float8Tensor):
                torch.utils.swap_tensors(p, torch.nn.Parameter(moved, requires_grad=False))
            elif moved is not p:
                p.data = moved
        return self

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        is_table = isinstance(self, torch.nn.Embedding) or "lm_head." in prefix
        if is_table and prefix.endswith("base_layer.") and callers.peft_is_saving():
            state[prefix + "weight"] = maybe_dequantize(state[prefix + "weight"])


def _float8_in(layer: Module) -> dict[str, Any]:
    return {name: p for name, p in layer._parameters.items() if isinstance(p, Float8Tensor)}


class QuantizedEmbedding(QuantizedLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Models add to their embeddings in place, which a float8 result would round."""
        return maybe_dequantize(super().forward(*args, **kwargs))


class QuantizedExperts(QuantizedLayer):
    activations = False  # whether the inputs of the products are quantized
    _weight_format: tuple[torch.dtype, Block]  # with the block in (out_features, in_features)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.activations:
            return super().forward(*args, **kwargs)
        dtype, block = self._weight_format
        width = block[1] if block else None
        # An offload to disk leaves plain weights, and so does PEFT's adapter on a stack.
        dequantized = not _float8_in(self) or "parametrizations" in self._modules
        with RoundedInputs(input_format(dtype), width, input_rule(width), dequantized):
            return super().forward(*args, **kwargs)

    def extra_repr(self) -> str:
        own = f"activations={'dynamic' if self.activations else False}"
        return ", ".join(filter(None, [super().extra_repr(), own]))


class QuantizedLinear(QuantizedLayer, FrozenLayer):
    def extra_repr(self) -> str:
        how = "dynamic" if self.input_scale is None else "static"
        own = f"activations={how if self.activations else False}"
        return ", ".join(filter(None, [super().extra_repr(), own]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The calibrated scale follows the device, and ignores `half()`."""
        before = self.input_scale
        super()._apply(fn, recurse)
        after = self.input_scale
        if before is not None and after is not None and after.dtype != before.dtype:
            self.input_scale = before.to(after.device)
        return self


@cache
def quantized_class(original: type) -> type[QuantizedLayer]:
    """A subclass of `original`, so that `isinstance` checks on a layer keep holding."""
    attributes: dict[str, Any] = {"original_class": original}
    base: type = QuantizedLayer if issubclass(original, torch.nn.Linear) else QuantizedExperts
    if issubclass(original, torch.nn.Embedding):
        base = QuantizedEmbedding
    elif only_multiplies(original):
        base = QuantizedLinear
        if not issubclass(original, torch.nn.Linear):
            attributes |= {"transposed": True, "__repr__": Module.__repr__}
    if base is QuantizedExperts:
        compat.show_grouped_mm_to_modes()
    return type(f"Quantized{original.__name__}", (base, original), attributes)


def only_multiplies(kind: type) -> bool:
    owner = next(c for c in kind.__mro__ if "forward" in vars(c))
    conv1d = owner.__name__ == "Conv1D" and owner.__module__.startswith("transformers.")
    return conv1d or owner in (torch.nn.Linear, Float8Layer, FrozenLayer)
