// Choosing a token from logits.
#pragma once

#include "base/common.h"

// They apply in this order. A temperature of 0 is greedy.
typedef struct {
    double temperature;
    int64_t top_k; // 0 for all
    double top_p;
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
