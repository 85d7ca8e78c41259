// The positions of a row's largest or smallest elements, best first. A thread block sweeps the row for each.
#pragma once

#include "team.cuh"

INLINE void selection(const SelectionShape &shape, const float *x, int *positions) {
    const float *row = x + blockIdx.x * shape.row_stride;
    i64 previous = 0x7fffffffffffffff;
    for (i64 j = 0; j < shape.count; j++) {
        i64 best = LOWEST_RANK;
        for (i64 column = threadIdx.x; column < shape.columns; column += BLOCK_THREADS) {
            const int bits = __float_as_int(row[column * shape.column_stride]);
            const i64 rank = SELECTION_RANK(bits, shape.largest, column);
            if (rank < previous) best = maximum_i64(best, rank);
        }
        previous = across_team<maximum_i64, BLOCK_THREADS>(best, j % 2);
        if (threadIdx.x == 0) positions[blockIdx.x * shape.count + j] = RANKED_COLUMN(previous);
    }
}
