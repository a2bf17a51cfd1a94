/* Asks the processor what it can do. */
#include "instructions.h"

#if defined(__x86_64__)
#include <cpuid.h>

const char *sl_vector_instructions(void) {
    unsigned a, b, c, d;
    int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "AVX2" : NULL;
}
#elif defined(HAS_NEON_OPERATIONS) && defined(__linux__)
#include <sys/auxv.h>

enum { HAS_DOT_PRODUCTS = 1 << 20 }; /* HWCAP_ASIMDDP, which older headers lack */

const char *sl_vector_instructions(void) { return getauxval(AT_HWCAP) & HAS_DOT_PRODUCTS ? "NEON" : NULL; }
#elif defined(HAS_NEON_OPERATIONS) && defined(__ARM_FEATURE_DOTPROD)
const char *sl_vector_instructions(void) { return "NEON"; }
#else
const char *sl_vector_instructions(void) { return NULL; }
#endif

const Operation *best_operations(void) {
    const char *name = sl_vector_instructions();
    return !name ? portable_operations : strcmp(name, "AVX2") ? neon_operations : avx2_operations;
}
