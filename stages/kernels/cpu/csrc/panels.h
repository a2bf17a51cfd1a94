/* How weights lie in memory: in panels of 16 rows, so that each vector lane is one output row.
 *
 * A float panel is [width][16]. BF16 puts rows r and r + 8 side by side, in one 32-bit lane.
 *
 * A quantised panel is a run of groups. A group is a header and one block of 32 columns, or
 * eight blocks for the K types.
 *   header: float16 scale[16], then float16 min[16] if the type has a min
 *   block:  for K types, 32 bytes of small scales: scale[16] and min[16], or for Q6_K
 *               int8 scale[16][2], one for each half of the block
 *           for each bit above the fourth, [16][4] bytes (see `high_bits`)
 *           [8][16][4] bytes for Q8_0; else [4][16][4], with columns c and c + 16 in one byte
 * Each [4] is four neighbouring columns of one row.
 */
#pragma once

#include "library.h"

enum { PANEL = 16, BLOCK = 32 };

/* Numbered as in GGUF. */
enum {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30,
};
#define EACH_FLOAT_TYPE(X) X(F32) X(F16) X(BF16)
#define EACH_QUANTISED_TYPE(X) X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q4_K) X(Q5_K) X(Q6_K)

INLINE int is_float(int type) { return type == F32 || type == F16 || type == BF16; }
INLINE int is_k(int type) { return type == Q4_K || type == Q5_K || type == Q6_K; }
INLINE int stores_min(int type) { return type == Q4_1 || type == Q5_1 || type == Q4_K || type == Q5_K; }
INLINE int float_bytes(int type) { return type == F32 ? 4 : 2; }

INLINE int bits_of(int type) {
    if (type == Q8_0) return 8;
    if (type == Q6_K) return 6;
    return type == Q5_0 || type == Q5_1 || type == Q5_K ? 5 : 4;
}

INLINE int group_blocks(int type) { return is_k(type) ? 8 : 1; }
INLINE int header_bytes(int type) { return 2 * PANEL * (1 + stores_min(type)); }
INLINE int high_offset(int type) { return is_k(type) ? 2 * PANEL : 0; }
INLINE int low_offset(int type) { return high_offset(type) + (bits_of(type) & 3) * 4 * PANEL; }
INLINE int block_bytes(int type) { return high_offset(type) + bits_of(type) * 4 * PANEL; }
INLINE int group_bytes(int type) { return header_bytes(type) + group_blocks(type) * block_bytes(type); }

INLINE int64_t panel_bytes(int type, int64_t width) {
    if (is_float(type)) return width * PANEL * float_bytes(type);
    return width / (BLOCK * group_blocks(type)) * group_bytes(type);
}

/* Where the high bits of columns 4 * quad to 4 * quad + 3 are: which [16][4], and which bit. */
typedef struct { int plane, shift; } HighBits;
INLINE HighBits high_bits(int type, int quad) {
    return type == Q6_K ? (HighBits){quad / 4, quad % 4 * 2} : (HighBits){0, quad};
}

INLINE int float_lane(int type, int row) { return type == BF16 ? row % 8 * 2 + row / 8 : row; }

INLINE float load_half(const void *at) {
    uint16_t half;
    memcpy(&half, at, 2);
    return half_to_float(half);
}

/* One row's block. Weight c is scale * factors[c / 16] * codes[c] + min. */
typedef struct {
    int8_t codes[BLOCK];
    int32_t factors[2];
    float scale, min;
} RowBlock;

INLINE RowBlock read_row_block(int type, const uint8_t *panel, int64_t index, int row) {
    const uint8_t *header = panel + index / group_blocks(type) * group_bytes(type);
    const uint8_t *block = header + header_bytes(type) + index % group_blocks(type) * block_bytes(type);
    RowBlock out = {.factors = {1, 1}, .scale = load_half(header + 2 * row)};
    if (stores_min(type)) out.min = load_half(header + 2 * (PANEL + row));
    if (type == Q4_0 || type == Q5_0) out.min = out.scale * -(1 << (bits_of(type) - 1));
    if (type == Q4_K || type == Q5_K) {
        out.scale *= block[row];
        out.min = -out.min * block[PANEL + row];
    }
    for (int half = 0; type == Q6_K && half < 2; half++) out.factors[half] = (int8_t)block[2 * row + half];
    UNROLL for (int quad = 0; quad < 8; quad++) {
        uint32_t low, high;
        memcpy(&low, block + low_offset(type) + ((type == Q8_0 ? quad : quad % 4) * PANEL + row) * 4, 4);
        if (type != Q8_0) low = low >> quad / 4 * 4 & 0x0f0f0f0f;
        if (bits_of(type) & 3) {
            HighBits place = high_bits(type, quad);
            memcpy(&high, block + high_offset(type) + (place.plane * PANEL + row) * 4, 4);
            low |= (high >> place.shift & (type == Q6_K ? 0x03030303 : 0x01010101)) << 4;
        }
        memcpy(out.codes + 4 * quad, &low, 4);
    }
    for (int c = 0; type == Q6_K && c < BLOCK; c++) out.codes[c] -= 32;
    return out;
}

/* Stacked parts that take the same input. Each part starts a new panel. */
typedef struct {
    const uint8_t *panels;
    int64_t type, num_rows;
} Part;

typedef struct {
    int64_t width, num_rows, num_panels;
    const float *bias; /* may be null */
    Part parts[];
} Matrix;

/* 32 activations of one token. Value c is about scale * codes[c]. */
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    float sum;            /* of those values, for the weights' min */
    int16_t half_sums[2]; /* of the codes */
} InputBlock;

void read_row(const Part *part, int64_t width, int64_t row, float *out);
