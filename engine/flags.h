// Flags, as the command and the library both take them.
#pragma once

#include "train/train.h"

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
    TEST,
    DIFF,
    OPT,
    PRINT,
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
    const char *dump_folder, *passes, *why, *kernel, *html, *trace, *junit;
    Strings paths; // the first is `path`
    Strings how;   // the flags that say how to compile, as they were given
    Strings dims;
    Counts more_batches;
    int64_t threads, fsdp, tp, dp, micro_batches, memory_limit;
    double timeout, tolerance;
    Adaptation adaptation;
    int64_t loss;
    Strings prompts, token_prompts, stop;
    const char *prompt_file;
    int64_t max_tokens, samples, top_k;
    double temperature, top_p;
    bool memory_map, kernels, dot, record, bisect;
    bool inference, tf32, keep_gathered, launches, gradients, json, profile, quiet;
    TrainOptions train; // also holds the weights, the seed and the steps of other commands
} Arguments;

// `name` is the command's or the function's, for messages. A word that is no flag is a path.
MUST_USE bool parse_arguments(CommandId command, const char *name, const char *const *words,
                              Arguments *arguments, Error *error);
// A flag, for help, the man page and completion.
typedef struct {
    const char *name, *value_name, *help;
    const char *const *words; // that its value may be; may be NULL
} FlagHelp;

// The command's flags, for index from 0 until it returns false.
bool flag_of(CommandId command, int index, FlagHelp *help);
void describe_flags(CommandId command, Text *out);
// It leaves the sinks empty.
MUST_USE bool engine_options(Arguments *arguments, EngineOptions *options, Error *error);
WeightSource weight_source(const Arguments *arguments);
