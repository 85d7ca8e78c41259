// Launch geometry. The compiler reads this file too, to size the grids and their shared memory.
#pragma once

enum {
    WARP = 32,
    BLOCK_THREADS = 256,
    MOST_BLOCK_THREADS = 512,
    WIDEST_ACCESS = 16, // bytes
    // Shared memory for one reduction across the warps of a row.
    EXCHANGE_BYTES = MOST_BLOCK_THREADS / WARP * 8,
};

enum {
    SORTED_TOGETHER = 1024, // keys, in a block's shared memory
    MERGED_RUNS = 16,
    SEGMENT_WINDOW = 32, // the most rows of a sorted scatter that one thread sums
};

enum {
    ATTENTION_THREADS = 4 * WARP,
    MMA_ROWS = 16,
    ATTENTION_ROWS = ATTENTION_THREADS / WARP * MMA_ROWS, // that a block owns, for each fragment of a warp
    ATTENTION_SLICE = 128, // the most columns of a result that one block keeps in registers
    JOINING_BLOCKS = 8,    // that share the partial sums of one block of keys
    TILE_PADDING = 16,     // bytes after each row in shared memory, which spreads the rows over the banks
    PLAIN_DEPTH = 32,      // columns that a product without tensor cores stages at a time
};

enum {
    STAGED_THREADS = 4 * WARP,
    STAGED_TILE = STAGED_THREADS / WARP * MMA_ROWS, // rows and columns of a block's results
};
