"""Turning a model's linear layers into float8 ones."""

import warnings
from typing import Literal, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from float8_scalar.nn.classes import float8_in
from float8_scalar.nn.experts import experts_class, kind_of
from float8_scalar.nn.linear import Float8Layer, check_shards, float8_class
from float8_scalar.nn.offloading import follow_class, has_patched_forward
from float8_scalar.nn.own_forward import NO_HISTORY, own_forward_class
from float8_scalar.nn.quantized import QuantizedLayer, only_multiplies
from float8_scalar.nn.trained_weights import Converted, as_served, weight_cast
from float8_scalar.nn.walk.choosing import spared_by
from float8_scalar.nn.walk.coverage import warn_of_large_weights
from float8_scalar.nn.walk.float8_weights import storable, store
from float8_scalar.nn.walk.installing import follow_layers
from float8_scalar.nn.walk.layers import (
    Filter,
    Layer,
    filtered,
    is_read_by_parent,
    layers_of,
    listed,
)
from float8_scalar.nn.walk.pretrained import support_save_pretrained
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.products.checks import check_experts_recipe
from float8_scalar.recipe import Recipe, as_recipe

M = TypeVar("M", bound=Module)

# Per token, float8 saves time in proportion to in * out, and casts cost in proportion to in + out.
# An H100's rates put the break-even ratio near 600; the rest allows for weights and launches.
_BREAK_EVEN = 1024


def convert(
    model: M,
    recipe: Recipe | str = "tensorwise",
    filter: Filter | None = None,
    *,
    weights: Literal["float8"] | None = None,
) -> M:
    """Make a model's linear layers and stacked experts run their products in float8, in place.

    The layers stay the same objects, with the same parameters and hooks. One that is already
    converted takes the new recipe. Routers and PEFT's adapters stay in high precision. A layer that
    cannot be converted, or a large weight that no layer covers, is named in a warning.

    Args:
        model: Any module.
        recipe: A `Recipe`, or "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8",
            "delayed" or "speculative".
        filter: A function `(module, name) -> bool` that chooses among the layers.
        weights: "float8" also stores their weights in float8, for `f8.optim.AdamW` to train. The
            output layer, and any layer that is tied to an embedding, are then left alone.

    Returns:
        The model.

    Raises:
        TypeError: `model` is not a module, or `filter` is not a function.
        ValueError: The recipe is unknown, or is one that the chosen experts, or float8 weights,
            cannot follow.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
        >>> model = f8.convert(model, "rowwise", filter=lambda module, name: name != "2")
        >>> model(torch.randn(32, 64)).sum().backward()
        >>> [isinstance(layer, f8.nn.Linear) for layer in model]
        [True, False, False]
    """
    recipe, found = as_recipe(recipe), [x for x in layers_of(model) if x.kind != "convolution"]
    check_weights(weights)
    block = weight_cast(recipe).block if weights else None
    spared = spared_by(model, None) if weights else set()
    # An embedding has no product to speed up.
    takes = (x for x in found if x.kind != "embedding" and not x.is_router)
    chosen = filtered((x for x in takes if x.module not in spared), filter)
    inner = {layer.module.out_proj for layer in found if layer.kind == "attention"}
    left: dict[str | None, list[Layer]] = {}
    for layer in chosen:
        has_no_history = recipe.is_delayed and (_runs_own_forward(layer) or layer.module in inner)
        why = obstacle(layer) or (NO_HISTORY if has_no_history else None)
        left.setdefault(why, []).append(layer)
    layers = left.pop(None, [])
    for _, module, kind, stacks, _ in layers:
        if kind == "experts":
            check_experts_recipe(recipe)
        elif kind == "linear":
            check_shards(module, recipe, stacks[0].transposed)
    groups, tied = storable(model, layers) if weights else ([], [])
    for places in groups:
        store(places, block)
    for layer in layers:
        _, module, kind, _, _ = layer
        if not isinstance(module, Converted):
            follow_class(module)
            usual = experts_class if kind == "experts" else float8_class
            derive = own_forward_class if _runs_own_forward(layer) else usual
            module.__class__ = derive(type(module))  # type: ignore[arg-type]
        is_stored = weights is not None and bool(float8_in(module))
        own = as_served(recipe, not isinstance(module, Float8Layer)) if is_stored else recipe
        module.recipe = own  # type: ignore[assignment]
    follow_layers(model)
    support_save_pretrained(model)
    if tied:
        cause = "a module that was not converted shares it"
        warnings.warn(
            f"the weight of {listed(tied)} stays in high precision ({cause})", stacklevel=2
        )
    for why, group in left.items():
        names = listed([layer.name for layer in group])
        warnings.warn(f"left in high precision: {names} ({why})", stacklevel=2)
    if not chosen:
        cause = "the model has none" if filter is None else "the filter chose none"
        warnings.warn(f"no linear layer was converted to float8: {cause}", stacklevel=2)
        return model
    float8 = [each for each in model.modules() if isinstance(each, Converted)]
    known = [layer.module for layer in found if layer.kind != "experts" or layer in chosen]
    warn_of_large_weights(model, [p for each in float8 for p in each.parameters(False)], known)
    return model


def check_weights(weights: object) -> None:
    if weights not in (None, "float8"):
        raise ValueError(f'weights is {weights!r}; accepted are None and "float8"')


def _runs_own_forward(layer: Layer) -> bool:
    kind = getattr(layer.module, "original_class", type(layer.module))
    return kind_of(kind) is None if layer.kind == "experts" else not only_multiplies(kind)


def obstacle(layer: Layer) -> str | None:
    """Why it cannot be converted, if it cannot."""
    module = layer.module
    if isinstance(module, Converted):
        return None
    if isinstance(module, QuantizedLayer):
        return "its weights are float8 already, and frozen; convert the unquantised model"
    if layer.kind != "experts" and has_patched_forward(module):
        return "its forward has been replaced; call f8.linear there"
    if is_read_by_parent(layer.name):
        return "its parent multiplies by its weight; call f8.linear there"
    if isinstance(module, torch.nn.LazyLinear):
        return "it is lazy; run the model once before converting"
    if parametrize.is_parametrized(module):
        return "it is parametrized; convert before parametrizing"
    return None


def large_enough(module: Module, name: str) -> bool:
    """A filter for `convert` that keeps the layers whose products should outweigh their casts.

    Args:
        module: A linear layer, or a stack of experts.
        name: Its name in the model.

    Returns:
        Whether the layer is expected to be faster in float8 on a GPU.

    Example:
        >>> layers = nn.Linear(64, 64), nn.Linear(4096, 14336, device="meta")
        >>> [f8.large_enough(layer, "proj") for layer in layers]
        [False, True]
    """
    stacks = [] if hasattr(module, "weight") else stacks_of(module, name)
    weight = getattr(module, stacks[0].weight if stacks else "weight")
    in_features, out_features = weight.shape[-2:]  # the bound is symmetric
    return in_features * out_features >= _BREAK_EVEN * (in_features + out_features) > 0
