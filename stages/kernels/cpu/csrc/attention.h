/* Causal attention over the paged cache, the same for prefill and decode.
 *
 * Keys are walked in fixed tiles of absolute position, with a running softmax. A query's result
 * depends only on its own range of keys: a score outside it is replaced before it is used, and a
 * value outside it is never read. A head's sink is a score with no value, and comes before them all.
 */
#pragma once

#include "kv_cache.h"
#include "tile.h"

enum { KEY_TILE = 256, QUERIES = 6 }; /* queries that share one pass over a tile */
enum { FEW_QUERIES = 4 };             /* so few wait on memory */

typedef struct {
    const Batch *batch;
    const float *qkv;
    int64_t width;       /* of a row of qkv, which begins with the queries */
    const Cache *cache;
    const float *sinks;  /* one for each head, or null */
    double scale, cap;   /* a cap of 0 is none */
    int64_t window;      /* 0 is none */
    int64_t tile_tokens; /* the most in one of the batch's tiles */
    float *out;
} Attend;

/* One head of one token. */
typedef struct {
    const float *q;
    float *sums; /* of the weighted values */
    float *scores;
    float most, total;
    int64_t start, stop; /* the keys that it sees */
} Query;

/* One KV head of one sequence. */
typedef struct {
    Cache cache;
    const int32_t *blocks;
    int64_t kv_head;
    int64_t cold_stop; /* keys before this one are worth prefetching; 0 if they have just been read */
} Keys;

INLINE const uint8_t *page_at(const Keys *keys, uint64_t key) {
    return page_of(&keys->cache, keys->blocks[key / KV_BLOCK], keys->kv_head);
}

INLINE Held load_kv(int type, const uint8_t *base, int64_t index) {
    return type == F32 ? hold(base + 4 * index) : hold_halves(base + 2 * index);
}

INLINE void score_keys(int type, int count, const Keys *keys, Query *queries, int64_t start, int64_t stop) {
    const float *q[QUERIES];
    UNROLL for (int i = 0; i < count; i++) q[i] = queries[i].q;
    for (int64_t b = start / KV_BLOCK; b * KV_BLOCK < stop; b++) {
        const uint8_t *page = page_at(keys, b * KV_BLOCK), *ahead = page;
        if ((b + 1) * KV_BLOCK < keys->cold_stop) ahead = page_at(keys, (b + 1) * KV_BLOCK);
        Held sums[QUERIES][2];
        clear_sums(count, sums);
        _Pragma("GCC unroll 2") for (int64_t d = 0; d < keys->cache.head_size; d++) {
            UNROLL for (int line = 0; line < float_bytes(type) / 2; line++, ahead += 64)
                __builtin_prefetch(ahead, 0, 2);
            Held low = load_kv(type, page, d * KV_BLOCK), high = load_kv(type, page, d * KV_BLOCK + 8);
            UNROLL for (int i = 0; i < count; i++) {
                sums[i][0] = add_product(low, q[i][d], sums[i][0]);
                sums[i][1] = add_product(high, q[i][d], sums[i][1]);
            }
        }
        UNROLL for (int i = 0; i < count; i++) {
            float *scores = queries[i].scores + b * KV_BLOCK % KEY_TILE;
            release(scores, sums[i][0]), release(scores + 8, sums[i][1]);
        }
    }
}

/* Turns one tile's scores into weights, and rescales what the earlier tiles left. */
static void soften(const Attend *op, Query *query, int64_t start, int64_t stop) {
    int from = start % KEY_TILE, to = from + (stop - start);
    float *scores = query->scores, scale = op->scale, cap = op->cap;
    F8 peaks = splat(query->most), totals = splat(0);
    for (int i = from / 8 * 8; i < to; i += 8) {
        F8 score = load(scores + i) * scale;
        if (cap) score = soft_cap(score, cap);
        if (i < from || i + 8 > to) {
            I8 lanes = (I8){0, 1, 2, 3, 4, 5, 6, 7} + i;
            score = choose((lanes >= from) & (lanes < to), score, splat(-INFINITY));
        }
        store(scores + i, score);
        peaks = larger(score, peaks);
    }
    float most = max_lane(peaks);
    for (int i = from / 8 * 8; i < to; i += 8) {
        F8 weight = exponential(load(scores + i) - most);
        store(scores + i, weight);
        totals += weight;
    }
    F8 shrink = exponential(splat(query->most - most));
    query->most = most, query->total = query->total * shrink[0] + sum_lanes(totals);
    for (int64_t d = 0; d < value_stride(op->cache); d += 8) store(query->sums + d, load(query->sums + d) * shrink);
}

