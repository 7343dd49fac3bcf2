"""The Triton attention on float8 keys and values. `attention.py` explains its two launches.

A row is one query of one of the heads that share a key. Keys and values each come as their codes,
their scales, and strides: the codes' by batch and head, then the scales' by those and by token. The
codes' stride by token is a constant, STEP, which takes the arithmetic out of their addresses.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_dot import upcast
from float8_scalar.kernels.cuda.triton_formats import INF_BITS, Int, amax_bits, float_of, magnitudes

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # unlike -inf, it can be taken from itself
# Two float16 values from two pairs of codes. Triton's shifts and casts take three times as long.
_UNPAIRING = """{{
    .reg .b32 sorted;
    .reg .b16 even, odd;
    prmt.b32 sorted, $1, 0, 0x3120;
    mov.b32 {{even, odd}}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, {};
}}"""
_EVEN_CODES, _ODD_CODES = (tl.constexpr(_UNPAIRING.format(half)) for half in ("even", "odd"))


@triton.jit
def _tile(
    codes: tl.tensor, scales: tl.tensor, strides: tl.tuple, batch: Int, head: Int, start: Int,
    wanted: tl.tensor, STEP: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tuple:  # fmt: skip
    """The codes come in pairs, since a GPU can transpose 16-bit elements as it loads them."""
    tokens, pairs = tl.arange(0, wanted.shape[0]), tl.arange(0, PADDED // 2)[None, :]
    first = codes + batch * strides[0] + head * strides[1] + tl.cast(start, tl.int64) * STEP
    places = first.to(tl.pointer_type(tl.uint16)) + (tokens[:, None] * (STEP // 2) + pairs)
    inside = wanted[:, None] & (pairs < WIDTH // 2)
    found = tl.load(tl.multiple_of(places, (4, 4)), inside, other=0)
    scales += batch * strides[2] + head * strides[3] + (start + tokens).to(tl.int64) * strides[4]
    return found, tl.load(scales, wanted, other=0.0)


@triton.jit
def _dot(
    x: tl.tensor, pairs: tl.tensor, total: tl.tensor, ODD: tl.constexpr,
    NATIVE: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total + x @ codes`, for the even or the odd code of each pair."""
    if NATIVE:
        TEXT: tl.constexpr = _ODD_CODES if ODD else _EVEN_CODES
        values = tl.inline_asm_elementwise(TEXT, "=r,r", [pairs], tl.float16, True, 2)
    else:
        values = upcast((pairs >> 8 if ODD else pairs).to(tl.uint8), x.dtype, 0, PTX)
    return tl.dot(x, values.to(x.dtype), total, input_precision="tf32x3" if PTX else "ieee")


@triton.jit
def _queries(places: tl.tensor, inside: tl.tensor) -> tuple:
    """The even and odd elements, and the power of two that each row lacks. A GPU turns two codes
    into float16 in one instruction, so bfloat16 rows are moved into that range."""
    even, odd = tl.load(places, inside, other=0.0), tl.load(places + 1, inside, other=0.0)
    unit = tl.full((places.shape[0], 1), 1.0, tl.float32)
    if even.dtype == tl.bfloat16:
        wide_even, wide_odd = even.to(tl.float32), odd.to(tl.float32)
        largest = tl.max(tl.maximum(magnitudes(wide_even), magnitudes(wide_odd)), 1, keep_dims=True)
        exponent = tl.maximum((amax_bits(largest) & INF_BITS) - (14 << 23), 1 << 23)
        unit, inverse = float_of(exponent), float_of((254 << 23) - exponent)
        even, odd = (wide_even * inverse).to(tl.float16), (wide_odd * inverse).to(tl.float16)
    return even, odd, unit


