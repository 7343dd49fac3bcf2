/* Cuts a cast into tiles, one task each. Where a tile can hold whole blocks, it is measured and
 * encoded while in cache. Larger blocks take one pass to measure and one to encode. */
#include <float.h>

#include "scalar.h"

#define TILE_COLUMNS 8192
#define TILE_ELEMENTS 8192
#define SHARED_TILE_ELEMENTS 131072 /* larger, so that merging maxima between tiles is rare */
#define MAX_CACHED_ROWS 256
#define MAX_CACHED_COLUMNS 65536

typedef struct {
    const Cast *cast;
    bool whole_blocks;
    int64_t height, width, down, across, scale_rows, scale_columns;
} Tiling;

typedef struct {
    int64_t batch, top, bottom, left, width;
} Tile;

static int64_t whole_multiple(int64_t target, int64_t block) {
    return MAX(1, target / block) * block;
}

static Tiling tiling_of(const Cast *c, bool measures) {
    Tiling t = {.cast = c};
    t.whole_blocks =
        measures && c->rows.block <= MAX_CACHED_ROWS && c->columns.block <= MAX_CACHED_COLUMNS;
    t.width = t.whole_blocks ? whole_multiple(TILE_COLUMNS, c->columns.block) : TILE_COLUMNS;
    t.width = MIN(t.width, c->columns.size);
    if (t.whole_blocks)
        t.height = whole_multiple(TILE_ELEMENTS / t.width, c->rows.block);
    else
        t.height = (measures ? SHARED_TILE_ELEMENTS : TILE_ELEMENTS) / t.width;
    t.down = CEIL_DIV(c->rows.size, t.height);
    t.across = CEIL_DIV(c->columns.size, t.width);
    t.scale_rows = scale_index(c->rows, c->rows.size - 1) + 1;
    t.scale_columns = scale_index(c->columns, c->columns.size - 1) + 1;
    return t;
}

static Tile tile_at(const Tiling *t, int64_t index) {
    int64_t left = index % t->across * t->width, top = index / t->across % t->down * t->height;
    return (Tile){index / t->across / t->down, top, MIN(top + t->height, t->cast->rows.size), left,
                  MIN(t->width, t->cast->columns.size - left)};
}

static void for_each_tile(const Tiling *t, void (*task)(const void *, int64_t)) {
    const Cast *c = t->cast;
    int64_t elements = c->batch * c->rows.size * c->columns.size;
    parallel_for(c->batch * t->down * t->across, elements, c->threads, task, t);
}

static int64_t source_index(const Cast *c, Tile tile, int64_t row) {
    return tile.batch * c->batch_stride + row * c->row_stride + tile.left;
}

static int64_t result_index(const Cast *c, Tile tile, int64_t row) {
    return (tile.batch * c->rows.size + row) * c->columns.size + tile.left;
}

static RunScales scales_at(const Tiling *t, Tile tile, int64_t row) {
    int64_t line = tile.batch * t->scale_rows + scale_index(t->cast->rows, row);
    return scales_from(t->cast->scale + line * t->scale_columns, 1, t->cast->columns, tile.left);
}

/* Turns maxima into scales, as reference.scale_from_amax does. RULE_GIVEN leaves them. */
static void apply_rule(const Cast *c, float *values, int64_t count) {
    if (c->rule == RULE_GIVEN) return;
    float max = c->format->max, inverse_top = 1.0f / float_of(bits_of(max) & INF_BITS);
    uint32_t round_up = c->rule == RULE_POW2 ? 0x7FFFFF : 0, one = 0;
    if (c->rule == RULE_SPECULATIVE) /* the exponent's bias is one short of a multiple of the step */
        one = 1 << 23, round_up = (c->format->mantissa_bits == 2 ? 4 : 2) * one - 1;
    if (c->rule == RULE_MX)
        for (int64_t i = 0; i < count; i++) {
            float scale = float_of(bits_of(values[i]) & INF_BITS) * inverse_top;
            values[i] = MAX(scale, FLT_MIN);
        }
    else
        for (int64_t i = 0; i < count; i++) {
            float scale = values[i] / max;
            values[i] = float_of(((bits_of(MAX(scale, FLT_MIN)) + one + round_up) & ~round_up) - one);
        }
}

static void raise_shared(uint32_t *slot, uint32_t value) {
    uint32_t seen = __atomic_load_n(slot, __ATOMIC_RELAXED);
    while (seen < value &&
           !__atomic_compare_exchange_n(slot, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
}

static void measure_tile(const void *context, int64_t index) {
    const Tiling *t = context;
    const Cast *c = t->cast;
    Tile tile = tile_at(t, index);
    uint32_t maxima[TILE_COLUMNS];
    int64_t count = scale_index(c->columns, tile.left + tile.width - 1) -
                    scale_index(c->columns, tile.left) + 1;
    for (int64_t row = tile.top; row < tile.bottom;) {
        RunScales scales = scales_at(t, tile, row);
        int64_t bottom = MIN(tile.bottom, (scale_index(c->rows, row) + 1) * c->rows.block);
        memset(maxima, 0, count * sizeof *maxima);
        for (; row < bottom; row++)
            c->runs->amax(c->source + source_index(c, tile, row) * size_of(c->dtype), c->dtype,
                          tile.width, scales.first, scales.block, maxima);
        if (t->whole_blocks) {
            memcpy((float *)scales.data, maxima, count * sizeof *maxima);
            apply_rule(c, (float *)scales.data, count);
        } else {
            for (int64_t i = 0; i < count; i++) raise_shared((uint32_t *)scales.data + i, maxima[i]);
        }
    }
}

static void encode_tile(const void *context, int64_t index) {
    const Tiling *t = context;
    const Cast *c = t->cast;
    Tile tile = tile_at(t, index);
    if (t->whole_blocks) measure_tile(t, index);
    for (int64_t row = tile.top; row < tile.bottom; row++)
        c->runs->encode(c->source + source_index(c, tile, row) * size_of(c->dtype), c->dtype,
                        (uint8_t *)c->result + result_index(c, tile, row), c->format, tile.width,
                        scales_at(t, tile, row));
}

static void dequantize_tile(const void *context, int64_t index) {
    const Tiling *t = context;
    const Cast *c = t->cast;
    Tile tile = tile_at(t, index);
    for (int64_t row = tile.top; row < tile.bottom; row++)
        c->runs->dequantize((const uint8_t *)c->source + source_index(c, tile, row), c->format,
                            c->result + result_index(c, tile, row) * size_of(c->dtype), c->dtype,
                            tile.width, scales_at(t, tile, row));
}

void cast_amax(const Cast *c) {
    Tiling t = tiling_of(c, true);
    int64_t scales = c->batch * t.scale_rows * t.scale_columns;
    if (!t.whole_blocks) memset(c->scale, 0, scales * sizeof *c->scale);
    for_each_tile(&t, measure_tile);
    if (!t.whole_blocks) apply_rule(c, c->scale, scales);
}

void cast_quantize(const Cast *c) {
    Tiling t = tiling_of(c, c->rule != RULE_GIVEN);
    if (c->rule != RULE_GIVEN && !t.whole_blocks) cast_amax(c);
    for_each_tile(&t, encode_tile);
}

void cast_dequantize(const Cast *c) {
    Tiling t = tiling_of(c, false);
    for_each_tile(&t, dequantize_tile);
}
