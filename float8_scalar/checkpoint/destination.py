"""What a save may replace: a float8 checkpoint that it can read, and nothing else."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from float8_scalar.checkpoint import layouts
from float8_scalar.checkpoint.atomic import STAGING, is_weights
from float8_scalar.checkpoint.file_names import (
    CONFIG,
    INDEX_SUFFIX,
    PICKLE_SUFFIXES,
    SUFFIX,
    shards_of,
)
from float8_scalar.checkpoint.source import Source

_REMEDY = "which would be lost; save to another place, or delete its weights first"


def weights_in(folder: Path) -> list[Path]:
    """The files that a save to `folder` removes."""
    return sorted(p for p in folder.iterdir() if is_weights(p.name)) if folder.is_dir() else []


def check_replaceable(path: Path) -> None:
    """Raise unless all that a save to `path` removes is part of a readable float8 checkpoint."""
    if path.suffix in PICKLE_SUFFIXES and not path.is_dir():
        raise ValueError(
            f"{path}: that name suggests a file of torch.save; name a *{SUFFIX} file, or a folder"
        )
    if path.is_file() and path.stat().st_size:  # an empty one is a placeholder, as from tempfile
        _float8_files(path, path)
    found = weights_in(path)
    known = {file for p in found if "-of-" not in p.name for file in _float8_files(p, path)}
    for index in path.glob(f"{STAGING}*/*{INDEX_SUFFIX}"):  # a first save that was killed
        known |= {path / shard.name for shard in shards_of(index).values()}
    if stray := [p.name for p in found if p not in known]:
        raise FileExistsError(f"{path}: it holds {stray[0]}, a shard in no index, {_REMEDY}")


def _float8_files(start: Path, path: Path) -> list[Path]:
    try:
        source = Source(start)
        layout = layouts.read(source)[0]
    except (OSError, ValueError) as error:
        cause = f"weights that cannot be read ({error})"
        raise FileExistsError(f"{path}: it holds {cause}, {_REMEDY}") from None
    if layout.name == "plain":
        raise FileExistsError(f"{path}: it holds a high-precision checkpoint, {_REMEDY}")
    return [start, *source.files]


def check_config_is_ours(folder: Path) -> None:
    """Raise if the config in `folder`, which is about to change, describes weights that stay."""
    if (folder / CONFIG).exists() and not weights_in(folder):
        for p in folder.iterdir():
            named = "model" in p.name or p.suffix == SUFFIX
            if (
                named
                and p.suffix in (SUFFIX, *PICKLE_SUFFIXES)
                and not p.name.startswith("adapter")
            ):
                raise FileExistsError(
                    f"its {CONFIG} belongs to {p.name}, and would be overwritten; save to another "
                    "place"
                )


def check_spares(dest: Path, files: Iterable[Path]) -> None:
    """Raise if one of `files` is `dest` or lies in it, or is a link that leads by way of there."""
    if not dest.exists():
        return
    for hop in (hop for file in files if file.is_file() for hop in _hops(file)):
        if dest.samefile(hop.parent if dest.is_dir() else hop):
            raise ValueError(
                f"{dest}: it holds the source ({hop.name}), which would be lost; name another"
            )


def _hops(file: Path) -> Iterator[Path]:
    yield file
    while file.is_symlink():
        yield (file := file.parent / os.readlink(file))
