// One golden case: a folder with a model, its inputs, and what they should give.
#pragma once

#include "cli/cli.h"
#include "diagnose/compare.h"

typedef struct {
    Arena arena;
    const Arguments *arguments;
    const char *folder, *scratch;
    EngineOptions options;
    Tolerances tolerances;
    Text faults; // a line for each
    Error error; // if it could not be run
    double seconds;
} Case;

// Checks it, or with --record writes its expected files.
void run_case(Case *c);

// invoke.c
const char *in_case(Case *c, const char *name);
const char *in_scratch(Case *c, const char *name);
// Leaves results in scratch/out.safetensors.
MUST_USE bool run_inputs(Case *c, bool gradients);
// Leaves weights in scratch/run, and a log in scratch/log.
MUST_USE bool run_training(Case *c);
// A key's value on each line of that log.
Elements logged(Case *c, const char *key, int64_t *count);

// record.c
void record_case(Case *c);
