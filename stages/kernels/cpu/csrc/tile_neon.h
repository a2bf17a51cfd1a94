/* Quantised tiles with Arm's dot-product instructions. A vector holds four columns of four rows,
 * and meets the same four inputs in every lane, so nothing is ever summed across lanes. */
#pragma once

#include "tile.h"

/* The instruction wants its lane as a literal. */
INLINE int32x4_t add_quad(int32x4_t dots, int8x16_t codes, int8x16_t inputs, int quad) {
    switch (quad % 4) {
    case 0: return vdotq_laneq_s32(dots, codes, inputs, 0);
    case 1: return vdotq_laneq_s32(dots, codes, inputs, 1);
    case 2: return vdotq_laneq_s32(dots, codes, inputs, 2);
    default: return vdotq_laneq_s32(dots, codes, inputs, 3);
    }
}

/* A field of each code, moved up to bit `first`. */
INLINE uint8x16_t load_field(int bits, int first, const uint8_t *planes, int quad) {
    Place place = place_of(bits, quad);
    uint8x16_t field = vld1q_u8(planes + place.offset);
    field = place.shift < first ? field << (first - place.shift) : field >> (place.shift - first);
    return field & vdupq_n_u8(((1 << bits) - 1) << first);
}

/* Columns 4 * quad to 4 * quad + 3 of the four rows from `row`. */
INLINE int8x16_t load_codes(int type, const uint8_t *block, int quad, int row) {
    uint8x16_t codes = load_field(low_bits(type), 0, block + low_offset(type) + 4 * row, quad);
    if (high_bits(type))
        codes |= load_field(high_bits(type), low_bits(type), block + high_offset(type) + 4 * row, quad);
    if (has_table(type)) return vqtbl1q_s8(vld1q_s8(table_of(type)), codes);
    return vreinterpretq_s8_u8(codes) - vdupq_n_s8(has_half_scales(type) ? centre_of(type) : 0);
}

INLINE int8x8_t load_four(const void *at) {
    int32_t word;
    memcpy(&word, at, 4);
    return vreinterpret_s8_s32(vdup_n_s32(word));
}

INLINE int32x4_t widen(int8x8_t bytes) { return vmovl_s16(vget_low_s16(vmovl_s8(bytes))); }

/* The unsigned small scales are below 64, so all can be read as signed. */
INLINE float32x4_t load_small(const void *at) { return vcvtq_f32_s32(widen(load_four(at))); }

INLINE float32x4_t load_scales(int type, const uint8_t *header, int row) {
    if (type != MXFP4) return load_four_halves(header + 2 * row);
    uint8x8_t exponents = vqsub_u8(vreinterpret_u8_s8(load_four(header + row)), vdup_n_u8(1));
    return vreinterpretq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(exponents))) << 23);
}

INLINE int32x4_t block_dots(int type, const uint8_t *block, int row, const int8x16_t *codes, int8x16x2_t inputs) {
    int32x4_t dots[2] = {vdupq_n_s32(0), vdupq_n_s32(0)}; /* one for each half, if their scales differ */
    UNROLL for (int quad = 0; quad < 8; quad++) {
        int which = has_half_scales(type) ? quad / 4 : 0;
        dots[which] = add_quad(dots[which], codes[quad], inputs.val[quad / 4], quad);
    }
    if (!has_half_scales(type)) return dots[0];
    int8x8_t both = vld1_s8((const int8_t *)block + 2 * row);
    return dots[0] * widen(vuzp1_s8(both, both)) + dots[1] * widen(vuzp2_s8(both, both));
}

INLINE void add_block(int type, int num_tokens, const uint8_t *header, const uint8_t *block, const InputBlock **x,
                      Sums sums) {
    int8x16x2_t inputs[QUANTISED_TOKENS];
    float x_scales[QUANTISED_TOKENS], x_sums[QUANTISED_TOKENS];
    UNROLL for (int t = 0; t < num_tokens; t++) {
        inputs[t] = (int8x16x2_t){{vld1q_s8(x[t]->codes), vld1q_s8(x[t]->codes + 16)}};
        x_scales[t] = x[t]->scale, x_sums[t] = x[t]->sum;
    }
    _Pragma("GCC unroll 1") for (int row = 0; row < PANEL; row += 4) {
        int8x16_t codes[8];
        UNROLL for (int quad = 0; quad < 8; quad++) codes[quad] = load_codes(type, block, quad, row);
        float32x4_t scale = load_scales(type, header, row), min = scale * (float)-centre_of(type);
        if (stores_min(type)) min = load_four_halves(header + 2 * (PANEL + row));
        if (is_nested(type) && !has_half_scales(type)) scale *= load_small(block + row);
        if (has_small_mins(type)) min = -min * load_small(block + PANEL + row);
        UNROLL for (int t = 0; t < num_tokens; t++) {
            float32x4_t dots = vcvtq_f32_s32(block_dots(type, block, row, codes, inputs[t]));
            float *at = (float *)sums[t] + row;
            float32x4_t sum = vfmaq_f32(vld1q_f32(at), dots, scale * x_scales[t]);
            vst1q_f32(at, adds_min(type) ? vfmaq_n_f32(sum, min, x_sums[t]) : sum);
        }
    }
}
