/* Quantised tiles in plain C, shaped for the compiler to vectorise. */
#pragma once

#include "tile.h"

INLINE int32_t dot(const int16_t *weights, const int16_t *inputs) {
    int32_t sum = 0;
    _Pragma("GCC unroll 1") for (int c = 0; c < BLOCK; c++) sum += weights[c] * inputs[c];
    return sum;
}

INLINE void add_rows(int type, int num_tokens, const uint8_t *header, const uint8_t *block, const InputBlock **x,
                     Sums sums) {
    int16_t inputs[QUANTISED_TOKENS][BLOCK], weights[BLOCK];
    _Pragma("GCC unroll 1") for (int t = 0; t < num_tokens; t++)
        for (int c = 0; c < BLOCK; c++) inputs[t][c] = x[t]->codes[c];
    _Pragma("GCC unroll 1") for (int row = 0; row < PANEL; row++) {
        RowBlock w = read_row_block(type, header, block, row);
        for (int half = 0; half < 2; half++)
            for (int c = 16 * half; c < 16 * half + 16; c++) weights[c] = w.factors[half] * w.codes[c];
        _Pragma("GCC unroll 1") for (int t = 0; t < num_tokens; t++) {
            float *at = (float *)sums[t] + row;
            float sum = fused_one(dot(weights, inputs[t]), w.scale * x[t]->scale, *at);
            *at = adds_min(type) ? fused_one(w.min, x[t]->sum, sum) : sum;
        }
    }
}

/* One copy for each type. One for each number of tokens too would be slow to build. */
#define X(T)                                                                                                    \
    __attribute__((noinline)) static void add_rows_##T(int count, const uint8_t *header, const uint8_t *block, \
                                                       const InputBlock **x, Sums sums) {                       \
        add_rows(T, count, header, block, x, sums);                                                             \
    }
EACH_QUANTISED_TYPE(X)
#undef X

INLINE void add_block(int type, int num_tokens, const uint8_t *header, const uint8_t *block, const InputBlock **x,
                      Sums sums) {
#define X(T) if (type == T) add_rows_##T(num_tokens, header, block, x, sums);
    EACH_QUANTISED_TYPE(X)
#undef X
}
