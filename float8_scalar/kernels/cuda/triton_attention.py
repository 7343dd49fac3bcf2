"""The Triton attention on float8 keys and values. `attention.py` explains its two launches.

A row is one query of one of the heads that share a key. Keys and values each come as their codes,
their scales, and the strides of both by batch, head and token.
"""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_dot import upcast
from float8_scalar.kernels.cuda.triton_formats import Int

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # unlike -inf, it can be taken from itself


@triton.jit
def _tile(
    codes: tl.tensor, scales: tl.tensor, strides: tl.tuple, batch: Int, head: Int,
    at: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr,
) -> tuple:  # fmt: skip
    columns = tl.arange(0, PADDED)[None, :]
    places = codes + batch * strides[0] + head * strides[1] + at[:, None] * strides[2] + columns
    found = tl.load(tl.multiple_of(places, (4, 4)), wanted[:, None] & (columns < WIDTH), other=0.0)
    scales += batch * strides[3] + head * strides[4] + at * strides[5]
    return found, tl.load(scales, wanted, other=0.0)


@triton.jit(do_not_specialize=["key_heads", "tokens", "spans"])
def attend_to_spans(
    query: tl.tensor,
    keys: tl.tensor, key_scales: tl.tensor, key_strides: tl.tuple,
    values: tl.tensor, value_scales: tl.tensor, value_strides: tl.tuple,
    mask: tl.tensor, mask_strides: tl.tuple, sums: tl.tensor, totals: tl.tensor,
    key_heads: Int, tokens: Int, spans: Int, scale: tl.tensor, softcap: tl.tensor,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, KEY_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    PADDED: tl.constexpr, TILE: tl.constexpr, ONE_MASK: tl.constexpr, CAPPED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:  # fmt: skip
    """For 16 rows and one span: the largest score, the total weight, and the weighted values.
    With `ONE_MASK`, all rows see the same tokens."""
    ROWS: tl.constexpr = GROUP * QUERIES
    PARTS: tl.constexpr = (ROWS + 15) // 16
    PRECISION: tl.constexpr = "tf32x3" if PTX else "ieee"
    span, pair = (
        tl.program_id(0) // PARTS % spans,
        (tl.program_id(0) // PARTS // spans).to(tl.int64),
    )
    batch, head = pair // key_heads, pair % key_heads
    rows, columns = tl.program_id(0) % PARTS * 16 + tl.arange(0, 16), tl.arange(0, PADDED)[None, :]
    has_row = rows[:, None] < ROWS
    places = query + (pair * ROWS + rows[:, None]) * KEY_WIDTH + columns
    q = tl.load(places, has_row & (columns < KEY_WIDTH), other=0.0)
    has_mask = tl.full((1, 1), True, tl.int1) if ONE_MASK else has_row
    if mask is not None:
        mask += batch * mask_strides[0]
        if not ONE_MASK:
            mask += (head * GROUP + rows[:, None] // QUERIES) * mask_strides[1]
            mask += rows[:, None] % QUERIES * mask_strides[2]
    largest, total = tl.full((16,), _LOWEST, tl.float32), tl.zeros((16,), tl.float32)
    weighted = tl.zeros((16, PADDED), tl.float32)
    length = tl.cdiv(tl.cdiv(tokens, spans), TILE) * TILE
    for start in tl.range(
        span * length, tl.minimum(span * length + length, tokens), TILE, num_stages=3
    ):
        at = (start + tl.arange(0, TILE)).to(tl.int64)
        wanted = at < tokens
        added = tl.where(has_mask & wanted[None, :], 0.0, -float("inf"))
        if mask is not None:
            given = tl.load(
                mask + at[None, :] * mask_strides[3], has_mask & wanted[None, :], other=0
            )
            if mask.dtype.element_ty == tl.int1:
                added = tl.where(given, added, -float("inf"))
            else:
                added += given.to(tl.float32)
            # A static cache's unused slots are not read.
            wanted &= tl.max(added, 0) != -float("inf")
        k, k_scale = _tile(
            keys, key_scales, key_strides, batch, head, at, wanted, KEY_WIDTH, PADDED
        )
        v, v_scale = _tile(
            values, value_scales, value_strides, batch, head, at, wanted, WIDTH, PADDED
        )
        scores = tl.dot(q, upcast(k, q.dtype, 0, PTX).T, input_precision=PRECISION)
        scores *= (k_scale * scale)[None, :]
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        scores = tl.where(added == -float("inf"), added, scores + added)
        highest = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp(scores - highest[:, None]), tl.exp(largest - highest)
        # Beside the tile's largest, the scales keep the weights within float16's range.
        unit = tl.maximum(tl.max(tl.abs(v_scale)), 2.0**-126)
        scaled = (weights * (v_scale / unit)[None, :]).to(q.dtype)
        partial = tl.dot(scaled, upcast(v, q.dtype, 0, PTX), input_precision=PRECISION)
        weighted = weighted * kept[:, None] + partial * unit
        largest, total = highest, total * kept + tl.sum(weights, 1)
    slots = (pair * ROWS + rows) * spans + span
    tl.store(totals + 2 * slots, largest, rows < ROWS)
    tl.store(totals + 2 * slots + 1, total, rows < ROWS)
    tl.store(sums + slots[:, None] * WIDTH + columns, weighted, has_row & (columns < WIDTH))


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
