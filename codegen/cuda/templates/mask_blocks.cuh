// The table of a mask's blocks: filling it, and looking tiles up in it.
#pragma once

#include "scalar.cuh"

static_assert(MASK_BLOCK == WARP, "a lane has each key of a block");

template <typename P> INLINE int &block_entry(void *const *args, int batch, int head, int row, int column) {
    constexpr i64 BATCH = P::shape().strides[ARG_BLOCKS][0], HEAD = P::shape().strides[ARG_BLOCKS][1],
                  ROW = P::shape().strides[ARG_BLOCKS][2], COLUMN = P::shape().strides[ARG_BLOCKS][3];
    return ((int *)args[ARG_BLOCKS])[batch * BATCH + head * HEAD + row * ROW + column * COLUMN];
}

// The bits of all the blocks that a tile of TALL queries and WIDE keys touches.
template <typename P, int TALL, int WIDE>
INLINE int tile_entry(void *const *args, int batch, int head, int query, int key) {
    constexpr int QUERIES = P::shape().queries, KEYS = P::shape().keys;
    if (!(P::present >> ARG_BLOCKS & 1)) return BLOCK_VISIBLE | BLOCK_BIASED;
    int bits = 0;
    UNROLLED for (int i = 0; i < TALL; i += MASK_BLOCK) UNROLLED for (int j = 0; j < WIDE; j += MASK_BLOCK) {
        if (query + i < QUERIES && key + j < KEYS)
            bits |= block_entry<P>(args, batch, head, (query + i) / MASK_BLOCK, (key + j) / MASK_BLOCK);
    }
    return bits;
}

template <typename P> INLINE void mask_blocks(void *const *args, float hiding) {
    constexpr int QUERIES = P::shape().queries, KEYS = P::shape().keys, HEADS = P::shape().heads,
                  WINDOW = P::shape().window, START = KEYS - QUERIES,
                  ROWS = (QUERIES + MASK_BLOCK - 1) / MASK_BLOCK,
                  COLUMNS = (KEYS + MASK_BLOCK - 1) / MASK_BLOCK;
    constexpr i64 ENTRIES = P::shape().batch * HEADS * ROWS * COLUMNS;
    constexpr bool CAUSAL = P::shape().causal;
    const i64 entry = (i64)blockIdx.x * (BLOCK_THREADS / WARP) + threadIdx.x / WARP;
    if (entry >= ENTRIES) return;
    const int column = entry % COLUMNS, row = entry / COLUMNS % ROWS, head = entry / COLUMNS / ROWS % HEADS,
              batch = entry / COLUMNS / ROWS / HEADS;
    const int top = row * MASK_BLOCK, bottom = min(top + MASK_BLOCK, QUERIES), left = column * MASK_BLOCK,
              right = min(left + MASK_BLOCK, KEYS), key = left + threadIdx.x % WARP;
    const bool is_outside_band =
        (CAUSAL && left >= START + bottom) || (WINDOW && START + top - (right - 1) >= WINDOW);
    bool visible = false, biased = is_outside_band;
    for (int query = top; query < bottom && key < KEYS && !is_outside_band; query++) {
        const float bias = P::bias(args, batch, head, query, key);
        visible |= !(bias <= hiding);
        biased |= bias != 0;
    }
    const int bits =
        (__ballot_sync(~0U, visible) ? BLOCK_VISIBLE : 0) | (__ballot_sync(~0U, biased) ? BLOCK_BIASED : 0);
    if (key == left) block_entry<P>(args, batch, head, row, column) = bits;
}
