/* The innermost piece of a matrix product: a few panels times a few tokens. */
#pragma once

#include "fields.h"

/* As many as the registers hold. With 16 lanes, two panels share each load of an input. */
enum { TILE_TOKENS = 6, TILE_PANELS = LANES == PANEL ? 2 : 1, TILE_VECTORS = TILE_PANELS * PANEL_VECTORS };

/* A core fetches several distant runs of memory faster than one. So a tile of few tokens reads
 * several panels in turns. */
enum { STREAMS = 4, STREAM_TOKENS = 4 };
/* With 16 lanes, quantised weights still wait on memory with the 5 to 8 tokens of a run of drafts. */
enum { MOST_IN_TURNS = 8, HAS_WIDE_TURNS = LANES == 16 };

/* Out of order, these would mislead the processor's own prefetcher. */
INLINE void prefetch_in_order(const uint8_t *start, int bytes) {
    __asm__ volatile("" : "+r"(start));
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) {
        __builtin_prefetch(start + line);
        __asm__ volatile("");
    }
}

/* Weights to prefetch meanwhile: `step` bytes of each panel for every 32 columns. */
typedef struct {
    const uint8_t *at[TILE_PANELS];
    int64_t step;
} Ahead;

INLINE void prefetch_step(Ahead *ahead) {
    UNROLL for (int p = 0; p < TILE_PANELS; p++) {
        const uint8_t *line = ahead->at[p];
        ahead->at[p] += ahead->step;
        do __builtin_prefetch(line, 0, 2);
        while ((line += CACHE_LINE) < ahead->at[p]);
    }
}

typedef Floats Sums[TILE_VECTORS]; /* of one token */

typedef struct {
    const uint8_t *panels[STREAMS];
    int64_t num_panels, width;
    const Codebook *codebook;
    const void *inputs[MOST_IN_TURNS]; /* each token's floats or InputPieces */
    const void *const *chunk_inputs;   /* in their place for an unpacked chunk, followed by the next tiles' */
    Sums *sums;                        /* by token; in turns, by panel and then token */
    Ahead ahead;
} Tile;

typedef void (*TileFunction)(Tile *);

INLINE void copy_sums(int tokens, int vectors, Sums *from, Sums *to) {
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < vectors; v++) to[t][v] = from[t][v];
}
