// Block sizes, and the scratch memory that they take. The compiler reads this file too, to plan that memory.
#pragma once

enum {
    WIDEST_LANES = 16,
    WIDEST_TILE = 64, // columns of a register tile, on any instruction set
    TILE_ROWS = 6,
    STRIP_COLUMNS = 64,  // the unit in which threads share a loop's columns
    SCAN_COLUMNS = 1024, // that a scan takes down the rows together

    // A packed block of B stays in L2 while strips of A pass through L1.
    BLOCK_DEPTH = 768, // in words
    PACKED_B_FLOATS = 48 << 10,
    WIDEST_PACKED_B = 512,
    // Packed A and the running sums for this much of the result live in L3.
    BLOCK_ROWS = 768,
    BLOCK_COLUMNS = 768,
    PANEL_SLACK = 16,
    DEEPEST_ADDEND = 64,

    // A thin product has few rows, and a B too large for the nearest cache.
    THIN_ROWS = 8,
    THIN_LEAST_B = 16 << 10,
    THIN_COLUMNS = 2048,
    THIN_LONGEST_SUM = 8192, // it adds term by term, and a longer sum would drift

    // A short product has a vector or two of rows. It packs this much of B at a time, in the nearest cache.
    FEWEST_SHORT_ROWS = 5,
    MOST_SHORT_ROWS = 32,
    SHORT_WORDS = 272, // not a power of two, so that lines fall in different cache sets
    SHORT_COLUMNS = 64,
    MOST_BYTE_ROWS = 128,
    WIDEST_GROUP = 128, // elements of the blocks whose first halves fill a vector

    // The matrix unit's registers, and its blocks. A packed block of B stays in L2.
    AMX_WORDS = 16,
    AMX_SIDE = 32,
    AMX_DEPTH = 1024, // in terms
    AMX_PACKED_B_FLOATS = 272 << 10,
    AMX_ROWS = 2048,
    AMX_COLUMNS = 512, // whose sums are kept from one block of the depth to the next

    KEY_BLOCK = 96,

    PEAK_FLOPS = 3 << 29, // that each thread does to measure its peak,
    AMX_PEAK_TIMES = 16,  // and the matrix unit this many times as many
};

static inline long long smaller(long long a, long long b) { return a < b ? a : b; }
static inline long long larger(long long a, long long b) { return a > b ? a : b; }
static inline long long units_in(long long count, long long unit) { return (count + unit - 1) / unit; }
static inline long long padded(long long count, long long unit) { return units_in(count, unit) * unit; }

// Between gathered rows, in elements. A copy may overrun its row by up to a vector of halves.
static inline long long gathered_stride(long long columns) {
    return padded(columns, WIDEST_LANES) + 2LL * WIDEST_LANES;
}

// Offsets in floats.
typedef struct {
    long long packed_b, packed_a, addend_b, sums, end;
} MatmulScratch;

// Both depths are in words.
static inline MatmulScratch matmul_scratch(long long rows, long long columns, long long depth,
                                           long long addend_depth) {
    long long strips = units_in(smaller(rows, BLOCK_ROWS), TILE_ROWS), deep = smaller(depth, BLOCK_DEPTH);
    long long wide = padded(columns, WIDEST_TILE);
    MatmulScratch at = {0};
    at.packed_a = smaller(PACKED_B_FLOATS, deep * wide);
    at.addend_b =
        padded(at.packed_a + strips * (TILE_ROWS * padded(deep, WIDEST_LANES) + PANEL_SLACK), WIDEST_LANES);
    at.sums = at.addend_b + addend_depth * smaller(wide, WIDEST_PACKED_B);
    at.end =
        at.sums + TILE_ROWS * (depth > BLOCK_DEPTH ? strips * smaller(wide, BLOCK_COLUMNS) : WIDEST_PACKED_B);
    return at;
}

// Offsets in floats.
typedef struct {
    long long packed_b, packed_a, sums, end;
} AmxScratch;

// Both depths are in terms.
static inline AmxScratch amx_scratch(long long rows, long long columns, long long depth,
                                     long long addend_depth) {
    long long words =
        (padded(smaller(depth, AMX_DEPTH), 2LL * AMX_WORDS) + padded(addend_depth, 2LL * AMX_WORDS)) / 2;
    long long tall = padded(smaller(rows, AMX_ROWS), AMX_SIDE), wide = padded(columns, WIDEST_TILE);
    AmxScratch at = {0};
    at.packed_a = smaller(AMX_PACKED_B_FLOATS, words * wide);
    at.sums = at.packed_a + tall * words;
    at.end = at.sums + (depth > AMX_DEPTH ? tall * smaller(wide, AMX_COLUMNS) : 0);
    return at;
}

// Offsets in floats, for short products and those of bytes.
typedef struct {
    long long sums, sums_t, floats, packed_a, end;
} ShortScratch;

static inline ShortScratch short_scratch(long long rows, long long depth) {
    long long tall = padded(rows, WIDEST_LANES), deep = padded(depth, WIDEST_GROUP);
    ShortScratch at = {0};
    at.sums_t = tall * SHORT_COLUMNS;
    at.floats = at.sums_t + tall * SHORT_COLUMNS;
    at.packed_a = at.floats + larger(deep, (long long)WIDEST_LANES * SHORT_WORDS);
    at.end = at.packed_a + tall * deep;
    return at;
}

// Offsets in floats. Names that end in _t hold a block of queries as columns.
typedef struct {
    long long k, v, q_t, sums_t, weights_t;                                    // both directions
    long long k_grad, v_grad, q, out_grad, out_grad_t, slopes_t, cap_slopes_t; // backward only
    long long words, k_down; // only where words are not floats
    long long end;
} AttentionScratch;

static inline AttentionScratch attention_scratch(long long keys, long long size, long long value_size,
                                                 int backward, int terms) {
    long long wide = padded(size, WIDEST_LANES), value_wide = padded(value_size, WIDEST_LANES);
    AttentionScratch at = {0};
    at.v = keys * wide;
    at.q_t = at.v + keys * value_wide;
    at.sums_t = at.q_t + wide * WIDEST_TILE;
    at.weights_t = at.sums_t + larger(wide, value_wide) * WIDEST_TILE;
    at.words = at.weights_t + (long long)KEY_BLOCK * WIDEST_TILE;
    at.k_grad = at.words + (terms > 1 ? (long long)KEY_BLOCK * WIDEST_TILE : 0);
    at.v_grad = at.k_grad + keys * wide;
    at.q = at.v_grad + keys * value_wide;
    at.out_grad = at.q + wide * WIDEST_TILE;
    at.out_grad_t = at.out_grad + value_wide * WIDEST_TILE;
    at.slopes_t = at.out_grad_t + value_wide * WIDEST_TILE;
    at.cap_slopes_t = at.slopes_t + (long long)KEY_BLOCK * WIDEST_TILE;
    at.k_down = at.cap_slopes_t + (long long)KEY_BLOCK * WIDEST_TILE;
    at.end = backward ? at.k_down + (terms > 1 ? units_in(keys, terms) * wide : 0) : at.k_grad;
    return at;
}
