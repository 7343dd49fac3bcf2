"""Layers whose own forward runs, while its products with their weights go to `product`."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.nn.classes import Float8Module, derived
from float8_scalar.nn.trained_weights import Converted, share_residuals
from float8_scalar.products.interception import WeightProducts
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import Float8Tensor


class OwnProducts(WeightProducts):
    """Those of one layer's parameters. The layers that it holds have their own recipes."""

    def __init__(self, layer: Module, recipe: Recipe) -> None:
        super().__init__()
        self.layer, self.recipe, self.has_taken = layer, recipe, False

    def recipe_for(self, parameter: Tensor) -> Recipe | None:
        for name, own in self.layer._parameters.items():
            if own is parameter and (
                name == "weight" or not isinstance(self.layer, torch.nn.Linear)
            ):
                return self.recipe
        return None

    def note(self, function: str, parameter: Tensor | None, why: str | None) -> None:
        if why is None and not torch.compiler.is_compiling():
            self.has_taken = True

    def project_out(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """torch's attention reads the weight of `out_proj`, and never calls that layer."""
        out_proj = getattr(self.layer, "out_proj", None)
        if isinstance(out_proj, Float8Module) and out_proj.weight is weight:
            return out_proj(x)
        return super().project_out(x, weight, bias)


class Float8OwnForward(Converted):
    """torch's attention, a linear layer with its own forward, or experts of an unknown kind."""

    def _take_recipe(self, recipe: Recipe) -> None:
        if recipe.is_delayed:
            raise ValueError(f'{NO_HISTORY}; use "speculative"')
        super()._take_recipe(recipe)

    def forward(self, *args: object, **kwargs: object) -> object:
        if any(type(p) is Float8Tensor for p in self._parameters.values()):
            share_residuals()
        return run_with(self, self._recipe, super().forward, args, kwargs)


NO_HISTORY = "a layer with a forward of its own keeps no history for delayed scaling"


def run_with(
    layer: Module,
    recipe: Recipe,
    forward: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    mode = OwnProducts(layer, recipe)
    with mode:
        result = forward(*args, **kwargs)
    if not torch.compiler.is_compiling() and not mode.has_taken:
        warnings.warn(
            f"a {type(layer).__name__} multiplied in high precision, since its forward computes "
            "with the weight first; call f8.linear there",
            stacklevel=2,
        )
    return result


@cache
def own_forward_class(original: type) -> type[Float8OwnForward]:
    return derived("Float8", Float8OwnForward, original, own_forward_class)
