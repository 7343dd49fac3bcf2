/* One AdamW step in one pass. kernels/generic/adamw_reference.py defines it, and explains the roundings.
 * The loops have no branches, so that the compiler vectorises them for each instruction set. */
#if defined(__GNUC__) && !defined(__clang__) /* it would copy a block with an instruction that is slow to start */
#pragma GCC optimize("no-tree-loop-distribute-patterns")
#endif
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "scalar.h"

#define MAX_BLOCK 256
#define BLOCKS_PER_TASK 64
#define E4M3_MAX 448.0f
#define OCTAVE (1 << 23) /* these five are explained in adamw_folding.py */
#define RANGE 15
#define KNEE 6
#define SPAN 6
#define MAX_SLOPE 31
#define DITHER_STEP 10368889u
#define DITHER_COLUMN 12664745u

INLINE int32_t magnitude_of(float value) { return (int32_t)(bits_of(value) & ~SIGN_BIT); }

INLINE float e4m3_to_float(uint32_t code) {
    int32_t rest = code & 0x7F;
    uint32_t bits = rest < 8 ? bits_of((float)rest * 0x1p-9f) : (rest << 20) + (120u << 23);
    return float_of((rest == 0x7F ? 0x7FC00000u : bits) | (code & 0x80) << 24);
}

INLINE void load_block(Dtype dtype, const char *x, int64_t start, int n, float *restrict out) {
    for (int i = 0; i < n; i++) out[i] = load_one(x, dtype, start + i);
}

INLINE uint32_t noise_for(uint32_t seed, int bits) {
    uint32_t mixed = seed * 0x2C1B3C6Du;
    return ((mixed ^ mixed >> 15) * 0x297A2D39u) >> (32 - bits);
}

INLINE void store_block(Dtype dtype, char *restrict out, int64_t start, int n,
                        const float *restrict values, uint32_t step) {
    int dropped = dtype == BFLOAT16 ? 16 : 13;
    uint32_t seed = (uint32_t)start + step * 0x632BE5ABu;
    for (int i = 0; i < n; i++) {
        uint32_t noise = noise_for(seed + i, dropped);
        uint32_t rounded = (bits_of(values[i]) + noise) >> dropped << dropped;
        if (dtype == FLOAT16) {
            float size = fabsf(values[i]), lift = size < 0x1p-14f ? 0x1p-14f : 0.0f;
            size = float_of((bits_of(size + lift) + noise) >> dropped << dropped) - lift;
            rounded = bits_of(size) | (bits_of(values[i]) & SIGN_BIT);
        }
        rounded = magnitude_of(values[i]) > (int32_t)INF_BITS ? 0x7FFF0000u : rounded;
        if (dtype == BFLOAT16)
            ((uint16_t *)out)[start + i] = rounded >> 16;
        else
            store_one(out, dtype, start + i, dtype == FLOAT32 ? values[i] : float_of(rounded));
    }
}

/* The weights of codes and residuals, as residuals.py defines them, and their new scales. */
INLINE void load_coded(const AdamWTensor *t, int64_t start, int n, float *restrict out, float *restrict scales) {
    int64_t row = start / t->columns, column = start - row * t->columns;
    for (int done = 0; done < n; row++, column = 0) {
        int64_t block = t->across > 1 ? column / t->width : 0;
        int64_t at = (t->height > 1 ? row / t->height : row) * t->across + block;
        for (; done < n && column < t->columns; at++, block++) {
            int count = MIN(n - done, MIN((block + 1) * t->width, t->columns) - column);
            float old = t->old_scales[at], new = t->new_scales[at];
            for (int i = 0; i < count; i++) out[done + i] = old, scales[done + i] = new;
            done += count, column += count;
        }
    }
    int32_t codes[MAX_BLOCK], residuals[MAX_BLOCK];
    for (int i = 0; i < n; i++) codes[i] = (uint8_t)t->param[start + i], residuals[i] = t->residual[start + i];
    for (int i = 0; i < n; i++) {
        uint32_t lost = (uint32_t)residuals[i] << 12 & -((codes[i] & 0x7F) != 0);
        out[i] *= float_of(bits_of(e4m3_to_float(codes[i])) + lost);
    }
}

