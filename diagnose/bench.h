// Times whole steps on random weights and one random batch.
#pragma once

#include "diagnose/profile.h"

typedef struct {
    const Program *program;
    bool trains; // or else it timed forward passes
    int64_t steps;
    double step_ms, quartiles_ms[2];
    double first_loss, last_loss;
    int64_t peak_resident; // of the fullest rank
    Profile profile;
} BenchResult;

// With `steps` 0 it runs for a few seconds. The result lives as long as the engine.
MUST_USE bool bench(Engine *engine, int64_t steps, bool profile, BenchResult *result, Error *error);
