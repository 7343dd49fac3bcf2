"""A Triton product for what torch has no kernel for: other blocks, and older GPUs."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from float8_scalar.blocks import EACH, WHOLE
from float8_scalar.compat import OpArgument
from float8_scalar.kernels.cuda import dot_operands, launching
from float8_scalar.kernels.cuda.launching import Tile
from float8_scalar.kernels.cuda.scaled_mm import aligned
from float8_scalar.kernels.ids import FORMAT_IDS
from float8_scalar.kernels.padding import pad, round_up, unpadded
from float8_scalar.kernels.scaled import Scaled
from float8_scalar.kernels.scales import refine
from float8_scalar.kernels.signatures import UNSUITED, ProductSignature

# Each thread holds two sums of a tile's share. With half a tile, two programs fit on a
# multiprocessor, and one multiplies while the other scales.
_TMA_TILES = (Tile(128, 128, 8, 255), Tile(64, 128, 4, 255))
_TILES = (Tile(128, 64, 8, 255), Tile(64, 64, 4, 255))
_LONGEST = 128


def refusal(signature: ProductSignature) -> str | None:
    a, b = signature.a, signature.b
    if a.scale_dtype is None or b.scale_dtype is None:
        return UNSUITED
    if refusal := launching.triton_refusal(signature):
        return refusal
    if 0 in (*a.shape, *b.shape, *(signature.shape or ())):
        return "an operand is empty"
    return dot_operands.refusal(a, dot_operands.transposed(b), signature.dtype)


def _scales(operand: Scaled) -> tuple[Tensor, tuple[int, int], int]:
    """Their strides along K and across rows, and how many rows share one, if whole tiles do.
    Otherwise each row gets its own, adjacent to the next row's, so that a tile loads a vector."""
    qdata, scale, grid = operand
    (block, offset), along_k = grid or (WHOLE, WHOLE)
    if block is None or (block % _LONGEST == 0 and not offset):
        return scale, scale.stride()[::-1] or (0, 0), block or 2**31 - 1  # type: ignore[return-value]
    each = refine(scale, qdata.shape, grid, (EACH, along_k)).t()
    each = aligned(pad(each, (each.shape[0], round_up(each.shape[1], 16) + _LONGEST)))
    return each, (each.shape[1], 1), 0


def _fit_descriptors(named: Mapping[str, OpArgument]) -> None:
    named["a"].block_shape[0], named["b"].block_shape[0] = named["TILE_R"], named["TILE_C"]


def arguments_of(
    a: Scaled, b: Scaled, native: bool, tma: bool
) -> tuple[list[object], dict[str, int]]:
    """Those of `scaled_tile`'s two operands, which have K last, and the constants that follow."""
    blocks = [(x.grid[1][0] or 0) if x.grid else 0 for x in (a, b)]
    # A ragged K is loaded byte by byte, which takes more registers.
    tile_k = math.gcd(128 if native and a.qdata.shape[1] % 16 == 0 else 64, *blocks)
    arguments: list[object] = []
    constants = {"TILE_K": tile_k, "TMA": tma}
    for name, x, block in zip("AB", (a, b), blocks, strict=True):
        scale, strides, shared = _scales(x)
        data = x.qdata if native else x.qdata.view(torch.uint8)
        source = dot_operands.descriptor(data, _LONGEST, tile_k) if tma else data
        arguments += source, scale, (*data.stride(), *strides)
        found = {"FORMAT": FORMAT_IDS[x.qdata.dtype], "BLOCK_K": block, "SHARED": shared}
        constants |= {f"{name}_{key}": value for key, value in found.items()}
    return arguments, constants


def run(
    signature: ProductSignature,
    a: Scaled,
    b: Scaled,
    bias: Tensor | None,
    shape: tuple[int, int] | None,
    *_: object,
) -> Tensor:
    gpu, (a, b) = signature.gpu, unpadded(a, b, shape)  # type: ignore[assignment]
    assert gpu is not None
    (m, k), n, pair = a.qdata.shape, b.qdata.shape[1], (a, b.t())
    native = all(gpu.has_native_upcast(x.qdata.dtype) for x in pair)
    tma = native and all(dot_operands.suits_tma(gpu, x.qdata) for x in pair)
    arguments, constants = arguments_of(*pair, native, tma)
    constants |= {"HAS_BIAS": bias is not None, "PTX": gpu.sm > 0}
    out = b.qdata.new_empty((m, n), dtype=signature.dtype)
    kernel = launching.triton_kernel("triton_product", "product_tiles")
    tiles, fit = (_TMA_TILES, _fit_descriptors) if tma else (_TILES, None)
    launcher = launching.Launcher(kernel, signature, (m, n), tiles, fit, **constants)
    launcher(*arguments, out if bias is None else bias.contiguous(), out, m, n, k)
    return out
