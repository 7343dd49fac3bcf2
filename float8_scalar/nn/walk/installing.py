"""Giving the layer of a float8 weight its class and settings, and adapting the model to it."""

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.blocks import Block
from float8_scalar.nn import adapters
from float8_scalar.nn.classes import CONVOLUTIONS, Float8Module
from float8_scalar.nn.offloading import follow_class, has_patched_forward
from float8_scalar.nn.quantized import (
    QuantizedExperts,
    QuantizedLayer,
    QuantizedLinear,
    only_multiplies,
    quantized_class,
)
from float8_scalar.nn.walk.layers import is_read_by_parent, listed
from float8_scalar.nn.walk.stacks import projections_of, stacks_of
from float8_scalar.nn.walk.ties import Place

# In evaluation, these switch torch's encoders to a kernel that reads their layers' weights itself.
_FAST_PATHS = {
    torch.nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    torch.nn.TransformerEncoder: "use_nested_tensor",
}


def can_round_inputs(layer: Module, name: str) -> bool:
    return _has_known_products(layer, name) and not is_read_by_parent(name)


def _has_known_products(layer: Module, name: str) -> bool:
    """Whether every product of the layer's forward is with one of its own weights."""
    if isinstance(layer, torch.nn.Linear | torch.nn.MultiheadAttention):
        return not has_patched_forward(layer)
    if not stacks_of(layer, name):
        return only_multiplies(type(layer)) and not has_patched_forward(layer)
    holds_layers = any(isinstance(module, torch.nn.Linear) for module in layer.modules())
    return not holds_layers and not has_patched_forward(layer)


def make_quantized(
    place: Place,
    dtype: torch.dtype | None,
    block: Block,
    activations: bool = False,
    input_scale: Tensor | None = None,
    input_rule: str | None = None,
) -> None:
    """Give the layer of a weight, which has this format and block, its quantized class."""
    name, layer, attribute = place
    follow_class(layer)
    if isinstance(layer, Float8Module) and not isinstance(layer, QuantizedLayer):
        check_revertible({layer: name})
        layer._revert()
    stacks, rounds = projections_of(layer, name), _has_known_products(layer, name)
    known = stacks or isinstance(layer, (torch.nn.Linear, torch.nn.Embedding, *CONVOLUTIONS))
    if not isinstance(layer, QuantizedLayer) and (
        rounds or (known and not only_multiplies(type(layer)))
    ):
        layer.__class__ = quantized_class(type(layer))  # type: ignore[arg-type]
    if isinstance(layer, QuantizedExperts) and dtype is not None:
        transposed = any(stack.transposed for stack in stacks if stack.weight == attribute)
        matrix = block and (block[:-3:-1] if transposed else block[-2:])
        layer.activations, layer._weight_format = activations and rounds, (dtype, matrix)
        layer.input_rule = input_rule
    elif isinstance(layer, QuantizedLinear) and rounds:
        if is_read_by_parent(name):
            activations, input_scale = False, None
        layer.activations, layer.input_rule = activations, input_rule
        layer._weight_format = None if dtype is None else (dtype, block)
        if input_scale is not None:
            device = None if layer.weight.is_meta else layer.weight.device  # it may be offloaded
            input_scale = input_scale.to(device, torch.float32, copy=True).reshape(())
        layer.register_buffer("input_scale", input_scale)


def check_revertible(names: dict[Module, str]) -> None:
    layers = ((name, m) for m, name in names.items() if isinstance(m, Float8Module))
    if stuck := [name for name, layer in layers if not layer._is_revertible()]:
        raise TypeError(
            f"{listed(stuck)} cannot be reverted; revert before sharding or parametrizing, or "
            "filter them out"
        )


def follow_layers(model: Module) -> None:
    """Call this once layers of `model` have become float8, or plain again."""
    adapters.watch_copies()
    for module in model.modules():
        for name, child in module.named_children():
            adapters.note_holder(module, name, child)
        for switch in (name for kind, name in _FAST_PATHS.items() if isinstance(module, kind)):
            if any(isinstance(layer, Float8Module) for layer in module.modules()):
                vars(module).setdefault("_fast_path", getattr(module, switch))
                setattr(module, switch, False)
            elif "_fast_path" in vars(module):
                setattr(module, switch, vars(module).pop("_fast_path"))
