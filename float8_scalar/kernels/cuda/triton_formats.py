"""Float8 arithmetic inside Triton kernels. FORMAT and RULE are the numbers of `kernels.ids`."""

from typing import TypeAlias

import triton
import triton.language as tl

# Triton reads the annotation `int` as 32 bits, and then also stops vectorising unit strides.
Int: TypeAlias = tl.tensor

INF_BITS = tl.constexpr(0x7F800000)
AMAX, POW2, MX, GIVEN, SPECULATIVE, DELAYED = (tl.constexpr(i) for i in range(6))
LOOSE_AMAX = tl.constexpr(6)  # for an activation, which is only held to within one code
RECIPROCAL = tl.constexpr("rcp.approx.ftz.f32 $0, $1;")


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def limit_of(FORMAT: tl.constexpr) -> tl.tensor:
    return tl.full((), 57344.0 if FORMAT % 2 else 240.0 if FORMAT == 2 else 448.0, tl.float32)


@triton.jit
def without_inf(x: tl.tensor) -> tl.tensor:
    """NaN in place of an inf, in one instruction."""
    return tl.fma(x, 0.0, x)


@triton.jit
def magnitudes(x: tl.tensor) -> tl.tensor:
    """For `tl.max`, which passes over a NaN. Triton 3.8 miscompiles the maxima that do not."""
    return tl.abs(without_inf(x))


@triton.jit
def amax_bits(largest: tl.tensor) -> tl.tensor:
    """From the maximum of `magnitudes`. They compare as integers, which atomics need."""
    return bits_of(tl.maximum(largest, 0.0))


