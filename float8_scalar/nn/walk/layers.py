"""The one walk over a model, which finds the layers that may become float8."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch.nn import Module

from float8_scalar.nn.adapters import adapters
from float8_scalar.nn.classes import CONVOLUTIONS, Float8Module, is_conv1d_class
from float8_scalar.nn.walk.stacks import Stack, accepts, projections_of, routers, stacks_of

Filter = Callable[[Module, str], bool]
Kind = Literal["linear", "experts", "embedding", "attention", "convolution"]


class Layer(NamedTuple):
    name: str
    module: Module
    kind: Kind
    weights: list[Stack]
    is_router: bool


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted is a torch.nn.Module")


def check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; accepted is a function (module, name) -> bool")


def is_conv1d(module: Module) -> bool:
    return is_conv1d_class(type(module))


def is_read_by_parent(name: str) -> bool:
    """Mamba's mixers multiply by the weight of this layer, and do not call it."""
    return name.rpartition(".")[2] == "dt_proj"


def layers_of(model: Module) -> list[Layer]:
    """In the model's order, without PEFT's adapters."""
    check_model(model)
    skipped = {module for module in adapters(model) if not isinstance(module, Float8Module)}
    layers, routing = [], routers(model)
    for name, module in model.named_modules():
        kind, stacks = _kind(module), stacks_of(module, name)
        if module not in skipped and (kind := "experts" if stacks else kind):
            weights = projections_of(module, name) or [Stack("weight", "bias", is_conv1d(module))]
            layers.append(Layer(name, module, kind, weights, module in routing))
    return layers


def _kind(module: Module) -> Kind | None:
    if isinstance(module, torch.nn.Linear) or is_conv1d(module):
        return "linear"
    if isinstance(module, torch.nn.MultiheadAttention):
        return "attention"
    if isinstance(module, CONVOLUTIONS):
        return "convolution"
    return "embedding" if isinstance(module, torch.nn.Embedding) else None


def filtered(layers: Iterable[Layer], filter: Filter | None) -> list[Layer]:
    """Worked out in full first, so that a filter which raises leaves the model as it was."""
    check_filter(filter)

    def is_chosen(name: str, module: Module, kind: str) -> bool:
        if filter is None or kind in ("experts", "convolution"):
            return accepts(filter, module, name)
        if isinstance(module, torch.nn.MultiheadAttention):  # a filter expects a linear layer
            return filter(module.out_proj, f"{name}.out_proj".lstrip("."))
        return filter(module, name)

    return [layer for layer in layers if is_chosen(*layer[:3])]


def listed(names: Sequence[str]) -> str:
    """The first few names of layers, for a message."""
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(name or "the model" for name in names[:4]) + more
