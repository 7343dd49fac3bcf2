/* Dequantizing one run with AVX2. */
#if defined(__x86_64__)
#include "avx2.h"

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

/* Dequantizes E4M3 to bfloat16 from i in steps of 32, and returns where it stopped. Rounding depends
 * on the mantissa alone, so the 16 smallest codes form a table and the rest add to its exponent.
 * That needs a scale under which no value overflows or underflows. */
AVX2 INLINE int64_t look_up_bfloat16(const uint8_t *q, char *out, int64_t i, int64_t end, float scale) {
    float size = float_of(bits_of(scale) & ~SIGN_BIT);
    if (end - i < 64 || !(size > 0x1p-100f && size < 0x1p100f)) return i;
    __m256 factor = _mm256_set1_ps(scale);
    __m256i entries = _mm256_packus_epi32(
        round_to_bfloat16(_mm256_mul_ps(_mm256_loadu_ps(formats[E4M3].values), factor)),
        round_to_bfloat16(_mm256_mul_ps(_mm256_loadu_ps(formats[E4M3].values + 8), factor)));
    __m128i split = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    entries = _mm256_shuffle_epi8(entries, _mm256_broadcastsi128_si256(split));
    __m256i lows = _mm256_permutevar8x32_epi32(entries, _mm256_setr_epi32(0, 4, 1, 5, 0, 4, 1, 5));
    __m256i highs = _mm256_permutevar8x32_epi32(entries, _mm256_setr_epi32(2, 6, 3, 7, 2, 6, 3, 7));
    __m256i seven_bits = _mm256_set1_epi8(0x7F), zero = _mm256_setzero_si256();
    for (; i + 32 <= end; i += 32) {
        __m256i codes = _mm256_permute4x64_epi64(_mm256_loadu_si256((const __m256i *)(q + i)), 0xD8);
        __m256i magnitude = _mm256_and_si256(codes, seven_bits);
        __m256i excess = _mm256_subs_epu8(_mm256_and_si256(codes, _mm256_set1_epi8(0x78)), _mm256_set1_epi8(8));
        __m256i index = _mm256_sub_epi8(magnitude, excess), nan = _mm256_cmpeq_epi8(magnitude, seven_bits);
        __m256i sign = _mm256_xor_si256(codes, magnitude);
        __m256i low = _mm256_or_si256(_mm256_shuffle_epi8(lows, index), nan);
        __m256i high = _mm256_or_si256(_mm256_xor_si256(_mm256_shuffle_epi8(highs, index), sign), nan);
        /* The sums saturate, which keeps a NaN's bits all set. */
        __m256i first = _mm256_slli_epi16(_mm256_unpacklo_epi8(excess, zero), 4);
        __m256i second = _mm256_slli_epi16(_mm256_unpackhi_epi8(excess, zero), 4);
        __m256i *slot = (__m256i *)(out + 2 * i);
        _mm256_storeu_si256(slot, _mm256_adds_epu16(_mm256_unpacklo_epi8(low, high), first));
        _mm256_storeu_si256(slot + 1, _mm256_adds_epu16(_mm256_unpackhi_epi8(low, high), second));
    }
    return i;
}

AVX2 INLINE void dequantize_span(Dtype dtype, FormatId id, bool each, const uint8_t *q, char *out,
                                 int64_t start, int64_t end, const float *scale) {
    __m256 factor = _mm256_set1_ps(widen_factor(id)), shared = _mm256_set1_ps(*scale);
    int64_t i = start;
    if (dtype == BFLOAT16 && id == E4M3 && !each) i = look_up_bfloat16(q, out, i, end, *scale);
    for (; i + 16 <= end; i += 16) {
        Sixteen v = widen16(id, q + i);
        /* The factor is not folded into the scale, which it could make overflow. */
        if (id == E4M3) v = (Sixteen){_mm256_mul_ps(v.low, factor), _mm256_mul_ps(v.high, factor)};
        store16(dtype, out, i, _mm256_mul_ps(v.low, each ? _mm256_loadu_ps(scale + i) : shared),
                _mm256_mul_ps(v.high, each ? _mm256_loadu_ps(scale + i + 8) : shared));
    }
    for (; i < end; i++) store_one(out, dtype, i, formats[id].values[q[i]] * scale[each ? i : 0]);
}

AVX2 INLINE void dequantize_as(Dtype dtype, FormatId id, const uint8_t *q, char *out, int64_t n,
                               RunScales scales) {
    if (scales.block == 1 && scales.stride == 1) {
        dequantize_span(dtype, id, true, q, out, 0, n, scales.data);
        return;
    }
    FOR_BLOCKS(n, scales.first, scales.block)
        dequantize_span(dtype, id, false, q, out, start, end, scales.data + b * scales.stride);
}

AVX2 void avx2_dequantize(const uint8_t *q, const Format *format, char *out, Dtype dtype, int64_t n,
                          RunScales scales) {
    if (format->id == E4M3)
        WITH_DTYPE(dtype, dequantize_as, E4M3, q, out, n, scales);
    else if (format->id == E5M2)
        WITH_DTYPE(dtype, dequantize_as, E5M2, q, out, n, scales);
    else /* the fnuz formats do not embed in a half, so they use the table */
        portable_runs.dequantize(q, format, out, dtype, n, scales);
}
#endif
