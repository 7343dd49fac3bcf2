"""Which kernel each layer's products take and what is fused, and why."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE, scale_shape
from float8_scalar.cast import cast_on, for_transpose
from float8_scalar.diagnostics.table import table
from float8_scalar.kernels import Operand, Scaled
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.selection import Choice
from float8_scalar.kernels.works.grouped import SYNCING, explain_grouped
from float8_scalar.kernels.works.paired import PAIRED_PRODUCT
from float8_scalar.kernels.works.product import explain_product
from float8_scalar.nn.fuse import fusing
from float8_scalar.nn.quantized import QuantizedExperts, QuantizedLinear
from float8_scalar.nn.trained_weights import Converted
from float8_scalar.nn.walk.converting import obstacle
from float8_scalar.nn.walk.layers import Layer, layers_of
from float8_scalar.products.plans import plan_for
from float8_scalar.recipe import Recipe, name_of
from float8_scalar.tensor import Float8Tensor, scaled
from float8_scalar.tensor.dtensors import local

_NOT_MARKED = "f8.fuse was not called for it"


class _Question(NamedTuple):
    tokens: int
    dtype: torch.dtype
    device: torch.device
    gpu: gpus.Gpu | None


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
    layers = [layer for layer in layers_of(model) if layer.kind not in ("embedding", "convolution")]
    converted = frozen = 0

    def question(weight: Tensor) -> _Question:
        where = weight.device, gpus.gpu_at(weight.device)
        if capability is not None:
            where = torch.device("cuda"), gpus.nvidia(10 * capability[0] + capability[1])
        return _Question(tokens, dtype or weight.dtype, *where)

    for layer in layers:
        name, module = layer[:2]
        weights = _weights(layer)
        if isinstance(module, Converted):
            converted += 1
            weight = next(iter(weights.values()))
            explain = _grouped_products if layer.kind == "experts" else _products
            products = explain(module.recipe, weight, question(weight))
            rows += [(name, name_of(module.recipe), *product) for product in products]
        elif served := {k: w for k, w in weights.items() if isinstance(local(w), Float8Tensor)}:
            frozen += 1
            how = "with activations" if getattr(module, "activations", False) else "weight-only"
            for product, weight in served.items():
                choice = _frozen_product(module, scaled(local(weight)), question(weight))
                rows.append((name, how, product, *choice))
        else:
            why = obstacle(layer) or ("it is a router" if layer.is_router else "not converted")
            rows.append((name, "none", "all", "high precision", why))
    listing = table(("layer", "recipe", "product", "kernel", "why"), rows)
    text = f"{listing}\n{converted} of {len(layers)} layers train in float8"
    if frozen:
        text += f", and {frozen} have frozen float8 weights"
    fusions = [
        (each.name, each.kind, *(("yes", "") if each.is_marked else ("no", _NOT_MARKED)))
        for each in fusing.candidates(model)
    ]
    return f"{text}\n\n{table(('module', 'as', 'fused', 'why'), fusions)}" if fusions else text


def _check_question(tokens: int, capability: object) -> None:
    if tokens < 0:
        raise ValueError(f"tokens is {tokens}; accepted is the number of rows in a layer's input")
    match capability:
        case None | (int(), int()):
            return
    raise ValueError(f"capability is {capability!r}; accepted is a pair such as (9, 0), or None")


def _weights(layer: Layer) -> dict[str, Tensor]:
    """Each with out_features before in_features, by the name of its product."""
    found = {}
    for key, _, transposed in layer.weights:
        weight = getattr(layer.module, key)
        if not hasattr(weight, "materialize"):  # of a lazy layer
            product = "output" if layer.kind == "linear" else key
            found[product] = weight.detach().mT if transposed else weight
    return found


def _frozen_product(layer: torch.nn.Module, weight: Scaled, question: _Question) -> Choice:
    """Experts share the tokens. On a CPU, and in transformers' "eager", each has a product."""
    tokens = question.tokens
    inputs = (
        layer.recipe.casts[0] if isinstance(layer, QuantizedLinear | QuantizedExperts) else None
    )
    inputs = inputs and cast_on(inputs.dtype, inputs.grid)
    if weight.qdata.ndim == 3:
        how = getattr(getattr(layer, "config", None), "_experts_implementation", None)
        if question.gpu is not None and how not in (None, "eager"):
            choice = explain_grouped(inputs, weight, *question)
            return choice._replace(name="dequantize") if choice.name in SYNCING else choice
        qdata, scale, grid = weight
        tokens = -(-tokens // len(qdata))
        weight = Scaled(qdata[0], scale[0] if grid else scale, grid and grid[1:])
    n, k = weight.qdata.shape
    choice = explain_product(inputs, weight.t(), (tokens, k, n), *question[1:])
    fusion = getattr(layer, "_fusion", None)
    if fusion and fusion.gates and getattr(layer, "input_scale", None) is None:
        pair = explain_product(inputs, weight.t(), (tokens, k, n), *question[1:], PAIRED_PRODUCT)
        if pair.name != "in_turn":
            return choice._replace(reason=f"{choice.reason}; compiled, {pair.name}")
    return choice


def _grouped_products(
    recipe: Recipe, stack: Tensor, question: _Question
) -> Iterator[tuple[str, ...]]:
    """The forward one, with the tokens shared among the experts."""
    plan, shape = plan_for(recipe, question.gpu), (1, *stack.shape)[-3:]
    weights: Operand = torch.empty(shape, dtype=question.dtype, device="meta")
    if (cast := plan.weight.along_rows) is not None:
        rows, columns = cast.grid or (WHOLE, WHOLE)
        grid = EACH, EACH if rows == WHOLE else rows, columns
        scale = torch.empty(scale_shape(shape, grid), dtype=torch.float32, device="meta")
        weights = Scaled(torch.empty(shape, dtype=cast.dtype, device="meta"), scale, grid)
    yield "all", *explain_grouped(plan.input.along_rows, weights, *question)


def _products(recipe: Recipe, matrix: Tensor, question: _Question) -> Iterator[tuple[str, ...]]:
    (n, k), tokens = matrix.shape, question.tokens
    x, weight, grad = plan_for(recipe, question.gpu)[:3]
    products = {
        "output": (x.along_rows, for_transpose(weight.along_rows), (tokens, k, n)),
        "grad_input": (grad.along_rows, weight.along_columns, (tokens, n, k)),
        "grad_weight": (for_transpose(grad.along_columns), x.along_columns, (n, tokens, k)),
    }
    for product, (first, second, sizes) in products.items():
        if first is None and second is None:
            yield product, "high precision", "the recipe says so"
        else:
            yield product, *explain_product(first, second, sizes, *question[1:])
