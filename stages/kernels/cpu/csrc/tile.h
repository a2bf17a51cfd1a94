/* The innermost piece of a matrix product: a few panels times a few tokens. */
#pragma once

#include "panels.h"
#include "vector.h"

enum { FLOAT_TOKENS = 6, QUANTISED_TOKENS = 4 }; /* as many as the registers hold */

/* A core fetches several distant runs of memory faster than one. So a tile of few tokens
 * reads several panels in turns: a block of each, or some bytes of floats. */
enum { STREAMS = 4, TURN_BYTES = 512, STREAM_PREFETCH_BYTES = 1280 };

/* With more tokens than this, the arithmetic takes longer than the memory. */
INLINE int stream_tokens(int type) { return is_float(type) ? 4 : type == Q8_0 ? 2 : 1; }

typedef Held Sums[FLOAT_TOKENS][2]; /* rows 0 to 7, and 8 to 15 */

typedef struct {
    Sums sums[STREAMS];               /* the result, for each panel */
    const uint8_t *panels[STREAMS];
    int64_t num_panels, width;
    const void *inputs[FLOAT_TOKENS]; /* each token's floats or InputBlocks */
    const uint8_t *ahead;             /* weights to prefetch meanwhile, */
    int64_t ahead_step;               /* this many bytes for every 32 columns */
} Tile;

INLINE const uint8_t *prefetch(const uint8_t *ahead, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(ahead + i, 0, 2);
    return ahead + bytes;
}

INLINE void clear_sums(int num_tokens, Sums sums) {
    UNROLL for (int t = 0; t < num_tokens; t++) sums[t][0] = sums[t][1] = (Held){0};
}

INLINE void copy_sums(int num_tokens, Sums from, Sums to) {
    UNROLL for (int t = 0; t < num_tokens; t++) to[t][0] = from[t][0], to[t][1] = from[t][1];
}

INLINE Held load_weights(int type, const uint8_t *column, int half) {
    if (type == F32) return hold(column + 32 * half);
    return type == F16 ? hold_halves(column + 16 * half) : hold_bfloats(column, half);
}

INLINE void add_float_columns(int type, int num_tokens, const float **x, const uint8_t *panel, int64_t start,
                              int64_t stop, Sums sums) {
    const uint8_t *column = panel + start * PANEL * float_bytes(type);
    _Pragma("GCC unroll 4") for (int64_t c = start; c < stop; c++, column += PANEL * float_bytes(type)) {
        Held low = load_weights(type, column, 0), high = load_weights(type, column, 1);
        UNROLL for (int t = 0; t < num_tokens; t++)
            sums[t][0] = add_product(low, x[t][c], sums[t][0]), sums[t][1] = add_product(high, x[t][c], sums[t][1]);
    }
}

/* Adds some columns of one panel to its sums. Each sum runs over the columns in order. */
INLINE void float_turn(int type, int num_tokens, const float **x, Tile *tile, int64_t which, int64_t start,
                       int64_t stop, int prefetches) {
    const uint8_t *panel = tile->panels[which], *ahead = tile->ahead;
    Sums sums; /* in registers */
    copy_sums(num_tokens, tile->sums[which], sums);
    for (; prefetches && start + BLOCK <= stop; start += BLOCK) {
        ahead = prefetch(ahead, tile->ahead_step);
        add_float_columns(type, num_tokens, x, panel, start, start + BLOCK, sums);
    }
    add_float_columns(type, num_tokens, x, panel, start, stop, sums);
    copy_sums(num_tokens, sums, tile->sums[which]);
}

INLINE void float_tile(int type, int num_tokens, Tile *tile) {
    const int64_t step = TURN_BYTES / (PANEL * float_bytes(type)), num_panels = tile->num_panels, width = tile->width;
    const float *x[FLOAT_TOKENS];
    UNROLL for (int t = 0; t < num_tokens; t++) x[t] = tile->inputs[t];
    int64_t start = 0;
    for (; num_tokens <= stream_tokens(type) && num_panels > 1 && start + step <= width; start += step)
        for (int64_t p = 0; p < num_panels; p++) float_turn(type, num_tokens, x, tile, p, start, start + step, 0);
    for (int64_t p = 0; p < num_panels && start < width; p++) float_turn(type, num_tokens, x, tile, p, start, width, 1);
}

/* Each instruction set has an `add_block`, which does this for each row of a panel and each token:
 *     sum = fused(the integer dot product, weights' scale * inputs' scale, sum)
 *     sum = fused(weights' min, inputs' sum, sum), if `adds_min`
 * The integer part is exact, so it may be formed in any way. */
INLINE int adds_min(int type) { return stores_min(type) || type == Q4_0 || type == Q5_0; }

INLINE void add_block(int type, int num_tokens, const uint8_t *header, const uint8_t *block, const InputBlock **x,
                      Sums sums);

INLINE void quantised_panel(int type, int num_tokens, const InputBlock **x, Tile *tile) {
    const uint8_t *header = tile->panels[0], *ahead = tile->ahead;
    Sums sums; /* in registers */
    clear_sums(num_tokens, sums);
    for (int64_t c = 0; c < tile->width; c += BLOCK * group_blocks(type), header += group_bytes(type)) {
        _Pragma("GCC unroll 1") for (int b = 0; b < group_blocks(type); b++) {
            ahead = prefetch(ahead, tile->ahead_step);
            add_block(type, num_tokens, header, header + header_bytes(type) + b * block_bytes(type), x, sums);
            UNROLL for (int t = 0; t < num_tokens; t++) x[t]++;
        }
    }
    copy_sums(num_tokens, sums, tile->sums[0]);
}

INLINE void quantised_streams(int type, int num_tokens, const InputBlock **x, Tile *tile) {
    const int64_t num_panels = tile->num_panels, num_blocks = tile->width / BLOCK, ahead_step = tile->ahead_step;
    const uint8_t *ahead = tile->ahead;
    for (int64_t b = 0; b < num_blocks; b++) {
        int64_t header = header_offset(type, b), block = block_offset(type, b), p = 0;
        ahead = prefetch(ahead, ahead_step);
        do {
            const uint8_t *panel = tile->panels[p];
            UNROLL for (int i = 0; i < group_bytes(type) / group_blocks(type); i += 64)
                __builtin_prefetch(panel + block + STREAM_PREFETCH_BYTES + i);
            /* Else the compiler reads the inputs once for all panels, and has nowhere to keep them. */
            UNROLL for (int t = 0; t < num_tokens; t++) __asm__ volatile("" : "+r"(x[t]));
            add_block(type, num_tokens, panel + header, panel + block, x, tile->sums[p]);
        } while (++p < num_panels);
        UNROLL for (int t = 0; t < num_tokens; t++) x[t]++;
    }
}

INLINE void quantised_tile(int type, int num_tokens, Tile *tile) {
    const InputBlock *x[QUANTISED_TOKENS];
    UNROLL for (int t = 0; t < num_tokens; t++) x[t] = tile->inputs[t];
    if (num_tokens <= stream_tokens(type)) quantised_streams(type, num_tokens, x, tile);
    else quantised_panel(type, num_tokens, x, tile);
}
