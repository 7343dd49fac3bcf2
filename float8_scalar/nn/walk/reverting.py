"""`revert`: taking a model out of float8."""

from typing import TypeVar

import torch
from torch.nn import Module
from torch.optim import Optimizer

from float8_scalar.nn.classes import Float8Module
from float8_scalar.nn.fuse.fusing import unfuse_reverted
from float8_scalar.nn.fuse.logits import unfuse_loss
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.quantized import QuantizedLayer
from float8_scalar.nn.walk.installing import check_revertible, follow_layers
from float8_scalar.nn.walk.layers import Filter, Layer, filtered, layers_of, listed
from float8_scalar.nn.walk.pretrained import forget_quantizer, support_save_pretrained
from float8_scalar.nn.walk.ties import tied_places
from float8_scalar.optim import residual
from float8_scalar.tensor import Float8Tensor

M = TypeVar("M", bound=Module)


def revert(model: M, filter: Filter | None = None, *, optimizer: Optimizer | None = None) -> M:
    """Undo `convert`, `quantize_` and `fuse`, in place.

    A float8 weight is dequantized: it keeps its rounded values, and a frozen one stays frozen. The
    layers that are tied to it are reverted too.

    Args:
        model: Any module.
        filter: A function `(module, name) -> bool` that chooses the layers. By default, all.
        optimizer: The one that trained float8 weights. They get back what their rounding lost, and
            it goes on with the new parameters.

    Returns:
        The model.

    Raises:
        TypeError: A chosen quantized layer is sharded, parametrized or offloaded.
        ValueError: `optimizer` does not hold a trained float8 weight.

    Example:
        >>> model = f8.convert(nn.Sequential(nn.Linear(8, 4)))
        >>> type(f8.revert(model)[0]) is nn.Linear
        True
    """
    layers = (layer for layer in layers_of(model) if not _is_never_converted(layer))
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
    groups = [] if optimizer is None else [group["params"] for group in optimizer.param_groups]
    held = {param: (params, i) for params in groups for i, param in enumerate(params)}
    trained = (places[0] for places in ties if groups and getattr(*places[0][1:]).requires_grad)
    if foreign := [name for name, layer, key in trained if getattr(layer, key) not in held]:
        raise ValueError(
            f"the optimizer does not hold the weight of {listed(foreign)}; pass the one that "
            "trained it, or leave that layer out with filter"
        )
    with torch.inference_mode(False), torch.no_grad():
        for places in ties:
            weight = getattr(*places[0][1:])
            state = {} if optimizer is None else optimizer.state.pop(weight, {})
            dequantized = torch.nn.Parameter(residual.precise(weight, state), weight.requires_grad)
            if optimizer is not None and weight in held:
                params, i = held[weight]
                params[i], optimizer.state[dequantized] = dequantized, state
                state.pop(residual.KEY, None)
            for _, module, attribute in places:
                setattr(module, attribute, dequantized)
    for module in model.modules() if filter is None else ():
        unfuse_loss(module)
    for layer in chosen:
        if isinstance(layer, Float8Module):
            layer._revert()
    unfuse_reverted(model)
    follow_layers(model)
    support_save_pretrained(model)
    forget_quantizer(model)
    return model


def _is_never_converted(layer: Layer) -> bool:
    """A filter that was written for `convert` expects no embedding or convolution."""
    if layer.kind not in ("embedding", "convolution") or isinstance(layer.module, QuantizedLayer):
        return False
    return not isinstance(layer.module.weight, Float8Tensor)
