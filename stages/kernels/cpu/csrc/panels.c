/* Repacks rows from GGUF's layouts into panels, and reads a row back. */
#include "panels.h"

/* One row's group, taken apart. */
typedef struct {
    const uint8_t *scale, *min; /* as the header has them */
    uint8_t small[8][2];        /* a block's scale and min, or its halves' scales */
    uint8_t codes[8 * BLOCK];
} Group;

INLINE int file_group_bytes(int type) {
    int small = type == Q6_K ? 16 : type == IQ4_XS ? 6 : is_nested(type) ? 12 : 0;
    return header_bytes(type) / PANEL + small + group_blocks(type) * bits_of(type) * BLOCK / 8;
}

INLINE void split_nibbles(const uint8_t *restrict in, uint8_t *restrict codes) {
    for (int c = 0; c < 16; c++) codes[c] = in[c] & 15, codes[c + 16] = in[c] >> 4;
}

INLINE void split_plain(int type, const uint8_t *restrict in, Group *restrict group) {
    group->scale = in, group->min = in + 2;
    in += header_bytes(type) / PANEL;
    if (type == Q8_0) {
        memcpy(group->codes, in, BLOCK);
        return;
    }
    split_nibbles(in + (bits_of(type) == 5 ? 4 : 0), group->codes);
    for (int c = 0; bits_of(type) == 5 && c < BLOCK; c++) group->codes[c] |= (in[c / 8] >> c % 8 & 1) << 4;
}

INLINE void split_q4_k_or_q5_k(int type, const uint8_t *restrict in, Group *restrict group) {
    const uint8_t *six = in + 4, *high = in + 16, *low = high + (type == Q5_K ? BLOCK : 0);
    group->scale = in, group->min = in + 2;
    UNROLL for (int b = 0; b < 8; b++) {
        group->small[b][0] = b < 4 ? six[b] & 63 : (six[b + 4] & 15) | six[b - 4] >> 6 << 4;
        group->small[b][1] = b < 4 ? six[b + 4] & 63 : six[b + 4] >> 4 | six[b] >> 6 << 4;
        for (int c = 0; c < BLOCK; c++) {
            int fifth = type == Q5_K ? high[c] >> b & 1 : 0;
            group->codes[b * BLOCK + c] = (low[b / 2 * BLOCK + c] >> b % 2 * 4 & 15) | fifth << 4;
        }
    }
}

INLINE void split_q6_k(const uint8_t *restrict in, Group *restrict group) {
    group->scale = in + 208;
    memcpy(group->small, in + 192, 16);
    UNROLL for (int b = 0; b < 8; b++) {
        const uint8_t *low = in + b / 4 * 64 + b % 2 * BLOCK, *high = in + 128 + b / 4 * BLOCK;
        for (int c = 0; c < BLOCK; c++)
            group->codes[b * BLOCK + c] = (low[c] >> b % 4 / 2 * 4 & 15) | (high[c] >> b % 4 * 2 & 3) << 4;
    }
}

INLINE void split_q3_k(const uint8_t *restrict in, Group *restrict group) {
    const uint8_t *six = in + 96;
    group->scale = in + 108;
    UNROLL for (int i = 0; i < 16; i++)
        group->small[i / 2][i % 2] = ((six[i % 8] >> i / 8 * 4 & 15) | (six[8 + i % 4] >> i / 4 * 2 & 3) << 4) - 32;
    UNROLL for (int b = 0; b < 8; b++) {
        const uint8_t *low = in + BLOCK + b / 4 * BLOCK;
        for (int c = 0; c < BLOCK; c++) group->codes[b * BLOCK + c] = (low[c] >> b % 4 * 2 & 3) | (in[c] >> b & 1) << 2;
    }
}

INLINE void split_iq4_xs(const uint8_t *restrict in, Group *restrict group) {
    group->scale = in;
    UNROLL for (int b = 0; b < 8; b++) {
        group->small[b][0] = ((in[4 + b / 2] >> b % 2 * 4 & 15) | (in[2 + b / 4] >> b % 4 * 2 & 3) << 4) - 32;
        split_nibbles(in + 8 + 16 * b, group->codes + b * BLOCK);
    }
}

