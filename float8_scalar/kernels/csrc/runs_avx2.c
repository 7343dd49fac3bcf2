/* Casts of one run with AVX2. */
#if defined(__x86_64__)
#include "avx2.h"

AVX2 INLINE __m256 load8(Dtype dtype, const char *x, int64_t i) {
    if (dtype == FLOAT32) return _mm256_loadu_ps((const float *)x + i);
    __m128i halves = _mm_loadu_si128((const __m128i *)(x + 2 * i));
    if (dtype == FLOAT16) return _mm256_cvtph_ps(halves);
    return AS_FLOAT(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* A NaN is truncated, because a rounding carry could turn it into a number. */
AVX2 INLINE __m256i round_to_bfloat16(__m256 value) {
    __m256i bits = AS_INT(value), is_number = AS_INT(_mm256_cmp_ps(value, value, _CMP_ORD_Q));
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), SPLAT(1));
    __m256i carry = _mm256_and_si256(_mm256_add_epi32(odd, SPLAT(0x7FFF)), is_number);
    return _mm256_srli_epi32(_mm256_add_epi32(bits, carry), 16);
}

AVX2 INLINE void store16(Dtype dtype, char *out, int64_t i, __m256 low, __m256 high) {
    if (dtype == FLOAT32) {
        _mm256_storeu_ps((float *)out + i, low);
        _mm256_storeu_ps((float *)out + i + 8, high);
    } else if (dtype == FLOAT16) {
        __m128i *halves = (__m128i *)(out + 2 * i);
        _mm_storeu_si128(halves, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
    } else {
        __m256i packed = _mm256_packus_epi32(round_to_bfloat16(low), round_to_bfloat16(high));
        _mm256_storeu_si256((__m256i *)(out + 2 * i), _mm256_permute4x64_epi64(packed, 0xD8));
    }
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

typedef struct {
    __m256i max, smallest_normal, adder, shift, unsigned_zero;
} Rounding;

AVX2 INLINE Rounding rounding_of(const Format *format) {
    uint32_t shift = 23 - format->mantissa_bits, lowest = 128 - format->bias;
    /* The adder's low byte rebiases the exponent. It is even, so ties round as without it. */
    uint32_t adder = shift << 23 | (-(lowest << format->mantissa_bits) & 0xFF);
    return (Rounding){SPLAT(bits_of(format->max)), SPLAT(lowest << 23), SPLAT(adder), SPLAT(shift),
                      SPLAT(format->unsigned_zero ? -1 : 0)};
}

/* round_magnitude of scalar.h, after saturation. */
AVX2 INLINE __m256i round8(__m256i magnitude, const Rounding *r) {
    magnitude = _mm256_min_epi32(magnitude, r->max);
    __m256i exponent = _mm256_and_si256(magnitude, SPLAT(INF_BITS));
    exponent = _mm256_max_epi32(exponent, r->smallest_normal);
    __m256 sum = _mm256_add_ps(AS_FLOAT(magnitude), AS_FLOAT(_mm256_add_epi32(exponent, r->adder)));
    __m256i code = _mm256_add_epi32(AS_INT(sum), _mm256_srlv_epi32(exponent, r->shift));
    return _mm256_and_si256(code, SPLAT(0xFF));
}

/* Saturating packs keep both a small number and a sign. The bytes come out interleaved. */
AVX2 INLINE __m256i pack32(const __m256i v[4]) {
    return _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
}

/* Encodes 32 elements, unless a quotient is not finite: that rare case is left to the caller. */
AVX2 INLINE bool encode32(Dtype dtype, const char *x, uint8_t *q, const __m256 divisors[4],
                          const Rounding *r) {
    __m256i quotients[4], codes[4], largest = _mm256_setzero_si256();
    for (int j = 0; j < 4; j++) {
        quotients[j] = AS_INT(_mm256_div_ps(load8(dtype, x, 8 * j), divisors[j]));
        __m256i magnitude = _mm256_and_si256(quotients[j], SPLAT(~SIGN_BIT));
        largest = _mm256_max_epi32(largest, magnitude);
        codes[j] = round8(magnitude, r);
    }
    if (_mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, SPLAT(INF_BITS - 1)))) return false;
    __m256i bytes = pack32(codes), signs = _mm256_and_si256(pack32(quotients), SPLAT(0x80808080));
    __m256i zeros = _mm256_cmpeq_epi8(bytes, _mm256_setzero_si256());
    signs = _mm256_andnot_si256(_mm256_and_si256(zeros, r->unsigned_zero), signs);
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    bytes = _mm256_permutevar8x32_epi32(_mm256_or_si256(bytes, signs), order);
    _mm256_storeu_si256((__m256i *)q, bytes);
    return true;
}

