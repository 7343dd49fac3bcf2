"""The executor, which takes over thunder's own linears."""

from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.extend import OperatorExecutor

from float8_scalar.integrations.thunder import symbols
from float8_scalar.nn.recipes import Recipe, as_recipe, name_of


def make_executor(recipe: Recipe | str) -> Any:
    chosen = as_recipe(recipe)
    if chosen.is_delayed or any(c and isinstance(c.scale, torch.Tensor) for c in chosen.casts):
        raise ValueError(
            "this recipe keeps a history or a scale tensor, which an executor has nowhere to "
            "store; call f8.convert(model, recipe) first, and pass no recipe here"
        )

    def on_call(input: Any, weight: Any, bias: Any = None) -> Any:
        if symbols.obstacle(input, weight, bias):
            return ltorch.linear(input, weight, bias)
        return symbols.linear(input, weight, bias, chosen)

    def arguments(x: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
        return x, weight, bias, *symbols.static_arguments(chosen, x), None, None, name_of(chosen)

    # Thunder compares executors by name.
    executor = OperatorExecutor(f"float8_scalar_{name_of(chosen)}_{hash(chosen) & 0xFFFFFFFF:x}")
    # Calls are taken before thunder's autocast, which would round the weight twice.
    executor._lookasides[torch.nn.functional.linear] = on_call
    # Linears that thunder's own decompositions make arrive as either symbol.
    for symbol in (ltorch.linear, prims.linear):
        executor.register_implementation(
            symbol,
            checker=lambda *args, **kwargs: symbols.obstacle(*args, **kwargs) is None,
            execution_transform=lambda *a, **k: symbols.float8_linear(*arguments(*a, **k)),
            grad_transform=lambda *a, **k: symbols.linear_with_gradients(*arguments(*a, **k)),
        )
    return executor
