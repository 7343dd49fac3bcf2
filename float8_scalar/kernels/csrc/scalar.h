/* One element at a time: the portable kernels, and the edges of the vector ones. */
#ifndef FLOAT8_SCALAR_H
#define FLOAT8_SCALAR_H

#include "kernels.h"

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* The code of a finite magnitude in a small format, rounded to nearest, ties to even. Adding a
 * power of two whose last place is the format's step makes the processor do the rounding. */
INLINE uint32_t round_magnitude(uint32_t magnitude, int mantissa_bits, int bias) {
    uint32_t smallest_normal = (uint32_t)(128 - bias) << 23, shift = 23 - mantissa_bits;
    uint32_t exponent = MAX(magnitude & INF_BITS, smallest_normal);
    uint32_t adder = exponent + (shift << 23);
    uint32_t steps = bits_of(float_of(magnitude) + float_of(adder)) - adder;
    return steps + ((exponent - smallest_normal) >> shift);
}

INLINE float half_to_float(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, rest = half & 0x7FFF;
    if (rest >= 0x7C00) return float_of(sign | INF_BITS | rest << 13);
    if (rest >= 0x0400) return float_of(sign | ((rest << 13) + (112u << 23)));
    return float_of(sign | bits_of((float)rest * 0x1p-24f));
}

/* What a code's bits, moved into a half, must be multiplied by: the two exponent biases differ. */
INLINE float widen_factor(FormatId id) { return id == E4M3 ? 256.0f : 1.0f; }

INLINE float load_one(const char *x, Dtype dtype, int64_t i) {
    if (dtype == FLOAT32) return ((const float *)x)[i];
    uint32_t half = ((const uint16_t *)x)[i];
    return dtype == BFLOAT16 ? float_of(half << 16) : half_to_float(half);
}

INLINE void store_one(char *out, Dtype dtype, int64_t i, float value) {
    uint32_t bits = bits_of(value), magnitude = bits & ~SIGN_BIT;
    if (dtype == FLOAT32)
        ((float *)out)[i] = value;
    else if (magnitude > INF_BITS)
        ((uint16_t *)out)[i] = 0x7FFF;
    else if (dtype == BFLOAT16)
        ((uint16_t *)out)[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    else
        ((uint16_t *)out)[i] =
            (bits >> 16 & 0x8000) | round_magnitude(MIN(magnitude, bits_of(65536.0f)), 10, 15);
}

INLINE uint32_t finite_magnitude(float value) {
    uint32_t magnitude = bits_of(value) & ~SIGN_BIT;
    return magnitude < INF_BITS ? magnitude : 0;
}

INLINE float divisor_of(float scale) { return scale == 0 ? 1.0f : scale; }

INLINE uint8_t encode_one(float x, float divisor, const Format *format) {
    uint32_t bits = bits_of(x / divisor), magnitude = bits & ~SIGN_BIT, sign = bits >> 24 & 0x80;
    bool infinite = (bits_of(x) & ~SIGN_BIT) == INF_BITS;
    if (magnitude > INF_BITS || (infinite && !format->has_inf))
        return format->unsigned_zero ? 0x80 : 0x7F;
    if (infinite) return sign | 0x7C;
    magnitude = MIN(magnitude, bits_of(format->max));
    uint32_t code = round_magnitude(magnitude, format->mantissa_bits, format->bias);
    return format->unsigned_zero && code == 0 ? 0 : sign | code;
}

/* Calls an inline function with the dtype as a constant, so that its loops do not test it. */
#define WITH_DTYPE(dtype, function, ...)                              \
    ((dtype) == FLOAT32    ? function(FLOAT32, __VA_ARGS__)           \
     : (dtype) == BFLOAT16 ? function(BFLOAT16, __VA_ARGS__)          \
                           : function(FLOAT16, __VA_ARGS__))

#endif
