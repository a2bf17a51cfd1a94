/* Eight floats at a time. The few primitives that differ by instruction set are here. */
#pragma once

#include "library.h"

typedef float F8 __attribute__((vector_size(32)));
typedef int32_t I8 __attribute__((vector_size(32)));
typedef uint32_t U8 __attribute__((vector_size(32)));

INLINE F8 splat(float x) { return (F8){x, x, x, x, x, x, x, x}; }
INLINE F8 load(const void *at) { F8 v; memcpy(&v, at, 32); return v; }
INLINE void store(void *at, F8 v) { memcpy(at, &v, 32); }
INLINE F8 choose(I8 mask, F8 yes, F8 no) { return (F8)((mask & (I8)yes) | (~mask & (I8)no)); }

#ifdef USE_AVX2
INLINE F8 fused(F8 a, F8 b, F8 c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F8 larger(F8 a, F8 b) { return _mm256_max_ps(a, b); }
INLINE F8 load_halves(const void *at) { return _mm256_cvtph_ps(_mm_loadu_si128(at)); }
INLINE uint16_t to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE I8 is_less(F8 a, F8 b) { return a < b; }
#elif defined(USE_NEON)
/* Arm's vectors hold four floats. */
typedef struct { float32x4_t low, high; } Held;
INLINE Held split(F8 v) { Held both; memcpy(&both, &v, 32); return both; }
INLINE F8 join(float32x4_t low, float32x4_t high) { return load(&(Held){low, high}); }
INLINE float32x4_t load_four_halves(const void *at) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at))); }

INLINE F8 fused(F8 a, F8 b, F8 c) {
    Held x = split(a), y = split(b), z = split(c);
    return join(vfmaq_f32(z.low, x.low, y.low), vfmaq_f32(z.high, x.high, y.high));
}
INLINE I8 is_less(F8 a, F8 b) {
    Held x = split(a), y = split(b);
    return (I8)join((float32x4_t)vcltq_f32(x.low, y.low), (float32x4_t)vcltq_f32(x.high, y.high));
}
INLINE F8 larger(F8 a, F8 b) { return choose(is_less(b, a), a, b); } /* fmax would treat NaN differently */
INLINE F8 load_halves(const void *at) { return join(load_four_halves(at), load_four_halves((const uint8_t *)at + 8)); }
INLINE uint16_t to_half(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0); }
#else
/* Where the hardware cannot fuse, every path rounds twice alike. */
INLINE float fused_one(float a, float b, float c) {
#if defined(FP_FAST_FMAF) || defined(__FMA__) || defined(__aarch64__)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}
INLINE F8 fused(F8 a, F8 b, F8 c) {
    UNROLL for (int i = 0; i < 8; i++) c[i] = fused_one(a[i], b[i], c[i]);
    return c;
}
INLINE I8 is_less(F8 a, F8 b) { return a < b; }
INLINE F8 larger(F8 a, F8 b) { return choose(a > b, a, b); }
INLINE F8 load_halves(const void *at) {
    const uint16_t *h = at;
    U8 halves = {h[0], h[1], h[2], h[3], h[4], h[5], h[6], h[7]};
    U8 special = ((halves & 0x7c00) + 0x400) >> 15; /* 1 for infinity and NaN */
    F8 magnitude = (F8)((halves & 0x7fff) << 13 | (-special & 0x7f800000)) * 0x1p112f;
    return (F8)((U8)magnitude | (halves & 0x8000) << 16);
}
INLINE uint16_t to_half(float x) { return float_to_half(x); }
#endif

/* Held is eight floats for the innermost loops. On Arm, GCC would keep an F8 in memory. */
#ifdef USE_NEON
INLINE Held hold(const void *at) { return (Held){vld1q_f32(at), vld1q_f32((const float *)at + 4)}; }
INLINE Held hold_halves(const void *at) { return (Held){load_four_halves(at), load_four_halves((const uint8_t *)at + 8)}; }
INLINE Held hold_bfloats(const void *at, int odd) {
    uint32x4_t low = vld1q_u32(at), high = vld1q_u32((const uint32_t *)at + 4);
    return (Held){(float32x4_t)(odd ? low & 0xffff0000 : low << 16), (float32x4_t)(odd ? high & 0xffff0000 : high << 16)};
}
INLINE void release(float *at, Held v) { vst1q_f32(at, v.low), vst1q_f32(at + 4, v.high); }
INLINE Held product(Held a, float b) { return (Held){vmulq_n_f32(a.low, b), vmulq_n_f32(a.high, b)}; }
INLINE Held add_product(Held a, float b, Held sum) {
    return (Held){vfmaq_n_f32(sum.low, a.low, b), vfmaq_n_f32(sum.high, a.high, b)};
}
#else
typedef F8 Held;
INLINE Held hold(const void *at) { return load(at); }
INLINE Held hold_halves(const void *at) { return load_halves(at); }
/* The even or the odd ones of sixteen. */
INLINE Held hold_bfloats(const void *at, int odd) { return (F8)(odd ? (U8)load(at) & 0xffff0000 : (U8)load(at) << 16); }
INLINE void release(float *at, Held v) { store(at, v); }
INLINE Held product(Held a, float b) { return a * b; }
INLINE Held add_product(Held a, float b, Held sum) { return fused(a, splat(b), sum); }
#endif

/* A tail goes through the same arithmetic as the body, with `fill` in the missing lanes. */
INLINE F8 load_some(const float *at, int64_t count, float fill) {
    if (count >= 8) return load(at);
    F8 v = splat(fill);
    for (int i = 0; i < count; i++) v[i] = at[i];
    return v;
}

INLINE void store_some(float *at, int64_t count, F8 v) {
    if (count >= 8) store(at, v);
    else for (int i = 0; i < count; i++) at[i] = v[i];
}

INLINE float sum_lanes(F8 v) { return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7])); }

INLINE float max_lane(F8 v) {
    float most = v[0];
    UNROLL for (int i = 1; i < 8; i++) most = MAX(most, v[i]);
    return most;
}

/* Adding this rounds a small float to the nearest integer, which lands in the low bits. */
#define ROUNDER 0x1.8p23f

/* The one exp: 2^n times a series in the remainder. It gives 0 below -87, and keeps a NaN. */
INLINE F8 exponential(F8 x) {
    I8 is_tiny = is_less(x, splat(-87));
    x = larger(splat(-87), -larger(splat(-88), -x));
    F8 shifted = fused(x, splat(0x1.715476p0f), splat(ROUNDER)), n = shifted - ROUNDER;
    F8 r = fused(n, splat(-0x1.7f7d1cp-20f), fused(n, splat(-0x1.62e4p-1f), x));
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    F8 series = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, r, splat(terms[i]));
    return (F8)(~is_tiny & (I8)(series * (F8)(((U8)shifted + 127) << 23)));
}

/* cap * tanh(x / cap) */
INLINE F8 soft_cap(F8 x, float cap) { return cap - 2 * cap / (exponential(x * (2 / cap)) + 1); }
