"""Which kernel each layer's products take and what is fused, and why."""

from collections.abc import Iterator
from typing import Any

import torch

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.cast import cast_on, for_transpose
from float8_scalar.diagnostics.table import table
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.selection import Choice
from float8_scalar.kernels.works.grouped import explain_frozen_experts, explain_grouped
from float8_scalar.kernels.works.paired import PAIRED_PRODUCT
from float8_scalar.kernels.works.product import explain_product
from float8_scalar.nn import fusion
from float8_scalar.nn.conversion import experts_of
from float8_scalar.nn.experts import Float8Experts
from float8_scalar.nn.frozen_inputs import dynamic_input_cast
from float8_scalar.nn.fused_modules import Fused, FusedMLP, GatedMLP
from float8_scalar.nn.grouped import grid_for
from float8_scalar.nn.layers import is_conv1d, linear_layers
from float8_scalar.nn.modules import Float8Layer
from float8_scalar.nn.plans import plan_for
from float8_scalar.nn.recipes import name_of
from float8_scalar.nn.stacks import routers, stacks_of
from float8_scalar.tensor import Float8Tensor, scaled
from float8_scalar.tensor.dtensors import local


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
        ValueError: `tokens` is negative, or `capability` is not a pair of integers.

    Example:
        >>> model = f8.convert(nn.Sequential(nn.Linear(64, 64)))
        >>> print(f8.describe(model, capability=(9, 0)))  # doctest: +ELLIPSIS
        layer ...
        1 of 1 layers train in float8
    """
    _check_question(tokens, capability)
    rows: list[tuple[str, ...]] = []
    layers, exempt = [*linear_layers(model), *experts_of(model)], routers(model)
    paired, frozen = _gates_and_ups(model), 0
    for name, layer, obstacle in layers:
        if isinstance(layer, (Float8Layer, Float8Experts)):
            weight = layer.weight if isinstance(layer, Float8Layer) else next(layer.parameters())
            explain = _products if isinstance(layer, Float8Layer) else _grouped_products
            products = explain(layer, tokens, dtype or weight.dtype, *_where(weight, capability))
            rows += [(name, name_of(layer.recipe), *product) for product in products]
        elif matrices := _float8_weights(layer, name):
            frozen += 1
            how = "with activations" if getattr(layer, "activations", False) else "weight-only"
            for product, weight in matrices.items():
                call = tokens, dtype or weight.dtype, *_where(weight, capability)
                choice = _frozen_product(layer, weight, layer in paired, *call)
                rows.append((name, how, product, *choice))
        else:
            why = obstacle or ("it is a router" if layer in exempt else "not converted")
            rows.append((name, "none", "all", "high precision", why))
    converted = sum(isinstance(layer, (Float8Layer, Float8Experts)) for _, layer, _ in layers)
    listing = table(("layer", "recipe", "product", "kernel", "why"), rows)
    text = f"{listing}\n{converted} of {len(layers)} layers train in float8"
    if frozen:
        text += f", and {frozen} have frozen float8 weights"
    fusions = [_fusion_row(each) for each in fusion.candidates(model)]
    return f"{text}\n\n{table(('module', 'as', 'fused', 'why'), fusions)}" if fusions else text


def _check_question(tokens: int, capability: object) -> None:
    if tokens < 0:
        raise ValueError(f"tokens is {tokens}; accepted is the number of rows in a layer's input")
    match capability:
        case None | (int(), int()):
            return
    raise ValueError(f"capability is {capability!r}; accepted is a pair such as (9, 0), or None")


def _where(weight: torch.Tensor, capability: tuple[int, int] | None) -> tuple[Any, Any]:
    if capability is None:
        return weight.device, gpus.gpu_at(weight.device)
    return torch.device("cuda"), gpus.nvidia(10 * capability[0] + capability[1])


def _gates_and_ups(model: torch.nn.Module) -> set[torch.nn.Module]:
    mlps = (m for m in model.modules() if isinstance(m, (FusedMLP, GatedMLP)) and not m._obstacle())
    return {layer for mlp in mlps if len(mlp._layers()) == 3 for layer in mlp._layers()[:2]}


def _float8_weights(layer: Any, name: str) -> dict[str, Any]:
    """Each with out_features before in_features, by the name of its product."""
    stacks = {each.weight: each.transposed for each in stacks_of(layer, name)}
    found = {}
    for key, transposed in (stacks or {"weight": is_conv1d(layer)}).items():
        if isinstance(weight := local(layer._parameters.get(key)), Float8Tensor):
            found[key if stacks else "output"] = weight.detach().mT if transposed else weight
    return found


def _frozen_product(
    layer: Any, weight: Any, is_paired: bool, tokens: int, dtype: torch.dtype, *where: Any
) -> Choice:
    """Experts share `tokens`. On a CPU, and in transformers' "eager", each has its own product."""
    matrix = scaled(weight.detach()[0] if weight.ndim == 3 else weight).t()
    inputs = None
    if getattr(layer, "activations", False):
        is_calibrated = getattr(layer, "input_scale", None) is not None
        inputs = dynamic_input_cast(matrix.qdata.dtype, None if is_calibrated else matrix.grid)
    if weight.ndim == 3:
        inputs = inputs and cast_on(inputs.dtype, inputs.grid or (EACH, WHOLE), inputs.scale)
        how = getattr(getattr(layer, "config", None), "_experts_implementation", None)
        if where[1] is not None and how not in (None, "eager"):
            return explain_frozen_experts(inputs, scaled(weight), tokens, dtype, *where)
        tokens = -(-tokens // len(weight))
    (k, n), (device, gpu) = matrix.qdata.shape, where
    call = inputs, matrix, (tokens, k, n), dtype, device, gpu
    if is_paired and (choice := explain_product(*call, PAIRED_PRODUCT)).name != "in_turn":
        return choice
    return explain_product(*call)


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