INLINE void add_columns(int type, int count, int vectors, const Keys *keys, Query *queries, int64_t column,
                        int64_t start, int64_t stop) {
    int64_t stride = value_stride(&keys->cache);
    const float *weights = queries[0].scores; /* the queries' rows of scores are consecutive */
    Held sums[QUERIES][8];
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = hold(queries[i].sums + column + 8 * v);
    for (int64_t key = start; key < stop;) {
        int64_t within = (key % KV_BLOCK * stride + column) * float_bytes(type);
        const uint8_t *value = page_at(keys, key) + key_bytes(&keys->cache) + within;
        /* Scoring has fetched these values, so memory is free to fetch the next tile's keys. */
        int64_t ahead = key + KEY_TILE < keys->cold_stop ? page_at(keys, key + KEY_TILE) + within - value : 0;
        const float *weight = weights + key % KEY_TILE;
        int64_t end = MIN(stop, (key / KV_BLOCK + 1) * KV_BLOCK);
        for (; key < end; key++, weight++, value += stride * float_bytes(type)) {
            if (count <= FEW_QUERIES) prefetch(value + ahead, 8 * vectors * float_bytes(type));
            float shares[QUERIES];
            if (vectors > 2) {
                UNROLL for (int i = 0; i < count; i++) shares[i] = weight[i * KEY_TILE];
                UNROLL for (int v = 0; v < vectors; v++) {
                    Held values = load_kv(type, value, 8 * v);
                    UNROLL for (int i = 0; i < count; i++) sums[i][v] = add_product(values, shares[i], sums[i][v]);
                }
                continue;
            }
            Held values[2];
            UNROLL for (int v = 0; v < vectors; v++) values[v] = load_kv(type, value, 8 * v);
            UNROLL for (int i = 0; i < count; i++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sums[i][v] = add_product(values[v], weight[i * KEY_TILE], sums[i][v]);
        }
    }
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < vectors; v++) release(queries[i].sums + column + 8 * v, sums[i][v]);
}

/* Each sum runs over the keys in order. Fewer queries leave registers for more columns. */
INLINE void add_values(int type, int count, const Keys *keys, Query *queries, int64_t start, int64_t stop) {
    const int vectors = count == 1 ? 8 : count <= 3 ? 4 : 2;
    int64_t column = 0, stride = value_stride(&keys->cache);
    if (start >= stop) return;
    for (; column + 8 * vectors <= stride; column += 8 * vectors)
        add_columns(type, count, vectors, keys, queries, column, start, stop);
    for (; column < stride; column += 8) add_columns(type, count, 1, keys, queries, column, start, stop);
}

typedef struct {
    void (*score)(const Keys *, Query *, int64_t start, int64_t stop);
    void (*add)(const Keys *, Query *, int64_t start, int64_t stop);
} Walk;

#define EACH_COUNT(X, T) X(T, 1) X(T, 2) X(T, 3) X(T, 4) X(T, 5) X(T, 6)
#define WALK_FUNCTIONS(T, n)                                                                                      \
    static void score_##T##_##n(const Keys *k, Query *q, int64_t a, int64_t b) { score_keys(T, n, k, q, a, b); } \
    static void add_##T##_##n(const Keys *k, Query *q, int64_t a, int64_t b) { add_values(T, n, k, q, a, b); }
#define WALK_NAMES(T, n) [n] = {score_##T##_##n, add_##T##_##n},
EACH_COUNT(WALK_FUNCTIONS, F32)
EACH_COUNT(WALK_FUNCTIONS, F16)
static const Walk walks[][QUERIES + 1] = { /* by KV type and number of queries */
    [F32] = {EACH_COUNT(WALK_NAMES, F32)}, [F16] = {EACH_COUNT(WALK_NAMES, F16)},
};

