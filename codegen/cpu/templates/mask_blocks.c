// Fills the table of a mask's blocks, by computing the mask once for all the heads and layers that share it.
#include "kernel.h"

static int study_block(const AttentionCall *call, void *const *args, i64 batch, i64 head, Range queries,
                       Range keys) {
    vbool visible = {0}, biased = {0};
    for (i64 query = queries.first; query < queries.end; query += LANES) {
        const i64 lanes = smaller(queries.end - query, LANES);
        vf32 bias[MASK_BLOCK];
        UNROLLED for (int i = 0; i < MASK_BLOCK; i++) bias[i] = splat_f32(0);
        call->add_mask(args, batch, head, query, keys, lanes, (float *)bias, LANES);
        for (i64 i = 0; i < keys.end - keys.first; i++) {
            visible |= ~(bias[i] <= call->hiding) & lanes_in_use(lanes);
            biased |= (bias[i] != 0) & lanes_in_use(lanes);
        }
    }
    return (any_lane(visible) ? BLOCK_VISIBLE : 0) | (any_lane(biased) ? BLOCK_BIASED : 0);
}

static int is_outside_band(const AttentionShape *s, Range queries, Range keys) {
    const i64 start = s->keys - s->queries;
    return (s->causal && keys.first >= start + queries.end) ||
           (s->window && start + queries.first - (keys.end - 1) >= s->window);
}

static Range block_at(i64 index, i64 size) {
    return (Range){index * MASK_BLOCK, smaller((index + 1) * MASK_BLOCK, size)};
}

void run_mask_blocks(const AttentionCall *call, void *const *args, int part, int parts, float *scratch) {
    const AttentionShape *s = &call->shape;
    const i64 rows = units_in(s->queries, MASK_BLOCK), *strides = s->strides[ARG_BLOCKS];
    const Range own = share(s->batch * s->heads * rows, 1, part, parts);
    for (i64 i = own.first; i < own.end; i++) {
        const i64 batch = i / rows / s->heads, head = i / rows % s->heads, row = i % rows;
        int *entries = (int *)args[ARG_BLOCKS] + batch * strides[0] + head * strides[1] + row * strides[2];
        for (i64 column = 0; column * MASK_BLOCK < s->keys; column++) {
            const Range queries = block_at(row, s->queries), keys = block_at(column, s->keys);
            entries[column * strides[3]] = is_outside_band(s, queries, keys)
                                               ? BLOCK_BIASED
                                               : study_block(call, args, batch, head, queries, keys);
        }
    }
}
