"""Launching Triton kernels over the tiles of a matrix, with the tile that the autotuner finds."""

import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from float8_scalar.compat import OpArgument
from float8_scalar.kernels.checks.probes import LARGE
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.signatures import UNSUITED, Signature


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    registers: int = 128  # at most, for each thread


def triton_refusal(signature: Signature) -> str | None:
    if signature.gpu is None or (signature.device.type == "meta" and not signature.tracer):
        return UNSUITED
    return None if signature.gpu.triton else "it needs Triton, and SM 8.0 or later"


@cache
def triton_kernel(module: str, name: str) -> Any:
    """Triton takes a while to import, so the files that hold its kernels load on first use."""
    return getattr(importlib.import_module(f"float8_scalar.kernels.cuda.{module}"), name)


def launch(
    kernel: Any, device: torch.device, programs: int, /, *args: object, **options: object
) -> None:
    """On the current stream of `device`. Triton knows only the current device."""
    if device.index is None or device.index == torch.cuda.current_device():
        kernel[(programs,)](*args, **options)
    else:
        with torch.cuda.device(device.index):
            kernel[(programs,)](*args, **options)


def autotune(launcher: "Launcher", arguments: tuple[object, ...]) -> Tile:
    """Triton keeps its timings on disk, unless there is a `fit`, so a later process skips them."""
    import triton

    configs = []
    for options in map(launcher.options, launcher.tiles):
        sizes = {name: options.pop(name) for name in ("TILE_R", "TILE_C")}
        configs.append(triton.Config(sizes, pre_hook=launcher.fit, **options))
    constants = launcher.constants
    tuner = triton.autotune(configs, list(constants), cache_results=True)(launcher.kernel)
    with torch.cuda.device(-1 if launcher.device.index is None else launcher.device.index):
        tuner[lambda meta: (launcher.programs(meta["TILE_R"], meta["TILE_C"]),)](
            *arguments, **constants
        )
    best = tuner.best_config
    return launcher.tiles[configs.index(best)]


_tuned: dict[Hashable, Tile] = {}


class Launcher:
    """A kernel with its constants, for one program on each tile of a matrix of `extent`.

    Running the kernel twice must do no harm. Small matrices take the first of `tiles`. `fit` gets
    the arguments and options of a launch by name, to adapt any that depend on the tile.
    """

    def __init__(
        self,
        kernel: Any,
        signature: Signature,
        extent: Sequence[int],
        tiles: tuple[Tile, ...],
        fit: Callable[[Mapping[str, OpArgument]], None] | None = None,
        /,
        max_programs: int = 2**31,
        **constants: int,
    ) -> None:
        self.kernel, self.device, self.extent, self.tiles = kernel, signature.device, extent, tiles
        self.max_programs, self.fit, self.constants = max_programs, fit, constants
        self._is_nvidia = signature.gpu is not None and signature.gpu.sm > 0
        self._key = kernel, signature.device, signature.dtype, tiles, tuple(constants.items())
        self._settled: tuple[int, dict[str, int]] | None = None

    def options(self, tile: Tile) -> dict[str, int]:
        """Left without a limit on registers, ptxas may spill a few to fit more programs."""
        options = {"TILE_R": tile.rows, "TILE_C": tile.columns, "num_warps": tile.warps}
        return options | {"maxnreg": tile.registers} if self._is_nvidia else options

    def programs(self, rows: int, columns: int) -> int:
        return min(-(-self.extent[0] // rows) * -(-self.extent[1] // columns), self.max_programs)

    def __call__(self, *arguments: object) -> None:
        programs, options = self._settled or self._settle(arguments)
        if self.fit is not None:
            self.fit(dict(zip(self.kernel.arg_names, arguments, strict=False)) | options)
        launch(self.kernel, self.device, programs, *arguments, **options)

    def _settle(self, arguments: tuple[object, ...]) -> tuple[int, dict[str, int]]:
        tile, is_final = self.tiles[0], True
        if len(self.tiles) > 1 and self.extent[0] * self.extent[1] >= LARGE // 2:
            is_final = self._key in _tuned or not gpus.is_capturing(self.device)
            if is_final and self._key not in _tuned:
                _tuned[self._key] = autotune(self, arguments)
            tile = _tuned.get(self._key, tile)
        found = self.programs(tile.rows, tile.columns), self.constants | self.options(tile)
        self._settled = found if is_final else None
        return found
