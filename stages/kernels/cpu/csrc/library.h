/* What the parts of the library share.
 *
 * Exactness: every output element is summed in one fixed order, whatever the number of rows, the
 * tile or the threads. Tails do the same arithmetic as vector bodies, fused multiply-adds are
 * explicit, and the build turns contraction off.
 *
 * Every field of a struct that Python fills is eight bytes wide, so it packs them by position.
 */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

enum { KV_BLOCK = 16 }; /* tokens in a KV block */

/* The rows of one Step. */
typedef struct {
    int64_t num_rows;
    int64_t num_tiles;
    const int32_t *indices;   /* a row's token id, or the row that it gathers */
    const int32_t *positions;
    const int32_t *variants;  /* of RoPE */
    const int32_t *tables;    /* where a row's block table starts in `blocks` */
    const int32_t *tiles;     /* the first rows of runs within one sequence, then num_rows */
    const int32_t *blocks;
} Batch;

/* One piece of an operation. Pieces run in any order, on any thread. */
typedef struct {
    int64_t index, count;
    void *scratch; /* this thread's own, aligned to 64 bytes */
} Task;

typedef struct {
    const char *name;
    size_t args_size;
    int64_t (*count)(const void *args, int64_t threads); /* called once earlier operations end */
    void (*run)(const void *args, Task task);
    size_t (*scratch_size)(const void *args);            /* may be null */
} Operation;

/* Each list ends with a null name. */
extern const Operation portable_operations[], avx2_operations[];

INLINE float half_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)(half & 0x7fff) << 13;
    float value;
    if ((half & 0x7c00) == 0x7c00) bits |= 0x7f800000;
    memcpy(&value, &bits, 4);
    value *= 0x1p112f;
    return half & 0x8000 ? -value : value;
}

/* Rounds to nearest even, as the hardware instructions do. */
INLINE uint16_t float_to_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, 4);
    uint16_t sign = bits >> 16 & 0x8000;
    bits &= 0x7fffffff;
    if (bits > 0x7f800000) return sign | 0x7e00;
    if (bits >= 0x477ff000) return sign | 0x7c00;
    if (bits < 0x38800000) return sign | (uint16_t)rintf(fabsf(value) * 0x1p24f);
    return sign | (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
}
