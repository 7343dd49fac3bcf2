"""The functions that a torchao training script calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from float8_scalar.integrations.torchao.config import (
    Float8LinearConfig,
    Float8LinearRecipeName,
    choice,
    recipe_of,
)
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.walk.converting import convert, large_enough
from float8_scalar.nn.walk.layers import Filter


def convert_to_float8_training(
    module: Module, *, module_filter_fn: Filter | None = None, config: Any = None
) -> Module:
    """`convert`, with torchao's arguments, on the layers that torchao would swap.

    Args:
        module: The model, which is changed in place.
        module_filter_fn: A function `(module, name) -> bool` that chooses among its linear layers.
        config: A `Float8LinearConfig`, torchao's or this module's. By default, tensorwise.

    Returns:
        The model.

    Raises:
        TypeError: `config` or the filter has the wrong type.
        ValueError: A setting has no counterpart here. The message names it.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> config = torchao.Float8LinearConfig.from_recipe_name("rowwise")
        >>> model = torchao.convert_to_float8_training(nn.Linear(8, 8), config=config)
        >>> model(torch.randn(4, 8)).sum().backward()
    """
    config = Float8LinearConfig() if config is None else config
    recipe = recipe_of(config)
    if module_filter_fn is not None and not callable(module_filter_fn):
        raise TypeError(
            f"module_filter_fn is {module_filter_fn!r}; accepted is a function of (module, name)"
        )
    if config.enable_fsdp_float8_all_gather and recipe.output is None:
        raise ValueError(
            "enable_fsdp_float8_all_gather=True needs a float8 weight, but cast_config_weight is "
            "disabled; change one of the two"
        )
    chosen = set()

    def choose(layer: Module, name: str) -> bool:
        is_linear = isinstance(layer, torch.nn.Linear)
        if is_linear and (module_filter_fn is None or module_filter_fn(layer, name)):
            chosen.add(layer)
        return layer in chosen

    convert(module, recipe, choose)
    if config.enable_fsdp_float8_all_gather and any(isinstance(m, Float8Layer) for m in chosen):
        from float8_scalar.integrations.distributed import enable_float8_all_gather

        enable_float8_all_gather(module, lambda layer, _: layer in chosen)
    return module


def precompute_float8_dynamic_scale_for_fsdp(module: Module) -> None:
    """Do nothing, so that a torchao script runs: the all-gather batches its scales by itself.

    Args:
        module: The sharded model.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> torchao.precompute_float8_dynamic_scale_for_fsdp(f8.nn.Linear(8, 8))
    """


def _auto_filter_for_recipe(
    recipe: Float8LinearRecipeName | str, filter_fqns: Sequence[str]
) -> Filter:
    """A `module_filter_fn` that keeps the layers for which `large_enough` holds.

    Args:
        recipe: The name of one of torchao's recipes. The sizes are the same for each.
        filter_fqns: Layers whose name contains one of these are left out.

    Returns:
        A function `(module, name) -> bool`.

    Raises:
        ValueError: The recipe is unknown.

    Example:
        >>> from float8_scalar.integrations import torchao
        >>> accept = torchao._auto_filter_for_recipe("rowwise", ["lm_head"])
        >>> layer = nn.Linear(4096, 14336, device="meta")
        >>> accept(layer, "up_proj"), accept(layer, "lm_head")
        (True, False)
    """
    choice(recipe, Float8LinearRecipeName, "recipe")

    def accept(layer: Module, name: str) -> bool:
        wanted = isinstance(layer, torch.nn.Linear) and not any(f in name for f in filter_fqns)
        return wanted and large_enough(layer, name)

    return accept
