"""`revert`: taking a model out of float8."""

from typing import TypeVar

import torch
from torch.nn import Module

from float8_scalar.nn.classes import Float8Module
from float8_scalar.nn.fuse.fusing import unfuse_reverted
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.quantized import QuantizedLayer
from float8_scalar.nn.walk.installing import check_revertible, follow_layers
from float8_scalar.nn.walk.layers import Filter, Layer, filtered, layers_of, listed
from float8_scalar.nn.walk.pretrained import forget_quantizer, support_save_pretrained
from float8_scalar.nn.walk.ties import tied_places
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
    layers = (layer for layer in layers_of(model) if not _is_plain_embedding(layer))
    chosen = {layer.module: layer.name for layer in filtered(layers, filter)}
    ties = [
        places
        for places in tied_places(model)
        if isinstance(getattr(*places[0][1:]), Float8Tensor)
        if any(module in chosen for _, module, _ in places)
    ]
    chosen |= {module: name for places in ties for name, module, _ in places}
    check_revertible(chosen)
    away = {module for module, _ in offloaded(model) if isinstance(module, QuantizedLayer)}
    if stuck := [name for layer, name in chosen.items() if layer in away]:
        raise TypeError(
            f"{listed(stuck)} cannot be reverted while offloaded; call "
            "accelerate.hooks.remove_hook_from_submodules(model) first"
        )
    with torch.inference_mode(False), torch.no_grad():
        for places in ties:
            weight = getattr(*places[0][1:])
            dequantized = torch.nn.Parameter(weight.dequantize(), weight.requires_grad)
            for _, module, attribute in places:
                setattr(module, attribute, dequantized)
    for layer in chosen:
        if isinstance(layer, Float8Module):
            layer._revert()
    unfuse_reverted(model)
    follow_layers(model)
    support_save_pretrained(model)
    forget_quantizer(model)
    return model


def _is_plain_embedding(layer: Layer) -> bool:
    """A filter that was written for `convert` expects no embedding."""
    if layer.kind != "embedding" or isinstance(layer.module, QuantizedLayer):
        return False
    return not isinstance(layer.module.weight, Float8Tensor)
