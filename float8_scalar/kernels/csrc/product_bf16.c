/* Bfloat16 rows times E4M3 or E5M2 weights that are adjacent along k, on AVX-512 BF16 or on AMX.
 * Every code is exact in bfloat16, so a panel of weights is decoded without its scales, which are
 * applied to each block's float32 sum. */
#include "kernels.h"

#if HAS_BF16_KERNELS
#include <cpuid.h>
#include <unistd.h>

#include "avx512.h"
#include "product.h"

#ifndef BF16 /* the tests build this file for processors that lack the instructions */
#define BF16 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vbmi,avx512bf16,fma,f16c")))
#define AMX __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,avx512vbmi,avx512bf16,fma,f16c,amx-tile,amx-bf16")))

Instructions best_with_bf16(void) {
    unsigned a, b, c, d, more, unused;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || a < 1) return WITH_AVX512;
    __cpuid_count(7, 1, more, unused, unused, unused);
    if (!(c >> 1 & 1) || !(more >> 5 & 1)) return WITH_AVX512; /* VBMI, and BF16 */
    return d >> 22 & d >> 24 & 1 ? WITH_AMX : WITH_BF16;       /* its products, and its tiles */
}

/* Linux saves the tiles' state only for a process that has asked. */
static bool may_use_tiles(void) {
#ifdef __linux__
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    static int answer;
    int known = __atomic_load_n(&answer, __ATOMIC_ACQUIRE);
    if (!known) known = syscall(ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA) ? -1 : 1;
    __atomic_store_n(&answer, known, __ATOMIC_RELEASE);
    return known > 0;
#else
    return false;
#endif
}
#endif

#define STEP 32 /* the bfloat16 values of a vector, or of a tile's row */
#define DOT_ROWS 4
#define DOT_OUTPUTS 6
#define DOT_K 2048 /* such a panel takes half of the first-level cache */
#define TILE 16
#define AMX_K 1024
#define MAX_CHUNK 256      /* rows that meet a panel once it is decoded */
#define CHUNK_BYTES 524288 /* they should stay in the second-level cache */

typedef struct {
    const Product *p;
    const uint16_t *x;     /* padded with zeros to 32 rows and to 64 columns */
    const float *x_scales; /* (blocks, rows) */
    int64_t rows, pitch, top, height;
    _Alignas(64) uint8_t table[4][64]; /* the low bytes of 128 magnitudes, then the high ones */
} Job;

/* Decodes `length` weights of each of `count` outputs, and zeros up to a multiple of 64. */
BF16 INLINE void decode(const Job *job, int64_t left, int count, int64_t start, int64_t length,
                        uint16_t *panel, int64_t pitch) {
    const Product *p = job->p;
    const __m512i *table = (const __m512i *)job->table;
    __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), signs = _mm512_set1_epi8(0x80);
    for (int j = 0; j < count; j++) {
        const uint8_t *w = p->w + MIN(left + j, p->n.size - 1) * p->w_stride_n + start;
        for (int64_t k = 0; k < length; k += 64) {
            __mmask64 present = length - k >= 64 ? ~0ull : (1ull << (length - k)) - 1;
            /* Unpacking works within lanes of 16 bytes, which this order makes up for. */
            __m512i codes = _mm512_permutexvar_epi64(order, _mm512_maskz_loadu_epi8(present, w + k));
            __m512i low = _mm512_permutex2var_epi8(table[0], codes, table[1]);
            __m512i high = _mm512_permutex2var_epi8(table[2], codes, table[3]) | (codes & signs);
            prefetch(w + k, count * p->w_stride_n);
            *(__m512i *)(panel + j * pitch + k) = _mm512_unpacklo_epi8(low, high);
            *(__m512i *)(panel + j * pitch + k + STEP) = _mm512_unpackhi_epi8(low, high);
        }
    }
}

INLINE float weight_scale(const Product *p, int64_t column, int64_t block) {
    return scales_of_output(p, MIN(column, p->n.size - 1))[block * p->scale_stride_k];
}

INLINE void store_row(Dtype dtype, char *out, int64_t at, const float *values, int64_t count) {
    for (int64_t j = 0; j < count; j++) store_one(out, dtype, at + j, values[j]);
}

