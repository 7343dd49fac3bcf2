/* Measuring and encoding one run with AVX2. */
#if defined(__x86_64__)
#include "avx2.h"

AVX2 INLINE __m256 load8(Dtype dtype, const char *x, int64_t i) {
    if (dtype == FLOAT32) return _mm256_loadu_ps((const float *)x + i);
    __m128i halves = _mm_loadu_si128((const __m128i *)(x + 2 * i));
    if (dtype == FLOAT16) return _mm256_cvtph_ps(halves);
    return AS_FLOAT(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

AVX2 INLINE __m256i finite_magnitude8(Dtype dtype, const char *x, int64_t i) {
    __m256i magnitude = _mm256_and_si256(AS_INT(load8(dtype, x, i)), SPLAT(~SIGN_BIT));
    return _mm256_and_si256(magnitude, _mm256_cmpgt_epi32(SPLAT(INF_BITS), magnitude));
}

/* Sixteen bfloat16 magnitudes compare as integers, with no need to widen each. */
AVX2 INLINE __m256i largest_of16(Dtype dtype, const char *x, int64_t i) {
    if (dtype != BFLOAT16)
        return _mm256_max_epi32(finite_magnitude8(dtype, x, i), finite_magnitude8(dtype, x, i + 8));
    __m256i halves = _mm256_loadu_si256((const __m256i *)(x + 2 * i));
    halves = _mm256_and_si256(halves, _mm256_set1_epi16(0x7FFF));
    halves = _mm256_and_si256(halves, _mm256_cmpgt_epi16(_mm256_set1_epi16(0x7F80), halves));
    return _mm256_slli_epi32(_mm256_max_epi16(halves, _mm256_srli_epi32(halves, 16)), 16);
}

AVX2 INLINE uint32_t largest_lane(__m256i lanes) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
}

AVX2 INLINE void amax_as(Dtype dtype, const char *x, int64_t n, int64_t first, int64_t block,
                         uint32_t *out) {
    if (block == 1) {
        int64_t i = 0;
        for (; i + 8 <= n; i += 8) {
            __m256i *slot = (__m256i *)(out + i), magnitude = finite_magnitude8(dtype, x, i);
            _mm256_storeu_si256(slot, _mm256_max_epi32(_mm256_loadu_si256(slot), magnitude));
        }
        if (i < n) portable_runs.amax(x + i * size_of(dtype), dtype, n - i, 1, 1, out + i);
        return;
    }
    FOR_BLOCKS(n, first, block) {
        __m256i lanes = SPLAT(out[b]);
        int64_t i = start;
        for (; i + 32 <= end; i += 32) {
            __m256i low = largest_of16(dtype, x, i), high = largest_of16(dtype, x, i + 16);
            lanes = _mm256_max_epi32(lanes, _mm256_max_epi32(low, high));
        }
        for (; i + 8 <= end; i += 8) lanes = _mm256_max_epi32(lanes, finite_magnitude8(dtype, x, i));
        for (; i < end; i++)
            lanes = _mm256_max_epi32(lanes, SPLAT(finite_magnitude(load_one(x, dtype, i))));
        out[b] = largest_lane(lanes);
    }
}

/* Constants live in this struct because compilers otherwise rebuild them in every step. */
typedef struct {
    __m256i magnitude, exponent, smallest_normal, adder, weights, huge, max_code, sign, order;
    __m128i shift;
    bool unsigned_zero;
} Rounding;

AVX2 static void fill_rounding(Rounding *r, const Format *format) {
    int bits = format->mantissa_bits, lowest = 128 - format->bias, shift = 23 - bits;
    /* The adder's low half cancels the bias. It is even, so ties round as they do without it. */
    uint32_t adder = shift << 23 | (-((lowest + shift) << bits) & 0xFFFF);
    uint8_t max_code = round_magnitude(bits_of(format->max), bits, format->bias);
    *r = (Rounding){SPLAT(~SIGN_BIT), SPLAT(INF_BITS), SPLAT(lowest << 23), SPLAT(adder),
                    SPLAT(1 << 16 | 1 << (7 - bits)), SPLAT(bits_of(0x1p100f)),
                    _mm256_set1_epi8(max_code), SPLAT(0x80808080),
                    _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7), _mm_cvtsi32_si128(7 - bits),
                    format->unsigned_zero};
    __asm__("" : "+m"(*r));
}

/* round_magnitude of scalar.h, shifted left by r->shift. The sum has the exponent in its high
 * half and the steps in its low one, so a single multiply-add joins them. */
AVX2 INLINE __m256i round8(__m256i magnitude, const Rounding *r) {
    __m256i exponent = _mm256_max_epi32(_mm256_and_si256(magnitude, r->exponent), r->smallest_normal);
    __m256 sum = _mm256_add_ps(AS_FLOAT(magnitude), AS_FLOAT(_mm256_add_epi32(exponent, r->adder)));
    return _mm256_madd_epi16(AS_INT(sum), r->weights);
}

