"""The Triton AdamW step. `adamw_reference.py` defines it, and explains the roundings."""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    Int,
    amax_bits,
    bits_of,
    float_of,
    magnitudes,
    reciprocal,
    round_with_integers,
    scale_from_amax,
    to_float32,
    without_inf,
)
from float8_scalar.kernels.generic import adamw_folding, residuals

OCTAVE = tl.constexpr(1 << 23)
CODED = tl.constexpr(residuals.DROPPED)  # the `DROPPED` of a float8 parameter
TINY, HUGE = tl.constexpr(127 - 50 << 23), tl.constexpr(127 + 60 << 23)  # as bits
RANGE, KNEE = tl.constexpr(adamw_folding.RANGE), tl.constexpr(adamw_folding.KNEE)
SPAN, MAX_SLOPE = tl.constexpr(adamw_folding.SPAN), tl.constexpr(adamw_folding.MAX_SLOPE)


@triton.jit
def _unfold(m: tl.tensor, r: tl.tensor, scale: tl.tensor) -> tl.tuple:
    fields, stored = bits_of(scale), bits_of(r) & 0x7FFFFFFF
    knee, top, slope = (fields & 0xFF) << 23, (fields >> 8 & 0xFF) << 23, fields >> 16 & MAX_SLOPE
    depth = tl.minimum(tl.maximum(knee - OCTAVE - stored, -OCTAVE), 8 * OCTAVE)
    root = float_of(tl.maximum(tl.minimum(top - depth * slope, stored + 5 * OCTAVE), OCTAVE))
    is_low = (scale < 0) & (stored < knee - OCTAVE // 2)
    mean = tl.where(stored == 0, 0.0, m / float_of(stored) * root)
    return tl.where(is_low, mean, m), tl.where(is_low & (stored != 0), root, r)


@triton.jit
def _hypotenuse(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """It squares neither side. Magnitudes compare as their bits do, and so a NaN is the larger."""
    first, second = bits_of(a) & 0x7FFFFFFF, bits_of(b) & 0x7FFFFFFF
    larger = float_of(tl.maximum(first, second))
    ratio = float_of(tl.minimum(first, second)) / tl.maximum(larger, 2.0**-126)
    return larger * tl.sqrt(1 + ratio * ratio)


@triton.jit
def _fold(
    m: tl.tensor, r: tl.tensor, scale: tl.tensor, is_wide: tl.tensor,
    peak: tl.tensor, lowest: tl.tensor, least: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """Also gives which roots need a negative code to have a positive value."""
    bits, knee = tl.maximum(bits_of(r) & 0x7FFFFFFF, least), (peak >> 23) - KNEE
    is_low = is_wide & (r > 0) & (bits >> 23 < knee)
    top = (tl.max(tl.where(is_low, bits, 0), axis=1, keep_dims=True) >> 23) + 1
    slope = tl.minimum(tl.maximum((top - (lowest >> 23) + SPAN - 1) // SPAN, 1), MAX_SLOPE)
    depth = tl.minimum(tl.maximum((top << 23) - bits, 0) // slope, SPAN * OCTAVE)
    r = tl.where(is_low, float_of(((knee - 1) << 23) - depth), r)
    m = tl.where(is_low, m / float_of(bits) * r, m)
    fields = knee | top << 8 | slope << 16
    marked = ((bits_of(scale) - fields + OCTAVE - 1) & -OCTAVE) + fields
    return m, r, tl.where(is_wide, -float_of(marked), scale), is_wide & ~is_low


@triton.jit
def _rounded(
    values: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    POSITIVE: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of the codes, but for saturation."""
    eighth = values * (reciprocal(scale, NATIVE) * 0.125)
    spacing = bits_of(tl.maximum(tl.abs(eighth), 2.0**-9)) & 0x7F800000
    steps = tl.floor(tl.fma(eighth, float_of((257 << 23) - (1 << 32) - spacing), threshold))
    if POSITIVE:
        steps = tl.where((values > 0) & (steps < 1), 1.0, steps)
    return steps * float_of(spacing)


@triton.jit
def _store_codes(
    codes: tl.tensor, rounded: tl.tensor, inside: tl.tensor, NATIVE: tl.constexpr
) -> None:
    if NATIVE:
        tl.store(codes, rounded.to(tl.float8e4nv), inside)
    else:
        code = tl.where(rounded != rounded, 0x7F, round_with_integers(rounded, 0))
        tl.store(codes, code.to(tl.uint8), inside)


@triton.jit
def _noise(index: tl.tensor, step: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    mixed = (index.to(tl.uint32) + step.to(tl.uint32) * 0x632BE5AB) * 0x2C1B3C6D
    return (((mixed ^ (mixed >> 15)) * 0x297A2D39) >> (32 - DROPPED)).to(tl.int32)


@triton.jit
def _split(quotient: tl.tensor, noise: tl.tensor) -> tl.tuple:
    """`residuals.split`, with the value of each code."""
    size = tl.minimum(tl.abs(quotient), 448.0 + 127.0 / 8)
    fine = (bits_of(size) + noise) >> 12
    nearest = (fine + 128) >> 8
    low = float_of((bits_of(size + 2.0**-6) + (noise << 8)) & -(1 << 20)) - 2.0**-6
    is_normal, is_finite = size >= 2.0**-6, tl.abs(quotient) < float("inf")
    bits = tl.where(is_normal, nearest << 20, bits_of(low)) | (bits_of(quotient) >> 31 << 31)
    residual = tl.where(is_normal & is_finite, fine - (nearest << 8), 0)
    return float_of(tl.where(is_finite, bits, 0x7FC00000)), residual.to(tl.int8)


@triton.jit
def _round_stochastically(x: tl.tensor, noise: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    if DROPPED == 13:  # float16
        lift = tl.where(tl.abs(x) < 2.0**-14, 2.0**-14, 0.0)
        size = float_of((bits_of(tl.abs(x) + lift) + noise) & -(1 << DROPPED)) - lift
        rounded = bits_of(size) | (bits_of(x) >> 31 << 31)
    else:
        rounded = (bits_of(x) + noise) & -(1 << DROPPED)
    return tl.where(x == x, float_of(rounded), x)


@triton.jit
def _field(entries: tl.tuple, which: Int, AT: tl.constexpr) -> tl.tensor:
    value = entries[0][AT]
    for i in tl.static_range(1, len(entries)):
        value = tl.where(which == i, entries[i][AT], value)
    return value


@triton.jit
def _number(entries: tl.tuple, which: Int, AT: tl.constexpr) -> Int:
    return (_field(entries, which, AT) - 3) >> 1


@triton.jit
def _update(
    param: tl.tensor, grads: tl.tensor, mean: tl.tensor, mean_scale: tl.tensor,
    rms: tl.tensor, rms_scale: tl.tensor, own: tl.tensor, step: Int,
    first: Int, count: Int, length: Int, block: Int, columns: Int,
    residual: tl.tensor, old: tl.tensor, new_scales: tl.tensor, height: Int, per_row: Int,
    DROPPED: tl.constexpr, SCALE_WIDTH: tl.constexpr, NATIVE: tl.constexpr, REGULAR: tl.constexpr,
    BLOCKS: tl.constexpr, WIDTH: tl.constexpr, GENERAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Whether it has updated the blocks from `first` on. Only with `GENERAL` does it take folded
    ones, and values that are not finite or whose squares float32 lacks."""
    blocks, lanes = first + tl.arange(0, BLOCKS)[:, None], tl.arange(0, WIDTH)[None, :]
    has_block = blocks < count
    if REGULAR:  # in this form Triton can tell that every address and mask goes by 16
        length = (length >> 4) * 16
        block = WIDTH  # type: ignore[assignment]
    across = (length - 1) // block + 1
    along = blocks % across * block + lanes
    index = (blocks // across).to(tl.int64) * length + along
    inside = has_block & (along < length)
    if REGULAR:
        column = along
    else:
        inside &= lanes < block
        column = along % columns

    grad = tl.load(grads + index, inside, other=0.0).to(tl.float32)
    p = to_float32(tl.load(param + index, inside, other=0.0), 0)
    if DROPPED == CODED:
        row = blocks // across if REGULAR else index // columns
        at, has_scale = row // height * per_row, has_block if REGULAR else inside
        if SCALE_WIDTH and REGULAR and SCALE_WIDTH % WIDTH == 0:
            at += blocks % across * block // SCALE_WIDTH
        elif SCALE_WIDTH:
            at, has_scale = at + column // SCALE_WIDTH, inside
        lost = tl.load(residual + index, inside, other=0).to(tl.int32) << 12
        p = tl.where(p == 0, p, float_of(bits_of(p) + lost)) * tl.load(old + at, has_scale, 0.0)
    m = to_float32(tl.load(mean + index, inside, other=0.0), 0)
    r = to_float32(tl.load(rms + index, inside, other=0.0), 0)
    old_scale = tl.load(rms_scale + blocks, has_block, other=0.0)
    m_scale = tl.load(mean_scale + blocks, has_block, other=0.0)
    keep1, keep2, new = tl.load(own), tl.load(own + 2), tl.abs(grad * tl.load(own + 3))
    if GENERAL:
        m, r = _unfold(m * m_scale, r * old_scale, old_scale)
        m, r = m * keep1, _hypotenuse(r * keep2, new)
        peak = amax_bits(tl.max(magnitudes(r), axis=1, keep_dims=True))
    else:
        m, r = m * (m_scale * keep1), r * (old_scale * keep2)
        root = tl.sqrt(r * r + new * new)
        # The larger side shows if its square vanished. As unsigned bits, a NaN is the largest.
        bits = tl.maximum(bits_of(root).to(tl.uint32), bits_of(tl.maximum(r, new)).to(tl.uint32))
        r, peak = float_of(bits), tl.minimum(tl.max(bits, 1, keep_dims=True), HUGE).to(tl.int32)
    m, eps = m + grad * tl.load(own + 1), tl.load(own + 6)
    floor = tl.maximum(eps, 2.0**-126)
    direction = m * reciprocal(r + floor, NATIVE)

    least = tl.maximum(bits_of(eps * 0.0625), OCTAVE)
    below = tl.min(bits_of(r).to(tl.uint32) - 1, axis=1, keep_dims=True)  # a zero wraps around
    smallest = tl.minimum(below, 0x7F800000).to(tl.int32) + 1
    lowest, scale = tl.maximum(smallest, least), scale_from_amax(peak, 0, 0)
    is_wide = peak - lowest > RANGE * OCTAVE
    is_rare = is_wide | (old_scale < 0) | (smallest < TINY) | (peak >= HUGE)
    is_done = tl.max(is_rare.to(tl.int32)) <= GENERAL
    tl.debug_barrier()  # several threads read each old scale, and one overwrites it
    if is_done:
        p = p * tl.load(own + 4) - tl.load(own + 5) * direction
        if DROPPED == CODED:
            inverse = float_of((254 << 23) - bits_of(tl.load(new_scales + at, has_scale, 1.0)))
            p, kept = _split(p * inverse, _noise(index, step, DROPPED))
            _store_codes(param + index, p, inside, NATIVE)
            tl.store(residual + index, kept, inside)
        else:
            if DROPPED:
                p = _round_stochastically(p, _noise(index, step, DROPPED), DROPPED)
            tl.store(param + index, p.to(param.dtype.element_ty), inside)
        threshold = ((step * 10368889 + column * 12664745) & 0xFFFFFF).to(tl.float32) * 2.0**-24
        if GENERAL:
            m, r, scale, negated = _fold(m, r, scale, is_wide, peak, lowest, least)
            direction = m * reciprocal(r + floor, NATIVE)
            r = without_inf(r)
        rounded = _rounded(r, tl.abs(scale), threshold, True, NATIVE)
        following = direction * (tl.minimum(rounded, 448.0) * tl.abs(scale) + floor)
        m = without_inf(tl.where(r > 0, following, m)) if GENERAL else following
        if GENERAL:
            rounded = tl.where(negated, rounded * -1.0, rounded)
        _store_codes(rms + index, rounded, inside, NATIVE)
        tl.store(rms_scale + blocks, scale, has_block)
        scale = scale_from_amax(amax_bits(tl.max(tl.abs(m), axis=1, keep_dims=True)), 0, 0)
        _store_codes(mean + index, _rounded(m, scale, threshold, False, NATIVE), inside, NATIVE)
        tl.store(mean_scale + blocks, scale, has_block)
    return is_done


@triton.jit(noinline=True)
def _update_any(
    param: tl.tensor, grads: tl.tensor, mean: tl.tensor, mean_scale: tl.tensor,
    rms: tl.tensor, rms_scale: tl.tensor, own: tl.tensor, step: Int,
    first: Int, count: Int, length: Int, block: Int, columns: Int,
    residual: tl.tensor, old: tl.tensor, new_scales: tl.tensor, height: Int, per_row: Int,
    DROPPED: tl.constexpr, SCALE_WIDTH: tl.constexpr, NATIVE: tl.constexpr, REGULAR: tl.constexpr,
    BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Few programs get here, so this stays out of the others' way, and starts again from memory."""
    _update(
        param, grads, mean, mean_scale, rms, rms_scale, own, step, first, count, length, block,
        columns, residual, old, new_scales, height, per_row, DROPPED, SCALE_WIDTH,
        NATIVE, REGULAR, BLOCKS, WIDTH, True,
    )  # fmt: skip


@triton.jit
def adamw_blocks(
    entries: tl.tuple, steps: tl.tensor, factors: tl.tensor, first: Int, DROPPED: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    NATIVE: tl.constexpr, REGULAR: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """An entry is a `Slot`, then its first program, its count of blocks, its `moment_runs` and its
    last size. That of a float8 parameter goes on with its residual, and its `ScaleTable` with the
    count of scales in a row last. Each integer n arrives as 2 n + 3."""
    which = -1
    for i in tl.static_range(len(entries)):
        which += (2 * tl.program_id(0) + 3 >= entries[i][6]).to(tl.int32)
    param, grads = _field(entries, which, 0), _field(entries, which, 1)
    mean, mean_scale = _field(entries, which, 2), _field(entries, which, 3)
    rms, rms_scale = _field(entries, which, 4), _field(entries, which, 5)
    start = (tl.program_id(0) - _number(entries, which, 6)) * BLOCKS
    count, length = _number(entries, which, 7), _number(entries, which, 8)
    block, columns = length, length
    if not REGULAR:
        block, columns = _number(entries, which, 9), _number(entries, which, 10)
    residual, old, new_scales, height, per_row = mean, mean_scale, mean_scale, count, count
    if DROPPED == CODED:  # or else those five are not used
        residual, old = _field(entries, which, 11), _field(entries, which, 12)
        new_scales = _field(entries, which, 13)
        height, per_row = _number(entries, which, 14), _number(entries, which, 15)
    row = ((first - 3) >> 1) + which
    step, own = tl.load(steps + row).to(tl.int32), factors + 7 * row
    is_done = _update(
        param, grads, mean, mean_scale, rms, rms_scale, own, step, start, count, length, block,
        columns, residual, old, new_scales, height, per_row, DROPPED, SCALE_WIDTH,
        NATIVE, REGULAR, BLOCKS, WIDTH, False,
    )  # fmt: skip
    if not is_done:
        _update_any(
            param, grads, mean, mean_scale, rms, rms_scale, own, step, start, count, length, block,
            columns, residual, old, new_scales, height, per_row, DROPPED, SCALE_WIDTH,
            NATIVE, REGULAR, BLOCKS, WIDTH,
        )  # fmt: skip
