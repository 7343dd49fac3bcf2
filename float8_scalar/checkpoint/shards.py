"""Writing tensors as they come, with at most one shard of them in memory."""

import json
from pathlib import Path
from typing import Protocol

from torch import Tensor

from float8_scalar.checkpoint.entries import dtype_name
from float8_scalar.checkpoint.file_names import INDEX_SUFFIX, SUFFIX
from float8_scalar.checkpoint.json_files import Json, write_json

SHARD_BYTES = 2**30


class Sink(Protocol):
    """What a layout writes to."""

    header: Json

    def add(self, tensors: dict[str, Tensor]) -> None: ...


class Shards:
    def __init__(self, folder: Path, stem: str, limit: float) -> None:
        self.header: Json = {}  # stored, as JSON, with the shard being filled
        self._folder, self._stem, self._limit = folder, stem, limit
        self._pending: dict[str, Tensor] = {}
        self._storages: set[int] = set()
        self._shard_of: dict[str, int] = {}
        self._count = self._pending_bytes = self._total_bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These go into one shard together."""
        size = sum(t.nbytes for t in tensors.values())
        if self._pending and self._pending_bytes + size > self._limit:
            self._flush()
        for key, t in tensors.items():
            if key in self._shard_of:
                raise ValueError(f"two tensors would be stored as {key!r}; rename one of them")
            self._pending[key], self._shard_of[key] = self._storable(key, t), self._count
        self._pending_bytes += size
        self._total_bytes += size

    def _storable(self, key: str, t: Tensor) -> Tensor:
        if dtype_name(t.dtype) in ("complex128", "complex32"):
            raise TypeError(f"{key!r} is {t.dtype}, which safetensors cannot store")
        t = t.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if t.untyped_storage().data_ptr() in self._storages:  # safetensors refuses shared memory
            t = t.clone()
        self._storages.add(t.untyped_storage().data_ptr())
        return t

    def _flush(self) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        file = self._folder / str(self._count)
        file.touch()
        mode = file.stat().st_mode  # what the umask allows; safetensors makes its files private
        metadata = {key: json.dumps(value) for key, value in self.header.items()}
        try:
            save_file(self._pending, file, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        file.chmod(mode)
        self._pending, self._storages, self.header = {}, set(), {}
        self._count, self._pending_bytes = self._count + 1, 0

    def close(self) -> None:
        self._flush()
        total = self._count
        names = [f"{self._stem}-{i + 1:05}-of-{total:05}{SUFFIX}" for i in range(total)]
        for i, name in enumerate(names if total > 1 else [self._stem + SUFFIX]):
            (self._folder / str(i)).rename(self._folder / name)
        if total > 1:
            weight_map = {key: names[i] for key, i in self._shard_of.items()}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            write_json(self._folder / (self._stem + INDEX_SUFFIX), index)
