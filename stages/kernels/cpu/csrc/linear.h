/* Matrix products: shares panels and tokens out among tasks, and writes the tiles' sums. */
#pragma once

#include "experts.h"
#include "tile.h"

enum { PREFETCH_BYTES = 4096 };

INLINE void run_tile(int type, int num_tokens, Tile *tile) {
    for (int64_t p = 0; p < tile->num_panels; p++) clear_sums(num_tokens, tile->sums[p]);
    if (is_float(type)) float_tile(type, num_tokens, tile);
    else quantised_tile(type, num_tokens, tile);
}

typedef void (*TileFunction)(Tile *);

#define TILE_FUNCTION(T, n) static void tile_##T##_##n(Tile *tile) { run_tile(T, n, tile); }
#define FOUR_FUNCTIONS(T) TILE_FUNCTION(T, 1) TILE_FUNCTION(T, 2) TILE_FUNCTION(T, 3) TILE_FUNCTION(T, 4)
#define SIX_FUNCTIONS(T) FOUR_FUNCTIONS(T) TILE_FUNCTION(T, 5) TILE_FUNCTION(T, 6)
EACH_FLOAT_TYPE(SIX_FUNCTIONS)
EACH_QUANTISED_TYPE(FOUR_FUNCTIONS)

#define FOUR_NAMES(T) NULL, tile_##T##_1, tile_##T##_2, tile_##T##_3, tile_##T##_4
#define FLOAT_NAMES(T) [T] = {FOUR_NAMES(T), tile_##T##_5, tile_##T##_6},
#define QUANTISED_NAMES(T) [T] = {FOUR_NAMES(T)},
static const TileFunction tile_functions[][FLOAT_TOKENS + 1] = { /* by type and number of tokens */
    EACH_FLOAT_TYPE(FLOAT_NAMES) EACH_QUANTISED_TYPE(QUANTISED_NAMES)
};

typedef struct {
    const int64_t *num_rows;
    const Matrix *const *matrices; /* one, or one for each expert */
    const Routing *routing;        /* null unless there are experts */
    const int32_t *input_rows;     /* which row of x each row reads; null if its own */
    const float *x;
    const InputBlock *quantised_x; /* null if every part is float */
    double scale;
    int64_t add;
    float *out;
} Linear;

static int64_t count_runs(const Linear *op) {
    return op->routing ? op->routing->num_runs : CEIL_DIV(*op->num_rows, RUN_ROWS);
}

static int64_t count_linear(const void *args, int64_t threads) {
    const Linear *op = args;
    return count_runs(op) * (threads == 1 ? 1 : MIN(4 * threads, op->matrices[0]->num_panels));
}

/* Early slices are long, for an unbroken stream from memory. Late ones are short, so that the
 * threads end together. */
static int64_t slice_start(int64_t slice, int64_t num_slices, int64_t num_panels) {
    int64_t left = num_slices - slice;
    return num_panels - left - (num_panels - num_slices) * left * left / (num_slices * num_slices);
}

INLINE void write_sums(const Linear *op, const float *bias, int64_t count, const Held sums[2], float *out) {
    UNROLL for (int c = 0; c < PANEL; c += 8) {
        F8 y = load(sums + c / 8);
        if (bias) y += load_some(bias + c, count - c, 0);
        y *= (float)op->scale;
        store_some(out + c, count - c, op->add ? load_some(out + c, count - c, 0) + y : y);
    }
}

/* Some panels of one part, whose first row is this column of the output. */
typedef struct {
    const Matrix *matrix;
    const Part *part;
    int64_t column, start, stop;
} Stretch;

static void apply_stretch(const Linear *op, Stretch stretch, Run run) {
    const Matrix *matrix = stretch.matrix;
    int type = stretch.part->type, most = is_float(type) ? FLOAT_TOKENS : QUANTISED_TOKENS;
    int64_t width = matrix->width, size = panel_bytes(type, width), num_tiles = CEIL_DIV(run.count, most);
    /* A few tokens wait on memory: they read several streams. More tokens take one panel at a
     * time and prefetch as they compute, a whole panel ahead if several tiles share the work. */
    int is_waiting = run.count <= stream_tokens(type);
    int64_t gap = CEIL_DIV(stretch.stop - stretch.start, is_waiting ? STREAMS : 1);
    Tile tile;
    tile.width = width;
    tile.ahead_step = is_waiting ? 0 : CEIL_DIV(size, num_tiles * CEIL_DIV(width, BLOCK));
    for (int64_t index = stretch.start; index < stretch.start + gap; index++) {
        tile.num_panels = 0;
        for (int64_t i = index; i < stretch.stop; i += gap)
            tile.panels[tile.num_panels++] = stretch.part->panels + i * size;
        tile.ahead = tile.panels[0] + (num_tiles == 1 ? PREFETCH_BYTES : size);
        for (int64_t first = run.first, left = num_tiles, num_tokens; left; first += num_tokens, left--) {
            num_tokens = CEIL_DIV(run.first + run.count - first, left); /* 3 and 2 beat 4 and 1 */
            for (int t = 0; t < num_tokens; t++) {
                int64_t row = op->input_rows ? op->input_rows[first + t] : first + t;
                if (is_float(type)) tile.inputs[t] = op->x + row * width;
                else tile.inputs[t] = op->quantised_x + row * (width / BLOCK);
            }
            tile_functions[type][num_tokens](&tile);
            tile.ahead += tile.ahead_step * CEIL_DIV(width, BLOCK);
            for (int64_t p = 0; p < tile.num_panels; p++) {
                int64_t row = (index + p * gap) * PANEL, column = stretch.column + row;
                for (int t = 0; t < num_tokens; t++)
                    write_sums(op, matrix->bias ? matrix->bias + column : NULL, stretch.part->num_rows - row,
                               tile.sums[p][t], op->out + (first + t) * matrix->num_rows + column);
            }
        }
    }
}

static void run_linear(const void *args, Task task) {
    const Linear *op = args;
    int64_t num_slices = task.count / count_runs(op);
    int64_t which = task.index / num_slices, slice = task.index % num_slices;
    Run run = {0, which * RUN_ROWS, MIN(RUN_ROWS, *op->num_rows - which * RUN_ROWS)};
    if (op->routing) run = op->routing->runs[which];
    const Matrix *matrix = op->matrices[run.expert];
    int64_t start = slice_start(slice, num_slices, matrix->num_panels), column = 0;
    int64_t stop = slice_start(slice + 1, num_slices, matrix->num_panels);
    for (const Part *part = matrix->parts; stop > 0; column += part->num_rows, part++) {
        int64_t count = CEIL_DIV(part->num_rows, PANEL);
        if (start < count) apply_stretch(op, (Stretch){matrix, part, column, MAX(start, 0), MIN(stop, count)}, run);
        start -= count, stop -= count;
    }
}
