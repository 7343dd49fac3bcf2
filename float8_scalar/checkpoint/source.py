"""The files of a checkpoint that is being read. Opening them reads their headers only."""

import math
import os
import stat
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from float8_scalar.checkpoint.entries import Entry, dtype_name, layer_of
from float8_scalar.checkpoint.file_names import (
    CONFIG,
    INDEX_SUFFIX,
    MISTRAL_CONFIG,
    MISTRAL_STEM,
    NO_PICKLES,
    USUAL_STEM,
    shards_of,
    starting_file,
    why_absent,
)
from float8_scalar.checkpoint.json_files import Json, read_json
from float8_scalar.formats import HIGH_PRECISION

if TYPE_CHECKING:
    from safetensors import safe_open

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip


_ATTEMPTS = 3
_CHANGED = "it changed while it was being read; load it again when the save has ended"
_MAX_RANK, _MAX_ELEMENTS, _MAX_IF_EMPTY = 64, 2**40, 2**32


def is_possible(shape: Sequence[int]) -> bool:
    """A file's length bounds neither an empty tensor's other sizes nor those of a view."""
    limit = _MAX_IF_EMPTY if 0 in shape else _MAX_ELEMENTS
    return len(shape) <= _MAX_RANK and math.prod(size or 1 for size in shape) <= limit


def impossible(shape: Sequence[int]) -> str:
    what = f"{len(shape)} dimensions" if len(shape) > _MAX_RANK else f"the size {tuple(shape)}"
    return f"declares {what}, beyond its data; the file is damaged, so copy it again"


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int


