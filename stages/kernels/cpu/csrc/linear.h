/* Matrix products: shares panels and tokens out among tasks, and writes the tiles' sums. */
#pragma once

#include "experts.h"
#include "float_tiles.h"
#include "quantised_tiles.h"

typedef struct {
    const int64_t *num_rows;
    const Matrix *const *matrices; /* one, or one for each expert */
    const Routing *routing;        /* null unless there are experts */
    Inputs inputs;
    const InputPiece *quantised_x; /* null if every part is float */
    int64_t is_by_part;            /* then `QuantizeByPart` has made that, and not `Quantize` */
    double scale;
    int64_t add;
    float *out;
} Linear;

static int64_t count_runs(const Linear *op) {
    return op->routing ? op->routing->num_runs : CEIL_DIV(*op->num_rows, RUN_ROWS);
}

/* A tile's panels stay in one task, except that one token takes them singly. */
static int64_t slice_unit(const Linear *op) { return *op->num_rows == 1 ? 1 : TILE_PANELS; }

static int64_t count_linear(const void *args, int64_t threads) {
    const Linear *op = args;
    int64_t runs = count_runs(op), most = CEIL_DIV(op->matrices[0]->num_panels, slice_unit(op));
    return threads == 1 || !runs ? runs : runs * MIN(most, MIN(4 * threads, CEIL_DIV(16 * threads, runs)));
}

/* Early slices are long, for an unbroken stream from memory. Late ones are short, so that the
 * threads end together. */
static int64_t slice_start(int64_t slice, int64_t num_slices, int64_t count) {
    int64_t left = num_slices - slice;
    return count - left - (count - num_slices) * left * left / (num_slices * num_slices);
}

/* Some panels of one part, for one run of tokens. The part's first row is this column of the output. */
typedef struct {
    const Linear *op;
    const Matrix *matrix;
    const Part *part;
    Run run;
    int64_t column, start, stop;
} Stretch;

static const void *input_of_token(const Stretch *s, int64_t token) {
    const Linear *op = s->op;
    int64_t own = s->run.first + token, part = s->part - s->matrix->parts;
    if (is_float(s->part->type)) return floats_of(&op->inputs, own, part);
    int64_t row = op->is_by_part ? own * s->matrix->num_parts + part : input_row(&op->inputs, own);
    return op->quantised_x + row * input_stride(s->matrix->width);
}

static float *output_of(const Stretch *s, int64_t panel, int64_t token) {
    return s->op->out + (s->run.first + token) * s->matrix->num_rows + s->column + panel * PANEL;
}

/* One panel's share of every token's sums. */
static void write_sums(const Stretch *s, int64_t panel, const Floats *sums) {
    const float *bias = s->matrix->bias ? s->matrix->bias + s->column + panel * PANEL : NULL, scale = s->op->scale;
    const int64_t count = s->part->num_rows - panel * PANEL, stride = s->matrix->num_rows, add = s->op->add;
    float *out = output_of(s, panel, 0);
    for (int64_t t = 0; t < s->run.count; t++, sums += TILE_VECTORS, out += stride) {
        UNROLL for (int c = 0; c < PANEL; c += LANES) {
            Floats y = sums[c / LANES];
            if (bias) y += load_some(bias + c, count - c, 0);
            y *= scale;
            store_some(out + c, count - c, add ? load_some(out + c, count - c, 0) + y : y);
        }
    }
}

/* A few tokens wait on memory, so they read distant panels in turns. If the function takes more
 * tokens than there are, the last is repeated. */
static void apply_in_turns(const Stretch *s, TileFunction function, int tokens) {
    int64_t size = panel_bytes(s->part->type, s->matrix->width), gap = CEIL_DIV(s->stop - s->start, STREAMS);
    Sums sums[STREAMS * MOST_IN_TURNS];
    Tile tile = {.width = s->matrix->width, .codebook = s->part->codebook, .sums = sums};
    for (int t = 0; t < tokens; t++) tile.inputs[t] = input_of_token(s, MIN(t, s->run.count - 1));
    for (int64_t first = s->start; first < s->start + gap; first++) {
        tile.num_panels = 0;
        for (int64_t i = first; i < s->stop; i += gap) tile.panels[tile.num_panels++] = s->part->panels + i * size;
        memset(sums, 0, STREAMS * tokens * sizeof(Sums));
        function(&tile);
        for (int64_t p = 0; p < tile.num_panels; p++) write_sums(s, first + p * gap, sums[p * tokens]);
    }
}

/* An odd panel at the end is taken twice. */
static void choose_panels(const Stretch *s, int64_t first, Tile *tile) {
    int64_t size = panel_bytes(s->part->type, s->matrix->width);
    for (int p = 0; p < TILE_PANELS; p++) tile->panels[p] = s->part->panels + MIN(first + p, s->stop - 1) * size;
}

static void write_panels(const Stretch *s, int64_t first, Sums *sums) {
    for (int p = 0; p < MIN(TILE_PANELS, s->stop - first); p++) write_sums(s, first + p, sums[0] + p * PANEL_VECTORS);
}

