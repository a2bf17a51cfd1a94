/* Quantised tiles in plain C, shaped for the compiler to vectorise. */
#pragma once

#include "tile.h"

INLINE int32_t dot(const int16_t *weights, const int16_t *inputs) {
    int32_t sum = 0;
    _Pragma("GCC unroll 1") for (int c = 0; c < BLOCK; c++) sum += weights[c] * inputs[c];
    return sum;
}

INLINE void quantised_tile(int type, int num_tokens, Tile *tile) {
    float sums[QUANTISED_TOKENS][PANEL] = {{0}};
    const uint8_t *ahead = tile->ahead;
    for (int64_t b = 0; b < tile->width / BLOCK; b++) {
        ahead = prefetch(ahead, tile->ahead_step);
        const InputBlock *x[QUANTISED_TOKENS];
        int16_t inputs[QUANTISED_TOKENS][BLOCK], weights[BLOCK];
        for (int t = 0; t < num_tokens; t++) {
            x[t] = (const InputBlock *)tile->inputs[t] + b;
            for (int c = 0; c < BLOCK; c++) inputs[t][c] = x[t]->codes[c];
        }
        _Pragma("GCC unroll 1") for (int row = 0; row < PANEL; row++) {
            RowBlock w = read_row_block(type, tile->panel, b, row);
            for (int half = 0; half < 2; half++)
                for (int c = 16 * half; c < 16 * half + 16; c++) weights[c] = w.factors[half] * w.codes[c];
            for (int t = 0; t < num_tokens; t++) {
                float sum = fused_one(dot(weights, inputs[t]), w.scale * x[t]->scale, sums[t][row]);
                sums[t][row] = adds_min(type) ? fused_one(w.min, x[t]->sum, sum) : sum;
            }
        }
    }
    memcpy(tile->sums, sums, num_tokens * sizeof sums[0]);
}
