/* A few rows times float8 weights. The weights are read once and upcast in registers or in the
 * first-level cache, so the product moves a quarter of float32's bytes. */
#if defined(__x86_64__)
#include <math.h>

#include "avx2.h"
#include "product.h"

#define STRIP 12         /* outputs per task when weights are adjacent along k */
#define DIRECT_ROWS 8    /* with more, dequantizing once into a panel is cheaper */
#define PANEL_OUTPUTS 6
#define PANEL_K 1024
#define BAND 512         /* outputs per task when weights are adjacent along n */
#define BAND_K 4

typedef struct {
    const Product *p;
    const float *x; /* float32 rows of `pitch` elements, padded with zeros */
    float *sums;    /* (m, n), for the bands */
    int64_t pitch;
} Job;

AVX2 INLINE __m128 sum_lanes4(__m256 a, __m256 b, __m256 c, __m256 d) {
    __m256 pairs = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm_add_ps(_mm256_castps256_ps128(pairs), _mm256_extractf128_ps(pairs, 1));
}

/* The halves of 32 codes, even ones in `parity` 0 and odd ones in 1, as widen16 makes them. An
 * E4M3 NaN comes out finite: looking for it in the bytes is cheaper. */
AVX2 INLINE __m256i halves_of(FormatId id, __m256i codes, int parity) {
    if (id == E5M2)
        return parity ? _mm256_and_si256(codes, SPLAT(0xFF00FF00)) : _mm256_slli_epi16(codes, 8);
    __m256i shifted = parity ? _mm256_srai_epi16(codes, 1) : _mm256_maddubs_epi16(SPLAT(0x00800080), codes);
    return _mm256_and_si256(shifted, SPLAT(0xBF80BF80));
}

/* `rows` rows of x times `outputs` outputs, upcast in registers. x is in even-odd order. */
AVX2 INLINE void direct(FormatId id, int rows, int outputs, const Job *job, int64_t top, int64_t left) {
    const Product *p = job->p;
    const uint8_t *w[4];
    const float *scale[4], *x = job->x + top * job->pitch;
    int64_t ahead = 4 * p->w_stride_n, pitch = job->pitch;
    __m256 totals[4][4] = {0};
    __m256i highest = _mm256_setzero_si256();
    for (int j = 0; j < outputs; j++) {
        int64_t column = MIN(left + j, p->n.size - 1);
        w[j] = p->w + column * p->w_stride_n;
        scale[j] = scales_of_output(p, column);
    }
    FOR_BLOCKS(p->k.size, p->k.block - p->k.offset, p->k.block) {
        __m256 sums[4][4] = {0};
        for (int64_t k = start; k < end; k += 32) {
#pragma GCC unroll 4
            for (int j = 0; j < outputs; j++) {
                __m256i codes = _mm256_loadu_si256((const __m256i *)(w[j] + k));
                prefetch(w[j] + k, ahead);
                if (id == E4M3) highest = _mm256_max_epu8(highest, _mm256_add_epi8(codes, codes));
#pragma GCC unroll 4
                for (int part = 0; part < 4; part++) {
                    __m256i halves = halves_of(id, codes, part / 2);
                    __m256 v = _mm256_cvtph_ps(part % 2 ? _mm256_extracti128_si256(halves, 1)
                                                        : _mm256_castsi256_si128(halves));
#pragma GCC unroll 4
                    for (int i = 0; i < rows; i++)
                        sums[i][j] = _mm256_fmadd_ps(v, _mm256_load_ps(x + i * pitch + k + 8 * part), sums[i][j]);
                }
                __asm__("" : "+r"(x)); /* reload x for each output: there is no register to keep it in */
            }
        }
        for (int j = 0; j < outputs; j++) {
            __m256 factor = _mm256_set1_ps(scale[j][b * p->scale_stride_k]);
            for (int i = 0; i < rows; i++) totals[i][j] = _mm256_fmadd_ps(sums[i][j], factor, totals[i][j]);
        }
    }
    bool any_nan = _mm256_movemask_epi8(_mm256_cmpeq_epi8(highest, SPLAT(0xFEFEFEFE)));
    for (int i = 0; i < MIN(rows, p->m - top); i++) {
        float four[4];
        _mm_storeu_ps(four, sum_lanes4(totals[i][0], totals[i][1], totals[i][2], totals[i][3]));
        for (int j = 0; j < MIN(outputs, p->n.size - left); j++) {
            bool nan = any_nan && has_e4m3_nan(w[j], p->k.size);
            finish(p, top + i, left + j, nan ? NAN : four[j] * widen_factor(id));
        }
    }
}

