// The small f32 matrices that a gated recurrence keeps in scratch memory.
#pragma once

#include "types.h"

// Its rows are filled up to whole vectors with zeros.
typedef struct {
    float *at;
    i64 rows, columns, stride;
} Block;

// Where one lies in a tensor.
typedef struct {
    float *at;
    i64 row_stride, column_stride;
} Location;

// One side of a product.
typedef struct {
    Location place;
    i64 rows, columns;
} Factor;

typedef enum { SET, ADD } Assignment;

INLINE Factor as_is(Block b) {
    const Factor factor = {{b.at, b.stride, 1}, b.rows, b.columns};
    return factor;
}

INLINE Factor turned(Block b) {
    const Factor factor = {{b.at, 1, b.stride}, b.columns, b.rows};
    return factor;
}
