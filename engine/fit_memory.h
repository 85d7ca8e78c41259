#pragma once

#include "engine/engine.h"

MUST_USE bool fit_memory(const Engine *engine, Model *model, Goal goal, MemoryChoices *choices, Error *error);

// Of the fullest rank.
typedef struct {
    int64_t bytes;
    double flops, moved_bytes;
} StepCost;

// With the engine's flags as they are, but for --memory-limit. It compiles no kernel.
MUST_USE bool estimate_step(Engine *engine, const Request *request, StepCost *cost, Error *error);
