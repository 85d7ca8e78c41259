// The positions of each row's largest or smallest elements, best first.
#include "kernel.h"

// Puts `rank` in place of the root of a heap that has its worst at the root.
static void replace_worst(i64 *heap, i64 count, i64 rank) {
    i64 at = 0;
    for (i64 child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= rank) break;
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

void run_selection(const LibraryCall *call, void *const *args, int part, int parts, float *scratch) {
    const i64 *sizes = call->tensors[0].sizes, *from = call->tensors[0].strides,
              *to = call->tensors[1].strides;
    const i64 count = call->attributes[0], largest = call->attributes[1];
    const Range own = share(sizes[0], 1, part, parts);
    i64 *heap = (i64 *)scratch;
    for (i64 i = own.first; i < own.end; i++) {
        const int *row = (const int *)args[0] + i * from[0];
        int *positions = (int *)args[1] + i * to[0];
        for (i64 j = 0; j < count; j++) heap[j] = LOWEST_RANK;
        for (i64 column = 0; column < sizes[1]; column++) {
            const i64 rank = SELECTION_RANK(row[column * from[1]], largest, column);
            if (rank > heap[0]) replace_worst(heap, count, rank);
        }
        for (i64 left = count - 1; left >= 0; left--) {
            positions[left * to[1]] = RANKED_COLUMN(heap[0]);
            replace_worst(heap, left, heap[left]);
        }
    }
}
