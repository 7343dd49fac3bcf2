"""Giving the layer of a float8 weight its quantized class and settings."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.blocks import Block
from float8_scalar.inference.modules import (
    QuantizedExperts,
    QuantizedLayer,
    QuantizedLinear,
    only_multiplies,
    quantized_class,
)
from float8_scalar.inference.ties import Place
from float8_scalar.nn.conversion import unconvert
from float8_scalar.nn.dispatched import follow_class, has_patched_forward
from float8_scalar.nn.stacks import stacks_of


def has_stock_forward(layer: Module) -> bool:
    """Whether the layer is a linear one that computes its product and nothing else."""
    return only_multiplies(type(layer)) and not has_patched_forward(layer)


def can_round_inputs(layer: Module, name: str) -> bool:
    """Whether every product of the layer's forward is with one of its own weights."""
    if not stacks_of(layer, name) or isinstance(layer, torch.nn.Linear):
        return has_stock_forward(layer)
    holds_layers = any(isinstance(module, torch.nn.Linear) for module in layer.modules())
    return not holds_layers and not has_patched_forward(layer)


def make_quantized(
    place: Place,
    dtype: torch.dtype | None,
    block: Block,
    activations: bool = False,
    input_scale: Tensor | None = None,
) -> None:
    """Give the layer of a weight, which has this format and block, its quantized class."""
    name, attribute = place[0], place[2]
    layer: Any = place[1]
    follow_class(layer)
    if hasattr(layer, "original_class") and not isinstance(layer, QuantizedLayer):
        unconvert(layer, lambda module, _: module is layer)
    stacks, rounds = stacks_of(layer, name), can_round_inputs(layer, name)
    known = stacks or isinstance(layer, torch.nn.Linear | torch.nn.Embedding)
    if not isinstance(layer, QuantizedLayer) and (
        rounds or (known and not only_multiplies(type(layer)))
    ):
        original: type = type(layer)
        layer.__class__ = quantized_class(original)
    if isinstance(layer, QuantizedExperts) and dtype is not None:
        transposed = any(stack.transposed for stack in stacks if stack.weight == attribute)
        matrix = block and (block[:-3:-1] if transposed else block[-2:])
        layer.activations, layer._weight_format = activations and rounds, (dtype, matrix)
    elif isinstance(layer, QuantizedLinear) and rounds:
        layer.activations = activations
        layer._weight_format = None if dtype is None else (dtype, block)
        if input_scale is not None:
            device = None if layer.weight.is_meta else layer.weight.device  # it may be offloaded
            input_scale = input_scale.to(device, torch.float32, copy=True).reshape(())
        layer.register_buffer("input_scale", input_scale)