AVX2 INLINE void direct_strip_as(FormatId id, const Job *job, int64_t first) {
    int64_t end = MIN(first + STRIP, job->p->n.size);
    for (int64_t top = 0; top < job->p->m; top += 4) {
        int64_t rows = job->p->m - top;
        if (rows == 1)
            for (int64_t left = first; left < end; left += 4) direct(id, 1, 4, job, top, left);
        else if (rows == 2)
            for (int64_t left = first; left < end; left += 4) direct(id, 2, 4, job, top, left);
        else
            for (int64_t left = first; left < end; left += 2) direct(id, 4, 2, job, top, left);
    }
}

AVX2 static void direct_strip(const void *context, int64_t index) {
    const Job *job = context;
    if (job->p->format->id == E4M3)
        direct_strip_as(E4M3, job, index * STRIP);
    else
        direct_strip_as(E5M2, job, index * STRIP);
}

/* Adds the dot products of four rows of x with three dequantized outputs. Twelve sums, three
 * weights and one input fill the sixteen registers. */
AVX2 static void dots4x3(const float *x, int64_t pitch, const float *panel, int64_t length,
                         float sums[][PRODUCT_MAX_ROWS], int64_t row) {
    __m256 s[3][4];
    for (int j = 0; j < 3; j++)
        for (int i = 0; i < 4; i++) s[j][i] = _mm256_setzero_ps();
    for (int64_t k = 0; k < length; k += 8) {
        __m256 w[3];
        for (int j = 0; j < 3; j++) w[j] = _mm256_load_ps(panel + j * PANEL_K + k);
        for (int i = 0; i < 4; i++) {
            __m256 input = _mm256_load_ps(x + i * pitch + k);
            __asm__("" : "+x"(input)); /* load it once, not in each of its three uses */
            for (int j = 0; j < 3; j++) s[j][i] = _mm256_fmadd_ps(input, w[j], s[j][i]);
        }
    }
    for (int j = 0; j < 3; j++) {
        __m128 four = sum_lanes4(s[j][0], s[j][1], s[j][2], s[j][3]);
        _mm_storeu_ps(sums[j] + row, _mm_add_ps(_mm_loadu_ps(sums[j] + row), four));
    }
}

/* Any rows, format and grid: dequantizes a panel into the cache, then multiplies. */
AVX2 static void panel_strip(const void *context, int64_t index) {
    const Job *job = context;
    const Product *p = job->p;
    _Alignas(64) float panel[PANEL_OUTPUTS * PANEL_K];
    float sums[PANEL_OUTPUTS][PRODUCT_MAX_ROWS] = {{0}};
    int64_t left = index * PANEL_OUTPUTS;
    for (int64_t k = 0; k < p->k.size; k += PANEL_K) {
        int64_t length = MIN(PANEL_K, p->k.size - k);
        for (int j = 0; j < PANEL_OUTPUTS; j++) {
            int64_t column = MIN(left + j, p->n.size - 1);
            float *line = panel + j * PANEL_K;
            RunScales scales = scales_from(scales_of_output(p, column), p->scale_stride_k, p->k, k);
            avx2_dequantize(p->w + column * p->w_stride_n + k, p->format, (char *)line, FLOAT32,
                            length, scales);
            for (int64_t i = 0; i < length; i += 64)
                prefetch(p->w, (column + PANEL_OUTPUTS) * p->w_stride_n + k + i);
            for (int64_t i = length; i % 8; i++) line[i] = 0;
        }
        for (int64_t row = 0; row < p->m; row += 4)
            for (int j = 0; j < PANEL_OUTPUTS; j += 3)
                dots4x3(job->x + row * job->pitch + k, job->pitch, panel + j * PANEL_K, length,
                        sums + j, row);
    }
    for (int64_t row = 0; row < p->m; row++)
        for (int j = 0; j < MIN(PANEL_OUTPUTS, p->n.size - left); j++)
            finish(p, row, left + j, sums[j][row]);
}

