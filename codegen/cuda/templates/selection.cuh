// The positions of a row's largest or smallest elements, best first. A thread block sweeps the row for each.
#pragma once

#include "team.cuh"

INLINE void selection(const LibraryCall &call, const float *x, int *positions) {
    const i64 *from = call.tensors[0].strides, *to = call.tensors[1].strides;
    const i64 columns = call.tensors[0].sizes[1], count = call.attributes[0], largest = call.attributes[1];
    const float *row = x + blockIdx.x * from[0];
    i64 previous = 0x7fffffffffffffff;
    for (i64 j = 0; j < count; j++) {
        i64 best = LOWEST_RANK;
        for (i64 column = threadIdx.x; column < columns; column += BLOCK_THREADS) {
            const int bits = __float_as_int(row[column * from[1]]);
            const i64 rank = SELECTION_RANK(bits, largest, column);
            if (rank < previous) best = maximum_i64(best, rank);
        }
        previous = across_team<maximum_i64, BLOCK_THREADS>(best, j % 2);
        if (threadIdx.x == 0) positions[blockIdx.x * to[0] + j * to[1]] = RANKED_COLUMN(previous);
    }
}
