/* A few rows times E4M3 or E5M2 weights that are adjacent along k, 64 codes at a time. */
#if defined(__x86_64__)
#include <math.h>

#include "avx512.h"
#include "product.h"

#define STRIP 16   /* outputs per task */
#define OUTPUTS 4  /* of them at a time */
#define AHEAD 4096 /* bytes; the processor's own prefetcher stops at the end of each page */

typedef struct {
    const Product *p;
    const float *x; /* float32 rows of `pitch` elements: of each 64, the even ones come first */
    int64_t pitch;
} Job;

/* Four vectors of 16 values: those of the even codes, then those of the odd ones. An E4M3 value
 * comes out 256 times too small, and its NaN finite: looking for that in the bytes is cheaper. */
AVX512 INLINE void widen64(FormatId id, __m512i codes, __m512 out[4]) {
    __m512i even = _mm512_slli_epi16(codes, 8), odd = codes;
    if (id == E4M3) {
        even = _mm512_and_si512(_mm512_srai_epi16(even, 1), _mm512_set1_epi16(0xBF80));
        odd = _mm512_srai_epi16(codes, 1);
    }
    odd = _mm512_and_si512(odd, _mm512_set1_epi16(id == E4M3 ? 0xBF80 : 0xFF00));
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256(even));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(even, 1));
    out[2] = _mm512_cvtph_ps(_mm512_castsi512_si256(odd));
    out[3] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(odd, 1));
}

/* `rows` rows of x times OUTPUTS outputs. */
AVX512 INLINE void tile(FormatId id, int rows, const Job *job, int64_t top, int64_t left) {
    const Product *p = job->p;
    const uint8_t *w[OUTPUTS];
    const float *scale[OUTPUTS], *x = job->x + top * job->pitch;
    int64_t pitch = job->pitch, next = OUTPUTS * p->w_stride_n;
    int64_t ahead = next * CEIL_DIV(AHEAD, MAX(next, 1));
    __m512 totals[4][OUTPUTS];
    __m512i highest = _mm512_setzero_si512();
    for (int j = 0; j < OUTPUTS; j++) {
        int64_t column = MIN(left + j, p->n.size - 1);
        w[j] = p->w + column * p->w_stride_n;
        scale[j] = scales_of_output(p, column);
        for (int i = 0; i < rows; i++) totals[i][j] = _mm512_setzero_ps();
    }
    FOR_BLOCKS(p->k.size, p->k.block - p->k.offset, p->k.block) {
        __m512 sums[4][OUTPUTS], v[4];
        for (int j = 0; j < OUTPUTS; j++)
            for (int i = 0; i < rows; i++) sums[i][j] = _mm512_setzero_ps();
        for (int64_t k = start; k < end; k += 64) {
            __mmask64 present = end - k >= 64 ? ~0ull : (1ull << (end - k)) - 1;
#pragma GCC unroll 4
            for (int j = 0; j < OUTPUTS; j++) {
                __m512i codes = _mm512_maskz_loadu_epi8(present, w[j] + k);
                prefetch(w[j] + k, ahead);
                if (id == E4M3) highest = _mm512_max_epu8(highest, _mm512_add_epi8(codes, codes));
                widen64(id, codes, v);
#pragma GCC unroll 4
                for (int part = 0; part < 4; part++)
#pragma GCC unroll 4
                    for (int i = 0; i < rows; i++)
                        sums[i][j] = _mm512_fmadd_ps(v[part], _mm512_load_ps(x + i * pitch + k + 16 * part), sums[i][j]);
            }
        }
        for (int j = 0; j < OUTPUTS; j++) {
            __m512 factor = _mm512_set1_ps(scale[j][b * p->scale_stride_k]);
            for (int i = 0; i < rows; i++) totals[i][j] = _mm512_fmadd_ps(sums[i][j], factor, totals[i][j]);
        }
    }
    bool any_nan = _mm512_cmpeq_epi8_mask(highest, _mm512_set1_epi8(0xFE));
    for (int i = 0; i < MIN(rows, p->m - top); i++) {
        float four[OUTPUTS];
        _mm_storeu_ps(four, _mm_mul_ps(sum_lanes4(totals[i]), _mm_set1_ps(widen_factor(id))));
        for (int j = 0; j < MIN(OUTPUTS, p->n.size - left); j++)
            finish(p, top + i, left + j, any_nan && has_e4m3_nan(w[j], p->k.size) ? NAN : four[j]);
    }
}

AVX512 INLINE void strip_as(FormatId id, const Job *job, int64_t first) {
    int64_t end = MIN(first + STRIP, job->p->n.size);
    for (int64_t top = 0; top < job->p->m; top += 4)
        for (int64_t left = first, rows = job->p->m - top; left < end; left += OUTPUTS)
            rows == 1 ? tile(id, 1, job, top, left) : rows == 2 ? tile(id, 2, job, top, left) : tile(id, 4, job, top, left);
}

AVX512 static void strip(const void *context, int64_t index) {
    const Job *job = context;
    job->p->format->id == E4M3 ? strip_as(E4M3, job, index * STRIP) : strip_as(E5M2, job, index * STRIP);
}

AVX512 bool avx512_product(const Product *p) {
    Job job = {p};
    float *x = float_rows(p, 64, 0, &job.pitch);
    if (!x) return false;
    put_evens_first(p, x, job.pitch, 64);
    job.x = x;
    parallel_for(CEIL_DIV(p->n.size, STRIP), p->m * p->k.size * p->n.size, p->threads, strip, &job);
    free(x);
    return true;
}
#endif
