// Runs a file of inputs through the model and writes the results.
#pragma once

#include "engine/engine.h"
#include "runtime/weights.h"

typedef struct {
    const char *inputs, *output;
    WeightSource weights;
    Strings outputs; // none for the model's own
    bool gradients;
} RunOptions;

MUST_USE bool run_file(Engine *engine, const RunOptions *options, Error *error);
