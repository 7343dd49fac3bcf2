"""Turning a model's linear layers into float8 ones, and back."""

import warnings
from typing import Any, TypeVar

from torch.nn import Module

from float8_scalar.nn.adapters import adapters
from float8_scalar.nn.coverage import warn_of_large_weights
from float8_scalar.nn.dispatched import follow_class
from float8_scalar.nn.experts import Float8Experts, experts_class, experts_obstacle
from float8_scalar.nn.fusion import MARKS, unfuse_reverted
from float8_scalar.nn.layers import (
    Filter,
    Found,
    filtered,
    is_conv1d,
    linear_layers,
    listed,
    weighted_layers,
)
from float8_scalar.nn.modules import Float8Layer, float8_class
from float8_scalar.nn.recipes import Recipe, as_recipe
from float8_scalar.nn.sharded import check_shards
from float8_scalar.nn.stacks import accepts, routers, stacked_experts, stacks_of

M = TypeVar("M", bound=Module)

# Per token, float8 saves time in proportion to in * out, and casts cost in proportion to in + out.
# An H100's rates put the break-even ratio near 600; the rest allows for weights and launches.
_BREAK_EVEN = 1024


def convert(model: M, recipe: Recipe | str = "tensorwise", filter: Filter | None = None) -> M:
    """Make a model's linear layers and stacked experts run their products in float8, in place.

    The layers stay the same objects, with the same parameters and hooks. One that is already
    converted takes the new recipe. Routers and PEFT's adapters stay in high precision. A layer that
    cannot be converted, or a large weight that no layer covers, is named in a warning.

    Args:
        model: Any module.
        recipe: A `Recipe`, or "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8",
            "delayed" or "speculative". Experts take "blockwise" for a recipe with blocks, and
            otherwise "rowwise".
        filter: A function `(module, name) -> bool` that chooses among the layers.

    Returns:
        The model.

    Raises:
        TypeError: `model` is not a module, or `filter` is not a function.
        ValueError: The recipe is unknown.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
        >>> model = f8.convert(model, "rowwise", filter=lambda module, name: name != "2")
        >>> model(torch.randn(32, 64)).sum().backward()
        >>> [isinstance(layer, f8.nn.Linear) for layer in model]
        [True, False, False]
    """
    recipe = as_recipe(recipe)
    found, exempt = list(linear_layers(model)), routers(model)
    chosen = filtered((each for each in found if each[1] not in exempt), filter)
    layers = [layer for _, layer, obstacle in chosen if obstacle is None]
    stacked = [each for each in experts_of(model) if accepts(filter, each[1], each[0])]
    experts = [module for _, module, obstacle in stacked if obstacle is None]
    for layer in layers:
        check_shards(layer, recipe, is_conv1d(layer))
    for layer in (*layers, *experts):
        if not isinstance(layer, (Float8Layer, Float8Experts)):
            follow_class(layer)
            layer.__class__ = (experts_class if layer in experts else float8_class)(layer.__class__)
        layer.recipe = recipe
    _warn_of_obstacles([*chosen, *stacked])
    if not chosen and not stacked:
        cause = "the model has none" if filter is None else "the filter chose none"
        warnings.warn(f"no linear layer was converted to float8: {cause}", stacklevel=2)
        return model
    float8 = [each for each in model.modules() if isinstance(each, (Float8Layer, Float8Experts))]
    # An embedding has no product to speed up, and the user knows of the other layers.
    known = [each[1] for each in (*weighted_layers(model), *stacked)]
    excused = [part for module in (*known, *adapters(model)) for part in module.modules()]
    warn_of_large_weights(model, [p for each in float8 for p in each.parameters(False)], excused)
    return model


def experts_of(model: Module) -> list[Found]:
    """Each module of stacked experts, with the reason it cannot be converted, if any."""
    return [(name, module, experts_obstacle(module)) for name, module, _ in stacked_experts(model)]


def _warn_of_obstacles(chosen: list[Found]) -> None:
    left: dict[str, list[str]] = {}
    for name, _, obstacle in chosen:
        if obstacle is not None:
            left.setdefault(obstacle, []).append(name)
    for obstacle, names in left.items():
        warnings.warn(f"left in high precision: {listed(names)} ({obstacle})", stacklevel=3)


def unconvert(model: M, filter: Filter | None = None) -> M:
    chosen = filtered(linear_layers(model), filter)
    chosen += [each for each in experts_of(model) if accepts(filter, each[1], each[0])]
    for _, layer, _ in chosen:
        converted = isinstance(layer, (Float8Layer, Float8Experts))
        if converted and "original_class" not in vars(type(layer)):
            raise TypeError(
                f"a {type(layer).__name__} cannot be reverted, as its class was derived from a "
                "float8 layer's; revert before sharding or parametrizing, or filter it out"
            )
    for _, layer, _ in chosen:
        if isinstance(layer, Float8Layer):
            del layer._buffers["amax_history"]
            for name in ("_recipe", "_probe", "_guesses", "_amax_groups", "_rank_order", *MARKS):
                vars(layer).pop(name, None)
            layer.__class__ = layer.original_class
        elif isinstance(layer, Float8Experts):
            del layer._scaling
            layer.__class__ = layer.original_class
    unfuse_reverted(model)
    return model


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
    weight: Any = getattr(module, stacks[0].weight if stacks else "weight")
    in_features, out_features = weight.shape[-2:]  # the bound is symmetric
    return in_features * out_features >= _BREAK_EVEN * (in_features + out_features) > 0