@triton.jit
def _added(mask: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """What a mask adds to the scores."""
    given = tl.load(mask, inside, other=0)
    if mask.dtype.element_ty == tl.int1:
        added = tl.where(given, 0.0, -float("inf"))
    else:
        added = tl.where(inside, given.to(tl.float32), -float("inf"))
    return added


@triton.jit(do_not_specialize=["key_heads", "tokens", "spans"])
def attend_to_spans(
    query: tl.tensor,
    keys: tl.tensor, key_scales: tl.tensor, key_strides: tl.tuple,
    values: tl.tensor, value_scales: tl.tensor, value_strides: tl.tuple,
    mask: tl.tensor, mask_strides: tl.tuple, sums: tl.tensor, totals: tl.tensor,
    key_heads: Int, tokens: Int, spans: Int, scale: tl.tensor, softcap: tl.tensor,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    KEY_STEP: tl.constexpr, STEP: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr,
    ONE_MASK: tl.constexpr, CAPPED: tl.constexpr, NATIVE: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """For 16 rows and one span: the largest score, the total weight, and the weighted values.
    With `ONE_MASK`, all rows see the same tokens."""
    ROWS: tl.constexpr = GROUP * QUERIES
    PARTS: tl.constexpr = (ROWS + 15) // 16
    span = tl.program_id(0) // PARTS % spans
    pair = (tl.program_id(0) // PARTS // spans).to(tl.int64)
    batch, head = pair // key_heads, pair % key_heads
    rows = tl.program_id(0) % PARTS * 16 + tl.arange(0, 16)
    has_row, columns = rows[:, None] < ROWS, 2 * tl.arange(0, PADDED // 2)[None, :]
    places = query + (pair * ROWS + rows[:, None]) * KEY_WIDTH + columns
    q_even, q_odd, q_unit = _queries(places, has_row & (columns < KEY_WIDTH))
    if mask is not None:
        mask += batch * mask_strides[0]
        if not ONE_MASK:
            mask += (head * GROUP + rows[:, None] // QUERIES) * mask_strides[1]
            mask += rows[:, None] % QUERIES * mask_strides[2]
    largest, total = tl.full((16,), _LOWEST, tl.float32), tl.zeros((16,), tl.float32)
    zeros = tl.zeros((16, PADDED // 2), tl.float32)
    even, odd = zeros, zeros
    length = tl.cdiv(tl.cdiv(tokens, spans), TILE) * TILE
    last = tl.minimum(span * length + length, tokens)
    for start in tl.range(span * length, last, TILE, num_stages=3):
        wanted = tl.arange(0, TILE) < tokens - start
        at = (start + tl.arange(0, TILE)).to(tl.int64) * mask_strides[3]
        if mask is None:
            added = tl.where(wanted, 0.0, -float("inf"))[None, :]
        elif ONE_MASK:
            each = _added(mask + at, wanted)
            added, wanted = each[None, :], each != -float("inf")  # unused slots are not read
        else:
            added = _added(mask + at[None, :], has_row & wanted[None, :])
            wanted = tl.max(added, 0) != -float("inf")
        k, k_scale = _tile(
            keys, key_scales, key_strides, batch, head, start, wanted, KEY_STEP, KEY_WIDTH, PADDED
        )
        v, v_scale = _tile(
            values, value_scales, value_strides, batch, head, start, wanted, STEP, WIDTH, PADDED
        )
        scores = _dot(q_even, k.T, tl.zeros((16, TILE), tl.float32), False, NATIVE, PTX)
        scores = _dot(q_odd, k.T, scores, True, NATIVE, PTX) * q_unit * (k_scale * scale)[None, :]
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        scores = tl.where(added == -float("inf"), added, scores + added)
        highest = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - highest[:, None]), tl.exp(largest - highest)
        # Beside the row's largest, the weighted scales are within float16's range.
        scaled = weights * v_scale[None, :]
        unit = tl.maximum(tl.max(tl.abs(scaled), 1, keep_dims=True), 2.0**-126)
        scaled = (scaled * (1 / unit)).to(q_even.dtype)
        even = even * kept[:, None] + _dot(scaled, v, zeros, False, NATIVE, PTX) * unit
        odd = odd * kept[:, None] + _dot(scaled, v, zeros, True, NATIVE, PTX) * unit
        largest, total = highest, total * kept + tl.sum(weights, 1)
    slots = (pair * ROWS + rows) * spans + span
    tl.store(totals + 2 * slots, largest, rows < ROWS)
    tl.store(totals + 2 * slots + 1, total, rows < ROWS)
    tl.store(sums + slots[:, None] * WIDTH + columns, even, has_row & (columns < WIDTH))
    tl.store(sums + slots[:, None] * WIDTH + columns + 1, odd, has_row & (columns < WIDTH))


@triton.jit(do_not_specialize=["heads", "spans"])
def join_spans(
    sums: tl.tensor, totals: tl.tensor, out: tl.tensor, heads: Int, spans: Int,
    QUERIES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, MAX_SPANS: tl.constexpr,
) -> None:  # fmt: skip
    """A query that may see no token gets zeros."""
    row, each, columns = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, MAX_SPANS),
        tl.arange(0, PADDED),
    )
    slots, has_span = row * spans + each, each < spans
    largest = tl.load(totals + 2 * slots, has_span, other=_LOWEST)
    weights = tl.exp(largest - tl.max(largest))
    total = tl.sum(weights * tl.load(totals + 2 * slots + 1, has_span, other=0.0))
    inside = has_span[:, None] & (columns[None, :] < WIDTH)
    found = tl.load(sums + slots[:, None] * WIDTH + columns[None, :], inside, other=0.0)
    result = tl.where(total == 0, 0.0, tl.sum(found * weights[:, None], 0) / total)
    head = row // QUERIES
    at = (head // heads * QUERIES + row % QUERIES) * heads + head % heads
    tl.store(out + at * WIDTH + columns, result.to(out.dtype.element_ty), columns < WIDTH)
