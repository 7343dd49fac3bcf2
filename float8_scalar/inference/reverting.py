"""`revert`: taking a model out of float8."""

from collections.abc import Container
from typing import Any, TypeVar

import torch
from torch.nn import Module

from float8_scalar.inference.modules import SETTINGS, QuantizedLayer, quantized_class
from float8_scalar.inference.pretrained import forget_quantizer, support_save_pretrained
from float8_scalar.inference.ties import Place, tied_places
from float8_scalar.nn.conversion import unconvert
from float8_scalar.nn.dispatched import follow_class, offloaded
from float8_scalar.nn.fusion import unfuse_reverted
from float8_scalar.nn.layers import Filter, filtered, listed, weighted_layers
from float8_scalar.nn.stacks import accepts, stacked_experts
from float8_scalar.tensor import Float8Tensor

M = TypeVar("M", bound=Module)


def revert(model: M, filter: Filter | None = None) -> M:
    """Undo `convert`, `quantize_` and `fuse`, in place.

    A float8 weight is dequantized: it keeps its rounded values and stays frozen. The layers that
    are tied to it are reverted too.

    Args:
        model: Any module.
        filter: A function `(module, name) -> bool` that chooses the layers. By default, all.

    Returns:
        The model.

    Raises:
        TypeError: A chosen quantized layer is sharded, parametrized or offloaded.

    Example:
        >>> model = f8.convert(nn.Sequential(nn.Linear(8, 4)))
        >>> type(f8.revert(model)[0]) is nn.Linear
        True
    """
    layers = [each for each in weighted_layers(model) if not _is_unquantized_embedding(each[1])]
    chosen = {layer: name for name, layer, _ in filtered(layers, filter)}
    chosen |= {m: name for name, m, _ in stacked_experts(model) if accepts(filter, m, name)}
    ties = [places for places in tied_places(model) if _is_chosen_float8(places, chosen)]
    chosen |= {module: name for places in ties for name, module, _ in places}
    served = [layer for layer in chosen if isinstance(layer, QuantizedLayer)]
    if stuck := [chosen[each] for each in served if not _is_as_served(each)]:
        raise TypeError(
            f"{listed(stuck)} cannot be reverted; revert before sharding or parametrizing, or "
            "filter them out"
        )
    away = {module for module, _ in offloaded(model)}
    if stuck := [chosen[each] for each in served if each in away]:
        raise TypeError(
            f"{listed(stuck)} cannot be reverted while offloaded; call "
            "accelerate.hooks.remove_hook_from_submodules(model) first"
        )
    for layer in chosen:
        follow_class(layer)
    unconvert(model, lambda module, _: module in chosen)
    with torch.inference_mode(False), torch.no_grad():
        for places in ties:
            weight = getattr(*places[0][1:])
            dequantized = torch.nn.Parameter(weight.dequantize(), weight.requires_grad)
            for _, module, attribute in places:
                setattr(module, attribute, dequantized)
    for layer in served:
        layer._buffers.pop("input_scale", None)
        for setting in SETTINGS:
            vars(layer).pop(setting, None)
        layer.__class__ = layer.original_class
    unfuse_reverted(model)
    support_save_pretrained(model)
    forget_quantizer(model)
    return model


def _is_chosen_float8(places: list[Place], chosen: Container[Module]) -> bool:
    is_float8 = isinstance(getattr(*places[0][1:]), Float8Tensor)
    return is_float8 and any(module in chosen for _, module, _ in places)


def _is_unquantized_embedding(module: Module) -> bool:
    """A filter that was written for `convert` expects no embedding."""
    return isinstance(module, torch.nn.Embedding) and not (
        isinstance(module, QuantizedLayer) or isinstance(module.weight, Float8Tensor)
    )


def _is_as_served(layer: Any) -> bool:
    whole = all(type(p) in (torch.nn.Parameter, Float8Tensor) for p in layer.parameters(False))
    return whole and type(layer) is quantized_class(layer.original_class)
