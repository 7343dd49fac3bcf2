"""The names of a checkpoint's files, and finding them in a folder."""

from pathlib import Path, PureWindowsPath

from float8_scalar.checkpoint.json_files import read_json

SUFFIX, INDEX_SUFFIX, CONFIG = ".safetensors", ".safetensors.index.json", "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# Files beside config.json that say how one checkpoint's weights are quantized.
SIDE_CONFIGS = (MODELOPT_CONFIG, "quantization_map.json", "quanto_qmap.json")
MISTRAL_STEM, MISTRAL_CONFIG = "consolidated", "params.json"
# Under the usual name, transformers would accept a layout that it does not know, and leave the
# weights random.
USUAL_STEM, OWN_STEM = "model", "float8"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
NO_PICKLES = "pickles can run code and are never loaded; convert it to safetensors"


def shards_of(index: Path) -> dict[str, Path]:
    """The file of each tensor. Links are followed, as the Hugging Face cache consists of them."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise ValueError(f"{index}: it has no weight_map, so it is not an index of shards")
    shards = {}
    for name in set(map(str, names.values())):
        path = PureWindowsPath(name)  # which takes both kinds of separator
        if path.anchor or ".." in path.parts or not path.parts:
            raise ValueError(f"{index}: the shard {name!r} is outside the folder, and is refused")
        shards[name] = index.parent.joinpath(*path.parts)
    return {key: shards[str(name)] for key, name in names.items()}


def _starting_files(folder: Path) -> list[Path]:
    """Indices, and the safetensors files that are not shards. Hidden ones are macOS's litter."""
    found = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
    whole = [p for p in found if p.suffix == SUFFIX and "-of-0" not in p.name]
    return [p for p in found if p.name.endswith(INDEX_SUFFIX)] + whole


def starting_file(folder: Path) -> Path:
    found = _starting_files(folder)
    # One file goes before an index, as in transformers.
    for name in (stem + end for stem in (USUAL_STEM, OWN_STEM) for end in (SUFFIX, INDEX_SUFFIX)):
        if folder / name in found:
            return folder / name
    found = [p for p in found if p.name.endswith(INDEX_SUFFIX)] or found
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(p.name for p in found[:4])
        raise ValueError(f"{folder}: it holds several checkpoints ({names}); name one of the files")
    if any(folder.glob(f"[!.]*{SUFFIX}")):
        raise FileNotFoundError(f"{folder}: it holds shards, but their *{INDEX_SUFFIX} is missing")
    if pickle := next((p for p in folder.iterdir() if p.suffix in PICKLE_SUFFIXES), None):
        raise ValueError(f"{pickle}: {NO_PICKLES}")
    raise FileNotFoundError(f"{folder}: it holds no *{SUFFIX} file")


def previous_of(folder: Path) -> Path:
    """Where a folder waits to be replaced, on file systems that cannot exchange two names."""
    return folder.with_name(folder.name + ".previous-checkpoint")


def why_absent(path: Path) -> str:
    newest = path
    while previous_of(newest).is_dir():
        newest = previous_of(newest)
    if newest != path:
        return f"{path}: a save was interrupted; the checkpoint is whole in {newest}"
    return f"{path}: there is no such file or folder"
