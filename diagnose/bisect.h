// Finds where a compiled step first leaves the f64 interpreter's results: at a pass, or in a kernel.
#pragma once

#include "diagnose/compare.h"
#include "engine/engine.h"
#include "runtime/weights.h"

typedef struct {
    const char *inputs; // only its first batch is run
    WeightSource weights;
    Goal goal;
    const TensorFile *expected; // optional: what the graph itself should give
    Tolerances tolerances;
} BisectOptions;

// The engine must be on one rank. Appends what it found to `verdict`.
MUST_USE bool bisect(Engine *engine, const BisectOptions *options, Text *verdict, Error *error);
