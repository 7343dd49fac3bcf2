"""The Triton AdamW step. `adamw_reference.py` defines it, and explains the roundings."""

import triton
import triton.language as tl

from float8_scalar.kernels.cuda.triton_formats import (
    Int,
    bits_of,
    finite_magnitude,
    float_of,
    round_with_integers,
    scale_from_amax,
    to_float32,
)
from float8_scalar.kernels.generic import adamw_folding

OCTAVE = tl.constexpr(1 << 23)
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
def _fold(m: tl.tensor, r: tl.tensor, eps: tl.tensor) -> tl.tuple:
    peak = tl.max(finite_magnitude(r), axis=1, keep_dims=True)
    bits = tl.maximum(bits_of(r) & 0x7FFFFFFF, tl.maximum(bits_of(eps * 0.0625), OCTAVE))
    bits = tl.where(r > 0, bits, 0x7F800000)
    lowest = tl.min(bits, axis=1, keep_dims=True)
    scale, is_wide = scale_from_amax(peak, 0, 0), peak - lowest > RANGE * OCTAVE
    if tl.max(is_wide.to(tl.int32)) > 0:
        knee = (peak >> 23) - KNEE
        is_low = is_wide & (bits >> 23 < knee)
        top = (tl.max(tl.where(is_low, bits, 0), axis=1, keep_dims=True) >> 23) + 1
        slope = tl.minimum(tl.maximum((top - (lowest >> 23) + SPAN - 1) // SPAN, 1), MAX_SLOPE)
        depth = tl.minimum(tl.maximum((top << 23) - bits, 0) // slope, SPAN * OCTAVE)
        r = tl.where(is_low, float_of(((knee - 1) << 23) - depth), r)
        m = tl.where(is_low, m / float_of(bits) * r, m)
        fields = knee | top << 8 | slope << 16
        marked = ((bits_of(scale) - fields + OCTAVE - 1) & -OCTAVE) + fields
        scale = tl.where(is_wide, -float_of(marked), scale)
    return m, r, scale


@triton.jit
def _store_codes(
    values: tl.tensor, scale: tl.tensor, codes: tl.tensor, inside: tl.tensor, threshold: tl.tensor,
    POSITIVE: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives the magnitudes that were stored."""
    inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), tl.abs(scale))
    quotient = tl.fma(values, 0.0, values * inverse)
    exponent = bits_of(tl.maximum(tl.abs(quotient), 2.0**-6)) & 0x7F800000
    steps = tl.floor(quotient * float_of((254 << 23) - exponent + (3 << 23)) + threshold)
    if POSITIVE:
        steps = tl.where((values > 0) & (steps < 1), 1.0, steps)
    rounded = steps * float_of(exponent - (3 << 23))
    if POSITIVE:
        rounded = float_of(bits_of(rounded) | (bits_of(scale) >> 31 << 31))
    if NATIVE:
        tl.store(codes, rounded.to(tl.float8e4nv), inside)
    else:
        code = tl.where(rounded != rounded, 0x7F, round_with_integers(rounded, 0))
        tl.store(codes, code.to(tl.uint8), inside)
    return tl.minimum(tl.abs(rounded), 448.0) * tl.abs(scale)


@triton.jit
def _round_stochastically(
    x: tl.tensor, index: tl.tensor, step: tl.tensor, DROPPED: tl.constexpr
) -> tl.tensor:
    mixed = (index.to(tl.uint32) + step.to(tl.uint32) * 0x632BE5AB) * 0x2C1B3C6D
    noise = ((mixed ^ (mixed >> 15)) * 0x297A2D39) >> (32 - DROPPED)
    if DROPPED == 13:  # float16
        lift = tl.where(tl.abs(x) < 2.0**-14, 2.0**-14, 0.0)
        size = float_of((bits_of(tl.abs(x) + lift) + noise.to(tl.int32)) & -(1 << DROPPED)) - lift
        rounded = bits_of(size) | (bits_of(x) >> 31 << 31)
    else:
        rounded = (bits_of(x) + noise.to(tl.int32)) & -(1 << DROPPED)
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
def adamw_blocks(
    entries: tl.tuple, steps: tl.tensor, factors: tl.tensor, first: Int, DROPPED: tl.constexpr,
    NATIVE: tl.constexpr, REGULAR: tl.constexpr, BLOCKS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """An entry is a `Slot`, then its first program, its count of blocks, its `moment_runs` and its
    last size. Each integer n arrives as 2 n + 3."""
    which = -1
    for i in tl.static_range(len(entries)):
        which += (2 * tl.program_id(0) + 3 >= entries[i][6]).to(tl.int32)
    blocks = (tl.program_id(0) - _number(entries, which, 6)) * BLOCKS + tl.arange(0, BLOCKS)[
        :, None
    ]
    has_block = blocks < _number(entries, which, 7)
    lanes = tl.arange(0, WIDTH)[None, :]
    if REGULAR:  # in this form Triton can tell that every address and mask goes by 16
        length = (_number(entries, which, 8) >> 4) * 16
        block = WIDTH
    else:
        length = _number(entries, which, 8)
        block = _number(entries, which, 9)
    across = (length - 1) // block + 1
    along = blocks % across * block + lanes
    index = (blocks // across).to(tl.int64) * length + along
    inside = has_block & (along < length)
    if REGULAR:
        column = along
    else:
        inside &= lanes < block
        column = along % _number(entries, which, 10)

    param, mean, rms = (
        _field(entries, which, 0),
        _field(entries, which, 2),
        _field(entries, which, 4),
    )
    mean_scale = _field(entries, which, 3) + blocks
    rms_scale = _field(entries, which, 5) + blocks
    row = ((first - 3) >> 1) + which
    step, own = tl.load(steps + row).to(tl.int32), factors + 7 * row
    grad = tl.load(_field(entries, which, 1) + index, inside, other=0.0).to(tl.float32)
    p = tl.load(param + index, inside, other=0.0).to(tl.float32)
    m = to_float32(tl.load(mean + index, inside, other=0.0), 0)
    r = to_float32(tl.load(rms + index, inside, other=0.0), 0)
    scale = tl.load(rms_scale, has_block, other=0.0)
    m, r = m * tl.load(mean_scale, has_block, other=0.0), r * scale
    if tl.min(scale) < 0:
        m, r = _unfold(m, r, scale)
    m = m * tl.load(own) + grad * tl.load(own + 1)
    # Magnitudes compare as their bits do, and so a NaN is the larger.
    old = bits_of(r * tl.load(own + 2)) & 0x7FFFFFFF
    new = bits_of(grad * tl.load(own + 3)) & 0x7FFFFFFF
    larger = float_of(tl.maximum(old, new))
    ratio = float_of(tl.minimum(old, new)) / tl.maximum(larger, 2.0**-126)
    r = larger * tl.sqrt(1 + ratio * ratio)
    p = p * tl.load(own + 4) - tl.load(own + 5) * m / (r + tl.load(own + 6))
    if DROPPED:
        p = _round_stochastically(p, index, step, DROPPED)
    tl.store(param + index, p.to(param.dtype.element_ty), inside)

    tl.debug_barrier()  # several threads read each old scale, and one overwrites it
    threshold = ((step * 10368889 + column * 12664745) & 0xFFFFFF).to(tl.float32) * 2.0**-24
    eps = tl.load(own + 6)
    m, r, scale = _fold(m, r, eps)
    rounded = _store_codes(r, scale, rms + index, inside, threshold, True, NATIVE)
    m = tl.where(r > 0, m * ((rounded + eps) / (r + eps)), m)
    tl.store(rms_scale, scale, has_block)
    scale = scale_from_amax(tl.max(finite_magnitude(m), axis=1, keep_dims=True), 0, 0)
    _store_codes(m, scale, mean + index, inside, threshold, False, NATIVE)
    tl.store(mean_scale, scale, has_block)
