/* The innermost piece of a matrix product: one panel times a few tokens. */
#pragma once

#include "panels.h"
#include "vector.h"

enum { FLOAT_TOKENS = 6, QUANTISED_TOKENS = 4 }; /* as many as the registers hold */

typedef struct {
    const uint8_t *panel;
    int64_t width;
    const void *inputs[FLOAT_TOKENS]; /* each token's floats or InputBlocks */
    const uint8_t *ahead;             /* weights to prefetch meanwhile, */
    int64_t ahead_step;               /* this many bytes for every 32 columns */
    F8 sums[FLOAT_TOKENS][2];         /* the result: rows 0 to 7, and 8 to 15 */
} Tile;

INLINE const uint8_t *prefetch(const uint8_t *ahead, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(ahead + i, 0, 2);
    return ahead + bytes;
}

INLINE F8 load_weights(int type, const uint8_t *column, int half) {
    if (type == F32) return load(column + 32 * half);
    if (type == F16) return load_halves(column + 16 * half);
    return (F8)(half ? (U8)load(column) & 0xffff0000 : (U8)load(column) << 16);
}

/* Each sum runs over the columns in order. */
INLINE void float_tile(int type, int num_tokens, Tile *tile) {
    const uint8_t *column = tile->panel, *ahead = tile->ahead;
    const float *x[FLOAT_TOKENS];
    F8 sums[FLOAT_TOKENS][2];
    UNROLL for (int t = 0; t < num_tokens; t++) x[t] = tile->inputs[t], sums[t][0] = sums[t][1] = splat(0);
    for (int64_t start = 0; start < tile->width; start += BLOCK) {
        ahead = prefetch(ahead, tile->ahead_step);
        int64_t stop = MIN(start + BLOCK, tile->width);
        _Pragma("GCC unroll 4") for (int64_t c = start; c < stop; c++) {
            F8 low = load_weights(type, column, 0), high = load_weights(type, column, 1);
            UNROLL for (int t = 0; t < num_tokens; t++) {
                sums[t][0] = fused(low, splat(x[t][c]), sums[t][0]);
                sums[t][1] = fused(high, splat(x[t][c]), sums[t][1]);
            }
            column += PANEL * float_bytes(type);
        }
    }
    UNROLL for (int t = 0; t < num_tokens; t++) tile->sums[t][0] = sums[t][0], tile->sums[t][1] = sums[t][1];
}

/* A quantised tile is defined block by block, in order:
 *     sum = fused(the integer dot product, weights' scale * inputs' scale, sum)
 *     sum = fused(weights' min, inputs' sum, sum), if `adds_min`
 * The integer part is exact, so it may be formed in any way. */
INLINE int adds_min(int type) { return stores_min(type) || type == Q4_0 || type == Q5_0; }
