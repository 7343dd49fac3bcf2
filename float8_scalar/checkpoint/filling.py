"""Giving a model a checkpoint's tensors: all of them, or after an error none."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.renaming import as_in_model
from float8_scalar.checkpoint.source import Source
from float8_scalar.checkpoint.wrappers import named_layers, state_of
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.quantized import QuantizedExperts, QuantizedLinear
from float8_scalar.nn.walk.installing import make_quantized
from float8_scalar.nn.walk.pretrained import support_save_pretrained
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.nn.walk.ties import identity
from float8_scalar.products.delayed import new_history
from float8_scalar.tensor import Float8Tensor


def fill(
    model: Module, source: Source, entries: Entries, device: Any, dtype: Any, strict: bool
) -> dict[str, Tensor]:
    modules, own = dict(named_layers(model)), _own_tensors(model)
    try:
        entries = as_in_model(model, own, _with_input_scales(own, entries))
    except ValueError as error:
        raise source.fault(None, str(error)) from None
    # A scaling history is no part of the fit: a model works with or without one.
    histories = {n: entries.pop(n) for n in list(entries) if _is_history(n) and n not in own}
    origins = _origins(own, entries)
    _check_fit(source, own, entries, origins, strict)
    past = _histories(source, modules, histories)
    state: dict[str, Tensor] = {}
    made: dict[str, Tensor] = {}
    for name, origin in origins.items():
        if origin not in made:
            like = own[name]
            where = device or (None if like.is_meta else like.device)
            made[origin] = entries[origin].load_as(where, dtype or like.dtype)
        state[name] = made[origin]
    layers = {name: entries.get(name, entries[origin]) for name, origin in origins.items()}
    scales = {name: e.input_scale() for name, e in layers.items() if e.input_scale is not None}
    # Everything has been read, so no fault of the files can leave the model half loaded.
    state = _as_own(state, own)
    for name, t in state.items():
        module = modules[layer_of(name)]
        setattr(module, name.rpartition(".")[2], t)
        if name == sibling(name, "weight") and layer_of(name) in past:
            history = past[layer_of(name)].to(t.device)
            module._set_history(history)  # type: ignore[operator]
        place, entry = (layer_of(name), module, name.rpartition(".")[2]), layers[name]
        is_stack = any(stack.weight == place[2] for stack in stacks_of(module, place[0]))
        if isinstance(t, Float8Tensor) and (is_stack or place[2] == "weight"):
            make_quantized(place, t.qdata.dtype, t.block, entry.activations, scales.get(name))
        elif place[2] == "weight" and isinstance(module, QuantizedLinear):
            make_quantized(place, None, None, entry.activations, scales.get(name))
        elif is_stack and isinstance(module, QuantizedExperts):
            module.activations = False
    support_save_pretrained(model)
    return {name: t.detach() for name, t in state.items()}


def _as_own(state: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    """A parameter that stays plain stays the same object, which an optimizer may hold."""
    made: dict[int, Tensor] = {}
    reused: set[int] = set()
    for name, t in state.items():
        like = own[name]
        if id(t) in made or not isinstance(like, torch.nn.Parameter):
            continue
        plain = not isinstance(t, Float8Tensor) and not isinstance(like, Float8Tensor)
        if plain and id(like) not in reused and _can_hold(like, t):
            like.grad, like.data = None, t
            made[id(t)] = like
            reused.add(id(like))
        else:
            trains = like.requires_grad and not isinstance(t, Float8Tensor)
            made[id(t)] = torch.nn.Parameter(t, requires_grad=trains)
    return {name: made.get(id(t), t) for name, t in state.items()}


def _can_hold(parameter: Tensor, t: Tensor) -> bool:
    return not (parameter.is_meta or t.is_meta or parameter.is_inference())


def _is_history(name: str) -> bool:
    return name == sibling(name, "amax_history")


def _histories(source: Source, modules: dict[str, Module], stored: Entries) -> dict[str, Tensor]:
    """For each layer with delayed scaling, the checkpoint's history, or else an empty one."""
    past = {}
    for name, layer in modules.items():
        if isinstance(layer, Float8Layer) and layer.amax_history is not None:
            history = past[name] = new_history(layer.recipe.history, torch.device("cpu"))
            key = f"{name}.amax_history".lstrip(".")
            if key in stored and stored[key].shape != history.shape:
                shapes = f"{stored[key].shape}, and {tuple(history.shape)} in the model"
                raise source.fault(key, f"{key!r} has shape {shapes}; use the same recipe")
            if key in stored:
                history.copy_(stored[key].load())
    return past


def _own_tensors(model: Module) -> dict[str, Tensor]:
    """Without what a layer's way of quantizing adds, which the checkpoint replaces."""
    own = {n: t for n, t in state_of(model, keep_vars=True).items() if isinstance(t, Tensor)}
    for name, layer in named_layers(model):
        if isinstance(layer, Float8Layer):
            own.pop(f"{name}.amax_history".lstrip("."), None)
        if isinstance(layer, QuantizedLinear):
            own.pop(f"{name}.input_scale".lstrip("."), None)
    for name, t in own.items():
        if type(t) not in (Tensor, torch.nn.Parameter, Float8Tensor):
            raise TypeError(f"{name!r} is a {type(t).__name__}; load before sharding or wrapping")
    return own


def _with_input_scales(own: dict[str, Tensor], entries: Entries) -> Entries:
    """A calibrated model's `state_dict()` holds each input scale as a tensor of its own."""
    entries = dict(entries)
    for name, entry in list(entries.items()):
        key = sibling(name, "input_scale")
        if entry.format and key not in own and key in entries and entries[key].numel == 1:
            entries[name] = entry._replace(activations=True, input_scale=entries.pop(key).load)
    return entries


def _origins(own: dict[str, Tensor], entries: Entries) -> dict[str, str]:
    """The entry that each of the model's tensors is read from. Ties on either side are kept,
    except that the model's give way where the checkpoint has two different tensors."""
    stored = {name: entries[name].same_as or name for name in own if name in entries}
    by_identity = {identity(own[name]): origin for name, origin in reversed(stored.items())}
    origins = {}
    for name, t in own.items():
        first = by_identity.get(identity(t))
        if first is None:
            continue
        origin = stored.get(name, first)
        origins[name] = (
            first if origin == first or _equal(entries[origin], entries[first]) else origin
        )
    return origins


def _equal(first: Entry, second: Entry) -> bool:
    kinds = {(each.shape, each.dtype, each.format) for each in (first, second)}
    return len(kinds) == 1 and torch.equal(first.load(), second.load())


def _check_fit(
    source: Source, own: dict[str, Tensor], entries: Entries, origins: dict[str, str], strict: bool
) -> None:
    for name, origin in origins.items():
        if entries[origin].shape != own[name].shape:
            shapes = f"{entries[origin].shape}, and {tuple(own[name].shape)} in the model"
            raise source.fault(origin, f"{name!r} has shape {shapes}; build the matching model")
    differences = {
        "the checkpoint lacks": [name for name in own if name not in origins],
        "the model lacks": [name for name in entries if name not in own],
    }
    found = [
        f"{what} {len(names)} tensor(s), such as {', '.join(map(repr, names[:3]))}"
        for what, names in differences.items()
        if names
    ]
    if found and (strict or not origins):
        raise source.fault(
            None, f"{'; '.join(found)}; build the matching model, or pass strict=False"
        )