def _stamp(path: Path) -> _Stamp | None:
    """A folder's time is left out: other files come and go in it."""
    try:
        facts = path.stat()
    except OSError:
        return None
    if stat.S_ISDIR(facts.st_mode):
        return _Stamp(facts.st_ino, 0, 0)
    return _Stamp(facts.st_ino, facts.st_size, facts.st_mtime_ns)


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Source:
    """A safetensors file, or a folder with one such file or with shards and their index."""

    def __init__(self, path: str | os.PathLike[str], shards: Sequence[str] = ()) -> None:
        """`shards` are all the files, where the caller has read the index already."""
        self.path, self._shards = Path(path).expanduser(), list(map(Path, shards))
        if not self.path.exists():
            raise FileNotFoundError(why_absent(self.path))
        self.folder = self.path if self.path.is_dir() else self.path.parent
        for _ in range(_ATTEMPTS):
            if self._open_unchanged():
                return
        raise OSError(f"{self.path}: {_CHANGED}")

    def _open_unchanged(self) -> bool:
        """False if a save got in the way. Once they are open, files outlive their replacement."""
        self.tensors: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, str]] = {}
        self._handles: dict[Path, safe_open] = {}
        self._stamps = {file: _stamp(file) for file in (self.path, self.folder / CONFIG)}
        try:
            self._open_all()
        except (OSError, ValueError):
            if self._is_unchanged():
                raise
            return False
        return self._is_unchanged()

    def _is_unchanged(self) -> bool:
        return all(_stamp(file) == stamp for file, stamp in self._stamps.items())

    def _open_all(self) -> None:
        start = starting_file(self.path) if self.path.is_dir() else self.path
        self._stamps.setdefault(start, _stamp(start))
        self.config_file = self.folder / CONFIG
        if start.name.startswith(MISTRAL_STEM) and (self.folder / MISTRAL_CONFIG).is_file():
            self.config_file = self.folder / MISTRAL_CONFIG  # config.json is for other files
        self._config: Json | Exception = {}
        try:
            if self.config_file.is_file():
                self._config = read_json(self.config_file)
        except (OSError, ValueError) as error:
            self._config = error  # it matters only to a layout that asks for the config
        index = start
        if len(self._shards) > 1:
            index = next(self.folder.glob(f"{USUAL_STEM}{INDEX_SUFFIX}"), start)
        promised = shards_of(index) if index.name.endswith(INDEX_SUFFIX) else {}
        if given := set(self._shards):
            promised = {key: file for key, file in promised.items() if file in given}
        self.files = self._shards or sorted(set(promised.values())) or [start]
        held: dict[str, dict[Path, Stored]] = {}
        for file in self.files:
            if not file.is_file():
                raise FileNotFoundError(f"{file}: this shard is missing; copy or download it again")
            self._stamps.setdefault(file, _stamp(file))
            for key, stored in self._open(file).items():
                held.setdefault(key, {})[file] = stored
        for key, file in promised.items():
            if key not in held:
                raise ValueError(f"{file}: {key!r} is missing, though {index.name} lists it here")
        self.tensors = _as_indexed(held, promised)

    def _open(self, file: Path) -> dict[str, Stored]:
        from safetensors import SafetensorError, safe_open

        try:
            # A memory map would refuse a file larger than memory, and crash on one that shrinks.
            handle = self._handles[file] = safe_open(file, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{file}: {_diagnosis(file, error)}") from None
        self.metadata[file] = handle.metadata() or {}
        tensors = {}
        for key in handle.offset_keys():
            header = handle.get_slice(key)
            if header.get_dtype() not in _DTYPES:
                raise ValueError(f"{file}: {key!r} has the unsupported dtype {header.get_dtype()}")
            shape = tuple(header.get_shape())
            if not is_possible(shape):
                raise ValueError(f"{file}: {key!r} {impossible(shape)}")
            tensors[key] = Stored(file, shape, _DTYPES[header.get_dtype()])
        return tensors

    def read(self, key: str) -> Tensor:
        from safetensors import SafetensorError

        file = self.tensors[key].file
        try:
            with torch.device("cpu"):  # the caller may be building a model on meta
                t = self._handles[file].get_tensor(key)
        except SafetensorError as error:
            raise self.fault(key, f"{key!r} cannot be read ({error})") from None
        then, now = self._stamps[file], _stamp(file)
        if then and now and now != then and now.inode == then.inode:  # rewritten in place
            raise OSError(f"{file}: {_CHANGED}")
        return t

    def read_scale(self, key: str) -> Tensor:
        """A stored exponent byte `b` stands for 2 ** (b - 127)."""
        scale = self.read(key)
        if scale.dtype in EXPONENTS:
            scale = scale.view(torch.float8_e8m0fnu).float()
        if not scale.isfinite().all():
            raise self.fault(key, f"the scale {key!r} holds inf or NaN; the checkpoint is damaged")
        return scale

    def required(self, key: str) -> str:
        """`key`, which a header has promised."""
        if key not in self.tensors:
            raise self.fault(None, f"{key!r} is missing; a sharded checkpoint loads by its folder")
        return key

    def plain(self, key: str) -> Entry:
        stored = self.tensors[key]
        return Entry(stored.shape, stored.dtype, partial(self.read, key), stored.nbytes)

    def fault(self, key: str | None, cause: str) -> ValueError:
        """An error that names the file which holds `key`."""
        return ValueError(
            f"{self.tensors[key].file if key in self.tensors else self.path}: {cause}"
        )

    def config_fault(self, cause: str) -> ValueError:
        return ValueError(f"{self.config_file}: {cause}")

    def header(self, key: str) -> str | None:
        """A value from the metadata of any of the files."""
        return self._all_metadata.get(key)

    @cached_property
    def _all_metadata(self) -> dict[str, str]:
        return {k: v for found in reversed(self.metadata.values()) for k, v in found.items()}

    @property
    def config(self) -> Json:
        if isinstance(self._config, Exception):
            raise self._config
        return self._config

    def setting(self, *keys: str) -> object:
        """The first of `keys` in the config, or in that of a multimodal model's text part."""
        sections = (self.config, self.config.get("text_config"))
        found = (s.get(key) for s in sections if isinstance(s, dict) for key in keys)
        return next((value for value in found if value is not None), None)

    @cached_property
    def quantization(self) -> Json:
        found = self.setting("quantization_config", "compression_config") or {}
        if not isinstance(found, dict):
            raise self.config_fault(f"quantization_config is {found!r}; accepted is an object")
        return found

    @property
    def method(self) -> str | None:
        """The config's `quant_method`; None without a `quantization_config`."""
        method = str(self.quantization.get("quant_method")).strip().lower().replace("_", "-")
        return method if self.quantization else None

    @cached_property
    def dtype(self) -> torch.dtype:
        """The model's dtype, which float8 weights take as that of their value."""
        declared = str(self.setting("dtype", "torch_dtype")).removeprefix("torch.")
        sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
        for key, stored in self.tensors.items():
            if stored.dtype in HIGH_PRECISION and "scale" not in key.rpartition(".")[2]:
                sizes[stored.dtype] += stored.nbytes
        named = (dtype for dtype in HIGH_PRECISION if dtype_name(dtype) == declared)
        return next(named, sizes.most_common(1)[0][0])


def _as_indexed(held: dict[str, dict[Path, Stored]], index: dict[str, Path]) -> dict[str, Stored]:
    """The index decides between a shard and an overlay that replaces some of its tensors. What it
    no longer lists of a replaced layer, such as a scale, has gone with the old weight."""
    tensors, replaced = {}, set()
    for key, copies in held.items():
        first, *others = copies
        if others and index.get(key) not in copies:
            raise ValueError(f"{others[0]}: {key!r} is in {first.name} as well")
        tensors[key] = copies[index[key] if others else first]
        replaced |= {(file, layer_of(key)) for file in copies if file != tensors[key].file}
    return {k: t for k, t in tensors.items() if k in index or (t.file, layer_of(k)) not in replaced}


def _diagnosis(file: Path, error: Exception) -> str:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if start[8:9] != b"{" and start.startswith((b"PK\x03\x04", b"\x80")):
        return NO_PICKLES
    return (
        f"it is truncated or damaged, or not a safetensors file: its {file.stat().st_size} bytes "
        f"do not match what it declares ({error}); copy or download it again"
    )