BF16 INLINE void finish_strip(const Job *job, int64_t left, int outputs, float sums[][MAX_CHUNK]) {
    const Product *p = job->p;
    int64_t count = MIN(outputs, p->n.size - left);
    float bias[2 * TILE], line[2 * TILE];
    for (int j = 0; j < outputs; j++)
        bias[j] = p->bias && j < count ? load_one(p->bias, p->bias_dtype, left + j) : -0.0f;
    for (int64_t i = 0; i < job->height; i++) {
        for (int j = 0; j < outputs; j++) line[j] = sums[j][i] + bias[j];
        WITH_DTYPE(p->out_dtype, store_row, p->out, (job->top + i) * p->n.size + left, line, count);
    }
}

/* Adds four rows' products with a panel to `sums`. The lanes of a vector run along k. */
BF16 INLINE void dots(const Job *job, int64_t left, int64_t first, int64_t length, const uint16_t *panel,
                      int64_t row, float sums[][MAX_CHUNK]) {
    const Product *p = job->p;
    const uint16_t *x = job->x + (job->top + row) * job->pitch + first;
    int64_t before = first / p->k.block;
    __m512 totals[DOT_OUTPUTS][DOT_ROWS] = {0};
    FOR_BLOCKS(length, (before + 1) * p->k.block - first, p->k.block) {
        __m512 s[DOT_OUTPUTS][DOT_ROWS] = {0};
        for (int64_t k = start; k < end; k += STEP) {
            __m512i input[DOT_ROWS];
#pragma GCC unroll 4
            for (int i = 0; i < DOT_ROWS; i++) input[i] = *(const __m512i *)(x + i * job->pitch + k);
#pragma GCC unroll 6
            for (int j = 0; j < DOT_OUTPUTS; j++) {
                __m512i w = *(const __m512i *)(panel + j * DOT_K + k);
#pragma GCC unroll 4
                for (int i = 0; i < DOT_ROWS; i++)
                    s[j][i] = _mm512_dpbf16_ps(s[j][i], (__m512bh)input[i], (__m512bh)w);
            }
        }
        const float *of_rows = job->x_scales + (before + b) * job->rows + job->top + row;
#pragma GCC unroll 6
        for (int j = 0; j < DOT_OUTPUTS; j++) {
            float scale = weight_scale(p, left + j, before + b);
#pragma GCC unroll 4
            for (int i = 0; i < DOT_ROWS; i++) totals[j][i] += s[j][i] * scale * of_rows[i];
        }
    }
    for (int j = 0; j < DOT_OUTPUTS; j++)
        _mm_storeu_ps(sums[j] + row, _mm_loadu_ps(sums[j] + row) + sum_lanes4(totals[j]));
}

BF16 static void dot_strip(const void *context, int64_t index) {
    const Job *job = context;
    _Alignas(64) uint16_t panel[DOT_OUTPUTS * DOT_K];
    float sums[DOT_OUTPUTS][MAX_CHUNK];
    int64_t left = index * DOT_OUTPUTS;
    for (int j = 0; j < DOT_OUTPUTS; j++) memset(sums[j], 0, CEIL_DIV(job->height, 4) * 4 * sizeof(float));
    for (int64_t k = 0; k < job->p->k.size; k += DOT_K) {
        int64_t length = MIN(DOT_K, job->p->k.size - k);
        decode(job, left, DOT_OUTPUTS, k, length, panel, DOT_K);
        for (int64_t row = 0; row < job->height; row += DOT_ROWS) dots(job, left, k, length, panel, row, sums);
    }
    finish_strip(job, left, DOT_OUTPUTS, sums);
}

/* GCC does not know that the tile instructions touch memory. */
#define FENCE(a, b) __asm__ volatile("" : : "r"(a), "r"(b) : "memory")
#define AMX_PITCH (AMX_K + STEP) /* keeps a tile's rows in different cache sets */

/* Adds 32 rows' products with a panel to `sums`. Tiles 4 and 5 hold weights, and 6 and 7 rows. */
AMX INLINE void tiles(const Job *job, int64_t left, int64_t first, int64_t length, const uint16_t *panel,
                      int64_t row, float sums[][MAX_CHUNK]) {
    const Product *p = job->p;
    const uint16_t *x = job->x + (job->top + row) * job->pitch + first * TILE;
    int64_t before = first / p->k.block;
    _Alignas(64) float found[2 * TILE][2 * TILE];
    FOR_BLOCKS(length, (before + 1) * p->k.block - first, p->k.block) {
        FENCE(found, panel);
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
        for (int64_t k = start; k < end; k += STEP) {
            _tile_loadd(4, panel + k, 2 * AMX_PITCH);
            _tile_loadd(6, x + k * TILE, 64);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, x + TILE * job->pitch + k * TILE, 64);
            _tile_dpbf16ps(1, 4, 7);
            _tile_loadd(5, panel + TILE * AMX_PITCH + k, 2 * AMX_PITCH);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, found[0], sizeof *found);
        _tile_stored(1, found[0] + TILE, sizeof *found);
        _tile_stored(2, found[TILE], sizeof *found);
        _tile_stored(3, found[TILE] + TILE, sizeof *found);
        FENCE(found, panel);
        const float *of_rows = job->x_scales + (before + b) * job->rows + job->top + row;
        for (int j = 0; j < 2 * TILE; j++) {
            float scale = weight_scale(p, left + j, before + b);
            for (int i = 0; i < 2 * TILE; i++) sums[j][row + i] += found[j][i] * scale * of_rows[i];
        }
    }
}

