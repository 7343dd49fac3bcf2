"""Which of a model's weights `quantize_` takes, and why it leaves others."""

import warnings
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.inference.ties import Place, tied_places
from float8_scalar.nn.adapters import adapters
from float8_scalar.nn.dispatched import offloaded
from float8_scalar.nn.layers import Filter, filtered, is_conv1d, listed, weighted_layers
from float8_scalar.nn.stacks import accepts, routers, stacked_experts, stacks_of
from float8_scalar.tensor import Float8Tensor

Notes = dict[str, list[str]]  # what the user should know -> the layers that it is true of


def warn_of(notes: Notes) -> None:
    for note, names in notes.items():
        warnings.warn(f"{listed(list(dict.fromkeys(names)))}: {note}", stacklevel=3)


def names_part(pattern: str, name: str) -> bool:
    """Whether `pattern` names a weight, its layer or a module around it, in full or by its end."""
    return any(fnmatchcase(f".{name}.", f"*.{form}.*") for form in (pattern, pattern.strip(".")))


def is_transposed(place: Place) -> bool:
    name, module, attribute = place
    stacks = stacks_of(module, name)
    return is_conv1d(module) or any(s.transposed for s in stacks if s.weight == attribute)


def chosen_weights(
    model: Module, filter: Filter | None, notes: Notes
) -> tuple[list[list[Place]], set[Module]]:
    """The places of each weight to quantize, and the modules that need no further warning."""
    layers, experts = weighted_layers(model), stacked_experts(model)
    exempt, away = routers(model) | adapters(model), offloaded(model)
    layers = [each for each in layers if not stacks_of(each[1], each[0])]
    asked = filtered((each for each in layers if each[1] not in exempt), filter)
    places = [(name, layer, "weight") for name, layer, _ in asked]
    for name, module, stacks in experts:
        if accepts(filter, module, name):
            places += [(name, module, stack.weight) for stack in stacks]
    chosen = set()
    for name, module, attribute in places:
        obstacle = _obstacle(module, attribute, bool(stacks_of(module, name)))
        if obstacle is None and (module, attribute) in away:
            is_float8 = isinstance(getattr(module, attribute), Float8Tensor)
            obstacle = None if is_float8 else "it is offloaded; quantise before offloading"
        if obstacle is None:
            chosen.add((module, attribute))
        else:
            notes.setdefault(f"left in high precision ({obstacle})", []).append(name)
    groups = []
    for group in tied_places(model):
        inside = [place for place in group if place[1:] in chosen]
        if len(inside) == len(group):
            groups.append(group)
        elif inside:
            other = next(p[0] or p[2] for p in group if p not in inside)
            note = f"left in high precision (its weight is tied to {other}, which is not chosen)"
            notes.setdefault(note, []).extend(p[0] for p in inside)
    told = [each[1] for each in (*layers, *places)]
    return groups, exempt | {part for module in told for part in module.modules()}


def _obstacle(layer: Any, attribute: str, is_stack: bool) -> str | None:
    if isinstance(layer, torch.nn.MultiheadAttention):
        return "nn.MultiheadAttention does not call its projections as layers"
    weight = None if parametrize.is_parametrized(layer) else getattr(layer, attribute)
    if not isinstance(weight, torch.nn.Parameter):
        return "its weight is computed; remove the parametrization first"
    if isinstance(weight, torch.nn.UninitializedParameter):
        return "it is lazy; run the model once first"
    if type(weight) not in (torch.nn.Parameter, Float8Tensor):
        return f"its weight is a {type(weight).__name__}; quantise the plain model"
    if weight.dtype not in HIGH_PRECISION or not (weight.ndim == 2 or is_stack):
        return f"its weight is a {weight.ndim}-D tensor of {weight.dtype}"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites its weight on every call"
    return None
