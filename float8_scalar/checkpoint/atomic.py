"""Putting a new file or folder in place so that a crash leaves the old one or the new one."""

import ctypes
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from float8_scalar.checkpoint.file_names import OWN_STEM, SIDE_CONFIGS, USUAL_STEM, previous_of

STAGING = ".float8-partial-"
# The files that the new checkpoint supersedes. Any other file in the folder is the user's.
_WEIGHTS = re.compile(rf"({USUAL_STEM}|{OWN_STEM})(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def is_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def _is_superseded(name: str) -> bool:
    return is_weights(name) or name in SIDE_CONFIGS


def _check_writable(paths: Iterable[Path]) -> None:
    """A rename asks only the folder's permission, and root needs none, so the modes decide."""
    for path in paths:
        if os.path.lexists(path) and not path.lstat().st_mode & 0o222:
            raise PermissionError(f"{path}: it is read-only; make it writable, or save elsewhere")


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / (STAGING + secrets.token_hex(4))
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` if the block succeeds."""
    path = path.resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path}: it is a folder, but its name asks for one file")
    _check_writable([path])
    with _staging(path.parent) as staging:
        yield staging / path.name
        _sync(staging / path.name)
        if path.exists():
            shutil.copymode(path, staging / path.name)
        os.replace(staging / path.name, path)
        _sync(path.parent)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files join those of `path` and replace its weights."""
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path}: it is a file; to write one file, name it *.safetensors")
    occupied = path.is_dir() and any(is_weights(p.name) for p in path.iterdir())
    if occupied and os.path.ismount(path):
        raise OSError(f"{path}: a mount point cannot be replaced safely; save to a folder in it")
    in_place = path.is_dir() and not occupied
    _check_writable([path, *(p for p in path.glob("*") if _is_superseded(p.name))])
    with _staging(path if in_place else path.parent) as staging:
        yield staging
        # The file that readers start from comes last, after the config and the shards.
        made = sorted(
            staging.rglob("*"),
            key=lambda p: (p.parent == staging, is_weights(p.name), "-of-" not in p.name),
        )
        for each in made:
            _sync(each)
        files = [each.relative_to(staging) for each in made if each.is_file()]
        _check_writable(path / file for file in files)
        if in_place:
            for file in files:
                (path / file).parent.mkdir(parents=True, exist_ok=True)
                os.replace(staging / file, path / file)
        elif occupied:
            _carry_over(path, staging)
            _sync(staging)
            _swap(staging, path)
            gone = {p.name for p in staging.iterdir() if _is_superseded(p.name)}
            _rescue(staging, path, gone | set(map(str, files)))
        else:
            _sync(staging)
            staging.rename(path)
        _sync(path if in_place else path.parent)


def _carry_over(old: Path, new: Path) -> None:
    def superseded(folder: str, names: list[str]) -> list[str]:
        if os.path.ismount(folder):  # removing the old folder would empty it
            raise OSError(f"{old}: {folder} is a mount point; save to a folder without one")
        here = Path(folder).relative_to(old)
        is_top = here == Path()
        gone = [n for n in names if (is_top and _is_superseded(n)) or (new / here / n).is_file()]
        for name in gone:
            if (old / here / name).is_dir() and not (old / here / name).is_symlink():
                raise IsADirectoryError(f"{old}: {name} is a folder, and would be lost; move it")
        return gone + [n for n in names if is_top and n.startswith(STAGING)]

    shutil.copytree(old, new, True, superseded, _link_or_copy, dirs_exist_ok=True)


def _rescue(old: Path, new: Path, superseded: Collection[str] = ()) -> None:
    """Move over what another program wrote to the old folder while the new one was being made."""
    for file in old.iterdir():
        target = new / file.name
        if file.name in superseded or file.name.startswith(STAGING):
            continue
        if not os.path.lexists(target):
            file.rename(target)
        elif file.is_dir() and not file.is_symlink():
            _rescue(file, target)
        elif file.lstat().st_mtime_ns > target.lstat().st_mtime_ns:
            file.replace(target)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
        _sync(Path(target))


def _swap(new: Path, path: Path) -> None:
    """Afterwards `new` holds the old checkpoint."""
    here = Path.cwd()
    if not _exchange(new, path):
        previous = previous_of(path)
        while os.path.lexists(previous):  # left by an interrupted save, with the user's files
            previous = previous_of(previous)
        path.rename(previous)
        try:
            new.rename(path)
        except BaseException:
            previous.rename(path)
            raise
        previous.rename(new)
    if here.is_relative_to(path):
        os.chdir(here)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the system and the file system can."""
    if os.name != "posix":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    at_fdcwd, swap = -100, 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS
    if hasattr(libc, "renameat2"):
        return libc.renameat2(at_fdcwd, a, at_fdcwd, b, swap) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(a, b, swap) == 0


def _sync(path: Path) -> None:
    """Not every system can sync a folder. A failure to sync a file means that data was lost."""
    with suppress(*([OSError] if path.is_dir() else [])):
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
