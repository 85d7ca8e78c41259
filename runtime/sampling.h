// Choosing a token from logits.
#pragma once

#include "base/common.h"

// They apply in this order. A temperature of 0 is greedy.
typedef struct {
    double temperature;
    int64_t top_k; // 0 for all
    double top_p;
    double min_p; // of the likeliest token's probability
} Sampling;

typedef struct {
    float weight;
    int32_t token;
    float logit; // it orders those that a high temperature gives one weight
} Candidate;

// The token is -1 if the logits have a NaN, or no finite maximum.
typedef struct {
    int32_t token;
    float logprob; // under the logits as they are
} Sample;

// `uniform` is in [0, 1). `room` holds `count` candidates.
Sample sample_token(const float *logits, int32_t count, Sampling sampling, double uniform, Candidate *room);

// The tokens of the text so far, and how much to discourage them: their logits are divided by the penalty, or
// multiplied if they are negative.
typedef struct {
    const bool *seen; // by token
    double penalty;
    float *room; // for `count` logits
} Repetition;

// The same, with that applied before all else.
Sample sample_with_penalty(const float *logits, int32_t count, Sampling sampling, Repetition repetition,
                           double uniform, Candidate *room);
