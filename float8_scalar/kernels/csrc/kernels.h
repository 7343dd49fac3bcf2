/* Float8 casts and small products on raw memory. kernels/reference.py defines the results. */
#ifndef FLOAT8_KERNELS_H
#define FLOAT8_KERNELS_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

/* Only functions with these marks use the instructions, so the extension loads on any processor. */
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl,avx512dq,fma,f16c")))
typedef enum { PORTABLE, WITH_AVX2, WITH_AVX512, WITH_BF16, WITH_AMX } Instructions;
#if defined(__x86_64__) && (__clang_major__ >= 13 || (!defined(__clang__) && __GNUC__ >= 11))
#define HAS_BF16_KERNELS 1
#else
#define HAS_BF16_KERNELS 0
#endif

#define SIGN_BIT 0x80000000u
#define INF_BITS 0x7F800000u /* also the mask of the exponent field */

/* The numbers of these three enums are shared with kernels/ids.py. */
typedef enum { FLOAT32, BFLOAT16, FLOAT16, DTYPE_COUNT } Dtype;
typedef enum { E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, FORMAT_COUNT } FormatId;
typedef enum { RULE_AMAX, RULE_POW2, RULE_MX, RULE_GIVEN, RULE_SPECULATIVE, RULE_COUNT } Rule;

typedef struct {
    FormatId id;
    float max;
    int mantissa_bits, bias;
    bool has_inf, unsigned_zero;
    float values[256];
} Format;

extern Format formats[FORMAT_COUNT];
void fill_format_tables(void);

/* The scales along a run: the first covers `first` elements and each later one `block`. */
typedef struct {
    const float *data;
    int64_t stride, first, block;
} RunScales;

/* Work on one run of adjacent elements. There is one table per instruction set. */
typedef struct {
    /* Raises out[b] to the bits of block b's largest finite magnitude. */
    void (*amax)(const char *x, Dtype, int64_t n, int64_t first, int64_t block, uint32_t *out);
    void (*encode)(const char *x, Dtype, uint8_t *q, const Format *, int64_t n, RunScales);
    void (*dequantize)(const uint8_t *q, const Format *, char *out, Dtype, int64_t n, RunScales);
} Runs;

/* Element i of a dimension uses scale (i + offset) / block. */
typedef struct {
    int64_t size, block, offset;
} Axis;

/* A batch of matrices. The source has adjacent columns; the result and the scales are dense. */
typedef struct {
    const Runs *runs;
    const char *source;
    char *result;
    float *scale;
    Dtype dtype;
    const Format *format;
    Rule rule;
    int threads;
    int64_t batch, batch_stride, row_stride;
    Axis rows, columns;
} Cast;

void cast_amax(const Cast *);
void cast_quantize(const Cast *);
void cast_dequantize(const Cast *);

/* out (m, n) = x (m, k) @ w (k, n) + bias. One of w's strides is 1; x, bias and out are dense.
 * Only the bfloat16 kernels take more rows than this, or scales for x: one for each row and block. */
#define PRODUCT_MAX_ROWS 64
typedef struct {
    const char *x, *bias;
    const uint8_t *w;
    const float *scale;
    char *out;
    Dtype x_dtype, bias_dtype, out_dtype;
    const Format *format;
    int threads;
    int64_t m, w_stride_k, w_stride_n, scale_stride_k, scale_stride_n;
    Axis k, n;
    const float *x_scale;
    int64_t x_scale_stride_m, x_scale_stride_k;
} Product;

/* Keys or values in E4M3. The strides are by batch, head and token; a token's codes are adjacent. */
#define ATTENTION_MAX_WIDTH 256
typedef struct {
    const uint8_t *codes;
    const float *scale;
    int64_t width, strides[3], scale_strides[3];
} CacheRows;

/* The query is dense, (batch, key_heads * group, queries, width), and out has its middle two swapped.
 * A mask is added to the scores, or is boolean if its dtype is DTYPE_COUNT. Each field but the last two
 * has 64 bits. */
typedef struct {
    char *out;
    const char *query;
    int64_t dtype, threads, batch, key_heads, group, queries, tokens;
    const char *mask;
    int64_t mask_dtype, mask_strides[4];
    CacheRows keys, values;
    float scale, softcap;
} Attention;

/* A dense parameter of `size` elements, with `columns` in its last dimension. Its moments are runs
 * of `run` elements, cut into blocks that each have a scale. Every field has 64 bits. */
typedef struct {
    char *param;
    const char *grad;
    uint8_t *mean;
    float *mean_scale;
    uint8_t *rms;
    float *rms_scale;
    int64_t size, run, block, columns;
    /* With a residual, `param` holds e4m3 codes. The rest is a ScaleTable of residuals.py. */
    int8_t *residual;
    const float *old_scales, *new_scales;
    int64_t height, width, across;
} AdamWTensor;

typedef struct {
    const AdamWTensor *tensors;
    int64_t count;
    const int64_t *steps;
    const float *factors; /* seven for each tensor */
    Dtype dtype, grad_dtype;
    int threads;
} AdamW;

bool adamw_step(const AdamW *, Instructions); /* false when out of memory */

/* Dense bfloat16 sums, with a scale for each row and column and a bias. Every field has 64 bits. */
typedef struct {
    uint16_t *sums;
    const float *of_rows, *of_columns, *bias;
    int64_t rows, columns, threads;
} Rescale;

void rescale_sums(const Rescale *, Instructions);

extern const Runs portable_runs;
#if defined(__x86_64__)
extern const Runs avx2_runs;
/* These give false when out of memory. */
bool avx2_attention(const Attention *);
bool avx2_product(const Product *);
bool avx512_product(const Product *);
#endif
#if HAS_BF16_KERNELS
Instructions best_with_bf16(void); /* of a processor that has AVX-512 */
bool bf16_product(const Product *, bool wants_tiles);
#endif

/* Calls task(context, i) for each i below count; `work` is in elements. */
void parallel_for(int64_t count, int64_t work, int threads, void (*task)(const void *, int64_t),
                  const void *context);
bool find_thread_pool(void);

/* A prefetch never faults, but C allows no pointer beyond an array, so the sum is an integer. */
INLINE void prefetch(const void *base, int64_t bytes) {
    __builtin_prefetch((const void *)((uintptr_t)base + bytes), 0, 2);
}

INLINE int64_t size_of(Dtype dtype) { return dtype == FLOAT32 ? 4 : 2; }
INLINE int64_t scale_index(Axis axis, int64_t i) { return (i + axis.offset) / axis.block; }

INLINE RunScales scales_from(const float *line, int64_t stride, Axis axis, int64_t start) {
    int64_t index = scale_index(axis, start);
    int64_t first = (index + 1) * axis.block - axis.offset - start;
    return (RunScales){line + index * stride, stride, first, axis.block};
}

/* Visits the blocks [start, end) of a run of n elements; b counts them. */
#define FOR_BLOCKS(n, first, block)                                 \
    for (int64_t b = 0, start = 0, end = MIN(first, n); start < (n); \
         b++, start = end, end = MIN(end + (block), n))

#endif
