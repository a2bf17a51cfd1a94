/* Quantised tiles with AVX2. A vector holds four columns of eight rows, and meets the same four
 * inputs in every lane, so nothing is ever summed across lanes. */
#pragma once

#include "tile.h"

typedef __m256i Ints;

INLINE Ints load_ints(const void *at) { return _mm256_loadu_si256(at); }
INLINE Ints broadcast(const void *at) { int32_t v; memcpy(&v, at, 4); return _mm256_set1_epi32(v); }
INLINE F8 load_bytes(const void *at) { return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(at))); }

/* Keeps the compiler from regrouping integer sums, which makes it spill registers. */
#define PIN(v) __asm__("" : "+x"(v))

/* Columns 4 * quad to 4 * quad + 3 of one half of the rows. Only Q8_0 is signed. */
INLINE Ints load_codes(int type, const uint8_t *block, int quad, int half) {
    const uint8_t *low = block + low_offset(type) + 32 * half;
    if (type == Q8_0) return load_ints(low + 64 * quad);
    Ints codes = load_ints(low + 64 * (quad % 4));
    codes = (quad < 4 ? codes : _mm256_srli_epi16(codes, 4)) & _mm256_set1_epi8(15);
    if (bits_of(type) == 4) return codes;
    HighBits place = high_bits(type, quad);
    Ints high = load_ints(block + high_offset(type) + 64 * place.plane + 32 * half);
    if (place.shift < 4) high = _mm256_slli_epi16(high, 4 - place.shift);
    if (place.shift > 4) high = _mm256_srli_epi16(high, place.shift - 4);
    return codes | (high & _mm256_set1_epi8(type == Q6_K ? 0x30 : 0x10));
}

/* The multiply wants one unsigned side, so the weights' signs move to the inputs. */
INLINE void signed_dots(int num_tokens, const uint8_t *block, const InputBlock **x, Ints dots[][2]) {
    UNROLL for (int quad = 0; quad < 8; quad++) {
        UNROLL for (int half = 0; half < 2; half++) {
            Ints codes = load_codes(Q8_0, block, quad, half), sizes = _mm256_abs_epi8(codes);
            UNROLL for (int t = 0; t < num_tokens; t++) {
                Ints inputs = _mm256_sign_epi8(broadcast(x[t]->codes + 4 * quad), codes);
                Ints four = _mm256_madd_epi16(_mm256_maddubs_epi16(sizes, inputs), _mm256_set1_epi16(1));
                dots[t][half] = quad ? _mm256_add_epi32(dots[t][half], four) : four;
                PIN(dots[t][half]);
            }
        }
    }
}

/* Small codes leave room to add several products in 16 bits before widening. */
INLINE void unsigned_dots(int type, int num_tokens, const uint8_t *block, const InputBlock **x, Ints dots[][2]) {
    const int run = 128 >> bits_of(type); /* quads whose sum cannot overflow */
    Ints factors[2][2];                   /* by half of the rows, and half of the columns */
    UNROLL for (int half = 0; half < 2; half++) {
        factors[half][0] = factors[half][1] = _mm256_set1_epi16(1);
        if (type != Q6_K) continue;
        Ints both = _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(block + 16 * half)));
        factors[half][0] = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(both, 0xa0), 0xa0);
        factors[half][1] = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(both, 0xf5), 0xf5);
        Ints offsets = _mm256_mullo_epi16(both, _mm256_set1_epi16(-32));
        UNROLL for (int t = 0; t < num_tokens; t++)
            dots[t][half] = _mm256_madd_epi16(offsets, broadcast(x[t]->half_sums));
    }
    Ints pairs[QUANTISED_TOKENS][2];
    UNROLL for (int quad = 0; quad < 8; quad++) {
        Ints codes[2] = {load_codes(type, block, quad, 0), load_codes(type, block, quad, 1)};
        UNROLL for (int t = 0; t < num_tokens; t++) {
            Ints inputs = broadcast(x[t]->codes + 4 * quad);
            UNROLL for (int half = 0; half < 2; half++) {
                Ints two = _mm256_maddubs_epi16(codes[half], inputs);
                pairs[t][half] = quad % run ? _mm256_add_epi16(pairs[t][half], two) : two;
                PIN(pairs[t][half]);
                if (quad % run != run - 1) continue;
                Ints wide = _mm256_madd_epi16(pairs[t][half], factors[half][quad / 4]);
                dots[t][half] = quad < run && type != Q6_K ? wide : _mm256_add_epi32(dots[t][half], wide);
                PIN(dots[t][half]);
            }
        }
    }
}

INLINE void quantised_tile(int type, int num_tokens, Tile *tile) {
    const uint8_t *header = tile->panel, *ahead = tile->ahead;
    const InputBlock *x[QUANTISED_TOKENS];
    F8 sums[QUANTISED_TOKENS][2];
    UNROLL for (int t = 0; t < num_tokens; t++) x[t] = tile->inputs[t], sums[t][0] = sums[t][1] = splat(0);
    for (int64_t c = 0; c < tile->width; c += BLOCK * group_blocks(type), header += group_bytes(type)) {
        _Pragma("GCC unroll 1") for (int b = 0; b < group_blocks(type); b++) {
            const uint8_t *block = header + header_bytes(type) + b * block_bytes(type);
            ahead = prefetch(ahead, tile->ahead_step);
            Ints dots[QUANTISED_TOKENS][2];
            if (type == Q8_0) signed_dots(num_tokens, block, x, dots);
            else unsigned_dots(type, num_tokens, block, x, dots);
            UNROLL for (int half = 0; half < 2; half++) {
                F8 scale = load_halves(header + 16 * half), min = scale * (float)-(1 << (bits_of(type) - 1));
                if (stores_min(type)) min = load_halves(header + 2 * PANEL + 16 * half);
                if (type == Q4_K || type == Q5_K) {
                    scale *= load_bytes(block + 8 * half);
                    min = -min * load_bytes(block + PANEL + 8 * half);
                }
                UNROLL for (int t = 0; t < num_tokens; t++) {
                    F8 sum = fused(_mm256_cvtepi32_ps(dots[t][half]), scale * x[t]->scale, sums[t][half]);
                    sums[t][half] = adds_min(type) ? fused(min, splat(x[t]->sum), sum) : sum;
                }
            }
            UNROLL for (int t = 0; t < num_tokens; t++) x[t]++;
        }
    }
    UNROLL for (int t = 0; t < num_tokens; t++) tile->sums[t][0] = sums[t][0], tile->sums[t][1] = sums[t][1];
}
