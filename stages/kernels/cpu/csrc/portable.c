/* The operations for any processor. */
#include "tile_portable.h"

#define OPERATIONS portable_operations
#include "operations.h"
