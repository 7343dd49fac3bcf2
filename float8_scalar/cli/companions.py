"""The files that go with a model's weights: tokenizers, templates, code and side folders."""

import filecmp
from fnmatch import fnmatchcase
from pathlib import Path

from float8_scalar.checkpoint.destination import weights_in
from float8_scalar.checkpoint.file_names import (
    CONFIG,
    INDEX_SUFFIX,
    MISTRAL_CONFIG,
    MISTRAL_STEM,
    OWN_STEM,
    SIDE_CONFIGS,
    SUFFIX,
    USUAL_STEM,
)
from float8_scalar.checkpoint.hub import OTHER_COPIES
from float8_scalar.checkpoint.json_files import read_json
from float8_scalar.checkpoint.source import Source
from float8_scalar.nn.walk.layers import listed

_ADAPTER = Path("adapter_config.json")
_WEIGHTS = (f"{USUAL_STEM}[.-]*{SUFFIX[1:]}", f"{OWN_STEM}[.-]*{SUFFIX[1:]}", f"*{INDEX_SUFFIX}")
# What a loader applies to whichever weights lie beside it.
_APPLIED = (
    "tokenizer*.json", "tekken.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt",
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "*processor_config.json",
    "additional_chat_templates/*", "generation_config.json", "modules.json",
    "sentence_*_config.json", "config_sentence_transformers.json", str(_ADAPTER), MISTRAL_CONFIG,
)  # fmt: skip


def _matches(place: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(place.as_posix(), pattern) for pattern in patterns)


def _files(folder: Path) -> list[Path]:
    """By their places in `folder`, without hidden ones."""
    found = []
    for path in sorted(p for p in folder.iterdir() if not p.name.startswith(".")):
        if path.is_file():
            found.append(Path(path.name))
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            found += [path.name / place for place in _files(path)]
    return found


def _is_another_copy(folder: Path, source: Source) -> bool:
    """Such as the result of an earlier conversion."""
    kind = source.config.get("architectures")
    has_model = (folder / CONFIG).is_file() and weights_in(folder)
    return bool(kind and has_model) and read_json(folder / CONFIG).get("architectures") == kind


def companions(source: Source, dest: Path) -> tuple[dict[Path, Path], list[str]]:
    """The source's files to copy, by their places, and the names of what is left out."""
    if not source.path.is_dir():
        return {}, []
    files = _files(source.path)
    folders = {source.path / place.parts[0] for place in files if len(place.parts) > 1}
    apart = {each.name for each in folders if _is_another_copy(each, source)}
    has_mistrals = source.config_file.name == CONFIG and any(
        place.name.startswith(MISTRAL_STEM) for place in files
    )
    replaced = (CONFIG, *SIDE_CONFIGS, f"*{INDEX_SUFFIX}")
    copies, left = {}, set()
    for place in files:
        file, is_top = source.path / place, len(place.parts) == 1
        if file in source.files or (is_top and _matches(place, replaced)):
            continue
        if dest.resolve() in (source.path.resolve() / place).parents:
            continue
        is_other = _matches(place, OTHER_COPIES) or place.parts[0] in apart
        describes_other = place == Path(MISTRAL_CONFIG) and has_mistrals
        if is_other or describes_other or (is_top and _matches(place, _WEIGHTS)):
            left.add(place.parts[0])
        else:
            copies[place] = file
    return copies, sorted(left)


def check_exportable(source: Source, copies: dict[Path, Path], layout: str) -> None:
    if source.config_file.name == MISTRAL_CONFIG:
        raise ValueError(
            f"{source.path}: it is in Mistral's own format, which no reader of {layout} knows; "
            "convert the model's Hugging Face files, or pass --format native"
        )
    if _ADAPTER in copies:
        raise ValueError(
            f"{source.path}: it holds an adapter, which vLLM would not apply to a {layout} export; "
            "merge it or move it away first, or pass --format native"
        )


def placeable(copies: dict[Path, Path], dest: Path) -> dict[Path, Path]:
    """A file that `dest` has is replaced only as part of a checkpoint there, and a model card or
    licence never is. Raises if one of another model's would stay, and be applied to this one."""
    if not dest.is_dir():
        return copies
    kept, has_checkpoint = {}, bool(weights_in(dest))
    if stale := [str(p) for p in _files(dest) if p not in copies and _matches(p, _APPLIED)]:
        raise FileExistsError(
            f"{dest}: it holds {listed(stale)}, which the source lacks, and which would be applied "
            "to the new model; delete or move them, or name another folder"
        )
    for place, file in copies.items():
        target = dest / place
        if target.exists() and (file.suffix == ".md" or file.name.startswith("LICENSE")):
            continue
        if target.exists() and not has_checkpoint and not filecmp.cmp(file, target, shallow=False):
            raise FileExistsError(
                f"{target}: it is no part of a checkpoint, and the source's {place} would "
                "replace it; move it, or name another folder"
            )
        kept[place] = file
    return kept
