// The backward pass of a gated recurrence.
#pragma once

#include "gated_blocks.cuh"

template <typename... Tensors> INLINE void gated_backward(const LibraryCall &call, Tensors... tensors) {
    void *const args[] = {tensors...};
    for (i64 number = blockIdx.x; number < count_heads(&call); number += gridDim.x) {
        const Head head = head_at(&call, args, number, (float *)args[sizeof...(tensors) - 1]);
        run_backwards(&head);
    }
}
