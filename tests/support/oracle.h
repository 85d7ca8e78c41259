// Holds compiled code, and gradient rules, against the f64 interpreter.
#pragma once

#include "support/support.h"

// A model from a compact description. `sources` lists them as "x:3,4 ids:i32<5:2,3 keep:bool:3": one with no
// type is an f32 parameter, and the others are inputs, integers being under the bound. `nodes` is the inside
// of the nodes list; its value `y` is the output, and if it is floating point a loss is made from it.
const char *small_model(const char *sources, const char *nodes);

// Values for one of its sources. Floats whose names start with "pos" are always positive.
Scalar *seeded_values(Engine *engine, const TensorSpec *tensor, bool positive);

typedef struct {
    int threads;
    bool training;                  // a whole step with dropout on, comparing the updates too
    const char *autocast, *storage; // the flags' values; `storage` is for parameters and state alike
    const char *target, *attention;
    double tolerance; // for f32 results, in place of the usual
    bool skip_slopes; // for a graph whose gradient is not the slope of its value, as with detach
} OracleOptions;

// On seeded random values, with the arena poisoned: the compiled results and gradients must match the
// interpreter's on the unoptimised graph, and its gradients must match finite differences.
void expect_agreement(const char *model_path, OracleOptions options);