/* Weights adjacent along n: adds multiples of dequantized lines to a band of the output. */
AVX2 static void band(const void *context, int64_t index) {
    const Job *job = context;
    const Product *p = job->p;
    _Alignas(64) float lines[BAND_K][BAND] = {{0}};
    float *sums = job->sums + index * p->m * BAND;
    int64_t left = index * BAND, width = MIN(BAND, p->n.size - left);
    memset(sums, 0, p->m * BAND * sizeof *sums);
    for (int64_t k = 0; k < p->k.size; k += BAND_K) {
        for (int j = 0; j < BAND_K; j++) {
            if (k + j >= p->k.size) {
                memset(lines[j], 0, sizeof lines[j]);
                continue;
            }
            const uint8_t *w = p->w + (k + j) * p->w_stride_k + left;
            const float *scale = p->scale + scale_index(p->k, k + j) * p->scale_stride_k;
            for (int64_t i = 0; i < width; i += 64) prefetch(w, 2 * BAND_K * p->w_stride_k + i);
            avx2_dequantize(w, p->format, (char *)lines[j], FLOAT32, width,
                            scales_from(scale, p->scale_stride_n, p->n, left));
        }
        for (int64_t row = 0; row < p->m; row++) {
            __m256 x[BAND_K];
            for (int j = 0; j < BAND_K; j++) x[j] = _mm256_set1_ps(job->x[row * job->pitch + k + j]);
            for (int64_t i = 0; i < width; i += 8) {
                __m256 sum = _mm256_load_ps(sums + row * BAND + i);
                for (int j = 0; j < BAND_K; j++)
                    sum = _mm256_fmadd_ps(x[j], _mm256_load_ps(lines[j] + i), sum);
                _mm256_store_ps(sums + row * BAND + i, sum);
            }
        }
    }
    for (int64_t row = 0; row < p->m; row++)
        for (int64_t i = 0; i < width; i++) finish(p, row, left + i, sums[row * BAND + i]);
}

static bool upcasts_in_registers(const Product *p) {
    return p->m <= DIRECT_ROWS && !p->format->unsigned_zero && p->k.size % 32 == 0 &&
           p->k.block % 32 == 0 && p->k.offset % 32 == 0;
}

AVX2 bool avx2_product(const Product *p) {
    bool along_k = p->w_stride_k == 1, in_registers = along_k && upcasts_in_registers(p);
    int64_t pitch, bands = along_k ? 0 : CEIL_DIV(p->n.size, BAND);
    float *x = float_rows(p, 16, bands * p->m * BAND, &pitch);
    if (!x) return false;
    if (in_registers) put_evens_first(p, x, pitch, 32);
    Job job = {p, x, x + CEIL_DIV(p->m, 4) * 4 * pitch, pitch};
    int64_t work = p->m * p->k.size * p->n.size;
    if (in_registers)
        parallel_for(CEIL_DIV(p->n.size, STRIP), work, p->threads, direct_strip, &job);
    else if (along_k)
        parallel_for(CEIL_DIV(p->n.size, PANEL_OUTPUTS), work, p->threads, panel_strip, &job);
    else
        parallel_for(bands, work, p->threads, band, &job);
    free(x);
    return true;
}
#endif
