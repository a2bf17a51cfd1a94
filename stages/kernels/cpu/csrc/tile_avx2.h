/* Quantised tiles with AVX2. A vector holds four columns of eight rows, and meets the same four
 * inputs in every lane, so nothing is ever summed across lanes. */
#pragma once

#include "tile.h"

typedef __m256i Ints;

INLINE Ints load_ints(const void *at) { return _mm256_loadu_si256(at); }
INLINE Ints broadcast(const void *at) { int32_t v; memcpy(&v, at, 4); return _mm256_set1_epi32(v); }

/* The unsigned small scales are below 64, so all can be read as signed. */
INLINE F8 load_small(const void *at) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(at))); }

/* Keeps the compiler from regrouping integer sums, which makes it spill registers. */
#define PIN(v) __asm__("" : "+x"(v))

INLINE int is_signed(int type) { return type == Q8_0 || type == IQ4_NL || type == IQ4_XS; }

enum { FP4_OFFSET = 12 }; /* makes MXFP4's values unsigned */

/* A field of each code, moved up to bit `first`. */
INLINE Ints load_field(int bits, int first, const uint8_t *planes, int quad) {
    Place place = place_of(bits, quad);
    Ints field = load_ints(planes + place.offset);
    if (place.shift < first) field = _mm256_slli_epi16(field, first - place.shift);
    if (place.shift > first) field = _mm256_srli_epi16(field, place.shift - first);
    if (bits == 8) return field;
    return field & _mm256_set1_epi8(((1 << bits) - 1) << first);
}

/* Columns 4 * quad to 4 * quad + 3 of one half of the rows. */
INLINE Ints load_codes(int type, const uint8_t *block, int quad, int half) {
    Ints codes = load_field(low_bits(type), 0, block + low_offset(type) + 32 * half, quad);
    if (high_bits(type))
        codes |= load_field(high_bits(type), low_bits(type), block + high_offset(type) + 32 * half, quad);
    if (!has_table(type)) return codes;
    Ints table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table_of(type)));
    return _mm256_shuffle_epi8(_mm256_add_epi8(table, _mm256_set1_epi8(type == MXFP4 ? FP4_OFFSET : 0)), codes);
}

INLINE F8 load_scales(int type, const uint8_t *header, int half) {
    if (type != MXFP4) return load_halves(header + 16 * half);
    __m128i exponents = _mm_subs_epu8(_mm_loadl_epi64((const void *)(header + 8 * half)), _mm_set1_epi8(1));
    return (F8)_mm256_slli_epi32(_mm256_cvtepu8_epi32(exponents), 23);
}

/* Quads that share bytes come together where they may, so that no load has to be kept. */
INLINE int quad_at(int type, int step) { return type == Q8_0 || has_half_scales(type) ? step : step / 2 + step % 2 * 4; }

/* The multiply wants one unsigned side, so the weights' signs move to the inputs. */
INLINE void signed_dots(int type, int num_tokens, const uint8_t *block, const InputBlock **x, Ints dots[][2]) {
    UNROLL for (int step = 0; step < 8; step++) {
        int quad = quad_at(type, step);
        UNROLL for (int half = 0; half < 2; half++) {
            Ints codes = load_codes(type, block, quad, half), sizes = _mm256_abs_epi8(codes);
            UNROLL for (int t = 0; t < num_tokens; t++) {
                Ints inputs = _mm256_sign_epi8(broadcast(x[t]->codes + 4 * quad), codes);
                Ints four = _mm256_madd_epi16(_mm256_maddubs_epi16(sizes, inputs), _mm256_set1_epi16(1));
                dots[t][half] = step ? _mm256_add_epi32(dots[t][half], four) : four;
                PIN(dots[t][half]);
            }
        }
    }
}

/* Small codes leave room to add several products in 16 bits before widening. */
INLINE void unsigned_dots(int type, int num_tokens, const uint8_t *block, const InputBlock **x, Ints dots[][2]) {
    /* The quads that share a factor, and whose sum cannot overflow. */
    const int run = type == Q3_K || type == MXFP4 ? 4 : 128 >> bits_of(type);
    const int has_offset = has_half_scales(type) || type == MXFP4;
    Ints factors[2][2]; /* by half of the rows, and half of the columns */
    UNROLL for (int half = 0; half < 2; half++) {
        factors[half][0] = factors[half][1] = _mm256_set1_epi16(1);
        Ints offsets = _mm256_set1_epi16(-FP4_OFFSET);
        if (has_half_scales(type)) {
            Ints both = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(block + 16 * half)));
            factors[half][0] = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(both, 0xa0), 0xa0);
            factors[half][1] = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(both, 0xf5), 0xf5);
            offsets = _mm256_mullo_epi16(both, _mm256_set1_epi16(-centre_of(type)));
        }
        if (!has_offset) continue;
        UNROLL for (int t = 0; t < num_tokens; t++)
            dots[t][half] = _mm256_madd_epi16(offsets, broadcast(x[t]->half_sums));
    }
    Ints pairs[QUANTISED_TOKENS][2];
    UNROLL for (int step = 0; step < 8; step++) {
        int quad = quad_at(type, step);
        Ints codes[2] = {load_codes(type, block, quad, 0), load_codes(type, block, quad, 1)};
        UNROLL for (int t = 0; t < num_tokens; t++) {
            Ints inputs = broadcast(x[t]->codes + 4 * quad);
            UNROLL for (int half = 0; half < 2; half++) {
                Ints two = _mm256_maddubs_epi16(codes[half], inputs);
                pairs[t][half] = step % run ? _mm256_add_epi16(pairs[t][half], two) : two;
                PIN(pairs[t][half]);
                if (step % run != run - 1) continue;
                Ints wide = _mm256_madd_epi16(pairs[t][half], factors[half][quad / 4]);
                dots[t][half] = step < run && !has_offset ? wide : _mm256_add_epi32(dots[t][half], wide);
                PIN(dots[t][half]);
            }
        }
    }
}

INLINE void add_block(int type, int num_tokens, const uint8_t *header, const uint8_t *block, const InputBlock **x,
                      Sums sums) {
    Ints dots[QUANTISED_TOKENS][2];
    if (is_signed(type)) signed_dots(type, num_tokens, block, x, dots);
    else unsigned_dots(type, num_tokens, block, x, dots);
    UNROLL for (int half = 0; half < 2; half++) {
        F8 scale = load_scales(type, header, half), min = scale * (float)-centre_of(type);
        if (stores_min(type)) min = load_halves(header + 2 * PANEL + 16 * half);
        if (is_nested(type) && !has_half_scales(type)) scale *= load_small(block + 8 * half);
        if (has_small_mins(type)) min = -min * load_small(block + PANEL + 8 * half);
        UNROLL for (int t = 0; t < num_tokens; t++) {
            F8 sum = fused(_mm256_cvtepi32_ps(dots[t][half]), scale * x[t]->scale, sums[t][half]);
            sums[t][half] = adds_min(type) ? fused(min, splat(x[t]->sum), sum) : sum;
        }
    }
}