/* Writes the field that has this many bits, from bit `first` up, of each of a block's codes. */
INLINE void write_field(int bits, int first, const uint8_t *codes, int row, uint8_t *planes) {
    uint32_t quads[8], words[8] = {0};
    memcpy(quads, codes, BLOCK);
    UNROLL for (int quad = 0; quad < 8; quad++) {
        Place place = place_of(bits, quad);
        words[place.offset / PLANE] |= (quads[quad] >> first & quad_mask(bits)) << place.shift;
    }
    UNROLL for (int plane = 0; plane < bits; plane++) memcpy(planes + plane * PLANE + 4 * row, words + plane, 4);
}

INLINE void write_group(int type, const Group *group, int row, uint8_t *out) {
    memcpy(out + scale_bytes(type) * row, group->scale, scale_bytes(type));
    if (stores_min(type)) memcpy(out + 2 * (PANEL + row), group->min, 2);
    for (int b = 0; b < group_blocks(type); b++) {
        uint8_t *block = out + header_bytes(type) + b * block_bytes(type);
        if (has_half_scales(type)) memcpy(block + 2 * row, group->small[b], 2);
        else if (is_nested(type)) block[row] = group->small[b][0];
        if (has_small_mins(type)) block[PANEL + row] = group->small[b][1];
        write_field(low_bits(type), 0, group->codes + b * BLOCK, row, block + low_offset(type));
        write_field(high_bits(type), low_bits(type), group->codes + b * BLOCK, row, block + high_offset(type));
    }
}

INLINE void pack_panel(int type, const uint8_t *in, int num_rows, int64_t width, uint8_t *out) {
    if (is_float(type)) {
        int size = float_bytes(type);
        for (int64_t c = 0; c < width; c++)
            UNROLL for (int row = 0; row < PANEL; row++)
                if (row < num_rows)
                    memcpy(out + (c * PANEL + float_lane(type, row)) * size, in + (row * width + c) * size, size);
        return;
    }
    int64_t num_groups = width / (BLOCK * group_blocks(type));
    for (int64_t g = 0; g < num_groups; g++) {
        for (int row = 0; row < num_rows; row++) {
            const uint8_t *source = in + (row * num_groups + g) * file_group_bytes(type);
            Group group;
            if (type == Q6_K) split_q6_k(source, &group);
            else if (type == Q3_K) split_q3_k(source, &group);
            else if (type == IQ4_XS) split_iq4_xs(source, &group);
            else if (has_small_mins(type)) split_q4_k_or_q5_k(type, source, &group);
            else split_plain(type, source, &group);
            write_group(type, &group, row, out + g * group_bytes(type));
        }
    }
}

EXPORT int64_t sl_panel_bytes(int64_t type, int64_t width) { return panel_bytes(type, width); }

EXPORT int64_t sl_input_bytes(int64_t width) { return width / BLOCK * sizeof(InputBlock); }

/* `out` must be zeroed, because a last panel may be partly empty. */
EXPORT void sl_pack(int64_t type, const uint8_t *in, int64_t num_rows, int64_t row_bytes, int64_t width,
                    uint8_t *out) {
    for (int64_t row = 0; row < num_rows; row += PANEL, out += panel_bytes(type, width)) {
        switch (type) {
#define X(T) case T: pack_panel(T, in + row * row_bytes, MIN(PANEL, num_rows - row), width, out); break;
            EACH_FLOAT_TYPE(X) EACH_QUANTISED_TYPE(X)
#undef X
        }
    }
}

void read_row(const Part *part, int64_t width, int64_t row, float *out) {
    int type = part->type;
    const uint8_t *panel = part->panels + row / PANEL * panel_bytes(type, width);
    row %= PANEL;
    for (int64_t c = 0; is_float(type) && c < width; c++) {
        const uint8_t *at = panel + (c * PANEL + float_lane(type, row)) * float_bytes(type);
        uint32_t bits = (uint32_t)*(const uint16_t *)at << 16;
        if (type == F16) out[c] = load_half(at);
        else memcpy(out + c, type == BF16 ? (const void *)&bits : at, 4);
    }
    for (int64_t b = 0; !is_float(type) && b < width / BLOCK; b++) {
        RowBlock block = read_row_block(type, panel + header_offset(type, b), panel + block_offset(type, b), row);
        for (int c = 0; c < BLOCK; c++)
            out[b * BLOCK + c] = block.scale * block.factors[c / 16] * block.codes[c] + block.min;
    }
}
