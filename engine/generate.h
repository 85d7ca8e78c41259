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

// What one generation leaves in the cache, so that the next need not read a prompt's start again. A zeroed
// one is empty and ready.
typedef struct {
    Arena arena;
    Tokens tokens;
    const Executable *decode; // whose cache they are in
    int64_t device_changes;   // as it ended
    int64_t reused;           // how many of the latest prompt's tokens were there already
} KeptCache;

// It is told of each token as it is sampled, and returns nonzero to end that completion.
typedef struct {
    int (*on_token)(void *context, size_t prompt, int32_t token);
    void *context;
} Listener;

typedef struct {
    Prompts prompts;
    Sampling sampling;
    uint64_t seed;
    const Tokens *stop; // NULL for the model's
    bool may_cut;       // so a completion may also end where the model's positions do
    Poll poll;          // this and the rest are optional
    double repetition_penalty;
    Listener listener;
    KeptCache *kept; // for one prompt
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
