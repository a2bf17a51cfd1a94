/* Matrix products: shares panels and tokens out among tasks, and writes the tiles' sums. */
#pragma once

#include "experts.h"
#include "tile.h"

enum { PREFETCH_DISTANCE = 4096 };

typedef void (*TileFunction)(Tile *);

#define TILE_FUNCTION(kind, T, n) static void tile_##T##_##n(Tile *tile) { kind##_tile(T, n, tile); }
#define FOUR_FUNCTIONS(kind, T) \
    TILE_FUNCTION(kind, T, 1) TILE_FUNCTION(kind, T, 2) TILE_FUNCTION(kind, T, 3) TILE_FUNCTION(kind, T, 4)
#define FLOAT_FUNCTIONS(T) FOUR_FUNCTIONS(float, T) TILE_FUNCTION(float, T, 5) TILE_FUNCTION(float, T, 6)
#define QUANTISED_FUNCTIONS(T) FOUR_FUNCTIONS(quantised, T)
EACH_FLOAT_TYPE(FLOAT_FUNCTIONS)
EACH_QUANTISED_TYPE(QUANTISED_FUNCTIONS)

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

INLINE void write_sums(const Linear *op, const float *bias, int64_t count, const F8 sums[2], float *out) {
    UNROLL for (int c = 0; c < PANEL; c += 8) {
        F8 y = sums[c / 8];
        if (bias) y += load_some(bias + c, count - c, 0);
        y *= (float)op->scale;
        store_some(out + c, count - c, op->add ? load_some(out + c, count - c, 0) + y : y);
    }
}

static void apply_panel(const Linear *op, const Matrix *matrix, const Part *part, int64_t index,
                        int64_t column, Run run) {
    int type = part->type, most = is_float(type) ? FLOAT_TOKENS : QUANTISED_TOKENS;
    int64_t width = matrix->width, size = panel_bytes(type, width), num_tiles = CEIL_DIV(run.count, most);
    Tile tile;
    tile.panel = part->panels + index * size, tile.width = width;
    /* Several tiles fetch the next panel between them, so memory works while they compute. */
    tile.ahead = tile.panel + (num_tiles == 1 ? PREFETCH_DISTANCE : size);
    tile.ahead_step = CEIL_DIV(size, num_tiles * CEIL_DIV(width, BLOCK));
    for (int64_t first = run.first, stop = first + run.count; first < stop; first += most) {
        int num_tokens = MIN(most, stop - first);
        for (int t = 0; t < num_tokens; t++) {
            int64_t row = op->input_rows ? op->input_rows[first + t] : first + t;
            if (is_float(type)) tile.inputs[t] = op->x + row * width;
            else tile.inputs[t] = op->quantised_x + row * (width / BLOCK);
        }
        tile_functions[type][num_tokens](&tile);
        tile.ahead += tile.ahead_step * CEIL_DIV(width, BLOCK);
        for (int t = 0; t < num_tokens; t++)
            write_sums(op, matrix->bias ? matrix->bias + column : NULL, part->num_rows - index * PANEL,
                       tile.sums[t], op->out + (first + t) * matrix->num_rows + column);
    }
}

static void run_linear(const void *args, Task task) {
    const Linear *op = args;
    int64_t num_slices = task.count / count_runs(op);
    int64_t which = task.index / num_slices, slice = task.index % num_slices;
    Run run = {0, which * RUN_ROWS, MIN(RUN_ROWS, *op->num_rows - which * RUN_ROWS)};
    if (op->routing) run = op->routing->runs[which];
    const Matrix *matrix = op->matrices[run.expert];
    const Part *part = matrix->parts;
    int64_t stop = slice_start(slice + 1, num_slices, matrix->num_panels), first_panel = 0, column = 0;
    for (int64_t panel = slice_start(slice, num_slices, matrix->num_panels); panel < stop; panel++) {
        for (; (panel - first_panel) * PANEL >= part->num_rows; part++)
            first_panel += CEIL_DIV(part->num_rows, PANEL), column += part->num_rows;
        int64_t index = panel - first_panel;
        apply_panel(op, matrix, part, index, column + index * PANEL, run);
    }
}
