"""Matching a checkpoint's entries with a model's tensors, without changing the model."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint.entries import Entries, Entry, sibling
from float8_scalar.checkpoint.layer_inputs import input_obstacle, with_input_scales
from float8_scalar.checkpoint.layouts import native
from float8_scalar.checkpoint.renaming import as_in_model, routes_into
from float8_scalar.checkpoint.source import Source
from float8_scalar.checkpoint.wrappers import named_layers, state_of
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.quantized import QuantizedLinear
from float8_scalar.nn.walk.ties import identity
from float8_scalar.tensor import Float8Tensor

_DERIVED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")  # old files hold these buffers


class Fit(NamedTuple):
    tensors: Entries  # by the model's names, as are their `same_as`
    histories: Entries  # of delayed scaling, which a model works with or without
    cache_scales: Entries


def fitted(
    model: Module,
    source: Source,
    entries: Entries,
    activations: bool,
    strict: bool,
    is_rebuilt: bool = False,
) -> Fit:
    """Raises ValueError unless the model can take the checkpoint, and run as that says.
    `is_rebuilt` says that transformers will compute the tensors that it never saves."""
    own = own_tensors(model)
    try:
        entries = with_input_scales(_without_prefix(model, own, entries), own)
        entries = entries if activations else {n: e.weight_only() for n, e in entries.items()}
        entries = as_in_model(model, own, entries)
    except ValueError as error:
        raise source.fault(None, str(error)) from None
    extra = [name for name in entries if name not in own]
    histories = {n: entries.pop(n) for n in extra if n == sibling(n, "amax_history")}
    cache = {n: entries.pop(n) for n in extra if n in entries and entries[n].role == "cache_scale"}
    origins = _origins(own, entries)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()  # such as sinusoidal positions
    needed = {
        name: t
        for name, t in own.items()
        if name in origins or name not in unsaved or (t.is_meta and not is_rebuilt)
    }
    _check_fit(source, needed, entries, origins, strict, unused_by(model))
    modules, first, tensors = dict(named_layers(model)), dict[str, str](), {}
    for name, origin in origins.items():
        owner = first.setdefault(origin, name)
        entry = entries.get(name, entries[origin])
        tensors[name] = entry._replace(same_as=None if owner == name else owner)
        path, _, attribute = name.rpartition(".")
        if obstacle := input_obstacle(
            (path, modules[path], attribute), entry, native.matches(source)
        ):
            remedy = "pass activations=False to run its weights with high-precision activations"
            raise source.fault(origin, f"{name!r} {obstacle}; {remedy}")
    return Fit(tensors, histories, cache)


def unused_by(model: Module) -> Callable[[str], bool]:
    """Tells the tensors of a Hugging Face checkpoint that its model is meant to lack, above all
    the layers for multi-token prediction."""
    patterns = list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "get_text_config"):
        text = config.get_text_config()
        start = getattr(text, "num_hidden_layers", 0)
        count = getattr(text, "num_nextn_predict_layers", None) or 0
        patterns += [*_DERIVED, *(rf"(^|\.)layers\.{start + i}\." for i in range(count))]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def own_tensors(model: Module) -> dict[str, Tensor]:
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


def _without_prefix(model: Module, own: dict[str, Tensor], entries: Entries) -> Entries:
    """A file that was saved from around the model has a prefix, such as "model.diffusion_model.",
    on each of its names."""
    if not own.keys().isdisjoint(entries):
        return entries
    ends = ((name, dot.end()) for name in entries for dot in re.finditer(r"\.", name))
    counts = Counter(name[:end] for name, end in ends if name[end:] in own)
    most = max(counts.values(), default=0)
    found = sum(new in own for new, _, _ in routes_into(model, own, entries).values())
    if most <= found or 2 * most <= len(own):
        return entries
    prefix, *others = (each for each, count in counts.items() if count == most)
    if others:
        raise ValueError(
            f"the prefixes {prefix!r} and {others[0]!r} each hold the model's tensors; load into "
            "a module that holds the model under one of those names, with strict=False"
        )
    return {
        name.removeprefix(prefix): e._replace(same_as=e.same_as and e.same_as.removeprefix(prefix))
        for name, e in entries.items()
    }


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
    source: Source,
    own: dict[str, Tensor],
    entries: Entries,
    origins: dict[str, str],
    strict: bool,
    is_unused: Callable[[str], bool],
) -> None:
    for name, origin in origins.items():
        if entries[origin].shape != own[name].shape:
            shapes = f"{entries[origin].shape}, and {tuple(own[name].shape)} in the model"
            raise source.fault(origin, f"{name!r} has shape {shapes}; build the matching model")
    differences = {
        "the checkpoint lacks": [name for name in own if name not in origins],
        "the model lacks": [name for name in entries if name not in own and not is_unused(name)],
    }
    found = [
        f"{what} {len(names)} tensor(s), such as {', '.join(map(repr, names[:3]))}"
        for what, names in differences.items()
        if names
    ]
    if found and (strict or not origins):
        remedy = "pass strict=False" if origins else "see whether one side's names have a prefix"
        raise source.fault(None, f"{'; '.join(found)}; build the matching model, or {remedy}")
