// A batch is independent loops that share a launch. Its one argument is a table of all of theirs.
#pragma once

#include "scalar.cuh"

// COUNT loops of a batch that have the same code. They have BLOCKS blocks each from FIRST_BLOCK on, and ARGS
// entries of the table each from FIRST_ARG on.
template <u32 COUNT, u32 FIRST_BLOCK, u32 BLOCKS, u32 FIRST_ARG, u32 ARGS> struct Alike {
    INLINE u32 place() { return blockIdx.x - FIRST_BLOCK; } // an earlier block's wraps around
    INLINE bool have_this_block() { return place() < COUNT * BLOCKS; }
    INLINE u32 block() { return place() % BLOCKS; }

    // The conversion tells the compiler that it points to global memory.
    INLINE void *arg(const u64 *table, u32 i) {
        return __cvta_global_to_generic(table[FIRST_ARG + place() / BLOCKS * ARGS + i]);
    }
};
