/* Tiles of quantised weights. A few tokens meet the weights as they are unpacked. For more, a chunk of
 * columns is unpacked once, and all types share a few inner loops. */
#pragma once

#include "piece_products.h"

enum { CHUNK_PIECES = 16 / TILE_PANELS }; /* whole blocks of any type, which stay in the nearest cache */
enum { STREAM_PREFETCH_BYTES = 1280 };

typedef Piece Unpacked[TILE_VECTORS];

typedef void (*Unpack)(Block, size_t, Piece *);

INLINE void unpack_piece(int type, Unpack unpack, Block block, size_t p, Piece *out) {
    unpack(block, p, out);
    UNROLL for (int q = 0; q < QUADS; q++) out->codes[q] ^= code_shift(weight_types[type].bits) * EACH_BYTE;
}

INLINE size_t pieces_of(int type) { return weight_types[type].weights / PIECE; }

INLINE void unpack_blocks(int type, Unpack unpack, Block block, int64_t num_pieces, Piece *restrict out) {
    for (; num_pieces > 0; num_pieces -= pieces_of(type), block.start += block_bytes(type))
        ROLLED for (size_t p = 0; p < pieces_of(type); p++, out += TILE_VECTORS) unpack_piece(type, unpack, block, p, out);
}

/* Piece p of the block at this offset, in each panel in turn. Where there are registers for them,
 * two vectors of rows share each load of an input. */
INLINE void take_turns(int type, Unpack unpack, int tokens, const Tile *tile, int64_t at, size_t p, const InputPiece **x) {
    const int vectors = HAS_CODEBOOK(type) ? 1 : MIN(2, PANEL_VECTORS), size = block_bytes(type);
    const int share = CEIL_DIV(size * vectors, pieces_of(type) * PANEL_VECTORS);
    const int distance = MAX(IS_NESTED(type) ? 0 : size, STREAM_PREFETCH_BYTES);
    const uint8_t *const *panel = tile->panels, *const *stop = panel + tile->num_panels;
    Sums *sums = tile->sums;
    do {
        ROLLED for (int v = 0; v < PANEL_VECTORS; v += vectors) {
            prefetch_in_order(*panel + at + distance + (p * PANEL_VECTORS + v) / vectors * share, share);
            /* Else the compiler reads the inputs once for all panels, and has nowhere to keep them. */
            UNROLL for (int t = 0; t < tokens; t++) __asm__ volatile("" : "+r"(x[t]));
            Piece piece[2];
            UNROLL for (int i = 0; i < vectors; i++)
                unpack_piece(type, unpack, (Block){*panel + at, (v + i) * LANES, tile->codebook}, p, piece + i);
            add_piece(scaling_of(type), weight_types[type].centre, tokens, vectors, piece, x, (Sums *)(*sums + v));
        }
    } while (sums += tokens, ++panel < stop);
}

/* A few tokens, which meet the weights as they are unpacked. */
INLINE void quantised_streams(int type, Unpack unpack, int tokens, Tile *tile) {
    const InputPiece *x[MOST_IN_TURNS];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = tile->inputs[t];
    for (int64_t at = 0, size = panel_bytes(type, tile->width); at < size; at += block_bytes(type)) {
        ROLLED for (size_t p = 0; p < pieces_of(type); p++) {
            take_turns(type, unpack, tokens, tile, at, p, x);
            UNROLL for (int t = 0; t < tokens; t++) x[t]++;
        }
    }
}

typedef struct {
    void (*unpack)(Block block, int64_t num_pieces, Piece *out); /* into one vector of a run of Unpacked */
    TileFunction streams[MOST_IN_TURNS + 1];                     /* by number of tokens; null if they gain nothing */
} TypeFunctions;

#define STREAMS_FUNCTION(T, n) static void streams_##T##_##n(Tile *tile) { quantised_streams(T, unpack_##T, n, tile); }
#define MOST_OF(T) (IS_PORTABLE ? 0 : HAS_CODEBOOK(T) ? 1 : HAS_WIDE_TURNS ? MOST_IN_TURNS : STREAM_TOKENS)
#define STREAMS_NAME(T, n) [n] = n <= MOST_OF(T) ? streams_##T##_##n : NULL,
#define EACH_IN_TURNS(X, T) X(T, 1) X(T, 2) X(T, 3) X(T, 4) X(T, 5) X(T, 6) X(T, 8)
#define TYPE_FUNCTIONS(T, ...)                                                                                  \
    static void blocks_##T(Block b, int64_t count, Piece *out) { unpack_blocks(T, unpack_##T, b, count, out); } \
    EACH_IN_TURNS(STREAMS_FUNCTION, T)