@triton.jit
def reciprocal(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Within an ulp, for a normal `x` whose reciprocal is normal too."""
    if NATIVE:
        result = tl.inline_asm_elementwise(RECIPROCAL, "=r,r", [x], tl.float32, True, 1)
    else:
        result = tl.div_rn(tl.full(x.shape, 1.0, tl.float32), x)
    return result


@triton.jit
def _nearest_reciprocal(x: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Newton's steps are those of `div.rn`, without its test and call for extreme operands."""
    result = reciprocal(x, NATIVE)
    for _ in tl.static_range(2 if NATIVE else 0):
        result = tl.fma(tl.fma(x * -1.0, result, 1.0), result, result)
    return result


@triton.jit
def scale_from_amax(largest: tl.tensor, FORMAT: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    """`reference.scale_from_amax`, from the bits of the largest magnitude. It divides as `divide`
    does."""
    if RULE == MX:
        bits = (largest & INF_BITS) - ((15 if FORMAT % 2 else 7 if FORMAT == 2 else 8) << 23)
    else:
        LIMIT: tl.constexpr = 57344.0 if FORMAT % 2 else 240.0 if FORMAT == 2 else 448.0
        near = float_of(largest) * (1 / LIMIT)
        bits = bits_of(tl.fma(tl.fma(near, -LIMIT, float_of(largest)), 1 / LIMIT, near))
    bits = tl.maximum(bits, 1 << 23)
    if RULE == POW2:
        bits = (bits + 0x7FFFFF) & INF_BITS
    if RULE == SPECULATIVE:
        STEP: tl.constexpr = (4 if FORMAT % 2 else 2) << 23
        bits = ((bits + (STEP + 0x7FFFFF)) & -STEP) - (1 << 23)
    return float_of(bits)


@triton.jit
def round_with_integers(quotient: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Saturating round to nearest even; `round_magnitude` in csrc/scalar.h explains it."""
    SHIFT: tl.constexpr = 20 + FORMAT % 2
    LOWEST: tl.constexpr = (128 - (7 + 8 * (FORMAT % 2) + FORMAT // 2)) << 23
    magnitude = tl.minimum(bits_of(quotient) & 0x7FFFFFFF, bits_of(limit_of(FORMAT)))
    exponent = tl.maximum(magnitude & INF_BITS, LOWEST)
    adder = exponent + (SHIFT << 23)
    code = bits_of(float_of(magnitude) + float_of(adder)) - adder + ((exponent - LOWEST) >> SHIFT)
    signed = code | ((bits_of(quotient) >> 24) & 0x80)
    if FORMAT >= 2:
        signed = tl.where(code == 0, 0, signed)
    return signed.to(tl.uint8)


@triton.jit
def spread(scales: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """One value for each element of a tile, from one for each of its equal subtiles."""
    if len(scales.shape) == 0:
        result = scales
    else:
        DOWN: tl.constexpr = scales.shape[0]
        ACROSS: tl.constexpr = scales.shape[1]
        if (DOWN == 1 or DOWN == ROWS) and (ACROSS == 1 or ACROSS == COLUMNS):
            result = scales
        else:
            repeated = scales[:, None, :, None]
            repeated = tl.broadcast_to(repeated, (DOWN, ROWS // DOWN, ACROSS, COLUMNS // ACROSS))
            result = tl.reshape(repeated, (ROWS, COLUMNS))
    return result


@triton.jit
def divide(
    x: tl.tensor, scales: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr, RULE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`x / scale`, rounded as a division rounds, at one division for each scale. NaN for an inf.

    The product with the reciprocal can be an ulp off. One FMA gives its exact remainder, and
    another corrects it (Markstein). A power of two first brings the scale near 1, so that the
    remainder cannot underflow. Plain `/` is approximate in Triton, so it is not used.
    """
    one = tl.full(scales.shape, 1.0, tl.float32)
    if RULE == POW2 or RULE == MX or RULE == SPECULATIVE:  # noqa: SIM109  (Triton has no `in`)
        inverse = float_of((254 << 23) - bits_of(scales))
        quotient = without_inf(x) * spread(inverse, ROWS, COLUMNS)
    elif RULE == LOOSE_AMAX:
        quotient = without_inf(x) * spread(reciprocal(scales, NATIVE), ROWS, COLUMNS)
    else:
        if RULE == GIVEN:  # which may be zero, negative or infinite
            scales = tl.where(scales == 0, one, scales)
        factor = tl.where(tl.abs(scales) < 2.0**-48, one * 2.0**96, one)
        if RULE == GIVEN:
            factor = tl.where(tl.abs(scales) > 2.0**48, one * 2.0**-96, factor)
            factor = tl.where(scales < 0, factor * -1.0, factor)
            is_infinite = (bits_of(scales) & 0x7FFFFFFF) == INF_BITS
            divisor = tl.where(is_infinite, one, scales * factor)
            factor = tl.where(is_infinite, factor * 0.0, factor)
        else:
            divisor = scales * factor
        inverse = spread(_nearest_reciprocal(divisor, NATIVE), ROWS, COLUMNS)
        moved = without_inf(x) * spread(factor, ROWS, COLUMNS)
        near = moved * inverse
        excess = tl.fma(near, spread(divisor, ROWS, COLUMNS), moved * -1.0)
        quotient = tl.fma(excess * -1.0, inverse, near)
        if RULE != AMAX:  # the scale may be far too small, and finite overflow must saturate
            quotient = tl.where(tl.abs(near) > 2.0**20, near, quotient)
    return quotient


@triton.jit
def encode(
    x: tl.tensor, scales: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, NATIVE: tl.constexpr, RULE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`reference.encode` of a tile, as bytes. `scales` is a scalar, or one for each subtile."""
    quotient = divide(x, scales, ROWS, COLUMNS, NATIVE, RULE)
    if NATIVE:
        code = quotient.to(tl.float8e5 if FORMAT == 1 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        code = round_with_integers(quotient, FORMAT)
    if FORMAT != 0 or not NATIVE:  # an FMA's NaN is positive, and e4m3 has one such code
        code = tl.where(quotient != quotient, 0x80 if FORMAT >= 2 else 0x7F, code)
    if FORMAT == 1:
        kept = x
        if RULE == GIVEN:
            signs = tl.where(tl.abs(scales) < float("inf"), tl.where(scales < 0, -1.0, 1.0), 0.0)
            kept = x * spread(signs, ROWS, COLUMNS)
        code = tl.where(tl.abs(kept) == float("inf"), ((bits_of(kept) >> 24) & 0x80) | 0x7C, code)
    return code.to(tl.uint8)


@triton.jit
def to_float32(q: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Float32 from float8, which the GPU converts, or from bytes, which any GPU can."""
    if q.dtype == tl.uint8:
        BIAS: tl.constexpr = 7 + 8 * (FORMAT % 2) + FORMAT // 2
        code = q.to(tl.int32)
        rest = code & 0x7F
        bits = bits_of(float_of(rest << (20 + FORMAT % 2)) * (2.0 ** (127 - BIAS)))
        if FORMAT == 0:
            bits = tl.where(rest == 0x7F, 0x7FC00000, bits)
        elif FORMAT == 1:
            bits = tl.where(rest >= 0x7C, bits | INF_BITS, bits)
        else:
            bits = tl.where(code == 0x80, 0x7FC00000, bits)
        value = float_of(bits | ((code & 0x80) << 24))
    else:
        value = q.to(tl.float32)
    return value