INLINE void store_coded(const AdamWTensor *t, int64_t start, int n, const float *restrict values,
                        const float *restrict scales, uint32_t step) {
    int32_t codes[MAX_BLOCK], residuals[MAX_BLOCK];
    uint32_t seed = (uint32_t)start + step * 0x632BE5ABu;
    for (int i = 0; i < n; i++) {
        float quotient = values[i] * float_of((254u << 23) - bits_of(scales[i]));
        int32_t noise = noise_for(seed + i, 12), magnitude = magnitude_of(quotient);
        int32_t size = MIN(magnitude, magnitude_of(E4M3_MAX + 127.0f / 8));
        int32_t fine = (size + noise) >> 12, nearest = (fine + 128) >> 8;
        int32_t low = ((int32_t)bits_of(float_of(size) + 0x1p-6f) + (noise << 8)) >> 20;
        int32_t is_normal = -(size >= 121 << 23), is_finite = -(magnitude < (int32_t)INF_BITS);
        int32_t code = ((nearest & is_normal) | ((low - 8) & ~is_normal)) - (120 << 3);
        codes[i] = ((code | (bits_of(quotient) >> 24 & 0x80)) & is_finite) | (0x7F & ~is_finite);
        residuals[i] = (fine - (nearest << 8)) & is_normal & is_finite;
    }
    uint8_t *restrict to_codes = (uint8_t *)t->param + start;
    int8_t *restrict to_residuals = t->residual + start;
    for (int i = 0; i < n; i++) to_codes[i] = codes[i], to_residuals[i] = residuals[i];
}

INLINE int32_t peak_of(const float *restrict values, int n) {
    int32_t largest = 0;
    for (int i = 0; i < n; i++) {
        int32_t magnitude = magnitude_of(values[i]);
        magnitude &= -(magnitude < (int32_t)INF_BITS);
        largest = MAX(largest, magnitude);
    }
    return largest;
}

INLINE float scale_for(int32_t peak) { return MAX(float_of(peak) / E4M3_MAX, FLT_MIN); }

static void unfold(float *restrict m, float *restrict r, int n, uint32_t fields) {
    int32_t knee = (fields & 0xFF) << 23, top = (fields >> 8 & 0xFF) << 23, slope = fields >> 16 & MAX_SLOPE;
    for (int i = 0; i < n; i++) {
        int32_t stored = magnitude_of(r[i]);
        if (stored >= knee - OCTAVE / 2) continue;
        int64_t depth = MIN(MAX((int64_t)knee - OCTAVE - stored, -OCTAVE), 8 * OCTAVE);
        float root = float_of(MAX(MIN(top - depth * slope, (int64_t)stored + 5 * OCTAVE), OCTAVE));
        m[i] = stored ? m[i] / float_of(stored) * root : 0.0f;
        r[i] = stored ? root : 0.0f;
    }
}

static float fold_wide(float *restrict m, float *restrict r, int n, int32_t least, int32_t peak,
                       int32_t lowest) {
    int32_t knee = (peak >> 23) - KNEE, top = 0;
    for (int i = 0; i < n; i++) {
        int32_t bits = MAX(magnitude_of(r[i]), least);
        if (r[i] > 0 && bits >> 23 < knee) top = MAX(top, (bits >> 23) + 1);
    }
    int32_t slope = MIN((top - (lowest >> 23) + SPAN - 1) / SPAN, MAX_SLOPE);
    for (int i = 0; i < n; i++) {
        int32_t bits = MAX(magnitude_of(r[i]), least);
        if (!(r[i] > 0 && bits >> 23 < knee)) continue;
        r[i] = float_of(((knee - 1) << 23) - MIN(((top << 23) - bits) / slope, SPAN * OCTAVE));
        m[i] = m[i] / float_of(bits) * r[i];
    }
    uint32_t fields = knee | top << 8 | slope << 16;
    return -float_of(((bits_of(scale_for(peak)) - fields + OCTAVE - 1) & -OCTAVE) + fields);
}