/* The queries are in order of position, so their ranges only move forward. */
static void attend_tile(const Attend *op, const Keys *keys, Query *queries, int count, int64_t tile) {
    const Walk *walk = walks[keys->cache.type];
    int64_t starts[QUERIES], stops[QUERIES];
    for (int i = 0; i < count; i++)
        starts[i] = MAX(queries[i].start, tile), stops[i] = MIN(queries[i].stop, tile + KEY_TILE);
    if (starts[0] >= stops[count - 1]) return;
    walk[count].score(keys, queries, starts[0], stops[count - 1]);
    int64_t shared_start = starts[count - 1], shared_stop = stops[0];
    int is_shared = shared_start < shared_stop;
    for (int i = 0; i < count; i++) {
        if (starts[i] >= stops[i]) continue;
        soften(op, queries + i, starts[i], stops[i]);
        walk[1].add(keys, queries + i, starts[i], is_shared ? shared_start : stops[i]);
    }
    if (!is_shared) return;
    walk[count].add(keys, queries, shared_start, shared_stop);
    for (int i = 0; i < count; i++) walk[1].add(keys, queries + i, shared_stop, stops[i]);
}

static int64_t max_queries(const Attend *op) { return op->tile_tokens * op->cache->num_heads / op->cache->num_kv_heads; }

static size_t attend_scratch(const void *args) {
    const Attend *op = args;
    return 4 * QUERIES * KEY_TILE + max_queries(op) * (4 * value_stride(op->cache) + sizeof(Query));
}

/* With few sequences, a KV head's queries are shared out too, so that every thread has work. */
static int64_t count_attend(const void *args, int64_t threads) {
    const Attend *op = args;
    int64_t count = op->batch->num_tiles * op->cache->num_kv_heads;
    if (!count || threads == 1) return count;
    int64_t passes = CEIL_DIV(op->batch->num_rows * op->cache->num_heads, count * QUERIES);
    return count * MIN(passes, CEIL_DIV(4 * threads, count));
}

static void run_attend(const void *args, Task task) {
    const Attend *op = args;
    const Batch *batch = op->batch;
    const Cache *cache = op->cache;
    int64_t shares = task.count / (batch->num_tiles * cache->num_kv_heads), share = task.index % shares;
    /* Later tiles see more keys, so they go first. */
    const int32_t *rows = batch->tiles + (batch->num_tiles - 1 - task.index / shares % batch->num_tiles);
    Keys keys = {*cache, batch->blocks + batch->tables[rows[0]], task.index / shares / batch->num_tiles};
    int64_t group = cache->num_heads / cache->num_kv_heads, all = (rows[1] - rows[0]) * group;
    int64_t passes = CEIL_DIV(all, QUERIES), first = passes * share / shares * QUERIES;
    int64_t count = MIN(all, passes * (share + 1) / shares * QUERIES) - first;
    if (count <= 0) return;
    int64_t size = cache->head_size, stride = value_stride(cache);
    float *scores = task.scratch, *sums = memset(scores + QUERIES * KEY_TILE, 0, 4 * count * stride);
    Query *queries = (Query *)(sums + max_queries(op) * stride);
    for (int64_t i = 0; i < count; i++) {
        int64_t row = rows[0] + (first + i) / group, stop = batch->positions[row] + 1;
        int64_t head = keys.kv_head * group + (first + i) % group;
        queries[i] = (Query){
            .q = op->qkv + row * op->width + head * size,
            .sums = sums + i * stride,
            .scores = scores + i % QUERIES * KEY_TILE,
            .most = op->sinks ? op->sinks[head] : -INFINITY,
            .total = op->sinks ? 1 : 0,
            .start = op->window ? MAX(0, stop - op->window) : 0,
            .stop = stop,
        };
    }
    for (int64_t tile = queries[0].start / KEY_TILE * KEY_TILE; tile < queries[count - 1].stop; tile += KEY_TILE)
        for (int64_t i = 0; i < count; i += QUERIES) {
            keys.cold_stop = i ? 0 : queries[count - 1].stop;
            attend_tile(op, &keys, queries + i, MIN(QUERIES, count - i), tile);
        }
    for (int64_t i = 0; i < count; i++) {
        int64_t head = (rows[0] + (first + i) / group) * cache->num_heads + keys.kv_head * group + (first + i) % group;
        for (int64_t d = 0; d < size; d++) op->out[head * size + d] = queries[i].sums[d] / queries[i].total;
    }
}
