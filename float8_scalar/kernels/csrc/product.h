/* What the products of every instruction set share: their input, scales and output. */
#ifndef FLOAT8_PRODUCT_H
#define FLOAT8_PRODUCT_H

#include <stdlib.h>

#include "scalar.h"

INLINE void finish(const Product *p, int64_t row, int64_t column, float sum) {
    if (p->bias) sum += load_one(p->bias, p->bias_dtype, column);
    store_one(p->out, p->out_dtype, row * p->n.size + column, sum);
}

/* Scales per output are the usual case, and on older processors a division costs as much as a
 * short row. */
INLINE const float *scales_of_output(const Product *p, int64_t column) {
    return p->scale + (p->n.block == 1 ? column : scale_index(p->n, column)) * p->scale_stride_n;
}

static inline bool has_e4m3_nan(const uint8_t *w, int64_t n) {
    return memchr(w, 0x7F, n) || memchr(w, 0xFF, n);
}

INLINE void widen_as(Dtype dtype, const char *x, int64_t n, float *out) {
    for (int64_t i = 0; i < n; i++) out[i] = load_one(x, dtype, i);
}

/* x in float32, padded with zeros to multiples of 4 rows and of `run` columns, then room for `spare`
 * more floats. The caller frees it. NULL when out of memory. */
INLINE float *float_rows(const Product *p, int64_t run, int64_t spare, int64_t *pitch) {
    /* The extra line keeps rows whose length is a power of two in different cache sets. */
    *pitch = CEIL_DIV(p->k.size, run) * run + 16;
    int64_t size = CEIL_DIV(p->m, 4) * 4 * *pitch;
    float *x;
    if (posix_memalign((void **)&x, 64, (size + spare) * sizeof *x)) return NULL;
    memset(x, 0, size * sizeof *x);
    for (int64_t row = 0; row < p->m; row++)
        WITH_DTYPE(p->x_dtype, widen_as, p->x + row * p->k.size * size_of(p->x_dtype), p->k.size,
                   x + row * *pitch);
    return x;
}

/* Reorders each `run` elements of those rows, at most 64, as a vector of codes comes apart. */
INLINE void put_evens_first(const Product *p, float *rows, int64_t pitch, int run) {
    for (int64_t row = 0; row < p->m; row++)
        for (float sorted[64], *x = rows + row * pitch, *end = x + p->k.size; x < end; x += run) {
            for (int i = 0; i < run / 2; i++) sorted[i] = x[2 * i], sorted[run / 2 + i] = x[2 * i + 1];
            memcpy(x, sorted, run * sizeof *x);
        }
}

#endif
