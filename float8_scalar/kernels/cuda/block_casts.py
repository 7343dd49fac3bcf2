"""Operand casts with a scale for each row, column or block, on Triton."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar.blocks import WHOLE, Grid, scale_shape
from float8_scalar.cast import Cast
from float8_scalar.kernels.computed import Matrix
from float8_scalar.kernels.cuda.cast_inputs import (
    FUSES_IN_INDUCTOR,
    input_argument,
    input_constants,
    input_refusal,
    rule_id,
)
from float8_scalar.kernels.cuda.launching import Launcher, Tile, triton_kernel
from float8_scalar.kernels.ids import FORMAT_IDS
from float8_scalar.kernels.padding import pad, padded_shape
from float8_scalar.kernels.scaled import CastState, Prepared, Scaled
from float8_scalar.kernels.signatures import UNSUITED, OperandSignature, Signature, dense_strides

DO_NOT_NEST = "these blocks and its tiles do not nest"
_TILE_ELEMENTS = 4096
_WIDEST_TILE = 16384


def blocks_of(grid: Grid) -> list[int]:
    """As the kernels take them: 0 for a whole dimension."""
    return [block or 0 for block, _ in grid or (WHOLE, WHOLE)]


def tiles_for(shape: Sequence[int], grids: Sequence[Grid], square: bool) -> tuple[Tile, ...]:
    """Those that nest with the blocks. Column-major reads and writes need `square` ones."""
    blocks = [blocks_of(grid) for grid in grids]
    down, across = blocks[0]
    if square or any(down > 1 or (down, across) == (0, 1) for down, across in blocks):
        wanted = [max(b[dim] if b[dim] <= 128 else 0 for b in blocks) for dim in (0, 1)]
        tiles = [Tile(64, 64, 8), Tile(64, 128, 8), Tile(128, 64, 8)]
        tiles = [t for t in tiles if t.rows >= wanted[0] and t.columns >= wanted[1]]
        tiles = tiles or [Tile(128, 128, 16)]
    else:  # a wide tile holds a whole row's block, so a rowwise cast reads its input once
        length = across or shape[1]
        width = 1 << ((length if down == 1 and length <= _WIDEST_TILE else 1) - 1).bit_length()
        width = max(width, _TILE_ELEMENTS if shape[0] == 1 else 128)
        tiles = [Tile(max(1, _TILE_ELEMENTS // width), width, max(4, width // 1024))]
    if any(offset for grid in grids for _, offset in grid or ()):
        return ()
    return tuple(
        tile
        for tile in tiles
        if all(
            b % t == 0 or t % b == 0 for each in blocks for b, t in zip(each, tile[:2], strict=True)
        )
    )


def _tiles(signature: OperandSignature, shape: Sequence[int]) -> tuple[Tile, ...]:
    square = signature.along_columns is not None or signature.op in ("gated", "gated_backward")
    is_row_major = signature.strides is None or signature.strides[0][1] == 1
    square |= not is_row_major
    tiles = tiles_for(shape, [cast.grid for cast in signature.casts], square)
    if signature.op == "gated_backward":  # two tiles are in registers at once
        return tuple(
            t._replace(warps=8, registers=128 if t[:2] == (64, 64) else 255) for t in tiles
        )
    assert signature.gpu is not None
    casts, gpu = signature.casts, signature.gpu
    is_light = signature.op is None and signature.dtype.itemsize == 2 and not signature.same
    is_light &= is_row_major and all(gpu.has_native_cast(each.dtype) for each in casts)
    if is_light and tiles and len(casts) == 2 and 1 < blocks_of(casts[1].grid)[0] <= tiles[0].rows:
        # With 64 elements, a thread's share of finding the columns' scales costs half as much.
        warps = tiles[0].rows * tiles[0].columns // 2048
        fits = warps == 8 and gpu.sm == 90  # in 128 registers, which leave room for two programs
        return (tiles[0]._replace(warps=warps, registers=128 if fits else 168),)
    return tiles


def refusal(signature: OperandSignature) -> str | None:
    if any(cast.scaling == "delayed" for cast in signature.casts):
        return UNSUITED
    if refusal := input_refusal(signature):
        return refusal
    blocks = [block for each in signature.casts for block in blocks_of(each.grid)]
    is_given = all(cast.scaling == "fixed" for cast in signature.casts)
    if signature.tracer and signature.op is None and (max(blocks) <= 1 or is_given):
        return FUSES_IN_INDUCTOR
    shape = padded_shape([size or 256 for size in signature.shape])
    if not (tiles := _tiles(signature, shape)):
        return DO_NOT_NEST
    assert signature.gpu is not None
    native = all(signature.gpu.has_native_cast(each.dtype) for each in signature.casts)
    spills = signature.input_format is not None and not native
    spills |= signature.op == "gated_backward" and signature.gpu.sm not in (0, 90)
    if spills and tiles[0][:2] == (128, 128):
        return "on this GPU, these two tiles do not fit in registers"
    return None


def _numbered(first: dict[str, int], last: dict[str, int]) -> dict[str, int]:
    return {f"{name}{i}": v for i, each in enumerate((first, last)) for name, v in each.items()}


def block_constants(grid: Grid) -> dict[str, int]:
    return dict(zip(("BLOCK_R", "BLOCK_C"), blocks_of(grid), strict=True))


def measurer(
    signature: Signature, extent: Sequence[int], tile: Tile, grids: Sequence[Grid], **inputs: int
) -> Launcher:
    kernel = triton_kernel("triton_block_casts", "measure_blocks")
    blocks = _numbered(block_constants(grids[0]), block_constants(grids[-1]))
    return Launcher(kernel, signature, extent, (tile,), **inputs, COUNT=len(grids), **blocks)


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    measured: dict[Grid, tuple[int, ...]]  # the scales' shapes, where a block spans tiles
    measure: Launcher | None
    round: Launcher


def _plan(signature: OperandSignature, padded: bool) -> _Plan:
    assert signature.gpu is not None
    shape = padded_shape(signature.shape) if padded else signature.shape
    tiles = _tiles(signature, shape)
    constants, measured = [], {}
    for cast in signature.casts:
        dtype, grid = cast.dtype, cast.grid
        spans = enumerate(zip(blocks_of(grid), shape, strict=True))
        is_local = all(
            (block or size) <= min(t[dim] for t in tiles) for dim, (block, size) in spans
        )
        if not is_local and cast.scaling != "fixed":
            measured[grid] = scale_shape(shape, grid)
        format = {"FORMAT": FORMAT_IDS[dtype], "NATIVE": signature.gpu.has_native_cast(dtype)}
        rule = {"RULE": rule_id(signature, cast.scaling), "LOCAL": bool(is_local)}
        constants.append(format | rule | block_constants(grid))
    inputs = input_constants(signature)
    launcher = Launcher(
        triton_kernel("triton_block_casts", "cast_blocks"),
        signature,
        shape,
        tiles,
        **inputs,
        COUNT=len(constants),
        SAME=signature.same,
        COLUMN_MAJOR0=signature.along_rows is None,
        **_numbered(constants[0], constants[-1]),
    )
    measure = measurer(signature, shape, tiles[-1], list(measured), **inputs) if measured else None
    return _Plan(shape, measured, measure, launcher)


class _Layout(NamedTuple):
    side: int  # 0 for the cast along rows
    dtype: torch.dtype
    grid: Grid
    strides: tuple[int, ...]
    scales: tuple[int, ...]
    scale_strides: tuple[int, ...]
    is_native: bool  # else Triton refuses a pointer to the format


@lru_cache(maxsize=1024)
def bind(signature: OperandSignature, padded: bool = True) -> Callable[..., list[Prepared]]:
    shape, measured, measure, launcher = _plan(signature, padded)
    device, wide, sizes = signature.device, torch.float32, (*signature.shape, *shape)
    layouts: list[_Layout] = []
    for side, each in enumerate((signature.along_rows, signature.along_columns)):
        if each is not None:
            strides = (1, shape[0]) if side else (shape[1], 1)
            scales = scale_shape(shape, each.grid)
            scale_strides = dense_strides(scales) if scales else ()
            is_native = bool(launcher.constants[f"NATIVE{len(layouts)}"])
            layouts.append(
                _Layout(side, each.dtype, each.grid, strides, scales, scale_strides, is_native)
            )

    def cast(
        x: Matrix, rows: Cast | None, columns: Cast | None, *states: CastState
    ) -> list[Prepared]:
        results, to_raise, targets = [], [], []
        for _state in states:
            maxima = {}
            for grid, size in measured.items():
                maxima[grid] = torch.zeros(size, dtype=wide, device=device)
            made: list[Scaled | None] = [None, None]
            outputs: tuple[Tensor, ...] = ()
            for side, dtype, grid, strides, scales, scale_strides, is_native in layouts:
                if side and signature.same and made[0]:
                    scale = made[0].scale
                elif (given := columns if side else rows) and isinstance(given.scale, Tensor):
                    scale = pad(given.scale, scales, 1).contiguous()
                else:
                    scale = torch.empty_strided(scales, scale_strides, dtype=wide, device=device)
                qdata = torch.empty_strided(shape, strides, dtype=dtype, device=device)
                made[side] = Scaled(qdata, scale, grid)
                codes = qdata if is_native else qdata.view(torch.uint8)
                outputs += codes, scale, maxima.get(grid, scale)
            results.append(Prepared(made[0], made[1], None))
            to_raise.append(tuple(maxima.values()))
            targets.append(outputs[:3] + outputs[-3:])
        source = input_argument(signature, x)
        if measure is not None:
            measure(source, sizes, tuple(to_raise))
        launcher(source, sizes, tuple(targets))
        return results

    def cast_rows(x: Tensor, *_: object) -> list[Prepared]:
        """The same for a served layer's input, where the loops would take as long as the rest."""
        _side, dtype, grid, strides, scales, scale_strides, is_native = layouts[0]
        qdata = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        scale = torch.empty_strided(scales, scale_strides, dtype=wide, device=device)
        outputs = qdata if is_native else qdata.view(torch.uint8), scale, scale
        launcher((x, *signature.strides[0]), sizes, (outputs * 2,))
        return [Prepared(Scaled(qdata, scale, grid), None, None)]

    is_simple = not (signature.along_columns or signature.op or measure)
    return cast_rows if is_simple and signature.casts[0].scaling != "fixed" else cast
