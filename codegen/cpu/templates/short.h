// What short products and those of bytes share. Their sums are transposed: each row of A has a lane, and B's
// columns are read once, in the order that they lie in.
#pragma once

#include "matrix.h"

// The sums of the vector of rows that starts at `top`, from that one of SHORT_COLUMNS columns on.
INLINE float *sums_at(float *sums_t, i64 top, i64 column) {
    return sums_t + top * SHORT_COLUMNS + column * LANES;
}

// Hands the columns to the epilogue.
INLINE void finish_columns(const MatmulShape *shape, void *const *args, float *sums, float *sums_t, i64 left,
                           i64 columns) {
    for (i64 top = 0; top < shape->rows; top += LANES) {
        const i64 rows = smaller(shape->rows - top, LANES);
        pack(sums, SHORT_COLUMNS, transposed(float_rows(sums_at(sums_t, top, 0), LANES)), padded(rows, 4),
             columns);
        shape->epilogue(args, top, top + rows, left, left + columns, sums, SHORT_COLUMNS);
    }
}
