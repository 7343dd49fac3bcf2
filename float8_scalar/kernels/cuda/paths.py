"""Which kernels a product can take on a GPU.

An operand is described by its `Encoding`, with the summed dimension last, or by None if plain.
"""

from collections.abc import Iterator

import torch

from float8_scalar.blocks import EACH, WHOLE, Axes
from float8_scalar.kernels.cuda.cards import Card
from float8_scalar.kernels.scaled import Encoding, Path

WEIGHT_ONLY_MAX_ROWS = 64

_PER_ROW = (EACH, WHOLE)
_1X32 = (EACH, (32, 0))
_1X128 = (EACH, (128, 0))
_128X128 = ((128, 0), (128, 0))

TENSORWISE = Path("scaled_mm_tensorwise", "each operand has one scale")
ROWWISE = Path("scaled_mm_rowwise", "the scales are per row or per tensor")
RESCALED = Path(
    "scaled_mm_rescaled",
    "no scale varies along the sum, but torch's rowwise kernel needs rowwise scales, e4m3 on the "
    "right, a bfloat16 result and a sound build for the card, so the scales follow the product",
)
BLOCKWISE = Path("scaled_mm_blockwise", "cuBLAS has 1x128 and 128x128 scales on SM 9.0")
MX = Path("scaled_mm_mx", "the card has power-of-two scales for blocks of 32")
WEIGHT_ONLY = Path("triton_weight_only", "with few rows, weights are decoded as they are read")
IN_TORCH = (TENSORWISE, ROWWISE, RESCALED, BLOCKWISE, MX)


def _axes_of(encoding: Encoding) -> Axes:
    return encoding.grid or (WHOLE, WHOLE)


def is_mx(encoding: Encoding, card: Card) -> bool:
    power_of_two = isinstance(encoding.scale, str) and encoding.scale != "amax"
    return card.sm >= 100 and card.cuda >= (12, 8) and power_of_two and encoding.grid == _1X32


def _multiplies(a: Encoding, b: Encoding, card: Card) -> bool:
    """The libraries refuse e5m2 by e5m2."""
    dtypes = {a.dtype, b.dtype}
    return dtypes <= set(card.formats) and card.formats[0] in dtypes


def for_any_size(
    a: Encoding | None, b: Encoding | None, dtype: torch.dtype, card: Card
) -> tuple[Path, ...]:
    """The paths that sizes have no say in, which a compiled graph can hold as torch's own ops."""
    if a is None or b is None or dtype == torch.float64 or not _multiplies(a, b, card):
        return ()
    grids = {_axes_of(a), _axes_of(b)}
    if grids == {(WHOLE, WHOLE)}:
        return (TENSORWISE,)
    if any(depth != WHOLE for _, depth in grids):
        return ()
    rowwise = grids <= {_PER_ROW, (WHOLE, WHOLE)} and b.dtype == card.formats[0]
    fused = rowwise and card.cutlass and dtype == torch.bfloat16
    return (ROWWISE, RESCALED) if fused else (RESCALED,)


def _for_blocks(a: Encoding, b: Encoding, depth: int, card: Card) -> tuple[Path, ...]:
    if is_mx(a, card) and is_mx(b, card):
        return (MX,)
    # Torch tells the kind of scales by their shape, and takes one block of 128 for rowwise.
    if card.sm != 90 or card.cuda < (12, 9) or depth <= 128:
        return ()
    grids = {_axes_of(a), _axes_of(b)}
    vectors = grids == {_1X128} and depth % 128 == 0
    # cuBLAS pads 128x128 scales to 4 along the sum, a layout that torch._scaled_mm cannot name.
    tiles = grids == {_1X128, _128X128} and depth % 512 == 0
    return (BLOCKWISE,) if vectors or tiles else ()


def _suits_triton(encoding: Encoding) -> bool:
    block, offset = _axes_of(encoding)[1]
    return block is None or (block % 32 == 0 and offset == 0)


def _without_libraries(
    a: Encoding | None, b: Encoding | None, rows: int, dtype: torch.dtype, card: Card
) -> Path:
    if dtype == torch.float64:
        return Path("decode", "no float8 kernel gives float64")
    if b is None:
        return Path("decode", "the right operand is in high precision")
    if a is None and rows > WEIGHT_ONLY_MAX_ROWS:
        return Path("decode", f"with over {WEIGHT_ONLY_MAX_ROWS} plain rows, decoding costs little")
    if not card.triton:
        return Path("decode", f"torch has no such kernel on {card.name}, and Triton is not at hand")
    if not _suits_triton(b) or (a is not None and not _suits_triton(a)):
        return Path("decode", "the blocks along the sum are not multiples of 32")
    if a is None:
        return WEIGHT_ONLY
    return Path("triton", f"torch has no kernel for these formats, blocks and sizes on {card.name}")


def candidates(
    a: Encoding | None, b: Encoding | None, rows: int, depth: int, dtype: torch.dtype, card: Card
) -> Iterator[Path]:
    """The fastest first. Decoding can stand in for the last."""
    yield from for_any_size(a, b, dtype, card)
    if a is not None and b is not None and dtype != torch.float64 and _multiplies(a, b, card):
        yield from _for_blocks(a, b, depth, card)
    yield _without_libraries(a, b, rows, dtype, card)
