// Register tiles and packing, which matmul and attention are both made of.
#pragma once

#include "kernel.h"

// Six rows of accumulators, the row of B and one broadcast must fit the registers.
enum { TILE_VECTORS = LANES == 16 ? 4 : 2, TILE_COLUMNS = TILE_VECTORS * LANES };
enum { STEPS_PER_FETCH = 2 };

// c = a b, or c += a b, where rows of b and c are contiguous.
typedef struct {
    const float *a, *b;
    float *c;
    i64 a_row, a_step, b_step, c_row; // strides; a step is along the depth
    i64 depth;
    int accumulate;
    // Cache lines to fetch meanwhile, one every STEPS_PER_FETCH steps: a burst would stall the arithmetic.
    const char **wanted;
    i64 wanted_count;
} Product;

typedef void TileFunction(const Product *product);

// By rows - 1 and vectors - 1.
extern TileFunction *const tile_functions[TILE_ROWS][TILE_VECTORS];

// Any number of rows, and whole vectors of columns.
void multiply(Product product, i64 rows, i64 columns);

// The same matrix, from row i and column j on.
INLINE Matrix matrix_from(Matrix m, i64 i, i64 j) {
    m.data =
        (const char *)m.data + (i * m.strides.row + j * m.strides.column) * (m.format == FORMAT_f32 ? 4 : 2);
    return m;
}

// Copies a matrix into f32 rows of stride `to_row`, and fills them up to a whole number of vectors with 0.
void pack(float *to, i64 to_row, Matrix from, i64 rows, i64 columns);
