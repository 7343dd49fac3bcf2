"""Launching Triton kernels over the tiles of a matrix, with the tile that the autotuner finds."""

import importlib
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


def register_limit(gpu: gpus.Gpu | None, registers: int) -> dict[str, int]:
    """An option of NVIDIA's launches. Without it, ptxas may spill a few to fit more programs."""
    return {"maxnreg": registers} if gpu is not None and gpu.sm > 0 else {}


@cache
def triton_kernel(module: str, name: str) -> Any:
    """Triton takes a while to import, so the files that hold its kernels load on first use."""
    return getattr(importlib.import_module(f"float8_scalar.kernels.cuda.{module}"), name)


_MAX_BUILT = 16384  # a cache that grows gives attention new sizes forever
# What Triton built for a launch, bound to its programs, and the constants after its arguments.
_built: dict[Hashable, tuple[Callable[..., None], tuple[object, ...]]] = {}


def _kinds(arguments: tuple[OpArgument, ...]) -> Hashable:
    """All that Triton can specialise a kernel on, on an NVIDIA GPU."""
    return tuple(
        [
            (each.dtype, each.data_ptr() % 16)
            if isinstance(each, Tensor)
            else _kinds(each)
            if type(each) is tuple
            else each
            for each in arguments
        ]
    )


def launch(
    kernel: Any, device: torch.device, programs: int, /, *args: object, **options: object
) -> None:
    """On the current stream of `device`. Triton takes several times as long to look a kernel up as
    to launch it, so a launch like an earlier one goes straight to what that one built."""
    if device.index is not None and device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):  # Triton knows only the current device
            return launch(kernel, device, programs, *args, **options)
    if options.get("TMA") or torch.version.hip:  # `_kinds` knows no descriptor, nor AMD's rules
        kernel[(programs,)](*args, **options)
        return None
    key = kernel.fn, device.index, programs, _kinds(args), *options.items()
    if found := _built.get(key):
        return found[0](*args, *found[1])
    if built := kernel[(programs,)](*args, **options):  # the interpreter builds nothing
        if len(_built) >= _MAX_BUILT:
            _built.clear()
        rest = list(inspect.signature(kernel.fn).parameters.values())[len(args) :]
        _built[key] = built[programs, 1, 1], tuple(options.get(p.name, p.default) for p in rest)
    return None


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
        self._gpu = signature.gpu
        self._key = kernel, signature.device, signature.dtype, tiles, tuple(constants.items())
        self._settled: tuple[int, dict[str, int]] | None = None

    def options(self, tile: Tile) -> dict[str, int]:
        options = {"TILE_R": tile.rows, "TILE_C": tile.columns, "num_warps": tile.warps}
        return options | register_limit(self._gpu, tile.registers)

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
