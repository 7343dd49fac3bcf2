"""Turning a model's linear layers into float8 ones, and back."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from float8_scalar import kernels
from float8_scalar.nn.modules import Float8Layer, check_shards, float8_class
from float8_scalar.nn.recipes import Recipe, as_recipe
from float8_scalar.tensor import Float8Tensor

M = TypeVar("M", bound=Module)
Filter = Callable[[Module, str], bool]


def convert(model: M, recipe: Recipe | str = "tensorwise", filter: Filter | None = None) -> M:
    """Make each linear layer for which `filter(module, name)` holds run its products in float8.

    The layers stay the same objects, with the same parameters and hooks. One that is already
    converted takes the new recipe. One that cannot be converted is named in a warning.
    """
    recipe = as_recipe(recipe)
    chosen = _chosen(model, filter)
    layers = [layer for _, layer, obstacle in chosen if obstacle is None]
    for layer in layers:
        check_shards(layer, recipe, is_conv1d(layer))
    for layer in layers:
        if not isinstance(layer, Float8Layer):
            layer.__class__ = float8_class(layer.__class__)
        layer.recipe = recipe
    _warn_of_obstacles(chosen)
    return model


def _warn_of_obstacles(chosen: list[tuple[str, Any, str | None]]) -> None:
    left: dict[str, list[str]] = {}
    for name, _, obstacle in chosen:
        if obstacle is not None:
            left.setdefault(obstacle, []).append(name or "the model")
    for obstacle, names in left.items():
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        warnings.warn(f"left in high precision: {listed} ({obstacle})", stacklevel=3)


def revert(model: M, filter: Filter | None = None) -> M:
    """Undo `convert`."""
    for _, layer, _ in _chosen(model, filter):
        if isinstance(layer, Float8Layer) and type(layer) is not float8_class(layer.plain_class):
            raise TypeError(
                f"a {type(layer).__name__} cannot be reverted, as its class was derived from a "
                "float8 layer's; revert before sharding or parametrizing, or filter it out"
            )
    for _, layer, _ in _chosen(model, filter):
        if isinstance(layer, Float8Layer):
            del layer._buffers["amax_history"]
            for name in ("_recipe", "_probe", "_amax_groups", "_rank_order"):
                vars(layer).pop(name, None)
            layer.__class__ = layer.plain_class
    return model


def large_enough(module: Module, name: str) -> bool:
    """A filter for `convert`: whether the layer is large enough to be faster in float8 on a GPU."""
    weight: Any = module.weight
    out_features, in_features = weight.shape[::-1] if is_conv1d(module) else weight.shape
    return kernels.worth_float8(in_features, out_features)


def is_conv1d(module: Module) -> bool:
    return _conv1d_class(module) is not None


def _conv1d_class(module: Module) -> Any:
    """Hugging Face's Conv1D, which is a linear layer with a transposed weight."""
    found = (c for c in type(module).__mro__ if c.__module__.startswith("transformers."))
    return next((c for c in found if c.__name__ == "Conv1D"), None)


def linear_layers(model: Module) -> Iterator[tuple[str, Any, str | None]]:
    """Each module that holds a linear product, with the reason it cannot be converted, if any."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted is a torch.nn.Module")
    inside_attention = set()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            inside_attention.add(module.out_proj)
            yield name, module, "nn.MultiheadAttention does not call its projections as layers"
        elif module in inside_attention:
            continue
        elif isinstance(module, torch.nn.Linear) or is_conv1d(module):
            yield name, module, _obstacle(module)


def _obstacle(module: Module) -> str | None:
    if isinstance(module, Float8Layer):
        return None
    stock = (_conv1d_class(module) or torch.nn.Linear).forward
    if type(module).forward is not stock or "forward" in vars(module):
        if isinstance(module._parameters.get("weight"), Float8Tensor):
            return "its weight is float8 already, and frozen; convert the unquantised model"
        return "it has its own forward; call f8.linear there"
    if isinstance(module, torch.nn.LazyLinear):
        return "it is lazy; run the model once before converting"
    if parametrize.is_parametrized(module):
        return "it is parametrized; convert before parametrizing"
    return None


def _chosen(model: Module, filter: Filter | None) -> list[tuple[str, Any, str | None]]:
    """Worked out in full first, so that a filter which raises leaves the model as it was."""
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; accepted is a function (module, name) -> bool")
    chosen = []
    for name, module, obstacle in linear_layers(model):
        # A filter expects a linear layer, so the output projection speaks for its attention.
        attention = isinstance(module, torch.nn.MultiheadAttention)
        asked = (module.out_proj, f"{name}.out_proj".lstrip(".")) if attention else (module, name)
        if filter is None or filter(*asked):
            chosen.append((name, module, obstacle))
    return chosen
