"""The executor, which takes over thunder's own linears."""

from typing import Any

import thunder.torch as ltorch
import torch
from thunder.core import prims
from thunder.core.compile_data import get_compile_data
from thunder.dynamo import utils as dynamo_utils
from thunder.extend import OperatorExecutor

from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.integrations.thunder import symbols
from float8_scalar.recipe import Recipe, as_recipe, name_of

_STOCK_LINEAR = ltorch._torch_to_thunder_function_map[torch.nn.functional.linear]


class Float8Executor(OperatorExecutor):
    """The class by which thunderfx's options are recognised."""


def install() -> None:
    _keep_linears_in_thunderfx()
    _claim_inside_checkpoints()


def _keep_linears_in_thunderfx() -> None:
    """thunderfx tries each call without autocast, and leaves one that fails to Inductor. A linear
    with a bfloat16 input and a float32 weight would then run in high precision, unannounced."""
    stock = dynamo_utils.try_execute_thunder_symbol

    def try_symbol(symbol: Any, node: Any, options: dict[str, Any]) -> Any:
        ours = any(isinstance(each, Float8Executor) for each in options.get("executors") or ())
        if ours and node.target is torch.nn.functional.linear:
            operands = [each.meta.get("example_value") for each in node.all_input_nodes]
            if all(getattr(x, "dtype", None) in HIGH_PRECISION for x in operands):
                return True, None
        return stock(symbol, node, options)

    dynamo_utils.try_execute_thunder_symbol = try_symbol


def _claim_inside_checkpoints() -> None:
    """thunderfx does not interpret a checkpointed function, so no lookaside applies there."""
    stock = dynamo_utils._checkpoint_function_converter

    def convert(module: torch.fx.GraphModule) -> None:
        stock(module)
        for node in module.graph.nodes:
            if node.target is _STOCK_LINEAR:
                node.target = _checkpointed_linear
        dynamo_utils.recompile_graph(module)

    dynamo_utils._checkpoint_function_converter = convert


def _checkpointed_linear(*args: Any, **kwargs: Any) -> Any:
    for executor in get_compile_data().executors_list:
        if isinstance(executor, Float8Executor):
            return executor._lookasides[torch.nn.functional.linear](*args, **kwargs)
    return _STOCK_LINEAR(*args, **kwargs)


def make_executor(recipe: Recipe | str) -> Any:
    chosen = as_recipe(recipe)
    if chosen.is_delayed or any(c and isinstance(c.scale, torch.Tensor) for c in chosen.casts):
        raise ValueError(
            "this recipe keeps a history or a scale tensor, which an executor has nowhere to "
            "store; call f8.convert(model, recipe) first, and pass no recipe here"
        )

    def on_call(input: Any, weight: Any, bias: Any = None) -> Any:
        if symbols.obstacle(input, weight, bias):
            return _STOCK_LINEAR(input, weight, bias)
        return symbols.linear(input, weight, bias, chosen)

    def arguments(x: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
        return x, weight, bias, *symbols.static_arguments(chosen, x), None, None, name_of(chosen)

    # Thunder compares executors by name.
    executor = Float8Executor(f"float8_scalar_{name_of(chosen)}_{hash(chosen) & 0xFFFFFFFF:x}")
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
