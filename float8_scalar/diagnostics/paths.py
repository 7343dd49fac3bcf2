"""Which kernel each layer's products take, and why."""

from collections.abc import Iterator
from typing import Any

import torch

from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.diagnostics.table import table
from float8_scalar.nn.layers import linear_layers
from float8_scalar.nn.modules import Float8Layer
from float8_scalar.nn.recipes import Cast, name_of


def describe(
    model: torch.nn.Module,
    tokens: int = 4096,
    dtype: torch.dtype | None = None,
    capability: tuple[int, int] | None = None,
) -> str:
    """A table of the model's linear layers: the kernel of each product, or why it has none.

    `dtype` is that of the activations, by default the weight's. `capability`, such as (9, 0),
    asks about an NVIDIA card that need not be present.
    """
    rows: list[tuple[str, ...]] = []
    layers = list(linear_layers(model))
    for name, layer, obstacle in layers:
        if isinstance(layer, Float8Layer):
            paths = _paths(layer, tokens, dtype or layer.weight.dtype, capability)
            rows += [(name, name_of(layer.recipe), *path) for path in paths]
        else:
            rows.append((name, "none", "all", "high precision", obstacle or "not converted"))
    converted = sum(isinstance(layer, Float8Layer) for _, layer, _ in layers)
    listing = table(("layer", "recipe", "product", "kernel", "why"), rows)
    return f"{listing}\n{converted} of {len(layers)} layers train in float8"


def _paths(
    layer: Float8Layer, tokens: int, dtype: torch.dtype, capability: Any
) -> Iterator[tuple[str, ...]]:
    n, k = layer.weight.shape[::-1] if layer.transposed else layer.weight.shape
    sizes = {"output": (tokens, k), "grad_input": (tokens, n), "grad_weight": (n, tokens)}
    for product, (rows, depth) in sizes.items():
        first, second = map(_encoding, getattr(layer.recipe, product) or (None, None))
        if first is None and second is None:
            yield product, "high precision", "the recipe says so"
        else:
            device = layer.weight.device
            yield product, *kernels.plan(first, second, rows, depth, dtype, device, capability)


def _encoding(cast: Cast | None) -> kernels.Encoding | None:
    if cast is None:
        return None
    rule = cast.scaling if cast.scaling in kernels.SCALE_RULES else "amax"
    return kernels.Encoding(cast.dtype, grid_of(cast.block, 2), rule)
