// The two ops of recurrent hybrids that look back along the positions, and so keep state in decoding.
#pragma once

#include "ir/build.h"
#include "model/gated_chunks.h"

// Its tensors are [batch, heads, positions, size], and a gate's size is 1. A state is [batch, heads, size,
// value size]. Beta and the first state may be absent.
extern const Op op_gated_chunks;
// The log of the decay, and beta unless it is NULL, are [batch, heads, positions] or broadcast to that.
Node *ir_gated_recurrence(Builder *b, Node *q, Node *k, Node *v, Node *log_decay, Node *beta);

// x is [batch, positions, channels], and the weights are [channels, taps], of which the last meets the
// position itself. `visible` is [batch, positions, taps], or absent.
extern const Op op_causal_taps;
enum { TAPS_X, TAPS_WEIGHTS, TAPS_VISIBLE };
// The same sum, where `extended` is x after the taps - 1 positions that came before it.
Node *ir_sum_taps(Builder *b, Node *extended, Node *weights, Node *visible);
