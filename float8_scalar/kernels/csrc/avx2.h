/* AVX2 pieces shared by the casts and the products. */
#ifndef FLOAT8_AVX2_H
#define FLOAT8_AVX2_H

#include <immintrin.h>

#include "scalar.h"

#define SPLAT(bits) _mm256_set1_epi32((int)(bits))
#define AS_INT _mm256_castps_si256
#define AS_FLOAT _mm256_castsi256_ps

void avx2_dequantize(const uint8_t *q, const Format *, char *out, Dtype, int64_t n, RunScales);

typedef struct {
    __m256 low, high;
} Sixteen;

/* Upcasts 16 codes of E4M3 or E5M2 by moving their bits into halves. */
AVX2 INLINE Sixteen widen16(FormatId id, const uint8_t *q) {
    __m256i codes = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)q));
    __m256i halves = _mm256_slli_epi16(codes, id == E4M3 ? 7 : 8);
    if (id == E4M3) {
        /* The top exponent bit holds a copy of the sign and must be set for NaN alone. NaN is
         * the one code whose increment carries into that bit. */
        __m256i next = _mm256_add_epi16(halves, _mm256_set1_epi16(0x80));
        halves = _mm256_xor_si256(halves, _mm256_and_si256(next, _mm256_set1_epi16(0x4000)));
    }
    return (Sixteen){_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                     _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

#endif
