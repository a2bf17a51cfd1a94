/* The operations for x86-64 with AVX2. Only this file is compiled for it, and it is chosen at run time. */
#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define USE_AVX2
#include "tile_avx2.h"

#define OPERATIONS avx2_operations
#include "operations.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

#else
#include "library.h"

const Operation avx2_operations[1] = {{0}};
#endif
