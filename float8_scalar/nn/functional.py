"""The product as a function, for forwards that have no layer to convert."""

import dataclasses

import torch
from torch import Tensor

from float8_scalar.products.product import Projection, product
from float8_scalar.recipe import Recipe, as_recipe


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, recipe: Recipe | str = "tensorwise"
) -> Tensor:
    """`torch.nn.functional.linear`, with the products of forward and backward in float8.

    An operand that is a `Float8Tensor` already enters the forward product as it is.

    Args:
        x: (..., in_features).
        weight: (out_features, in_features).
        bias: (out_features,), or None.
        recipe: A `Recipe`, or a name that `Recipe.named` lists.

    Returns:
        (..., out_features), in the dtype that `torch.nn.functional.linear` would give.

    Raises:
        ValueError: The recipe is unknown, or is delayed, which needs a layer to hold its history.

    Example:
        >>> f8.linear(torch.ones(2, 8), torch.ones(1, 8), recipe="rowwise")
        tensor([[8.],
                [8.]])
    """
    return product(x, Projection(weight, bias), stateless(recipe))


def stateless(recipe: Recipe | str) -> Recipe:
    recipe = as_recipe(recipe)
    if recipe.is_delayed:
        raise ValueError(
            "delayed scaling keeps a history, which f8.linear has nowhere to store; use "
            "f8.nn.Linear or f8.convert"
        )
    return recipe


def grouped_mm(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    recipe: Recipe | str = "rowwise",
    *,
    fast_accum: bool = True,
) -> Tensor:
    """Rows `offsets[e - 1]:offsets[e]` of `x` times `weights[e].t()`, for each expert `e`.

    Args:
        x: (tokens, in_features), sorted by expert.
        weights: (experts, out_features, in_features).
        offsets: The running total of the experts' tokens. An expert may have none.
        recipe: A `Recipe`, or its name. Each expert rounds as a linear layer with that recipe.
        fast_accum: False overrides the recipe's.

    Returns:
        (tokens, out_features). Rows after the last offset are zeros.

    Raises:
        ValueError: The shapes do not fit, the offsets do not rise, or the recipe is delayed or has
            blocks of several tokens.

    Example:
        >>> x, weights = torch.randn(6, 16), torch.randn(3, 4, 16)
        >>> f8.nn.grouped_mm(x, weights, torch.tensor([2, 2, 6])).shape  # expert 1 has no token
        torch.Size([6, 4])
    """
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        given = getattr(offsets, "dtype", type(offsets).__name__)
        raise TypeError(f"offsets is {given}; accepted is a tensor of torch.int32 or torch.int64")
    recipe = as_recipe(recipe)
    recipe = recipe if fast_accum else dataclasses.replace(recipe, fast_accum=False)
    return product(x, Projection(weights), recipe, offsets)