/* Gives the scale of `r`. */
INLINE float fold(float *restrict m, float *restrict r, int n, float eps) {
    uint32_t below = INF_BITS; /* a zero wraps around, and so does not count */
    for (int i = 0; i < n; i++) below = MIN(below, (uint32_t)magnitude_of(r[i]) - 1);
    int32_t peak = peak_of(r, n), least = MAX(magnitude_of(eps / 16), OCTAVE);
    int32_t lowest = MAX((int32_t)below + 1, least);
    return peak - lowest > RANGE * OCTAVE ? fold_wide(m, r, n, least, peak, lowest) : scale_for(peak);
}

/* With `positive`, `rounded` gets the magnitude of each code. */
INLINE void encode_moment(bool positive, const float *restrict values, int n, float scale,
                          const float *restrict thresholds, uint8_t *restrict codes, float *restrict rounded) {
    int32_t wide[MAX_BLOCK], negated = bits_of(scale) >> 24 & 0x80;
    float inverse = 1.0f / fabsf(scale), knee = float_of(bits_of(scale) << 23 & INF_BITS);
    for (int i = 0; i < n; i++) {
        float quotient = values[i] * inverse;
        int32_t magnitude = magnitude_of(quotient);
        int32_t exponent = MIN(MAX(magnitude & (int32_t)INF_BITS, 121 << 23), 135 << 23);
        float steps = floorf(quotient * float_of((257u << 23) - exponent) + thresholds[i]);
        int32_t count = (int32_t)float_of(MIN(magnitude_of(steps), 131 << 23));
        if (positive) count = MAX(count, values[i] > 0);
        int32_t code = MIN(count + ((exponent - (121 << 23)) >> 20), 0x7E);
        if (positive)
            rounded[i] = float_of(MIN(magnitude_of((float)count * float_of(exponent - (3 << 23))),
                                      magnitude_of(E4M3_MAX)));
        wide[i] = magnitude >= (int32_t)INF_BITS ? 0x7F : code | (bits_of(steps) >> 24 & 0x80);
        if (positive) wide[i] |= values[i] > 0 && values[i] < knee ? 0 : negated;
    }
    for (int i = 0; i < n; i++) codes[i] = (uint8_t)wide[i];
}

INLINE void update_block(const AdamW *a, int64_t tensor, int64_t block, int64_t start,
                         int64_t along, int n) {
    const AdamWTensor *t = a->tensors + tensor;
    const float *f = a->factors + 7 * tensor;
    uint8_t *mean_codes = t->mean + start, *rms_codes = t->rms + start;
    float mean_scale = t->mean_scale[block], rms_scale = t->rms_scale[block];
    float keep1 = f[0], take1 = f[1], keep2 = f[2];
    float take2 = f[3], shrink = f[4], size = f[5], least = f[6];
    _Alignas(64) float p[MAX_BLOCK], g[MAX_BLOCK], m[MAX_BLOCK], r[MAX_BLOCK], thresholds[MAX_BLOCK];
    int32_t old_m[MAX_BLOCK], old_r[MAX_BLOCK];
    uint32_t step = (uint32_t)a->steps[tensor];
    if (t->residual) load_coded(t, start, n, p, thresholds); /* which hold the scales until the store */
    else WITH_DTYPE(a->dtype, load_block, t->param, start, n, p);
    WITH_DTYPE(a->grad_dtype, load_block, t->grad, start, n, g);
    for (int i = 0; i < n; i++) old_m[i] = mean_codes[i], old_r[i] = rms_codes[i];
    for (int i = 0; i < n; i++)
        m[i] = e4m3_to_float(old_m[i]) * mean_scale, r[i] = e4m3_to_float(old_r[i]) * rms_scale;
    if (rms_scale < 0) unfold(m, r, n, bits_of(rms_scale));
    for (int i = 0; i < n; i++) {
        /* Magnitudes compare as their bits do, and so a NaN is the larger. */
        int32_t old = magnitude_of(r[i] * keep2), now = magnitude_of(g[i] * take2);
        int32_t larger = MAX(old, now);
        float ratio = float_of(MIN(old, now)) / float_of(MAX(larger, 1 << 23));
        r[i] = float_of(larger) * sqrtf(1 + ratio * ratio);
        m[i] = m[i] * keep1 + g[i] * take1;
        p[i] = p[i] * shrink - size * m[i] / (r[i] + least);
    }
    if (t->residual) store_coded(t, start, n, p, thresholds, step);
    else WITH_DTYPE(a->dtype, store_block, t->param, start, n, p, step);
    for (int64_t done = 0, column = along < t->columns ? along : along % t->columns; done < n; column = 0) {
        uint32_t phase = step * DITHER_STEP + (uint32_t)column * DITHER_COLUMN;
        int count = MIN(n - done, t->columns - column);
        for (int i = 0; i < count; i++)
            thresholds[done + i] = (int32_t)((phase + i * DITHER_COLUMN) & 0xFFFFFF) * 0x1p-24f;
        done += count;
    }
    t->rms_scale[block] = rms_scale = fold(m, r, n, least);
    encode_moment(true, r, n, rms_scale, thresholds, rms_codes, g);
    for (int i = 0; i < n; i++) {
        int32_t is_zero = -(magnitude_of(r[i]) == 0);
        uint32_t factor = bits_of((g[i] * fabsf(rms_scale) + least) / (r[i] + least));
        m[i] *= float_of((factor & ~is_zero) | (bits_of(1.0f) & is_zero));
    }
    t->mean_scale[block] = mean_scale = scale_for(peak_of(m, n));
    encode_moment(false, m, n, mean_scale, thresholds, mean_codes, NULL);
}

