// The positions that would sort a row. A thread block runs a bitonic network over them, where they lie.
#pragma once

#include "scalar.cuh"

INLINE i64 sorting_key(float x) { return VALUE_ORDER(__float_as_int(x)); }
INLINE i64 sorting_key(i64 x) { return x; }

template <typename Element> INLINE void order(const LibraryCall &call, const Element *x, int *result) {
    const i64 *from = call.tensors[0].strides, *to = call.tensors[1].strides;
    const i64 columns = call.tensors[0].sizes[1], descends = call.attributes[0];
    const Element *row = x + blockIdx.x * from[0];
    int *positions = result + blockIdx.x * to[0];
    for (i64 place = threadIdx.x; place < columns; place += BLOCK_THREADS)
        positions[place * to[1]] = (int)place;

    // Every exchange moves the earlier element down, so places past the row's end need not exist. For that,
    // the first step of each merge pairs a run with its neighbour's mirror image.
    for (i64 run = 1; run < columns; run *= 2) {
        for (i64 distance = run; distance > 0; distance /= 2) {
            __syncthreads(); // a place changes hands between steps; within one, each pair has one thread
            for (i64 low = threadIdx.x; low < columns; low += BLOCK_THREADS) {
                const i64 high = low ^ (distance == run ? 2 * run - 1 : distance);
                if (high < low || high >= columns) continue;
                const int first = positions[low * to[1]], second = positions[high * to[1]];
                const i64 a = sorting_key(row[first * from[1]]), b = sorting_key(row[second * from[1]]);
                const bool is_in_order = a == b ? first < second : (a > b) == descends;
                if (is_in_order) continue;
                positions[low * to[1]] = second;
                positions[high * to[1]] = first;
            }
        }
    }
}
