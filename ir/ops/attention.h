// What the files of attention's ops share.
#pragma once

#include "ir/ops/rules.h"

// Axes of q, k, v and the result.
enum { BATCH, POSITIONS, HEADS, SIZE };
// Results of flash_attention_grad. If it is `ungrouped`, keys and values get a gradient for each query head.
enum { Q_GRAD, K_GRAD, V_GRAD, BIAS_GRAD };

// For a key that is `distance` positions before its query.
static inline bool is_in_band(bool causal, int64_t window, int64_t distance) {
    return !(causal && distance < 0) && !(window && distance >= window);
}

static inline Shape blocks_of(Shape scores) {
    return SHAPE(scores.dims[0], scores.dims[1], ceil_div(scores.dims[2], MASK_BLOCK),
                 ceil_div(scores.dims[3], MASK_BLOCK));
}

void evaluate_attention(const Evaluation *e);