AVX2 INLINE __m256 divisors_of(__m256 scales) {
    __m256 zero = _mm256_cmp_ps(scales, _mm256_setzero_ps(), _CMP_EQ_OQ);
    return _mm256_blendv_ps(scales, _mm256_set1_ps(1.0f), zero);
}

/* Encodes [start, end) under one scale, or under a scale for `each` element. */
AVX2 INLINE void encode_span(Dtype dtype, bool each, const char *x, uint8_t *q, int64_t start,
                             int64_t end, const float *scale, const Format *format,
                             const Rounding *r, int64_t ahead) {
    __m256 shared = divisors_of(_mm256_set1_ps(*scale));
    for (int64_t i = start; i < end; i += 32) {
        /* The last step overlaps the one before it, which beats a scalar tail. */
        if (i + 32 > end && end - start >= 32) i = end - 32;
        const char *from = x + i * size_of(dtype);
        if (i + 32 <= end) {
            __m256 divisors[4];
            for (int j = 0; j < 4; j++)
                divisors[j] = each ? divisors_of(_mm256_loadu_ps(scale + i + 8 * j)) : shared;
            for (int line = 0; line < 32 * size_of(dtype); line += 64) prefetch(from, ahead + line);
            if (encode32(dtype, from, q + i, divisors, r)) continue;
        }
        RunScales rest = each ? (RunScales){scale + i, 1, 1, 1} : (RunScales){scale, 0, 32, 32};
        portable_runs.encode(from, dtype, q + i, format, MIN(32, end - i), rest);
    }
}

AVX2 INLINE void encode_as(Dtype dtype, const char *x, uint8_t *q, const Format *format, int64_t n,
                           RunScales scales) {
    Rounding r = rounding_of(format);
    /* Encoding is bound by arithmetic, so it has time to fetch the run that comes next. */
    int64_t ahead = n * size_of(dtype);
    if (scales.block == 1 && scales.stride == 1) {
        encode_span(dtype, true, x, q, 0, n, scales.data, format, &r, ahead);
        return;
    }
    FOR_BLOCKS(n, scales.first, scales.block)
        encode_span(dtype, false, x, q, start, end, scales.data + b * scales.stride, format, &r, ahead);
}

AVX2 INLINE void decode_span(Dtype dtype, FormatId id, bool each, const uint8_t *q, char *out,
                             int64_t start, int64_t end, const float *scale) {
    __m256 factor = _mm256_set1_ps(widen_factor(id)), shared = _mm256_set1_ps(*scale);
    int64_t i = start;
    for (; i + 16 <= end; i += 16) {
        Sixteen v = widen16(id, q + i);
        /* The factor is not folded into the scale, which it could make overflow. */
        if (id == E4M3) v = (Sixteen){_mm256_mul_ps(v.low, factor), _mm256_mul_ps(v.high, factor)};
        store16(dtype, out, i, _mm256_mul_ps(v.low, each ? _mm256_loadu_ps(scale + i) : shared),
                _mm256_mul_ps(v.high, each ? _mm256_loadu_ps(scale + i + 8) : shared));
    }
    for (; i < end; i++) store_one(out, dtype, i, formats[id].values[q[i]] * scale[each ? i : 0]);
}

AVX2 INLINE void decode_as(Dtype dtype, FormatId id, const uint8_t *q, char *out, int64_t n,
                           RunScales scales) {
    if (scales.block == 1 && scales.stride == 1) {
        decode_span(dtype, id, true, q, out, 0, n, scales.data);
        return;
    }
    FOR_BLOCKS(n, scales.first, scales.block)
        decode_span(dtype, id, false, q, out, start, end, scales.data + b * scales.stride);
}

AVX2 static void amax(const char *x, Dtype dtype, int64_t n, int64_t first, int64_t block,
                      uint32_t *out) {
    WITH_DTYPE(dtype, amax_as, x, n, first, block, out);
}

AVX2 static void encode(const char *x, Dtype dtype, uint8_t *q, const Format *format, int64_t n,
                        RunScales scales) {
    WITH_DTYPE(dtype, encode_as, x, q, format, n, scales);
}

AVX2 static void decode(const uint8_t *q, const Format *format, char *out, Dtype dtype, int64_t n,
                        RunScales scales) {
    if (format->id == E4M3)
        WITH_DTYPE(dtype, decode_as, E4M3, q, out, n, scales);
    else if (format->id == E5M2)
        WITH_DTYPE(dtype, decode_as, E5M2, q, out, n, scales);
    else /* the fnuz formats do not embed in a half, so they use the table */
        portable_runs.decode(q, format, out, dtype, n, scales);
}

const Runs avx2_runs = {"avx2", amax, encode, decode};
#endif
