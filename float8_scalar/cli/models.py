"""Finding a model's files, and what its tensors are for, without loading it."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch

from float8_scalar.checkpoint.entries import Entries, guess_role, roles_in
from float8_scalar.checkpoint.files import INDEX_SUFFIX, SUFFIX, shards_of
from float8_scalar.checkpoint.source import Source
from float8_scalar.inference.ties import identity

# Tokenizers, templates, licences and a model's own code. No weights in another format.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.md", "LICENSE*")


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
    return sorted(p for p in found if not p.name.endswith(".index.json") and p.name[0] != ".")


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


def with_roles(source: Source, entries: Entries) -> tuple[Entries, set[str]]:
    """The entries with their roles, and the names of the output layers among them.

    A layer that is tied to another, and so is in no file, is added as such.
    """
    model = _skeleton(source.config)
    roles, heads, tied = {}, {"lm_head.weight", "embed_out.weight"}, {}
    if model is not None:
        roles, prefix = roles_in(model), model.base_model_prefix + "."
        roles = {name.removeprefix(prefix): role for name, role in roles.items()} | roles
        head = model.get_output_embeddings()
        heads |= {f"{name}.weight" for name, module in model.named_modules() if module is head}
        own = model.state_dict(keep_vars=True)
        stored = {identity(t): name for name, t in own.items() if name in entries}
        tied = {
            n: stored[identity(t)]
            for n, t in own.items()
            if n not in entries and identity(t) in stored
        }
    entries = entries | {
        n: entries[first]._replace(same_as=first, nbytes=0) for n, first in tied.items()
    }
    guessed = [
        n for n, e in entries.items() if n not in roles and guess_role(n, e.shape) == "linear"
    ]
    if guessed:
        warnings.warn(
            f"{len(guessed)} weight(s), such as {guessed[0]}, are taken for linear layers by name "
            "and shape, as transformers does not describe them; --skip any that is not one",
            stacklevel=1,
        )
    return {
        name: entry._replace(role=roles.get(name) or guess_role(name, entry.shape))
        for name, entry in entries.items()
    }, heads
