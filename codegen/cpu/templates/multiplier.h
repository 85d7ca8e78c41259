// Register tiles and packing, which matmul and attention are both made of.
//
// A tile multiplies four-byte *words*. A word holds one f32, or the bf16 of two neighbouring terms of the
// sum. Words travel as floats, and only a multiplier's own instruction looks inside them.
#pragma once

#include "matrix.h"

// Six rows of accumulators, the row of B and one broadcast must fit the registers.
enum { TILE_VECTORS = LANES == 16 ? 4 : 2, TILE_COLUMNS = TILE_VECTORS * LANES };
enum { STEPS_PER_FETCH = 2 };

// c = a b, or c += a b, where rows of b and c are contiguous.
typedef struct {
    const float *a, *b;
    float *c;
    i64 a_row, a_step, b_step, c_row; // strides; a step is along the depth
    i64 depth;                        // in words
    int accumulate;
    // Cache lines to fetch meanwhile, one every STEPS_PER_FETCH steps: a burst would stall the arithmetic.
    const char **wanted;
    i64 wanted_count;
} Product;

typedef void TileFunction(const Product *product);

// The same for TALL_ROWS rows of a, which are SHORT_WORDS apart, and one vector of columns. Rows of b and c
// are adjacent. At each step it fetches `ahead`, and moves that on.
enum { TALL_ROWS = LANES == 16 ? 16 : 8 };
typedef void TallTile(const Product *product, const char *ahead, i64 bytes_a_step);

struct Multiplier {
    int terms;     // in a word
    Format format; // of a term
    // A word's terms are neighbours along a row, as in A, or down a column, as in B.
    Packer *pack_along, *pack_down;
    TileFunction *tiles[TILE_ROWS][TILE_VECTORS]; // by rows - 1 and vectors - 1
    TallTile *tall_tile;
};

INLINE i64 words_in(const Multiplier *m, i64 terms) { return (terms + m->terms - 1) >> (m->terms - 1); }

// For up to TILE_ROWS rows, and as many of the columns as fit a tile. Those are whole vectors.
INLINE TileFunction *tile_for(const Multiplier *m, i64 rows, i64 columns) {
    return m->tiles[rows - 1][smaller(columns, TILE_COLUMNS) / LANES - 1];
}

// Whether the rows of A are words as they lie, so that they need no packing.
INLINE int is_in_words(const Multiplier *m, Matrix a, i64 depth) {
    if (a.format != m->format || needs_rounding(a)) return 0;
    return m->terms == 1 || (a.strides.column == 1 && (a.strides.row | depth) % 2 == 0 &&
                             (u64)first_byte(a) % sizeof(float) == 0);
}
