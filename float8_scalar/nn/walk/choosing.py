"""Which of a model's weights `quantize_` takes, and why it leaves others."""

import warnings
from contextlib import suppress
from fnmatch import fnmatchcase

import torch
from torch.nn import Module
from torch.nn.utils import parametrize

from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.walk.layers import (
    Filter,
    Layer,
    check_model,
    filtered,
    is_conv1d,
    layers_of,
    listed,
)
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.nn.walk.ties import Place, tied_places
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
    model: Module, filter: Filter | None, spared: set[Module], notes: Notes
) -> tuple[list[list[Place]], set[Module]]:
    """The places of each weight to quantize, and the modules that need no further warning."""
    found, away, chosen = layers_of(model), offloaded(model), set()
    takes = (x for x in found if not x.is_router and x.module not in spared)
    asked = filtered((x for x in takes if filter or x.kind != "convolution"), filter)
    for layer in asked:
        for attribute, _, _ in layer.weights:
            obstacle = _obstacle(layer, attribute, (layer.module, attribute) in away)
            if obstacle is None:
                chosen.add((layer.module, attribute))
            else:
                notes.setdefault(f"left in high precision ({obstacle})", []).append(layer.name)
    groups = []
    for group in tied_places(model):
        inside = [place for place in group if place[1:] in chosen]
        if len(inside) == len(group):
            groups.append(group)
        elif inside:
            other = next(p[0] or p[2] for p in group if p not in inside)
            note = f"left in high precision (its weight is tied to {other}, which is not chosen)"
            notes.setdefault(note, []).extend(p[0] for p in inside)
    known = (x for x in found if x.kind not in ("experts", "convolution") or x in asked)
    return groups, {layer.module for layer in known}


def spared_by(model: Module, filter: Filter | None) -> set[Module]:
    """With no filter: embeddings and output layers, whose rounding costs far more accuracy than the
    others'. Those that are float8 already have nothing left to lose."""
    check_model(model)
    if filter is not None:
        return set()
    tables: set[Module] = {
        module for module in model.modules() if isinstance(module, torch.nn.Embedding)
    }
    for module in model.modules():
        if callable(head := getattr(type(module), "get_output_embeddings", None)):
            with suppress(NotImplementedError):
                tables.update(layer.modules() if (layer := head(module)) is not None else ())
    for group in tied_places(model):
        layers = {layer for _, layer, _ in group}
        tables |= layers if layers & tables else set()
    is_float8 = (m for m in tables if isinstance(m._parameters.get("weight"), Float8Tensor))
    return tables - {model, *is_float8}


def _obstacle(layer: Layer, attribute: str, is_offloaded: bool) -> str | None:
    weight = None if parametrize.is_parametrized(layer.module) else getattr(layer.module, attribute)
    if not isinstance(weight, torch.nn.Parameter):
        return "its weight is computed; remove the parametrization first"
    if isinstance(weight, torch.nn.UninitializedParameter):
        return "it is lazy; run the model once first"
    if type(weight) not in (torch.nn.Parameter, Float8Tensor):
        return f"its weight is a {type(weight).__name__}; quantise the plain model"
    if weight.dtype not in HIGH_PRECISION or not (
        weight.ndim == 2 or layer.kind in ("experts", "convolution")
    ):
        return f"its weight is a {weight.ndim}-D tensor of {weight.dtype}"
    if getattr(layer.module, "max_norm", None) is not None:
        return "max_norm rewrites its weight on every call"
    if is_offloaded and not isinstance(weight, Float8Tensor):
        return "it is offloaded; quantise before offloading"
    return None
