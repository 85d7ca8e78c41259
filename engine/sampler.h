// Each step's choice of tokens. A GPU makes it in the step, so that only tokens and log-probabilities come
// back. Otherwise the host makes it from the logits, with the same draws.
#pragma once

#include "runtime/device.h"
#include "runtime/sampling.h"

typedef struct {
    Executable *step;
    Sampling sampling;
    double penalty; // for repetition
    int64_t examples;
    int64_t room;     // for tokens in an example's `seen`: the vocabulary, or on a GPU whole words
    bool *seen;       // on the host, by example and token; NULL without a penalty
    uint32_t *marks;  // on a GPU, the same as bits
    double *uniforms; // by example: its draw for the next step, in [0, 1)
    Candidate *candidates;
    float *penalised;
} Sampler;

static inline bool is_penalty(double penalty) { return penalty != 0 && penalty != 1; }

Sampler sampler_new(Executable *step, Sampling sampling, double penalty, Arena *arena);
// No example has seen any token.
void sampler_forget(Sampler *sampler);
void sampler_mark_seen(Sampler *sampler, int64_t example, int32_t token);
// Writes that input of the step, and returns true, if it is one for sampling.
bool sampler_feed(const Sampler *sampler, const char *input, void *to);
// After the step.
Sample sampler_take(Sampler *sampler, int64_t example);
