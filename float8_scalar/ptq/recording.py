"""The inputs of many layers, kept on disk so that memory holds one layer's statistics at a time."""

import itertools
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.ptq.gptq import Moments

# Of each 63 tokens, these are held out. No usual length of a sequence shares that period.
_PERIOD, _HELD_OUT = 63, range(28, 35)
_FOLD = 4  # tokens per feature, beyond which the moments take less room than the inputs


class _Inputs:
    def __init__(self, path: Path, like: Tensor) -> None:
        self.rows, self.sums = path.with_suffix(".rows"), path.with_suffix(".sums")
        self.width, self.dtype = like.shape[1], like.dtype
        self.folded = self.pending = 0

    def add(self, x: Tensor) -> None:
        with self.rows.open("ab") as file:
            file.write(x.to("cpu", self.dtype).contiguous().view(torch.uint8).numpy().data)
        self.pending += len(x)
        if self.pending > max(_FOLD * self.width, 2**14):
            torch.save(tuple(self.moments(x.device)), self.sums)
            self.rows.unlink()
            self.folded, self.pending = self.folded + self.pending, 0

    def moments(self, device: torch.device) -> Moments:
        if self.folded:
            sums = Moments(*torch.load(self.sums, device, weights_only=True))
        else:
            sums = Moments(
                *torch.zeros(2, self.width, self.width, dtype=torch.float32, device=device)
            )
        size = self.pending * self.width
        rows = torch.from_file(str(self.rows), size=size, dtype=self.dtype) if size else None
        for start in range(0, self.pending, 4096):
            x = rows.view(-1, self.width)[start : start + 4096].to(device, torch.float32)  # type: ignore[union-attr]
            phase = (torch.arange(len(x), device=device) + self.folded + start) % _PERIOD
            is_held = (phase >= _HELD_OUT.start) & (phase < _HELD_OUT.stop)
            for total, part in zip(sums, (x[~is_held], x[is_held]), strict=True):
                total.addmm_(part.t(), part)
        return sums


class Recording:
    """A context, whose files are in the system's temporary folder until it ends."""

    def __init__(self) -> None:
        self._inputs: dict[Hashable, _Inputs] = {}
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="float8-scalar-")
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._inputs

    def add(self, key: Hashable, x: Tensor) -> None:
        if x.numel() == 0:
            return
        x = x.detach().reshape(-1, x.shape[-1]).nan_to_num(0.0, 0.0, 0.0)
        if key not in self._inputs:
            self._inputs[key] = _Inputs(Path(self._folder.name, str(next(self._numbers))), x)
        try:
            with compat.no_autocast(x.device):
                self._inputs[key].add(x)
        except OSError as error:
            remedy = "set TMPDIR to a folder with room for the layers' inputs"
            raise OSError(f"{self._folder.name}: {error.strerror}; {remedy}") from error

    def moments(self, key: Hashable, device: torch.device) -> Moments | None:
        """None for a layer, or an expert, that got no input."""
        return self._inputs[key].moments(device) if key in self._inputs else None
