// The positions of each row's largest or smallest elements, best first.
#pragma once

#include "sort.cuh"

template <typename S>
INLINE void selection(const LibraryCall &call, const float *x, int *positions, void *scratch) {
    const bool largest = call.attributes[1];
    sort_matrix<S>(call, largest, x, positions, scratch);
}
