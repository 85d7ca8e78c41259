// The gradient doctor: one step in four set-ups of precision, compared parameter by parameter.
#pragma once

#include "diagnose/diagnosis.h"
#include "engine/engine.h"
#include "runtime/weights.h"

typedef struct {
    EngineOptions engine; // its autocast type, bf16 by default, is the one to try
    const char *data;     // NULL for a random batch
    WeightSource weights;
} CheckOptions;

// Fails only if it could not examine the model. Free the report's arena either way.
MUST_USE bool check_model(const CheckOptions *options, CheckReport *report, Error *error);
