"""Float8 arithmetic inside Triton kernels. FORMAT and RULE are the numbers of `kernels.ids`."""

from typing import TypeAlias

import triton
import triton.language as tl

# Triton reads the annotation `int` as 32 bits, and then also stops vectorising unit strides.
Int: TypeAlias = tl.tensor

INF_BITS = tl.constexpr(0x7F800000)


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
def finite_magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|, or 0 if it is not finite. They compare as the magnitudes do.

    Integer maxima also keep clear of Triton 3.8's miscompiled NaN-propagating ones.
    """
    magnitude = bits_of(x) & 0x7FFFFFFF
    return tl.where(magnitude < INF_BITS, magnitude, 0)


@triton.jit
def scale_from_amax(largest: tl.tensor, FORMAT: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    """`reference.scale_from_amax`, from the bits of the largest magnitude."""
    if RULE == 2:
        bits = (largest & INF_BITS) - ((15 if FORMAT % 2 else 7 if FORMAT == 2 else 8) << 23)
    else:
        bits = bits_of(tl.div_rn(float_of(largest), limit_of(FORMAT)))
    bits = tl.maximum(bits, 1 << 23)
    if RULE == 1:
        bits = (bits + 0x7FFFFF) & INF_BITS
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
def encode(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """`reference.encode`, as bytes. Plain `/` is approximate in Triton, so it is not used."""
    quotient = tl.div_rn(x, tl.where(scale == 0, 1.0, scale))
    if NATIVE:
        code = quotient.to(tl.float8e5 if FORMAT == 1 else tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        code = round_with_integers(quotient, FORMAT)
    infinite = (bits_of(x) & 0x7FFFFFFF) == INF_BITS
    nan = quotient != quotient
    if FORMAT == 1:
        code = tl.where(infinite, ((bits_of(quotient) >> 24) & 0x80) | 0x7C, code)
    else:
        nan = nan | infinite
    return tl.where(nan, 0x80 if FORMAT >= 2 else 0x7F, code).to(tl.uint8)


@triton.jit
def decode(q: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Float32 from float8, which the card converts, or from bytes, which any card can."""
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
