// Sampling continuations of prompts, with a cache.
#pragma once

#include "engine/engine.h"
#include "runtime/sampling.h"

typedef struct {
    const int32_t *tokens;
    int64_t length;
} Prompt;

typedef VEC(Prompt) Prompts;

typedef struct {
    int (*should_stop)(void *context);
    void *context;
} Poll;

typedef struct {
    Prompts prompts;
    Sampling sampling;
    uint64_t seed;
    const Tokens *stop; // NULL for the model's
    bool may_cut;       // so a completion may also end where the model's positions do
    Poll poll;          // optional
} GenerateOptions;

// Each array is [prompts, max_tokens], and the last two are optional.
typedef struct {
    int64_t max_tokens;
    int32_t *tokens;
    float *logprobs;
    uint8_t *mask;
    double seconds; // without compiling
} Completions;

enum { MOST_POSITIONS = 1 << 24 };

// The engine must be settled, and its weights loaded.
MUST_USE bool generate(Engine *engine, const GenerateOptions *options, Completions *completions,
                       Error *error);
