/* The formats, and casts of one run in plain C for any processor. */
#include <math.h>

#include "scalar.h"

Format formats[FORMAT_COUNT] = {
    {E4M3, 448.0f, 3, 7, false, false, {0}},
    {E5M2, 57344.0f, 2, 15, true, false, {0}},
    {E4M3_FNUZ, 240.0f, 3, 8, false, true, {0}},
    {E5M2_FNUZ, 57344.0f, 2, 16, false, true, {0}},
};

static float value_of(const Format *format, int code) {
    int bits = format->mantissa_bits;
    int exponent = (code & 0x7F) >> bits, mantissa = code & ((1 << bits) - 1);
    int steps = exponent ? mantissa + (1 << bits) : mantissa;
    float magnitude = ldexpf((float)steps, MAX(exponent, 1) - format->bias - bits);
    if (format->unsigned_zero && code == 0x80) return NAN;
    if (magnitude > format->max) magnitude = format->has_inf && !mantissa ? INFINITY : NAN;
    return code & 0x80 ? -magnitude : magnitude;
}

void fill_format_tables(void) {
    for (int id = 0; id < FORMAT_COUNT; id++)
        for (int code = 0; code < 256; code++)
            formats[id].values[code] = value_of(&formats[id], code);
}

INLINE void amax_as(Dtype dtype, const char *x, int64_t n, int64_t first, int64_t block,
                    uint32_t *out) {
    FOR_BLOCKS(n, first, block) {
        uint32_t largest = out[b];
        for (int64_t i = start; i < end; i++) {
            uint32_t magnitude = finite_magnitude(load_one(x, dtype, i));
            largest = MAX(largest, magnitude);
        }
        out[b] = largest;
    }
}

INLINE void encode_as(Dtype dtype, const char *x, uint8_t *restrict q, const Format *format,
                      int64_t n, RunScales scales) {
    FOR_BLOCKS(n, scales.first, scales.block) {
        float divisor = divisor_of(scales.data[b * scales.stride]);
        for (int64_t i = start; i < end; i++)
            q[i] = encode_one(load_one(x, dtype, i), divisor, format);
    }
}

INLINE void dequantize_as(Dtype dtype, const uint8_t *q, const Format *format, char *restrict out,
                          int64_t n, RunScales scales) {
    FOR_BLOCKS(n, scales.first, scales.block) {
        float scale = scales.data[b * scales.stride];
        for (int64_t i = start; i < end; i++)
            store_one(out, dtype, i, format->values[q[i]] * scale);
    }
}

static void amax(const char *x, Dtype dtype, int64_t n, int64_t first, int64_t block,
                 uint32_t *out) {
    WITH_DTYPE(dtype, amax_as, x, n, first, block, out);
}

static void encode(const char *x, Dtype dtype, uint8_t *q, const Format *format, int64_t n,
                   RunScales scales) {
    WITH_DTYPE(dtype, encode_as, x, q, format, n, scales);
}

static void dequantize(const uint8_t *q, const Format *format, char *out, Dtype dtype, int64_t n,
                       RunScales scales) {
    WITH_DTYPE(dtype, dequantize_as, q, format, out, n, scales);
}

const Runs portable_runs = {amax, encode, dequantize};
