/* The AVX-512 and AMX instructions of product_bf16.c, in plain C, from their descriptions in Intel's
 * manual. With `-include`, that file builds for any processor with AVX2. */
#include <assert.h>
#include <immintrin.h>

#include "kernels.h"

#undef AVX512
#define AVX512 AVX2
#define BF16 AVX2
#define AMX AVX2
Instructions best_with_bf16(void) { return WITH_AMX; }
static bool may_use_tiles(void) { return true; }

typedef union {
    __m512i i;
    __m512 f;
    __m512bh h;
    uint8_t bytes[64];
    uint16_t halves[32];
    int64_t words[8];
    float floats[16];
    __m256 sides[2];
} Vector;

#define I(x) ((Vector){.i = (x)})
#define F(x) ((Vector){.f = (x)})
#define EACH(kind, field, count, value) \
    ({ Vector out_; for (int e = 0; e < (count); e++) out_.field[e] = (value); out_.kind; })
#define PAIR(a, b, kind, field, count, value) \
    ({ Vector a_ = a, b_ = b; (void)b_; EACH(kind, field, count, value); })
#define EITHER(second) ((second) ? &b_ : &a_)

#undef _mm512_setr_epi64
#undef _mm512_shuffle_ps
#undef _mm512_extractf32x8_ps
#define _mm512_setr_epi64(...) ((Vector){.words = {__VA_ARGS__}}).i
#define _mm512_set1_epi8(x) EACH(i, bytes, 64, x)
#define _mm512_maskz_loadu_epi8(mask, p) EACH(i, bytes, 64, (mask) >> e & 1 ? ((const uint8_t *)(p))[e] : 0)
#define _mm512_permutexvar_epi64(index, x) PAIR(I(index), I(x), i, words, 8, b_.words[a_.words[e] & 7])
#define _mm512_permutex2var_epi8(a, index, b) \
    ({ Vector at = I(index); PAIR(I(a), I(b), i, bytes, 64, EITHER(at.bytes[e] & 64)->bytes[at.bytes[e] & 63]); })
#define _mm512_unpacklo_epi8(a, b) PAIR(I(a), I(b), i, bytes, 64, EITHER(e % 2)->bytes[e / 16 * 16 + e % 16 / 2])
#define _mm512_unpackhi_epi8(a, b) PAIR(I(a), I(b), i, bytes, 64, EITHER(e % 2)->bytes[e / 16 * 16 + 8 + e % 16 / 2])
#define _mm512_unpacklo_ps(a, b) PAIR(F(a), F(b), f, floats, 16, EITHER(e % 2)->floats[e / 4 * 4 + e % 4 / 2])
#define _mm512_unpackhi_ps(a, b) PAIR(F(a), F(b), f, floats, 16, EITHER(e % 2)->floats[e / 4 * 4 + 2 + e % 4 / 2])
#define _mm512_shuffle_ps(a, b, picks) \
    PAIR(F(a), F(b), f, floats, 16, EITHER(e % 4 > 1)->floats[e / 4 * 4 + ((picks) >> e % 4 * 2 & 3)])
#define _mm512_add_ps(a, b) ((a) + (b))
#define _mm512_castps512_ps256(x) F(x).sides[0]
#define _mm512_extractf32x8_ps(x, side) F(x).sides[side]

/* A subnormal input counts as zero. */
static inline float widened(uint16_t half) {
    return ((union { uint32_t bits; float value; }){(half & 0x7F80 ? half : half & 0x8000u) << 16}).value;
}

static inline float plus_pairs(float sum, const uint16_t *a, const uint16_t *b) {
    return sum + widened(a[1]) * widened(b[1]) + widened(a[0]) * widened(b[0]);
}

#define _mm512_dpbf16_ps(sums, a, b)                                 \
    ({ Vector s_ = F(sums);                                          \
       PAIR((Vector){.h = (a)}, (Vector){.h = (b)}, f, floats, 16, \
            plus_pairs(s_.floats[e], a_.halves + 2 * e, b_.halves + 2 * e)); })

static __thread Vector tile[8][16];
static __thread bool is_configured;

static inline void configure(const uint8_t *config) {
    for (int i = 0; i < 64; i++) { /* palette 1, and eight tiles of 16 rows of 64 bytes */
        int wanted = i == 0 ? 1 : i >= 16 && i < 32 && i % 2 == 0 ? 64 : i >= 48 && i < 56 ? 16 : 0;
        assert(config[i] == wanted);
    }
    is_configured = true;
}

static inline void multiply_tiles(int c, int a, int b) {
    assert(is_configured);
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 16; n++)
                tile[c][m].floats[n] = plus_pairs(tile[c][m].floats[n], tile[a][m].halves + 2 * k, tile[b][k].halves + 2 * n);
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig(config) configure((const uint8_t *)(config))
#define _tile_release() (is_configured = false)
#define _tile_zero(t) memset(tile[t], 0, sizeof tile[t])
#define _tile_loadd(t, p, stride) for (int r = 0; r < 16; r++) memcpy(&tile[t][r], (const char *)(p) + r * (stride), 64)
#define _tile_stored(t, p, stride) for (int r = 0; r < 16; r++) memcpy((char *)(p) + r * (stride), &tile[t][r], 64)
#define _tile_dpbf16ps multiply_tiles