typedef struct {
    const AdamW *adamw;
    const int64_t *ends; /* the running total of the tensors' tasks */
} Job;

static int64_t blocks_of(const AdamWTensor *t) {
    return t->size ? t->size / t->run * CEIL_DIV(t->run, t->block) : 0;
}

INLINE void update_task(const Job *job, int64_t task) {
    int64_t tensor = 0;
    for (int64_t high = job->adamw->count - 1; tensor < high;) {
        int64_t middle = (tensor + high) / 2;
        if (task < job->ends[middle]) high = middle;
        else tensor = middle + 1;
    }
    const AdamWTensor *t = job->adamw->tensors + tensor;
    int64_t first = (task - (tensor ? job->ends[tensor - 1] : 0)) * BLOCKS_PER_TASK;
    int64_t end = MIN(first + BLOCKS_PER_TASK, blocks_of(t)), across = CEIL_DIV(t->run, t->block);
    int64_t along = first % across * t->block, start = first / across * t->run + along;
    for (int64_t block = first; block < end; block++) {
        int n = MIN(t->block, t->run - along);
        for (int line = 0; line < n; line += 16) { /* the loops are too short for the processor's own */
            prefetch(t->param, (start + 512 + line) * (t->residual ? 1 : size_of(job->adamw->dtype)));
            prefetch(t->grad, (start + 512 + line) * size_of(job->adamw->grad_dtype));
        }
        if (n == 128) /* as a constant, the usual size needs no loop for a remainder */
            update_block(job->adamw, tensor, block, start, along, 128);
        else
            update_block(job->adamw, tensor, block, start, along, n);
        start += n, along = along + n == t->run ? 0 : along + n;
    }
}

static void portable_task(const void *job, int64_t task) { update_task(job, task); }

#if defined(__x86_64__)
AVX2 static void avx2_task(const void *job, int64_t task) { update_task(job, task); }
AVX512 static void avx512_task(const void *job, int64_t task) { update_task(job, task); }
#endif

bool adamw_step(const AdamW *a, Instructions instructions) {
    void (*task)(const void *, int64_t) = portable_task;
#if defined(__x86_64__)
    if (instructions != PORTABLE) task = instructions >= WITH_AVX512 ? avx512_task : avx2_task;
#endif
    int64_t *ends = malloc(a->count * sizeof *ends), tasks = 0, elements = 0;
    if (!ends) return false;
    for (int64_t i = 0; i < a->count; i++) {
        ends[i] = tasks += CEIL_DIV(blocks_of(a->tensors + i), BLOCKS_PER_TASK);
        elements += a->tensors[i].size;
    }
    parallel_for(tasks, elements, a->threads, task, &(Job){a, ends});
    free(ends);
    return true;
}
