/* The operations for Arm with dot products. Only this file is compiled for it, and it is chosen at run time. */
#include "instructions.h"

#ifdef HAS_NEON_OPERATIONS
#include <arm_neon.h>

#if !defined(__ARM_FEATURE_DOTPROD) && defined(__clang__)
#define POP_ATTRIBUTE
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif !defined(__ARM_FEATURE_DOTPROD)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define USE_NEON
#include "tile_neon.h"

#define OPERATIONS neon_operations
#include "operations.h"

#ifdef POP_ATTRIBUTE
#pragma clang attribute pop
#endif

#else
const Operation neon_operations[1] = {{0}};
#endif
