// The positions that would sort each row.
#pragma once

#include "sort.cuh"

template <typename S, typename Element>
INLINE void order(const LibraryCall &call, const Element *x, int *positions, void *scratch) {
    const bool descends = call.attributes[0];
    sort_matrix<S>(call, descends, x, positions, scratch);
}
