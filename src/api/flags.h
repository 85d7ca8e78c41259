// Flags, as the command and the library both take them.
#pragma once

#include "api/train.h"

typedef enum {
    COMPILE,
    RUN,
    TRAIN,
    GENERATE,
    BENCH,
    INSPECT,
    CHECK,
    IMPORT,
    MERGE,
    COMMAND_COUNT,
    LIBRARY_COMPILE,
    LIBRARY_LOAD,
} CommandId;

// Every flag of every command. A number that was not given is 0 if it must be positive, and otherwise
// negative.
typedef struct {
    Arena arena;
    CommandId command;
    const char *const *words;
    bool help;
    const char *path, *output, *target, *dump, *inputs, *outputs;
    const char *autocast, *param_dtype, *state_dtype, *recompute;
    Strings dims;
    int64_t threads, fsdp, tp, dp, micro_batches, memory_limit;
    double timeout;
    Adaptation adaptation;
    int64_t loss;
    Strings prompts, token_prompts, stop;
    const char *prompt_file;
    int64_t max_tokens, samples, top_k;
    double temperature, top_p;
    bool inference, tf32, keep_gathered, launches, gradients, json, profile, quiet;
    TrainOptions train; // also holds the weights, the seed and the steps of other commands
} Arguments;

// `name` is the command's or the function's, for messages. The one word that is no flag becomes the path.
MUST_USE bool parse_arguments(CommandId command, const char *name, const char *const *words,
                              Arguments *arguments, Error *error);
void describe_flags(CommandId command, Text *out);
// It leaves the sinks empty.
MUST_USE bool engine_options(Arguments *arguments, EngineOptions *options, Error *error);
WeightSource weight_source(const Arguments *arguments);
