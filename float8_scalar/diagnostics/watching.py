"""Hooks that repeat each layer's casts on the side, and measure them."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import cast_on, with_scale
from float8_scalar.diagnostics.report import Report
from float8_scalar.diagnostics.statistics import measure
from float8_scalar.kernels.scaled import as_rows
from float8_scalar.nn.classes import Float8Module
from float8_scalar.nn.quantized import WEIGHT_ONLY
from float8_scalar.nn.walk.layers import Layer, layers_of
from float8_scalar.products import casting
from float8_scalar.products.formula import with_row_scales_moved
from float8_scalar.products.plans import Call, plan_of
from float8_scalar.recipe import Recipe, as_recipe
from float8_scalar.tensor import Float8Tensor, maybe_dequantize, scaled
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
        recipe: How a layer that is not float8 would be cast.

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
    found = (layer for layer in layers_of(model) if layer.kind in ("linear", "experts"))
    layers = {layer.name or type(layer.module).__name__: layer for layer in found}
    report = Report(layers)
    with ExitStack() as stack:
        for name, layer in layers.items():
            hook = partial(after_forward, report, name, layer, default)
            # First in line: FSDP's hook frees the weight.
            stack.enter_context(
                layer.module.register_forward_hook(hook, with_kwargs=True, prepend=True)
            )
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _open.append(report)
        stack.callback(_open.remove, report)
        yield report


def after_forward(
    report: Report,
    name: str,
    layer: Layer,
    default: Recipe,
    module: torch.nn.Module,
    args: tuple[Tensor, ...],
    kwargs: dict[str, Tensor],
    output: object,
) -> None:
    if not isinstance(output, Tensor):
        return
    recipe = getattr(module, "recipe", WEIGHT_ONLY) if isinstance(module, Float8Module) else default
    history = getattr(module, "amax_history", None)
    past = None if history is None else local(history).amax(1)
    call = Call(plan_of(recipe, output.device), output.dtype, past)
    record = partial(_record, report, name, call)
    weights = [local(getattr(module, key)).detach() for key, _, _ in layer.weights]
    weights = [
        w.mT if each.transposed else w for w, each in zip(weights, layer.weights, strict=True)
    ]
    if compat.backward_pass_id() == -1:  # otherwise checkpointing is repeating the forward
        record("input", _local((*args, *kwargs.values())[0]).to(output.dtype))
        for weight in weights:
            for matrix in weight if weight.ndim == 3 else [weight]:  # experts share no scale
                record("weight", matrix)
        report._note(name, "output", _local(output))
    is_frozen = recipe.serves and layer.kind == "linear" and isinstance(weights[0], Float8Tensor)
    frozen = scaled(weights[0]) if is_frozen else None

    def on_gradient(grad: Tensor | None) -> None:
        if grad is not None:
            rows = as_rows(_local(grad))
            record("gradient", with_row_scales_moved(rows, frozen)[0] if frozen else rows)

    if output.requires_grad:
        # An in-place op on a view would drop a hook on it, so hook the tensor that it views.
        base = compat.view_base(output)
        (output if base is None else base).register_hook(on_gradient)


def _local(x: Tensor) -> Tensor:
    return maybe_dequantize(local(x).detach())


def _record(report: Report, name: str, call: Call, role: str, x: Tensor) -> None:
    """A weight that is float8 already is measured under its own scales."""
    matrix = {"input": call.plan.input, "weight": call.plan.weight, "gradient": call.plan.grad}[
        role
    ]
    cast, values = matrix.along_rows or matrix.along_columns, as_rows(_local(x))
    report._note(name, role, values)
    if isinstance(x, Float8Tensor) and not any(x.block_offset):
        cast = cast_on(x.qdata.dtype, scaled(x).grid, x.scale)
    elif cast is not None:
        cast = casting.settled(call, matrix, cast, values)
    if cast is not None:
        if cast.scaling == "delayed":
            amax = kernels.amax(values, None)
            cast = with_scale(cast, casting.scale_for(call, matrix, cast, amax))
        report._add(name, role, *measure(values, cast))
