"""Finding what a checkpoint's tensors are for, without loading the model."""

import warnings

import torch
from torch.nn import Module

from float8_scalar.checkpoint.entries import Entries, Entry, Role, guess_role, layer_of, roles_in
from float8_scalar.checkpoint.fitting import unused_by
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.renaming import as_in_layout, routes_into
from float8_scalar.checkpoint.source import Source
from float8_scalar.nn.walk.ties import identity

_ROUTERS = ("gate", "router", "shared_expert_gate")  # for a model that transformers lacks


def _skeleton(config: Json) -> Module | None:
    """The model on the meta device, if transformers has its class. No downloaded code is run."""
    if not config.get("architectures"):
        return None
    try:
        import transformers

        kind = getattr(transformers, config["architectures"][0])
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return kind(kind.config_class.from_dict(dict(config)))
    except Exception:  # any model's constructor may run here
        return None


def with_roles(source: Source, entries: Entries, layout: str) -> tuple[Entries, set[str], set[str]]:
    """The entries with their roles, the output layers among them, and those that the model is
    meant to lack.

    A layer that is tied to another, and so is in no file, is added as such.
    """
    model = _skeleton(source.config)
    heads, entries = {"lm_head.weight", "embed_out.weight"}, dict(entries)
    known, unused = set(), set()
    if model is not None:
        own, roles = model.state_dict(keep_vars=True), roles_in(model)
        for name, (alias, _, _) in routes_into(model, own, entries).items():
            if alias in own:
                role = _role_in_file(entries[name], roles.get(alias, "other"), own[alias].shape)
                entries[name] = entries[name]._replace(alias=alias, role=role)
                known.add(name)
        stored = {identity(own[e.alias]): name for name, e in entries.items() if e.alias}
        present = {*entries, *(entry.alias for entry in entries.values())}
        for name, t in own.items():
            if name not in present and (first := stored.get(identity(t))):
                tie = {"same_as": first, "nbytes": 0, "role": roles.get(name, "other")}
                entries[name] = entries[first]._replace(alias=name, **tie)  # type: ignore[arg-type]
                known.add(name)
        entries = as_in_layout(model, entries, layout)
        known |= {name for name, entry in entries.items() if entry.alias}
        unused = set(filter(unused_by(model), entries.keys() - known))
        head = model.get_output_embeddings()  # type: ignore[operator]
        heads |= {f"{name}.weight" for name, module in model.named_modules() if module is head}
        heads |= {name for name, entry in entries.items() if entry.alias in heads}
    guessed = {
        name: entry._replace(role=guess_role(name, entry.shape))
        for name, entry in entries.items()
        if name not in known
        and entry.role != "cache_scale"
        and layer_of(name).rpartition(".")[2] not in _ROUTERS
    }
    linear = (name for name, e in guessed.items() if e.role in ("linear", "experts"))
    if names := [name for name in linear if name not in unused]:
        warnings.warn(
            f"{len(names)} weight(s), such as {names[0]}, are taken for linear layers by name "
            "and shape, as transformers does not describe them; --skip any that is not one",
            stacklevel=1,
        )
    return entries | guessed, heads, unused


def _role_in_file(entry: Entry, role: Role, shape: tuple[int, ...]) -> Role:
    """A file may hold a stack's experts apart, or the other way round."""
    if not role.endswith("experts") or entry.shape == shape:
        return role
    if len(entry.shape) == 2:
        return "linear"
    if entry.shape == (shape[0], *shape[:0:-1]):
        return "transposed_experts" if role == "experts" else "experts"
    return role
