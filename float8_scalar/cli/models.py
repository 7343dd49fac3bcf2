"""Finding a model's files, and what its tensors are for, without loading it."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from float8_scalar.checkpoint.entries import Entries, Entry, Role, guess_role, layer_of, roles_in
from float8_scalar.checkpoint.files import INDEX_SUFFIX, MODELOPT_CONFIG, SUFFIX, shards_of
from float8_scalar.checkpoint.renaming import as_in_layout, routes_into
from float8_scalar.checkpoint.source import Source
from float8_scalar.nn.walk.ties import identity

# Tokenizers, templates, licences and a model's own code. No weights in another format.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*")
_ROUTERS = ("gate", "router", "shared_expert_gate")  # for a model that transformers lacks


def locate(name: str) -> Path:
    """A local path as it is; else the download of a Hugging Face model."""
    path = Path(name).expanduser()
    looks_local = path.suffix == SUFFIX or (len(path.parts) > 1 and path.parent.is_dir())
    if path.exists() or looks_local or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return path
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ImportError(
            f"{name} is not a file or folder; to download models, pip install huggingface_hub"
        ) from None
    try:
        folder = Path(
            snapshot_download(name, allow_patterns=list(_COMPANIONS), ignore_patterns="*/*")
        )
        # Some repositories hold the weights twice, under different names.
        index = folder / ("model" + INDEX_SUFFIX)
        shards = (
            {p.relative_to(folder).as_posix() for p in shards_of(index).values()}
            if index.exists()
            else ()
        )
        return Path(snapshot_download(name, allow_patterns=[*shards, "model" + SUFFIX]))
    except Exception as error:  # the hub's client raises those of its HTTP library too
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise OSError(
            f"{name} is not a file or folder, and downloading it failed: {cause}"
        ) from None


def companions(source: Source) -> list[Path]:
    found = {p for pattern in _COMPANIONS for p in source.path.glob(pattern) if p.is_file()}
    stale = (".index.json", MODELOPT_CONFIG)  # these describe the source's weights
    return sorted(p for p in found if not p.name.endswith(stale) and p.name[0] != ".")


def _skeleton(config: dict[str, Any]) -> Any:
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


def with_roles(source: Source, entries: Entries, layout: str) -> tuple[Entries, set[str]]:
    """The entries with their roles, and the names of the output layers among them.

    A layer that is tied to another, and so is in no file, is added as such.
    """
    model = _skeleton(source.config)
    heads, entries = {"lm_head.weight", "embed_out.weight"}, dict(entries)
    known = set()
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
        head = model.get_output_embeddings()
        heads |= {f"{name}.weight" for name, module in model.named_modules() if module is head}
        heads |= {name for name, entry in entries.items() if entry.alias in heads}
    guessed = {
        name: entry._replace(role=guess_role(name, entry.shape))
        for name, entry in entries.items()
        if name not in known and layer_of(name).rpartition(".")[2] not in _ROUTERS
    }
    if names := [name for name, e in guessed.items() if e.role in ("linear", "experts")]:
        warnings.warn(
            f"{len(names)} weight(s), such as {names[0]}, are taken for linear layers by name "
            "and shape, as transformers does not describe them; --skip any that is not one",
            stacklevel=1,
        )
    return entries | guessed, heads


def _role_in_file(entry: Entry, role: Role, shape: tuple[int, ...]) -> Role:
    """A file may hold a stack's experts apart, or the other way round."""
    if not role.endswith("experts") or entry.shape == shape:
        return role
    if len(entry.shape) == 2:
        return "linear"
    if entry.shape == (shape[0], *shape[:0:-1]):
        return "transposed_experts" if role == "experts" else "experts"
    return role
