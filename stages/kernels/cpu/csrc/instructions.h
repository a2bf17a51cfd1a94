/* Which vector instructions this build has operations for. The processor is asked at run time. */
#pragma once

#include "library.h"

/* Before version 16, Clang has the dot products only if the whole build may use them. */
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define HAS_NEON_OPERATIONS
#endif

extern const Operation neon_operations[];

/* "AVX2", "NEON", or null if only the portable operations can run here. */
EXPORT const char *sl_vector_instructions(void);

const Operation *best_operations(void);
