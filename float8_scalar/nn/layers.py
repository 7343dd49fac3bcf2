"""Finding a model's linear layers, and choosing among them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from float8_scalar.nn.adapters import adapters
from float8_scalar.nn.dispatched import has_patched_forward
from float8_scalar.nn.modules import Float8Layer
from float8_scalar.tensor import Float8Tensor

Filter = Callable[[Module, str], bool]
Found = tuple[str, Any, str | None]  # a name, a module, and why it cannot be converted, if so


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; accepted is a torch.nn.Module")


def check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise TypeError(f"filter is {filter!r}; accepted is a function (module, name) -> bool")


def is_conv1d(module: Module) -> bool:
    return _conv1d_class(module) is not None


def _conv1d_class(module: Module) -> Any:
    """Hugging Face's Conv1D, which is a linear layer with a transposed weight."""
    found = (c for c in type(module).__mro__ if c.__module__.startswith("transformers."))
    return next((c for c in found if c.__name__ == "Conv1D"), None)


def linear_layers(model: Module) -> Iterator[Found]:
    """Each module that holds a linear product, with the reason it cannot be converted, if any."""
    check_model(model)
    inside_attention = set()
    trained = {module for module in adapters(model) if not isinstance(module, Float8Layer)}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.MultiheadAttention):
            inside_attention.add(module.out_proj)
            yield name, module, "nn.MultiheadAttention does not call its projections as layers"
        elif module in inside_attention or module in trained:
            continue
        elif isinstance(module, torch.nn.Linear) or is_conv1d(module):
            yield name, module, _obstacle(module)


def weighted_layers(model: Module) -> list[Found]:
    """The linear layers, then the embeddings."""
    layers = list(linear_layers(model))
    tables = [(n, m, None) for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)]
    return [*layers, *tables]


def _obstacle(module: Module) -> str | None:
    if isinstance(module, Float8Layer):
        return None
    stock = (_conv1d_class(module) or torch.nn.Linear).forward
    if type(module).forward is not stock or has_patched_forward(module):
        if isinstance(module._parameters.get("weight"), Float8Tensor):
            return "its weight is float8 already, and frozen; convert the unquantised model"
        return "it has its own forward; call f8.linear there"
    if isinstance(module, torch.nn.LazyLinear):
        return "it is lazy; run the model once before converting"
    if parametrize.is_parametrized(module):
        return "it is parametrized; convert before parametrizing"
    return None


def filtered(layers: Iterable[Found], filter: Filter | None) -> list[Found]:
    """Worked out in full first, so that a filter which raises leaves the model as it was."""
    check_filter(filter)
    chosen = []
    for name, module, obstacle in layers:
        # A filter expects a linear layer, so the output projection speaks for its attention.
        attention = isinstance(module, torch.nn.MultiheadAttention)
        asked = (module.out_proj, f"{name}.out_proj".lstrip(".")) if attention else (module, name)
        if filter is None or filter(*asked):
            chosen.append((name, module, obstacle))
    return chosen


def listed(names: Sequence[str]) -> str:
    """The first few names of layers, for a message."""
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(name or "the model" for name in names[:4]) + more
