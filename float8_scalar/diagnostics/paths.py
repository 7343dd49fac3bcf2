"""Which kernel each layer's products take and what is fused, and why."""

from collections.abc import Iterator
from typing import Any

import torch

from float8_scalar.cast import for_transpose
from float8_scalar.diagnostics.table import table
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.grouped import explain_grouped
from float8_scalar.kernels.product import explain_product
from float8_scalar.nn import fusion
from float8_scalar.nn.conversion import experts_of
from float8_scalar.nn.experts import Float8Experts
from float8_scalar.nn.fused_modules import Fused, GatedMLP
from float8_scalar.nn.grouped import grid_for
from float8_scalar.nn.layers import linear_layers
from float8_scalar.nn.modules import Float8Layer
from float8_scalar.nn.plans import plan_for
from float8_scalar.nn.recipes import name_of
from float8_scalar.nn.stacks import routers


def describe(
    model: torch.nn.Module,
    tokens: int = 4096,
    dtype: torch.dtype | None = None,
    capability: tuple[int, int] | None = None,
) -> str:
    """Say which kernel each product of a model's layers takes, what is fused, and why.

    Args:
        model: Any module. Nothing is run.
        tokens: The number of rows in a layer's input.
        dtype: That of the activations, by default the weight's.
        capability: A device capability, such as (9, 0), to ask about an NVIDIA GPU that need not
            be present. By default the answer is for the device of each layer.

    Returns:
        The tables, as text to print.

    Raises:
        TypeError: `model` is not a module.

    Example:
        >>> model = f8.convert(nn.Sequential(nn.Linear(64, 64)))
        >>> print(f8.describe(model, capability=(9, 0)))  # doctest: +ELLIPSIS
        layer ...
        1 of 1 layers train in float8
    """
    rows: list[tuple[str, ...]] = []
    layers, exempt = [*linear_layers(model), *experts_of(model)], routers(model)
    for name, layer, obstacle in layers:
        if isinstance(layer, (Float8Layer, Float8Experts)):
            weight = layer.weight if isinstance(layer, Float8Layer) else next(layer.parameters())
            device, gpu = weight.device, gpus.gpu_at(weight.device)
            if capability is not None:
                device, gpu = torch.device("cuda"), gpus.nvidia(10 * capability[0] + capability[1])
            explain = _products if isinstance(layer, Float8Layer) else _grouped_products
            products = explain(layer, tokens, dtype or weight.dtype, device, gpu)
            rows += [(name, name_of(layer.recipe), *product) for product in products]
        else:
            why = obstacle or ("it is a router" if layer in exempt else "not converted")
            rows.append((name, "none", "all", "high precision", why))
    converted = sum(isinstance(layer, (Float8Layer, Float8Experts)) for _, layer, _ in layers)
    listing = table(("layer", "recipe", "product", "kernel", "why"), rows)
    text = f"{listing}\n{converted} of {len(layers)} layers train in float8"
    fusions = [_fusion_row(each) for each in fusion.candidates(model)]
    return f"{text}\n\n{table(('module', 'as', 'fused', 'why'), fusions)}" if fusions else text


def _grouped_products(layer: Any, tokens: int, dtype: torch.dtype, *where: Any) -> Iterator[Any]:
    """The forward one, with `tokens` shared among the experts."""
    stack = next(p for p in layer.parameters() if p.ndim > 1)
    sizes = tokens, getattr(layer, "num_experts", 1), stack.shape[-2], stack.shape[-1]
    grids = [grid_for(rank, layer._scaling == "blockwise") for rank in (2, 3)]
    yield "all", *explain_grouped((grids[0], grids[1]), sizes, dtype, *where)


def _products(layer: Any, tokens: int, dtype: torch.dtype, *where: Any) -> Iterator[Any]:
    device, gpu = where
    n, k = layer.weight.shape[::-1] if layer.transposed else layer.weight.shape
    plan = plan_for(layer.recipe, gpu)
    x, weight, grad = plan.input, plan.weight, plan.grad
    products = {
        "output": (x.along_rows, for_transpose(weight.along_rows), (tokens, k, n)),
        "grad_input": (grad.along_rows, weight.along_columns, (tokens, n, k)),
        "grad_weight": (for_transpose(grad.along_columns), x.along_columns, (n, tokens, k)),
    }
    for product, (first, second, sizes) in products.items():
        if first is None and second is None:
            yield product, "high precision", "the recipe says so"
        else:
            yield product, *explain_product(first, second, sizes, dtype, device, gpu)


def _fusion_row(candidate: fusion.Candidate) -> tuple[str, ...]:
    name, module, kind, found, obstacle = candidate
    if kind == fusion.SIBLINGS:
        is_fused = all(layer._place is not None for family in found for layer in family)
    elif is_fused := isinstance(module, (Fused, GatedMLP)):
        obstacle = module._obstacle()
    if is_fused and obstacle is None:
        return name, kind, "yes", ""
    return name, kind, "no", obstacle or "f8.fuse was not called for it"
