/* How weights lie in memory: in panels of 16 rows, so that each vector lane is one output row.
 *
 * A float panel is [width][16]. BF16 puts rows r and r + 8 side by side, in one 32-bit lane.
 *
 * A quantised panel is a run of groups. A group is a header and one block of 32 columns, or
 * eight blocks for the nested types, whose blocks have small scales of their own.
 *   header: float16 scale[16], then float16 min[16] if the type has a min; or uint8 exponent[16]
 *   block:  for Q4_K and Q5_K, uint8 scale[16] and min[16]; for IQ4_XS, int8 scale[16];
 *               for Q3_K and Q6_K, int8 scale[16][2], one for each half of the block
 *           a plane for each high bit of the codes, then one for each low bit (see `place_of`)
 * A plane is [16][4] bytes. Each [4] is four neighbouring columns of one row: a quad.
 */
#pragma once

#include "library.h"

enum { PANEL = 16, BLOCK = 32, PLANE = 4 * PANEL };

/* Numbered as in GGUF. */
enum {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q3_K = 11,
    Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30, MXFP4 = 39,
};
#define EACH_FLOAT_TYPE(X) X(F32) X(F16) X(BF16)
#define EACH_QUANTISED_TYPE(X) \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS) X(MXFP4)

INLINE int is_float(int type) { return type == F32 || type == F16 || type == BF16; }
INLINE int has_small_mins(int type) { return type == Q4_K || type == Q5_K; }
INLINE int has_half_scales(int type) { return type == Q3_K || type == Q6_K; }
INLINE int is_nested(int type) { return has_small_mins(type) || has_half_scales(type) || type == IQ4_XS; }
INLINE int stores_min(int type) { return type == Q4_1 || type == Q5_1 || has_small_mins(type); }
INLINE int has_table(int type) { return type == IQ4_NL || type == IQ4_XS || type == MXFP4; }
INLINE int float_bytes(int type) { return type == F32 ? 4 : 2; }

INLINE int bits_of(int type) {
    if (type == Q8_0) return 8;
    if (type == Q6_K) return 6;
    if (type == Q3_K) return 3;
    return type == Q5_0 || type == Q5_1 || type == Q5_K ? 5 : 4;
}

INLINE int low_bits(int type) { return type == Q8_0 ? 8 : type == Q3_K ? 2 : 4; }
INLINE int high_bits(int type) { return bits_of(type) - low_bits(type); }
INLINE int centre_of(int type) { return 1 << (bits_of(type) - 1); }

/* What the sixteen codes stand for. MXFP4's values are doubled, and its scale is halved. */
INLINE const int8_t *table_of(int type) {
    static const int8_t iq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    static const int8_t fp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return type == MXFP4 ? fp4 : iq4;
}

INLINE int group_blocks(int type) { return is_nested(type) ? 8 : 1; }
INLINE int scale_bytes(int type) { return type == MXFP4 ? 1 : 2; }
INLINE int header_bytes(int type) { return scale_bytes(type) * PANEL * (1 + stores_min(type)); }
INLINE int high_offset(int type) { return type == IQ4_XS ? PANEL : is_nested(type) ? 2 * PANEL : 0; }
INLINE int low_offset(int type) { return high_offset(type) + high_bits(type) * PLANE; }
INLINE int block_bytes(int type) { return high_offset(type) + bits_of(type) * PLANE; }
INLINE int group_bytes(int type) { return header_bytes(type) + group_blocks(type) * block_bytes(type); }

INLINE int64_t panel_bytes(int type, int64_t width) {
    if (is_float(type)) return width * PANEL * float_bytes(type);
    return width / (BLOCK * group_blocks(type)) * group_bytes(type);
}

/* Within a panel, by the block's number. */
INLINE int64_t header_offset(int type, uint64_t index) { return index / group_blocks(type) * group_bytes(type); }
INLINE int64_t block_offset(int type, uint64_t index) {
    return header_offset(type, index) + header_bytes(type) + index % group_blocks(type) * block_bytes(type);
}

/* Where a field of this many bits is, for columns 4 * quad to 4 * quad + 3. */
typedef struct { int offset, shift; } Place;
INLINE Place place_of(int bits, int quad) {
    if (bits == 8) return (Place){quad * PLANE, 0};
    if (bits == 4) return (Place){quad % 4 * PLANE, quad / 4 * 4};
    return bits == 2 ? (Place){quad / 4 * PLANE, quad % 4 * 2} : (Place){0, quad};
}

INLINE uint32_t quad_mask(int bits) { return 0x01010101u * ((1 << bits) - 1); }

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

/* MXFP4's scale is 2 ** (byte - 128). The two smallest would be slow denormals, and count as zero. */
INLINE float load_scale(int type, const uint8_t *header, int row) {
    if (type != MXFP4) return load_half(header + 2 * row);
    uint32_t bits = (uint32_t)MAX(header[row] - 1, 0) << 23;
    float scale;
    memcpy(&scale, &bits, 4);
    return scale;
}

INLINE uint32_t read_field(int bits, const uint8_t *planes, int quad, int row) {
    Place place = place_of(bits, quad);
    uint32_t word;
    memcpy(&word, planes + place.offset + 4 * row, 4);
    return word >> place.shift & quad_mask(bits);
}

INLINE RowBlock read_row_block(int type, const uint8_t *header, const uint8_t *block, int row) {
    RowBlock out = {.factors = {1, 1}, .scale = load_scale(type, header, row)};
    if (stores_min(type)) out.min = load_half(header + 2 * (PANEL + row));
    if (type == Q4_0 || type == Q5_0) out.min = out.scale * -centre_of(type);
    if (type == IQ4_XS) out.scale *= (int8_t)block[row];
    if (has_small_mins(type)) {
        out.scale *= block[row];
        out.min = -out.min * block[PANEL + row];
    }
    for (int half = 0; has_half_scales(type) && half < 2; half++) out.factors[half] = (int8_t)block[2 * row + half];
    UNROLL for (int quad = 0; quad < 8; quad++) {
        uint32_t codes = read_field(low_bits(type), block + low_offset(type), quad, row);
        if (high_bits(type)) codes |= read_field(high_bits(type), block + high_offset(type), quad, row) << low_bits(type);
        memcpy(out.codes + 4 * quad, &codes, 4);
    }
    for (int c = 0; has_half_scales(type) && c < BLOCK; c++) out.codes[c] -= centre_of(type);
    for (int c = 0; has_table(type) && c < BLOCK; c++) out.codes[c] = table_of(type)[out.codes[c]];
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
