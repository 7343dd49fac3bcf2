"""Which kernel a product takes on a GPU.

An operand is described by its `Encoding`, with the summed dimension last, or by None if plain.
"""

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
    "no scale varies along the sum, but the rowwise kernel needs rowwise scales, e4m3 on the right "
    "and a bfloat16 result, and Windows lacks it, so the scales are applied after the product",
)
BLOCKWISE = Path("scaled_mm_blockwise", "cuBLAS has 1x128 and 128x128 scales on SM 9.0")
MX = Path("scaled_mm_mx", "the card has power-of-two scales for blocks of 32")
WEIGHT_ONLY = Path("triton_weight_only", "with few rows, weights are decoded as they are read")


def axes_of(encoding: Encoding) -> Axes:
    return encoding.grid or (WHOLE, WHOLE)


def is_mx(encoding: Encoding, card: Card) -> bool:
    power_of_two = isinstance(encoding.scale, str) and encoding.scale != "amax"
    return card.sm >= 100 and card.cuda >= (12, 8) and power_of_two and encoding.grid == _1X32


def _multiplies(a: Encoding, b: Encoding, card: Card) -> bool:
    """The libraries refuse e5m2 by e5m2."""
    return a.dtype in card.formats and b.dtype in card.formats and card.formats[0] in (a[0], b[0])


def choose_for_any_size(
    a: Encoding | None, b: Encoding | None, dtype: torch.dtype, card: Card
) -> Path | None:
    """The paths that sizes have no say in, which a compiled graph can hold as torch's own ops."""
    if a is None or b is None or dtype == torch.float64 or not _multiplies(a, b, card):
        return None
    grids = {axes_of(a), axes_of(b)}
    if grids == {(WHOLE, WHOLE)}:
        return TENSORWISE
    if any(depth != WHOLE for _, depth in grids):
        return None
    rowwise = grids <= {_PER_ROW, (WHOLE, WHOLE)} and b.dtype == card.formats[0]
    return ROWWISE if rowwise and card.cutlass and dtype == torch.bfloat16 else RESCALED


def _block_path(a: Encoding, b: Encoding, depth: int, card: Card) -> Path | None:
    if not _multiplies(a, b, card):
        return None
    if is_mx(a, card) and is_mx(b, card):
        return MX
    grids = {axes_of(a), axes_of(b)}
    if card.sm != 90 or card.cuda < (12, 9):
        return None
    # cuBLAS pads 128x128 scales to 4 along the sum, a layout that torch._scaled_mm cannot name.
    if (grids == {_1X128} and depth % 128 == 0) or (
        grids == {_1X128, _128X128} and depth % 512 == 0
    ):
        return BLOCKWISE
    return None


def _suits_triton(encoding: Encoding) -> bool:
    block, offset = axes_of(encoding)[1]
    return block is None or (block % 32 == 0 and offset == 0)


def choose_without_libraries(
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


def choose(
    a: Encoding | None, b: Encoding | None, rows: int, depth: int, dtype: torch.dtype, card: Card
) -> Path:
    path = choose_for_any_size(a, b, dtype, card)
    if path is None and a is not None and b is not None and dtype != torch.float64:
        path = _block_path(a, b, depth, card)
    return path or choose_without_libraries(a, b, rows, dtype, card)
