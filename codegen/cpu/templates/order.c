// The positions that would sort each row, by a merge sort, which keeps equal elements in order.
#include "kernel.h"

typedef struct {
    i64 key, position;
} Entry;

static void merge(const Entry *from, Entry *to, i64 start, i64 middle, i64 end) {
    i64 left = start, right = middle;
    for (i64 at = start; at < end; at++) {
        const int takes_right = left == middle || (right < end && from[right].key < from[left].key);
        to[at] = takes_right ? from[right++] : from[left++];
    }
}

// Returns whichever of the two ends up with the result.
static Entry *sorted(Entry *entries, Entry *spare, i64 count) {
    for (i64 run = 1; run < count; run *= 2) {
        for (i64 start = 0; start < count; start += 2 * run)
            merge(entries, spare, start, smaller(start + run, count), smaller(start + 2 * run, count));
        Entry *merged = spare;
        spare = entries;
        entries = merged;
    }
    return entries;
}

void run_order(const LibraryCall *call, void *const *args, int part, int parts, float *scratch) {
    const i64 *sizes = call->tensors[0].sizes, *from = call->tensors[0].strides,
              *to = call->tensors[1].strides;
    const i64 columns = sizes[1], descends = call->attributes[0];
    const Range own = share(sizes[0], 1, part, parts);
    Entry *entries = (Entry *)scratch;
    for (i64 row = own.first; row < own.end; row++) {
        for (i64 column = 0; column < columns; column++) {
            const i64 at = row * from[0] + column * from[1];
            const i64 key = call->tensors[0].is_float ? VALUE_ORDER(((const int *)args[0])[at])
                                                      : ((const i64 *)args[0])[at];
            entries[column] = (Entry){descends ? ~key : key, column};
        }
        const Entry *result = sorted(entries, entries + columns, columns);
        for (i64 column = 0; column < columns; column++)
            ((int *)args[1])[row * to[0] + column * to[1]] = (int)result[column].position;
    }
}