/* Encodes 32 elements, unless a quotient is huge or NaN: that rare case is left to the caller. */
AVX2 INLINE bool encode32(Dtype dtype, const char *x, uint8_t *q, const __m256 divisors[4],
                          const Rounding *r) {
    __m256i codes[2], signs[2], largest[2];
    for (int j = 0; j < 2; j++) {
        __m256i a = AS_INT(_mm256_div_ps(load8(dtype, x, 16 * j), divisors[2 * j]));
        __m256i b = AS_INT(_mm256_div_ps(load8(dtype, x, 16 * j + 8), divisors[2 * j + 1]));
        signs[j] = _mm256_packs_epi32(a, b); /* saturation keeps the sign */
        a = _mm256_and_si256(a, r->magnitude), b = _mm256_and_si256(b, r->magnitude);
        largest[j] = _mm256_max_epi32(a, b);
        codes[j] = _mm256_srl_epi16(_mm256_packs_epi32(round8(a, r), round8(b, r)), r->shift);
    }
    __m256i bytes = _mm256_min_epu8(_mm256_packus_epi16(codes[0], codes[1]), r->max_code);
    __m256i sign = _mm256_and_si256(_mm256_packs_epi16(signs[0], signs[1]), r->sign);
    if (r->unsigned_zero) sign = _mm256_sign_epi8(sign, bytes);
    bytes = _mm256_permutevar8x32_epi32(_mm256_or_si256(bytes, sign), r->order);
    _mm256_storeu_si256((__m256i *)q, bytes);
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi32(_mm256_max_epi32(largest[0], largest[1]), r->huge));
}

AVX2 INLINE __m256 divisors_of(__m256 scales) {
    __m256 zero = _mm256_cmp_ps(scales, _mm256_setzero_ps(), _CMP_EQ_OQ);
    return _mm256_blendv_ps(scales, _mm256_set1_ps(1.0f), zero);
}

/* Encodes from i in steps of 32, and returns where it stopped: near the end, or at a rare case. */
AVX2 INLINE int64_t encode_steps(Dtype dtype, bool each, const char *x, uint8_t *q, int64_t i,
                                 int64_t end, const float *scale, const Rounding *r, int64_t ahead) {
    __m256 shared = _mm256_set1_ps(divisor_of(*scale)), divisors[4];
    for (; i + 32 <= end; i += 32) {
        const char *from = x + i * size_of(dtype);
        for (int j = 0; j < 4; j++)
            divisors[j] = each ? divisors_of(_mm256_loadu_ps(scale + i + 8 * j)) : shared;
        for (int line = 0; line < 32 * size_of(dtype); line += 64) prefetch(from, ahead + line);
        if (__builtin_expect(!encode32(dtype, from, q + i, divisors, r), 0)) break;
    }
    return i;
}

/* Encodes [start, end) under one scale, or under a scale for `each` element. */
AVX2 INLINE void encode_span(Dtype dtype, bool each, const char *x, uint8_t *q, int64_t start,
                             int64_t end, const float *scale, const Format *format,
                             const Rounding *r, int64_t ahead) {
    for (int64_t i = start; i < end;) {
        /* A last step that overlaps the one before it beats a scalar tail. */
        if (i + 32 > end && end - start >= 32) i = end - 32;
        int64_t stop = encode_steps(dtype, each, x, q, i, end, scale, r, ahead);
        if (__builtin_expect(stop == i, 0)) {
            RunScales rest = each ? (RunScales){scale + i, 1, 1, 1} : (RunScales){scale, 0, 32, 32};
            stop = MIN(i + 32, end);
            portable_runs.encode(x + i * size_of(dtype), dtype, q + i, format, stop - i, rest);
        }
        i = stop;
    }
}

AVX2 INLINE void encode_as(Dtype dtype, const char *x, uint8_t *q, const Format *format, int64_t n,
                           RunScales scales) {
    Rounding r;
    fill_rounding(&r, format);
    /* Encoding is bound by arithmetic, so it has time to fetch the run that comes next. */
    int64_t ahead = n * size_of(dtype);
    if (scales.block == 1 && scales.stride == 1) {
        encode_span(dtype, true, x, q, 0, n, scales.data, format, &r, ahead);
        return;
    }
    FOR_BLOCKS(n, scales.first, scales.block)
        encode_span(dtype, false, x, q, start, end, scales.data + b * scales.stride, format, &r, ahead);
}

AVX2 static void amax(const char *x, Dtype dtype, int64_t n, int64_t first, int64_t block,
                      uint32_t *out) {
    WITH_DTYPE(dtype, amax_as, x, n, first, block, out);
}

AVX2 static void encode(const char *x, Dtype dtype, uint8_t *q, const Format *format, int64_t n,
                        RunScales scales) {
    WITH_DTYPE(dtype, encode_as, x, q, format, n, scales);
}

const Runs avx2_runs = {amax, encode, avx2_dequantize};
#endif
