"""Hooks that repeat each layer's casts on the side, and measure them."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import with_scale
from float8_scalar.diagnostics.report import Report
from float8_scalar.diagnostics.statistics import measure
from float8_scalar.nn import casting
from float8_scalar.nn.experts import Float8Experts, scaling_for
from float8_scalar.nn.layers import is_conv1d, linear_layers
from float8_scalar.nn.modules import Float8Layer
from float8_scalar.nn.plans import plan_of
from float8_scalar.nn.recipes import Recipe, as_recipe
from float8_scalar.nn.stacks import Stack, stacked_experts, stacks_of
from float8_scalar.tensor import maybe_dequantize
from float8_scalar.tensor.dtensors import local

_open: list[Report] = []


def is_watching() -> bool:
    return bool(_open)


@contextmanager
def watch(model: torch.nn.Module, recipe: Recipe | str = "tensorwise") -> Iterator[Report]:
    """A context that measures what float8 does to each layer's input, weight and gradient.

    It covers the linear layers and stacked experts that run inside it. Compiled code runs eagerly
    meanwhile, since its graphs do not call new hooks.

    Args:
        model: Any module, converted or not.
        recipe: How a layer that is not converted would be cast.

    Yields:
        A report to print, or to read with `rows()`, `scalars()`, `first_non_finite` and
        `plot(path)`. Only reading it waits for the GPU.

    Raises:
        ValueError: The recipe is unknown.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 8))
        >>> with f8.watch(model) as report:
        ...     _ = model(torch.full((2, 8), torch.inf))
        >>> report.first_non_finite
        ('0', 'input')
    """
    default = as_recipe(recipe)
    layers = {
        name or type(layer).__name__: layer
        for name, layer, _ in linear_layers(model)
        if not isinstance(layer, torch.nn.MultiheadAttention)
    }
    layers |= {name or type(each).__name__: each for name, each, _ in stacked_experts(model)}
    report = Report(layers)
    with ExitStack() as stack:
        for name, layer in layers.items():
            hook = partial(after_forward, report, name, default)
            # First in line: FSDP's hook frees the weight.
            stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True, prepend=True))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _open.append(report)
        stack.callback(_open.remove, report)
        yield report


def after_forward(
    report: Report, name: str, default: Recipe, layer: Any, args: Any, kwargs: Any, output: Any
) -> None:
    if not isinstance(output, Tensor):
        return
    recipe = layer.recipe if isinstance(layer, (Float8Layer, Float8Experts)) else default
    stacks = stacks_of(layer, name)
    recipe = as_recipe(scaling_for(recipe)) if stacks else recipe
    record = partial(_record, report, name, recipe, getattr(layer, "amax_history", None))
    if compat.backward_pass_id() == -1:  # otherwise checkpointing is repeating the forward
        record("input", _local((*args, *kwargs.values())[0]).to(output.dtype))
        for key, _, transposed in stacks or [Stack("weight", None, is_conv1d(layer))]:
            weight = _local(getattr(layer, key))
            record("weight", weight.mT if transposed else weight)
        report._note(name, "output", _local(output))
    if output.requires_grad:
        # An in-place op on a view would drop a hook on it, so hook the tensor that it views.
        base = compat.view_base(output)
        (output if base is None else base).register_hook(partial(record, "gradient"))


def _local(x: Any) -> Tensor:
    return maybe_dequantize(local(x).detach())


def _record(
    report: Report, name: str, recipe: Recipe, history: Tensor | None, role: str, x: Any
) -> None:
    if x is None:
        return
    x = _local(x)
    x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    report._note(name, role, x)
    state = casting.LayerState(None if history is None else local(history).amax(1))
    plan = plan_of(recipe, x.device)
    matrix = {"input": plan.input, "weight": plan.weight, "gradient": plan.grad}[role]
    if cast := casting.resolved(plan, state, matrix, matrix.along_rows or matrix.along_columns, x):
        if cast.scaling == "delayed":
            amax = kernels.amax(x, None)
            cast = with_scale(cast, casting.scale_for(plan, state, matrix, cast, amax))
        report._add(name, role, *measure(x, cast))
