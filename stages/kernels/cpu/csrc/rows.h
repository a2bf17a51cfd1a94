/* Operations that treat each row by itself. Their arguments begin with the count of rows. */
#pragma once

#include "panels.h"
#include "vector.h"

enum { ROWS_PER_TASK = 4 };

static int64_t count_row_tasks(const void *args, int64_t threads) {
    const int64_t *num_rows;
    memcpy(&num_rows, args, sizeof num_rows);
    return MIN(CEIL_DIV(*num_rows, ROWS_PER_TASK), 4 * threads);
}

/* Defines run_NAME, which calls NAME_row for each row of a task. */
#define BY_ROW(name, Args)                                                      \
    static void run_##name(const void *args, Task task) {                       \
        const int64_t *num_rows;                                                \
        memcpy(&num_rows, args, sizeof num_rows);                               \
        int64_t stop = *num_rows * (task.index + 1) / task.count;               \
        for (int64_t row = *num_rows * task.index / task.count; row < stop; row++) \
            name##_row((const Args *)args, row);                                \
    }

typedef struct {
    const Batch *batch;
    const Matrix *table;
    double scale;
    float *out;
} Embed;

static void embed_row(const Embed *op, int64_t row) {
    int64_t width = op->table->width;
    float *out = op->out + row * width;
    read_row(op->table->parts, width, op->batch->indices[row], out);
    for (int64_t c = 0; c < width; c++) out[c] *= (float)op->scale;
}
BY_ROW(embed, Embed)

typedef struct {
    const Batch *batch;
    const float *x;
    int64_t width;
    float *out;
} Gather;

static void gather_row(const Gather *op, int64_t row) {
    memcpy(op->out + row * op->width, op->x + op->batch->indices[row] * op->width, op->width * 4);
}
BY_ROW(gather, Gather)

static void rms_norm(const float *x, const float *weight, int64_t width, float eps, int add, float *out) {
    F8 squares = splat(0);
    for (int64_t c = 0; c < width; c += 8) {
        F8 v = load_some(x + c, width - c, 0);
        squares = fused(v, v, squares);
    }
    float mean = sum_lanes(squares) / width;
    float scale = isfinite(mean) ? 1 / sqrtf(mean + eps) : NAN; /* an overflow must not become 0 */
    for (int64_t c = 0; c < width; c += 8) {
        F8 v = load_some(x + c, width - c, 0) * scale * load_some(weight + c, width - c, 0);
        store_some(out + c, width - c, add ? load_some(out + c, width - c, 0) + v : v);
    }
}

typedef struct {
    const int64_t *num_rows;
    const float *x, *weight;
    int64_t width, size; /* of a row, and of the weight */
    double eps;
    int64_t add;
    float *out;
} Norm;

static void norm_row(const Norm *op, int64_t row) {
    for (int64_t at = row * op->width; at < (row + 1) * op->width; at += op->size)
        rms_norm(op->x + at, op->weight, op->size, op->eps, op->add, op->out + at);
}
BY_ROW(norm, Norm)

enum { SILU, GELU_TANH, SIGMOID };

/* SiLU and the tanh form of GELU are both x times a sigmoid. */
INLINE F8 activate(int activation, F8 x) {
    F8 inner = activation == GELU_TANH ? 1.5957691216f * fused(0.044715f * x * x, x, x) : x;
    return (activation == SIGMOID ? splat(1) : x) / (1 + exponential(-inner));
}

INLINE F8 at_most(F8 x, float limit) { return choose(x > splat(limit), splat(limit), x); } /* keeps a NaN */

typedef struct {
    const int64_t *num_rows;
    const float *gate_up;
    int64_t width, activation;
    double limit, steepness; /* of a clamp; a limit of 0 is none */
    float *out;
} Gate;

static void gate_row(const Gate *op, int64_t row) {
    int64_t width = op->width;
    const float *gates = op->gate_up + 2 * row * width, *ups = gates + width;
    float *out = op->out + row * width, limit = op->limit, steepness = op->steepness;
    for (int64_t c = 0; c < width; c += 8) {
        F8 gate = load_some(gates + c, width - c, 0), up = load_some(ups + c, width - c, 0);
        if (limit) {
            gate = at_most(gate, limit), up = 1 - at_most(-at_most(up, limit), limit);
            gate *= activate(SIGMOID, gate * steepness);
        } else {
            gate = activate(op->activation, gate);
        }
        store_some(out + c, width - c, gate * up);
    }
}
BY_ROW(gate, Gate)

typedef struct {
    const int64_t *num_rows;
    const float *gate;
    int64_t gate_width, activation;
    const float *x;
    int64_t x_width, start, width;
    float *out;
} Modulate;

static void modulate_row(const Modulate *op, int64_t row) {
    int64_t width = op->width;
    const float *gates = op->gate + row * op->gate_width, *x = op->x + row * op->x_width + op->start;
    float *out = op->out + row * width;
    for (int64_t c = 0; c < width; c += 8) {
        F8 gate = op->gate_width == 1 ? splat(*gates) : load_some(gates + c, width - c, 0);
        store_some(out + c, width - c, activate(op->activation, gate) * load_some(x + c, width - c, 0));
    }
}
BY_ROW(modulate, Modulate)

typedef struct {
    const int64_t *num_rows;
    float *x;
    int64_t width;
    double factor;
} Scale;

static void scale_row(const Scale *op, int64_t row) {
    float *x = op->x + row * op->width, factor = op->factor;
    for (int64_t c = 0; c < op->width; c++) x[c] *= factor;
}
BY_ROW(scale, Scale)

typedef struct {
    const int64_t *num_rows;
    float *x;
    int64_t width;
    double cap;
} Cap;

static void cap_row(const Cap *op, int64_t row) {
    float *x = op->x + row * op->width;
    for (int64_t c = 0; c < op->width; c += 8)
        store_some(x + c, op->width - c, soft_cap(load_some(x + c, op->width - c, 0), op->cap));
}
BY_ROW(cap, Cap)

typedef struct {
    const int64_t *num_rows;
    const float *x;
    int64_t width;
    InputBlock *out;
} Quantize;

static void quantize_row(const Quantize *op, int64_t row) {
    const float *x = op->x + row * op->width;
    InputBlock *out = op->out + row * (op->width / BLOCK);
    for (int64_t c = 0; c < op->width; c += BLOCK, x += BLOCK, out++) {
        int32_t bits[BLOCK], codes[BLOCK], most = 0, sums[2] = {0, 0};
        memcpy(bits, x, sizeof bits);
        /* Compared as integers, a NaN is the largest of all, and so spreads through the scale. */
        for (int i = 0; i < BLOCK; i++) most = MAX(most, bits[i] & 0x7fffffff);
        float peak;
        memcpy(&peak, &most, 4);
        float inverse = peak > 1e-30f ? 127 / peak : 0;
        for (int i = 0; i < BLOCK; i += 8)
            store(codes + i, (F8)((U8)(load(x + i) * inverse + ROUNDER) - (U8)splat(ROUNDER)));
        for (int i = 0; i < BLOCK; i++) out->codes[i] = codes[i];
        for (int half = 0; half < 2; half++) {
            for (int i = 0; i < 16; i++) sums[half] += out->codes[16 * half + i];
            out->half_sums[half] = sums[half];
        }
        out->scale = peak / 127;
        out->sum = out->scale * (sums[0] + sums[1]);
    }
}
BY_ROW(quantize, Quantize)
