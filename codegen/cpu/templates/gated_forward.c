// The forward pass of a gated recurrence.
#include "gated_blocks.h"

void run_gated_forward(const LibraryCall *call, void *const *args, int part, int parts, float *scratch) {
    const Range own = share(count_heads(call), 1, part, parts);
    for (i64 number = own.first; number < own.end; number++) {
        const Head head = head_at(call, args, number, scratch);
        run_forwards(&head);
    }
}
