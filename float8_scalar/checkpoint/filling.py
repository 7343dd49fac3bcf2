"""Giving a model a checkpoint's tensors: all of them, or after an error none."""

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint import cache_scales
from float8_scalar.checkpoint.entries import Entries, layer_of, sibling
from float8_scalar.checkpoint.fitting import fitted, own_tensors
from float8_scalar.checkpoint.layer_inputs import install
from float8_scalar.checkpoint.source import Source
from float8_scalar.checkpoint.wrappers import named_layers
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.trained_weights import Converted, split_like
from float8_scalar.nn.walk.installing import follow_layers
from float8_scalar.nn.walk.pretrained import forget_other_quantization, support_save_pretrained
from float8_scalar.optim import residual
from float8_scalar.products.delayed import new_history
from float8_scalar.tensor import Float8Tensor


def fill(
    model: Module,
    source: Source,
    entries: Entries,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    activations: bool,
    strict: bool,
) -> dict[str, Tensor]:
    modules, own = dict(named_layers(model)), own_tensors(model)
    fit = fitted(model, source, entries, activations, strict)
    past = _histories(source, modules, fit.histories)
    made: dict[str, Tensor] = {}
    for name, entry in fit.tensors.items():
        like = own[name]
        if entry.same_as is None:
            where = device or (None if like.is_meta else like.device)
            made[name] = entry.load_as(where, _dtype_for(model, name, dtype) or like.dtype)
    state = {name: made[entry.same_as or name] for name, entry in fit.tensors.items()}
    scales = {n: e.input_scale() for n, e in fit.tensors.items() if e.input_scale is not None}
    of_cache = {name: entry.load() for name, entry in fit.cache_scales.items()}
    # Everything has been read, so no fault of the files can leave the model half loaded.
    trained = {
        name: t
        for name, t in state.items()
        if isinstance(modules[layer_of(name)], Converted) and isinstance(own[name], Float8Tensor)
        if not own[name].is_meta
    }
    state = _as_own({name: t for name, t in state.items() if name not in trained}, own)
    for name, t in trained.items():  # such a layer goes on training, with the same parameter
        own[name].grad = None
        own[name].data, lost = split_like(own[name], t)
        residual.leave(own[name], lost)
        state[name] = own[name]
    for name, t in state.items():
        path, _, attribute = name.rpartition(".")
        setattr(modules[path], attribute, t)
        if name == sibling(name, "weight") and layer_of(name) in past:
            modules[path]._set_history(past[path].to(t.device))  # type: ignore[operator]
        if name not in trained:
            install((path, modules[path], attribute), t, fit.tensors[name], scales.get(name))
    cache_scales.carry(model, of_cache)
    forget_other_quantization(model)
    follow_layers(model)
    support_save_pretrained(model)
    return {name: t.detach() for name, t in state.items()}


def _dtype_for(model: Module, name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """transformers keeps the modules that would overflow, such as T5's `wo`, in float32."""
    plan = getattr(model, "_get_dtype_plan", None)
    wide = plan(dtype) if plan and dtype else {}
    return next((each for part, each in wide.items() if f".{part}." in f".{name}."), dtype)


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
