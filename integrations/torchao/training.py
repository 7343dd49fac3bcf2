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
from float8_scalar.nn.conversion import convert, large_enough
from float8_scalar.nn.layers import Filter
from float8_scalar.nn.modules import Float8Layer


def convert_to_float8_training(
    module: Module, *, module_filter_fn: Filter | None = None, config: Any = None
) -> Module:
    """`f8.convert` on the layers that torchao would swap: each `nn.Linear` that passes the filter.

    `config` is a `Float8LinearConfig`, torchao's or this module's.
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
    """There is nothing to do: the float8 all-gather batches the weights' scales by itself."""


def _auto_filter_for_recipe(
    recipe: Float8LinearRecipeName | str, filter_fqns: Sequence[str]
) -> Filter:
    """`f8.large_enough`, less the layers whose name contains one of `filter_fqns`."""
    choice(recipe, Float8LinearRecipeName, "recipe")

    def accept(layer: Module, name: str) -> bool:
        wanted = isinstance(layer, torch.nn.Linear) and not any(f in name for f in filter_fqns)
        return wanted and large_enough(layer, name)

    return accept