AMX static void tile_strip(const void *context, int64_t index) {
    static const _Alignas(64) struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    const Job *job = context;
    _Alignas(64) uint16_t panel[2 * TILE * AMX_PITCH];
    _Alignas(64) float sums[2 * TILE][MAX_CHUNK];
    int64_t left = index * 2 * TILE;
    for (int j = 0; j < 2 * TILE; j++) memset(sums[j], 0, CEIL_DIV(job->height, 32) * 32 * sizeof(float));
    _tile_loadconfig(&shapes);
    for (int64_t k = 0; k < job->p->k.size; k += AMX_K) {
        int64_t length = MIN(AMX_K, job->p->k.size - k);
        decode(job, left, 2 * TILE, k, length, panel, AMX_PITCH);
        for (int64_t row = 0; row < job->height; row += 2 * TILE) tiles(job, left, k, length, panel, row, sums);
    }
    _tile_release();
    finish_strip(job, left, 2 * TILE, sums);
}

/* A tile of the right operand has a row for each pair along k, with that pair of 16 rows of x. */
static void lay_out(const Product *p, uint16_t *out, int64_t pitch, bool in_tiles) {
    for (int64_t row = 0; row < p->m; row++) {
        const uint16_t *x = (const uint16_t *)p->x + row * p->k.size;
        uint16_t *pairs = out + row / TILE * TILE * pitch + row % TILE * 2;
        if (!in_tiles) memcpy(out + row * pitch, x, 2 * p->k.size);
        for (int64_t k = 0; in_tiles && k + 1 < p->k.size; k += 2) memcpy(pairs + k * TILE, x + k, 4);
        if (in_tiles && p->k.size % 2) pairs[(p->k.size - 1) * TILE] = x[p->k.size - 1];
    }
}

bool bf16_product(const Product *p, bool wants_tiles) {
    bool in_tiles = wants_tiles && may_use_tiles();
    int64_t unit = in_tiles ? 2 * TILE : DOT_ROWS, blocks = CEIL_DIV(p->k.size, p->k.block);
    Job job = {p, .rows = CEIL_DIV(p->m, unit) * unit, .pitch = CEIL_DIV(p->k.size, 64) * 64 + STEP};
    int64_t x_bytes = 2 * job.rows * job.pitch, bytes = x_bytes + blocks * job.rows * sizeof(float);
    char *memory;
    if (posix_memalign((void **)&memory, 64, bytes)) return false;
    memset(memory, 0, bytes);
    lay_out(p, (uint16_t *)memory, job.pitch, in_tiles);
    float *scales = (float *)(memory + x_bytes);
    for (int64_t b = 0; b < blocks; b++)
        for (int64_t i = 0; i < p->m; i++)
            scales[b * job.rows + i] = p->x_scale ? p->x_scale[i * p->x_scale_stride_m + b * p->x_scale_stride_k] : 1;
    for (int code = 0; code < 128; code++) {
        uint32_t bits = bits_of(p->format->values[code]);
        job.table[code / 64][code % 64] = bits >> 16, job.table[2 + code / 64][code % 64] = bits >> 24;
    }
    job.x = (const uint16_t *)memory, job.x_scales = scales;
    int64_t chunk = MIN(MAX(CHUNK_BYTES / (2 * p->k.size) / 32 * 32, 32), MAX_CHUNK);
    for (; job.top < p->m; job.top += chunk) {
        job.height = MIN(chunk, p->m - job.top);
        parallel_for(CEIL_DIV(p->n.size, in_tiles ? 2 * TILE : DOT_OUTPUTS), job.height * p->k.size * p->n.size,
                     p->threads, in_tiles ? tile_strip : dot_strip, &job);
    }
    free(memory);
    return true;
}
#endif
