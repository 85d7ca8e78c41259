// The blocks of convolutions, and their scratch memory. The compiler reads this file too.
#pragma once

#include "blocking.h"

enum { DEPTHWISE_SUMS = 8 }; // vectors that are summed side by side

enum {
    WINOGRAD_SIDE = 4,   // of a tile of results
    WINOGRAD_POINTS = 6, // along each axis
    WINOGRAD_PRODUCTS = WINOGRAD_POINTS * WINOGRAD_POINTS,
    WINOGRAD_PANEL = WIDEST_TILE, // channels of the result that are made together
    // Transformed weights are kept if they are this few. If not, they are made again for each block of tiles,
    // which must then be larger.
    KEPT_WEIGHT_FLOATS = 640 << 10,
    SMALL_TILE_BLOCK = 24,
    LARGE_TILE_BLOCK = 132,
    SUMMED_TILES = 64, // in one product for the weights
};

// The distance between two points' matrices. It is never a power of two, so they fall in different cache
// sets.
static inline long long point_stride(long long rows, long long columns) {
    return rows * columns + WIDEST_LANES;
}

static inline int keeps_weights(long long depth, long long columns) {
    return WINOGRAD_PRODUCTS * depth * padded(columns, WINOGRAD_PANEL) <= KEPT_WEIGHT_FLOATS;
}

// Offsets in floats, of the matrices of the products: sums = left right.
typedef struct {
    long long tiles; // in a block
    long long left, right, sums, end;
} WinogradScratch;

static inline WinogradScratch winograd_scratch(long long tiles, long long depth, long long columns) {
    const int keeps = keeps_weights(depth, columns);
    WinogradScratch at = {keeps ? SMALL_TILE_BLOCK * units_in(columns, WINOGRAD_PANEL) : LARGE_TILE_BLOCK};
    at.tiles = smaller(at.tiles, padded(tiles, TILE_ROWS));
    at.right = WINOGRAD_PRODUCTS * point_stride(at.tiles, depth);
    at.sums = at.right + WINOGRAD_PRODUCTS * point_stride(depth, WINOGRAD_PANEL) *
                             (keeps ? units_in(columns, WINOGRAD_PANEL) : 1);
    at.end = at.sums + WINOGRAD_PRODUCTS * point_stride(at.tiles, WINOGRAD_PANEL);
    return at;
}

static inline WinogradScratch winograd_weights_scratch(void) {
    WinogradScratch at = {SUMMED_TILES};
    at.right = WINOGRAD_PRODUCTS * point_stride(SUMMED_TILES, WINOGRAD_PANEL);
    at.sums = 2 * at.right;
    at.end = at.sums + WINOGRAD_PRODUCTS * point_stride(WINOGRAD_PANEL, WINOGRAD_PANEL);
    return at;
}
