"""Turning a model's linear layers into float8 ones, and back."""

import warnings
from typing import Any, TypeVar

from torch.nn import Module

from float8_scalar.nn.fusion import MARKS, unfuse_reverted
from float8_scalar.nn.layers import Filter, Found, filtered, is_conv1d, linear_layers, listed
from float8_scalar.nn.modules import Float8Layer, check_shards, float8_class
from float8_scalar.nn.recipes import Recipe, as_recipe

M = TypeVar("M", bound=Module)

# Per token, float8 saves time in proportion to in * out, and casts cost in proportion to in + out.
# An H100's rates put the break-even ratio near 600; the rest allows for weights and launches.
_BREAK_EVEN = 1024


def convert(model: M, recipe: Recipe | str = "tensorwise", filter: Filter | None = None) -> M:
    """Make each linear layer for which `filter(module, name)` holds run its products in float8.

    The layers stay the same objects, with the same parameters and hooks. One that is already
    converted takes the new recipe. One that cannot be converted is named in a warning.
    """
    recipe = as_recipe(recipe)
    chosen = filtered(linear_layers(model), filter)
    layers = [layer for _, layer, obstacle in chosen if obstacle is None]
    for layer in layers:
        check_shards(layer, recipe, is_conv1d(layer))
    for layer in layers:
        if not isinstance(layer, Float8Layer):
            layer.__class__ = float8_class(layer.__class__)
        layer.recipe = recipe
    _warn_of_obstacles(chosen)
    if not chosen:
        cause = "the model has none" if filter is None else "the filter chose none"
        warnings.warn(f"no linear layer was converted to float8: {cause}", stacklevel=2)
    return model


def _warn_of_obstacles(chosen: list[Found]) -> None:
    left: dict[str, list[str]] = {}
    for name, _, obstacle in chosen:
        if obstacle is not None:
            left.setdefault(obstacle, []).append(name)
    for obstacle, names in left.items():
        warnings.warn(f"left in high precision: {listed(names)} ({obstacle})", stacklevel=3)


def unconvert(model: M, filter: Filter | None = None) -> M:
    chosen = filtered(linear_layers(model), filter)
    for _, layer, _ in chosen:
        if isinstance(layer, Float8Layer) and type(layer) is not float8_class(layer.plain_class):
            raise TypeError(
                f"a {type(layer).__name__} cannot be reverted, as its class was derived from a "
                "float8 layer's; revert before sharding or parametrizing, or filter it out"
            )
    for _, layer, _ in chosen:
        if isinstance(layer, Float8Layer):
            del layer._buffers["amax_history"]
            for name in ("_recipe", "_probe", "_guesses", "_amax_groups", "_rank_order", *MARKS):
                vars(layer).pop(name, None)
            layer.__class__ = layer.plain_class
    unfuse_reverted(model)
    return model


def large_enough(module: Module, name: str) -> bool:
    """A filter for `convert`: whether the layer is large enough to be faster in float8 on a GPU."""
    weight: Any = module.weight
    out_features, in_features = weight.shape[::-1] if is_conv1d(module) else weight.shape
    return in_features * out_features >= _BREAK_EVEN * (in_features + out_features) > 0
