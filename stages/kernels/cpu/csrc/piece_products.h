/* The arithmetic of quantised weights. For each row, each token and each group of columns in order:
 *
 *     sum = fused(the integer dot product, weights' scale * inputs' scale, sum)
 *     sum = fused(weights' min, minus the inputs' sum, sum), if the type has mins
 *
 * In a type with factors, one such step takes two groups, each dot product times its factor.
 * The integer part is exact, so it may be formed in any way.
 */
#pragma once

#include "inputs.h"
#include "tile.h"

enum { CENTRED, MINS, FACTORS };

/* All that an inner loop depends on. */
typedef struct {
    int bits, group, kind;
} Scaling;

INLINE Scaling scaling_of(int type) {
    const WeightType *own = weight_types + type;
    return (Scaling){own->bits, own->group, HAS_FACTORS(type) ? FACTORS : own->centre ? CENTRED : MINS};
}

INLINE int code_shift(int bits) { return bits == 8 ? CODE_SHIFT : 0; }

/* What a group's dot product lacks, since its codes are not centred. */
INLINE Ints offset_of(Scaling s, int centre, const InputPiece *x, int which) {
    Ints offset = (Ints)broadcast(x->offsets + which);
    if (s.kind == MINS) return code_shift(s.bits) ? -offset : (Ints){0};
    return code_shift(s.bits) ? (Ints){0} : s.bits == 8 ? offset : offset >> (7 - __builtin_ctz(centre));
}

typedef Ints Dots[MOST_IN_TURNS][TILE_VECTORS];

/* The dot products of one group. Wide ones start from their offsets, which narrow ones still lack. */
INLINE void group_dots(Scaling s, int centre, int tokens, int vectors, const Piece *w, const InputPiece **x, int g, Dots dots) {
    /* Small codes leave room to add several quads in 16 bits. */
    const int quads = s.group / 4, run = HAS_NARROW_DOTS ? MIN(quads, 256 >> s.bits) : quads;
    Dots runs;
    UNROLL for (int q = 0; q < quads; q++) {
        const int quad = quads == QUADS ? q / 2 + q % 2 * 4 : g * quads + q; /* those that share bytes come together */
        UNROLL for (int t = 0; t < tokens; t++) {
            UNROLL for (int v = 0; v < vectors; v++) {
                Ints start = HAS_NARROW_DOTS ? (Ints){0} : offset_of(s, centre, x[t], quads == QUADS ? 2 : g);
                runs[t][v] = add_quad(q % run ? runs[t][v] : start, w[v].codes[quad], x[t]->codes, quad);
                if (run > 1) PIN(runs[t][v]);
                if (q % run < run - 1) continue;
                Ints wide = s.kind == FACTORS ? weigh_dots(runs[t][v], w[v].factors[g]) : widen_dots(runs[t][v]);
                dots[t][v] = q < run ? wide : dots[t][v] + wide;
                if (run < quads) PIN(dots[t][v]);
            }
        }
    }
}

INLINE void add_factored_piece(Scaling s, int centre, int tokens, int vectors, const Piece *w, const InputPiece **x, Sums *sums) {
    Dots first, second;
    group_dots(s, centre, tokens, vectors, w, x, 0, first);
    /* AVX2 has no registers for both. */
    UNROLL for (int t = 0; LANES == 8 && tokens > 3 && t < tokens; t++)
        UNROLL for (int v = 0; v < vectors; v++) __asm__("" : "+m"(first[t][v]));
    group_dots(s, centre, tokens, vectors, w, x, 1, second);
    UNROLL for (int t = 0; t < tokens; t++) {
        Floats scale = splat(x[t]->scale);
        Ints halves = (Ints)broadcast(x[t]->halves);
        UNROLL for (int v = 0; v < vectors; v++) {
            Ints dot = first[t][v] + second[t][v] + (HAS_NARROW_DOTS ? weigh_dots(halves, w[v].centring) : (Ints){0});
            sums[t][v] = fused(to_floats(dot), w[v].scales[0] * scale, sums[t][v]);
        }
    }
}

INLINE void add_piece(Scaling s, int centre, int tokens, int vectors, const Piece *w, const InputPiece **x, Sums *sums) {
    if (s.kind == FACTORS) return add_factored_piece(s, centre, tokens, vectors, w, x, sums);
    UNROLL for (int g = 0; g < PIECE / s.group; g++) {
        const int which = s.group == PIECE ? 2 : g;
        Dots dots;
        group_dots(s, centre, tokens, vectors, w, x, g, dots);
        UNROLL for (int t = 0; t < tokens; t++) {
            Ints offset = HAS_NARROW_DOTS ? offset_of(s, centre, x[t], which) : (Ints){0};
            Floats scale = splat(x[t]->scale), total = splat(x[t]->sums[which]);
            UNROLL for (int v = 0; v < vectors; v++) {
                Floats sum = fused(to_floats(dots[t][v] + offset), w[v].scales[g] * scale, sums[t][v]);
                sums[t][v] = s.kind == MINS ? fused(w[v].mins[g], total, sum) : sum;
            }
        }
    }
}
