/* Attention of a few queries on E4M3 keys and values, which are read once, where they lie. The sums
 * have two levels, so that a long context adds little error: tiles make a span, and spans the result. */
#if defined(__x86_64__)
#include <math.h>
#include <stdlib.h>

#include "avx2.h"

#define TILE 32
#define SPAN 512
#define STATE 8 /* floats before a row's sums: its largest score, its total weight, and padding */

typedef struct {
    const Attention *a;
    int64_t rows, spans; /* a row is one query of one of the heads that share a key */
    const float *queries;
    float *states; /* (batch, key heads, spans, rows, STATE + value width) */
} Job;

/* exp(x) for x <= 0, within two ulps, and 0 where that is subnormal. A NaN stays one. */
AVX2 INLINE __m256 exp8(__m256 x) {
    static const float terms[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 rest = x - n * 0.693359375f + n * 2.12194440e-4f, sum = _mm256_set1_ps(1 / 5040.0f);
    for (int i = 0; i < 7; i++) sum = _mm256_fmadd_ps(sum, rest, _mm256_set1_ps(terms[i]));
    __m256i power = _mm256_slli_epi32(_mm256_add_epi32(_mm256_cvtps_epi32(n), SPLAT(127)), 23);
    return _mm256_and_ps(sum * AS_FLOAT(power), _mm256_cmp_ps(x, _mm256_set1_ps(-87), _CMP_NLT_UQ));
}

/* A tile's codes, 256 times too small, and scales that make up for it. Zeros follow `count` tokens. */
AVX2 INLINE void decode(const CacheRows *c, int64_t batch, int64_t head, int64_t first, int count,
                        float *tile, float *scales) {
    const uint8_t *q = c->codes + batch * c->strides[0] + head * c->strides[1] + first * c->strides[2];
    const float *scale = c->scale + batch * c->scale_strides[0] + head * c->scale_strides[1];
    for (int t = 0; t < count; t++, q += c->strides[2]) {
        for (int64_t d = 0; d < c->width; d += 16) {
            Sixteen v = widen16(E4M3, q + d);
            _mm256_store_ps(tile + t * c->width + d, v.low);
            _mm256_store_ps(tile + t * c->width + d + 8, v.high);
        }
        for (int64_t d = 0; d < c->width; d += 64) prefetch(q + d, TILE * c->strides[2]);
        scales[t] = scale[(first + t) * c->scale_strides[2]] * widen_factor(E4M3);
    }
    if (count == TILE) return;
    memset(tile + count * c->width, 0, (TILE - count) * c->width * sizeof *tile);
    memset(scales + count, 0, (TILE - count) * sizeof *scales);
}

/* What is added to a row's scores: -inf for a token that it must not see. Whether it sees any. */
AVX2 INLINE bool read_mask(const Attention *a, int64_t batch, int64_t head, int64_t query, int64_t first,
                           int count, float *out) {
    const int64_t *strides = a->mask_strides;
    int64_t at = batch * strides[0] + head * strides[1] + query * strides[2] + first * strides[3];
    bool any = false;
    for (int t = 0; t < TILE; t++) out[t] = t < count ? 0 : -INFINITY;
    for (int t = 0; a->mask && t < count; t++, at += strides[3]) {
        out[t] = a->mask_dtype != DTYPE_COUNT ? load_one(a->mask, a->mask_dtype, at) : a->mask[at] ? 0 : -INFINITY;
        any |= out[t] != -INFINITY;
    }
    return any || !a->mask;
}

AVX2 INLINE __m256 dots8(const float *query, const float *keys, int64_t width) {
    __m256 s[8] = {0};
    for (int64_t d = 0; d < width; d += 8)
        for (int t = 0; t < 8; t++)
            s[t] = _mm256_fmadd_ps(_mm256_load_ps(query + d), _mm256_load_ps(keys + t * width + d), s[t]);
    __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(s[0], s[1]), _mm256_hadd_ps(s[2], s[3]));
    __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(s[4], s[5]), _mm256_hadd_ps(s[6], s[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

/* sums = sums * kept + weights @ values, over `vectors` of 8 columns. */
AVX2 INLINE void add_values(int vectors, float *sums, float kept, const float *weights, const float *values,
                            int64_t width) {
    __m256 s[8] = {0};
    for (int t = 0; t < TILE; t++)
        for (int v = 0; v < vectors; v++)
            s[v] = _mm256_fmadd_ps(_mm256_set1_ps(weights[t]), _mm256_load_ps(values + t * width + 8 * v), s[v]);
    for (int v = 0; v < vectors; v++) _mm256_store_ps(sums + 8 * v, _mm256_load_ps(sums + 8 * v) * kept + s[v]);
}

typedef struct {
    _Alignas(32) float keys[TILE * ATTENTION_MAX_WIDTH], values[TILE * ATTENTION_MAX_WIDTH];
    _Alignas(32) float key_scales[TILE], value_scales[TILE];
} Tile;

/* `scores` holds the mask at first. */
AVX2 INLINE void add_tile(const Attention *a, const Tile *tile, const float *query, float *scores, float *state) {
    int64_t width = a->values.width, d = 0;
    __m256 highest = _mm256_set1_ps(state[0]), total = _mm256_setzero_ps();
    for (int t = 0; t < TILE; t += 8) {
        __m256 s = dots8(query, tile->keys + t * a->keys.width, a->keys.width) * _mm256_load_ps(tile->key_scales + t);
        for (int i = 0; a->softcap && i < 8; i++) s[i] = a->softcap * tanhf(s[i] / a->softcap);
        __m256 added = _mm256_load_ps(scores + t);
        s = _mm256_blendv_ps(s + added, added, _mm256_cmp_ps(added, _mm256_set1_ps(-INFINITY), _CMP_EQ_OQ));
        _mm256_store_ps(scores + t, s);
        highest = _mm256_max_ps(s, highest);
    }
    float largest = state[0];
    for (int i = 0; i < 8; i++) largest = MAX(highest[i], largest);
    for (int t = 0; t < TILE; t += 8) {
        __m256 weights = exp8(_mm256_load_ps(scores + t) - largest);
        total += weights;
        _mm256_store_ps(scores + t, weights * _mm256_load_ps(tile->value_scales + t));
    }
    float kept = state[0] == largest ? 1 : expf(state[0] - largest), sum = 0;
    for (int i = 0; i < 8; i++) sum += total[i];
    state[0] = largest, state[1] = state[1] * kept + sum;
    for (; d + 64 <= width; d += 64) add_values(8, state + STATE + d, kept, scores, tile->values + d, width);
    for (; d < width; d += 16) add_values(2, state + STATE + d, kept, scores, tile->values + d, width);
}

AVX2 static void span(const void *context, int64_t index) {
    const Job *job = context;
    const Attention *a = job->a;
    int64_t pair = index / job->spans, batch = pair / a->key_heads, head = pair % a->key_heads;
    int64_t pitch = STATE + a->values.width, start = index % job->spans * SPAN, end = MIN(start + SPAN, a->tokens);
    float *states = job->states + index * job->rows * pitch;
    _Alignas(32) float scores[TILE];
    Tile tile;
    memset(states, 0, job->rows * pitch * sizeof *states);
    for (int64_t row = 0; row < job->rows; row++) states[row * pitch] = -0x1.FFFFFEp127f;
    for (int64_t first = start; first < end; first += TILE)
        for (int64_t row = 0, count = MIN(TILE, end - first), is_decoded = false; row < job->rows; row++) {
            if (!read_mask(a, batch, head * a->group + row / a->queries, row % a->queries, first, count, scores))
                continue;
            if (!is_decoded++) {
                decode(&a->keys, batch, head, first, count, tile.keys, tile.key_scales);
                decode(&a->values, batch, head, first, count, tile.values, tile.value_scales);
            }
            add_tile(a, &tile, job->queries + (pair * job->rows + row) * a->keys.width, scores, states + row * pitch);
        }
}

/* A query that may see no token gets zeros. */
AVX2 static void join(const void *context, int64_t index) {
    const Job *job = context;
    const Attention *a = job->a;
    int64_t width = a->values.width, step = job->rows * (STATE + width), head = index / a->queries;
    const float *states = job->states + index / job->rows * job->spans * step + index % job->rows * (STATE + width);
    float largest = states[0], total = 0, sums[ATTENTION_MAX_WIDTH] = {0};
    for (int64_t s = 1; s < job->spans; s++) largest = MAX(states[s * step], largest);
    for (const float *state = states; state < states + job->spans * step; state += step) {
        float weight = expf(state[0] - largest);
        total += weight * state[1];
        for (int64_t d = 0; d < width; d++) sums[d] += weight * state[STATE + d];
    }
    int64_t heads = a->key_heads * a->group, at = (head / heads * a->queries + index % a->queries) * heads + head % heads;
    for (int64_t d = 0; d < width; d++) store_one(a->out, a->dtype, at * width + d, total == 0 ? 0 : sums[d] / total);
}

AVX2 bool avx2_attention(const Attention *a) {
    Job job = {a, a->group * a->queries, CEIL_DIV(a->tokens, SPAN)};
    int64_t pairs = a->batch * a->key_heads, count = pairs * job.rows * a->keys.width;
    float *memory;
    if (posix_memalign((void **)&memory, 32, (count + pairs * job.spans * job.rows * (STATE + a->values.width)) * sizeof(float)))
        return false;
    for (int64_t i = 0; i < count; i++) memory[i] = load_one(a->query, a->dtype, i) * a->scale;
    job.queries = memory, job.states = memory + count;
    parallel_for(pairs * job.spans, count * a->tokens, a->threads, span, &job);
    parallel_for(pairs * job.rows, count * job.spans, a->threads, join, &job);
    free(memory);
    return true;
}
#endif
