/* Applies scales and a bias to the sums of torch's bfloat16 product, in one pass and in place. */
#include "scalar.h"

INLINE void rescale_row(const Rescale *r, int64_t row) {
    char *restrict sums = (char *)(r->sums + row * r->columns);
    const float *restrict of_columns = r->of_columns, *restrict bias = r->bias, of_row = r->of_rows[row];
    for (int64_t j = 0, count = r->columns; j < count; j++)
        store_one(sums, BFLOAT16, j, load_one(sums, BFLOAT16, j) * of_row * of_columns[j] + bias[j]);
}

static void portable_row(const void *context, int64_t row) { rescale_row(context, row); }
#if defined(__x86_64__)
AVX2 static void avx2_row(const void *context, int64_t row) { rescale_row(context, row); }
#else
#define avx2_row portable_row
#endif

void rescale_sums(const Rescale *r, Instructions instructions) {
    parallel_for(r->rows, r->rows * r->columns, r->threads, instructions == PORTABLE ? portable_row : avx2_row, r);
}