#define TYPE_NAMES(T, ...) [T] = {blocks_##T, {EACH_IN_TURNS(STREAMS_NAME, T)}},
EACH_QUANTISED_TYPE(TYPE_FUNCTIONS)
static const TypeFunctions type_functions[] = {EACH_QUANTISED_TYPE(TYPE_NAMES)};

/* Adds an unpacked chunk, of `width` columns, to the tile's sums. */
INLINE void chunk_tile(Scaling s, int tokens, int centre, const Unpacked *chunk, Tile *tile) {
    const InputPiece *x[TILE_TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) x[t] = tile->chunk_inputs[t];
    Sums held[TILE_TOKENS], *sums = LANES == 16 ? held : tile->sums; /* AVX-512 has registers for them */
    if (sums == held) copy_sums(tokens, TILE_VECTORS, tile->sums, held);
    Ahead ahead = tile->ahead;
    const void *const *next = tile->chunk_inputs + tokens;
    for (const Unpacked *stop = chunk + tile->width / PIECE; chunk < stop; chunk++) {
        prefetch_step(&ahead);
        if (LANES == 16) prefetch_in_order(*next++, CHUNK_PIECES * sizeof(InputPiece));
        add_piece(s, centre, tokens, TILE_VECTORS, *chunk, x, sums);
        UNROLL for (int t = 0; t < tokens; t++) x[t]++;
    }
    if (sums == held) copy_sums(tokens, TILE_VECTORS, held, tile->sums);
    tile->ahead = ahead;
}

typedef struct {
    Scaling scaling;
    int most_tokens;
    void (*by_tokens[TILE_TOKENS + 1])(int centre, const Unpacked *, Tile *);
} ChunkTiles;

/* A type takes the first of these that has its group, its kind, and enough bits. The last number is
 * the tokens whose narrow and wide sums fit the registers. */
#define EACH_SCALING(X)                                                                  \
    X(5, 32, CENTRED, 6) X(6, 32, CENTRED, 4) X(7, 32, CENTRED, 4) X(8, 32, CENTRED, 5) \
    X(6, 16, CENTRED, 6) X(7, 16, CENTRED, 4) X(6, 16, FACTORS, 6)                      \
    X(5, 32, MINS, 6) X(8, 32, MINS, 5) X(6, 16, MINS, 6)
#define EACH_TOKENS(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) X(6, __VA_ARGS__)
#define MOST_TOKENS(narrow) (IS_PORTABLE ? 1 : HAS_NARROW_DOTS ? narrow : LANES == 4 ? 4 : TILE_TOKENS) /* 16 of Arm's 32 registers */
#define CHUNK_FUNCTION(n, bits, group, kind, most)                                         \
    static void chunk_##bits##_##group##_##kind##_##n(int c, const Unpacked *w, Tile *t) { \
        chunk_tile((Scaling){bits, group, kind}, n, c, w, t);                              \
    }
#define CHUNK_NAME(n, bits, group, kind, most) n <= MOST_TOKENS(most) ? chunk_##bits##_##group##_##kind##_##n : NULL,
#define CHUNK_FUNCTIONS(...) EACH_TOKENS(CHUNK_FUNCTION, __VA_ARGS__)
#define CHUNK_NAMES(bits, group, kind, most) \
    {{bits, group, kind}, MOST_TOKENS(most), {NULL, EACH_TOKENS(CHUNK_NAME, bits, group, kind, most)}},
EACH_SCALING(CHUNK_FUNCTIONS)

static const ChunkTiles *chunk_tiles_of(int type) {
    static const ChunkTiles all[] = {EACH_SCALING(CHUNK_NAMES)};
    const Scaling s = scaling_of(type);
    const ChunkTiles *tiles = all;
    while (tiles->scaling.bits < s.bits || tiles->scaling.group != s.group || tiles->scaling.kind != s.kind) tiles++;
    return tiles;
}