/* All tokens share each panel, or each widened chunk of it, and meanwhile fetch the next panel. */
static void apply_floats(const Stretch *s) {
    int type = s->part->type, count = s->run.count, num_tiles = CEIL_DIV(count, TILE_TOKENS);
    if (count <= STREAM_TOKENS) return apply_in_turns(s, float_functions[type].streams[count], count);
    int64_t width = s->matrix->width, size = panel_bytes(type, width), span = is_fp8(type) ? WIDENED_COLUMNS : width;
    _Alignas(CACHE_LINE) float widened[TILE_PANELS][WIDENED_COLUMNS * PANEL];
    Sums sums[RUN_ROWS];
    Tile tile = {.ahead.step = CEIL_DIV(size, num_tiles * CEIL_DIV(width, 32))};
    for (int64_t first = s->start; first < s->stop; first += TILE_PANELS) {
        memset(sums, 0, count * sizeof(Sums));
        for (int64_t start = 0; start < width; start += span) {
            choose_panels(s, first, &tile);
            tile.width = MIN(span, width - start);
            for (int p = 0; p < TILE_PANELS; p++) {
                if (!start) tile.ahead.at[p] = tile.panels[p] + TILE_PANELS * size;
                if (!is_fp8(type)) continue;
                float_functions[type].widen(block_of(type, tile.panels[p], start), tile.width, widened[p]);
                tile.panels[p] = (const uint8_t *)widened[p];
            }
            for (int done = 0, left = num_tiles, tokens; left; done += tokens, left--) {
                tokens = CEIL_DIV(count - done, left);
                for (int t = 0; t < tokens; t++) tile.inputs[t] = (const float *)input_of_token(s, done + t) + start;
                tile.sums = sums + done;
                float_functions[type].tile[tokens](&tile);
            }
        }
        write_panels(s, first, sums);
    }
}

/* All tokens share each unpacked chunk, and meanwhile fetch the next. */
static void apply_quantised(const Stretch *s) {
    int type = s->part->type, in_turns = s->run.count + (s->run.count == 7);
    TileFunction streams = in_turns <= MOST_IN_TURNS ? type_functions[type].streams[in_turns] : NULL;
    if (streams) return apply_in_turns(s, streams, in_turns);
    const ChunkTiles *tiles = chunk_tiles_of(type);
    int64_t count = s->run.count, num_tiles = CEIL_DIV(count, tiles->most_tokens), num_pieces = s->matrix->width / PIECE;
    int64_t size = panel_bytes(type, s->matrix->width), chunk_bytes = panel_bytes(type, CHUNK_PIECES * PIECE);
    const InputPiece *rows[RUN_ROWS];
    const void *inputs[RUN_ROWS + CHUNK_PIECES]; /* of this chunk, and then the first of the next */
    for (int t = 0; t < count; t++) rows[t] = input_of_token(s, t);
    Unpacked chunk[CHUNK_PIECES];
    Sums sums[RUN_ROWS];
    int sizes[RUN_ROWS];
    for (int i = 0; i < num_tiles; i++) sizes[i] = (count + num_tiles - 1 - i) / num_tiles; /* 4 and 3 beat 6 and 1 */
    Tile tile = {.ahead.step = CEIL_DIV(chunk_bytes, num_tiles * CHUNK_PIECES)};
    for (int64_t first = s->start; first < s->stop; first += TILE_PANELS) {
        choose_panels(s, first, &tile);
        memset(sums, 0, count * sizeof(Sums));
        for (int64_t start = 0, at = 0; start < num_pieces; start += CHUNK_PIECES, at += chunk_bytes) {
            int64_t pieces = MIN(CHUNK_PIECES, num_pieces - start);
            for (int v = 0; v < TILE_VECTORS; v++) {
                Block block = {tile.panels[v / PANEL_VECTORS] + at, v % PANEL_VECTORS * LANES, s->part->codebook};
                type_functions[type].unpack(block, pieces, chunk[0] + v);
            }
            tile.width = pieces * PIECE;
            int64_t next = at + chunk_bytes < size ? at + chunk_bytes : at + chunk_bytes + (TILE_PANELS - 1) * size;
            for (int p = 0; p < TILE_PANELS; p++) tile.ahead.at[p] = tile.panels[p] + next;
            for (int t = 0; t < count; t++) inputs[t] = rows[t] + start;
            for (int t = 0; t < CHUNK_PIECES; t++) inputs[count + t] = rows[MIN(t, count - 1)] + (start + pieces < num_pieces ? start + pieces : 0);
            for (int i = 0, done = 0; i < num_tiles; done += sizes[i++]) {
                int tokens = sizes[i];
                tile.chunk_inputs = inputs + done;
                for (int t = 0; start + pieces == num_pieces && t < tokens; t++)
                    for (int p = 0; p < TILE_PANELS; p++) __builtin_prefetch(output_of(s, first + p, done + t), 1);
                tile.sums = sums + done;
                tiles->by_tokens[tokens](weight_types[type].centre, chunk, &tile);
            }
        }
        write_panels(s, first, sums);
    }
}

static void run_linear(const void *args, Task task) {
    const Linear *op = args;
    int64_t num_slices = task.count / count_runs(op), unit = slice_unit(op);
    int64_t which = task.index / num_slices, slice = task.index % num_slices;
    Run run = {0, which * RUN_ROWS, MIN(RUN_ROWS, *op->num_rows - which * RUN_ROWS)};
    if (op->routing) run = op->routing->runs[which];
    const Matrix *matrix = op->matrices[run.expert];
    int64_t units = CEIL_DIV(matrix->num_panels, unit), column = 0;
    int64_t start = slice_start(slice, num_slices, units) * unit;
    int64_t stop = MIN(slice_start(slice + 1, num_slices, units) * unit, matrix->num_panels);
    for (const Part *part = matrix->parts; stop > 0; column += part->num_rows, part++) {
        int64_t count = CEIL_DIV(part->num_rows, PANEL);
        Stretch stretch = {op, matrix, part, run, column, MAX(start, 0), MIN(stop, count)};
        if (start < count) (is_float(part->type) ? apply_floats : apply_quantised)(&stretch);
        start -= count, stop -= count;
    }
}
