// What a step would cost, from its plan alone. No kernel is compiled.
#pragma once

#include "engine/machine.h"

// Of the first rank of each stage, which has the largest shares, so that every rank finds the same.
typedef struct {
    MemoryChoices choices;
    Footprint need; // of the fullest stage; its total is INT64_MAX if the model cannot be divided so
    Footprint stages[MOST_STAGES];
    Error refusal;
    double flops, moved_bytes; // the most of any stage
    ModelledTime time;         // of the slowest stage, if there is a machine
    int64_t launches;          // planned, in all stages
} PlanCost;

// `machine` may be NULL.
PlanCost plan_cost(const Engine *engine, Model *model, Goal goal, MemoryChoices choices,
                   const Machine *machine);
// A silent copy, which can lower the model for another mesh. Free only its `partitioned`.
Engine engine_on_mesh(const Engine *engine, Mesh mesh, Device *device);

// Of the fullest rank.
typedef struct {
    int64_t bytes;
    double flops, moved_bytes;
} StepCost;

// With the engine's flags as they are, but for --memory-limit. It compiles no kernel.
MUST_USE bool estimate_step(Engine *engine, const Request *request, StepCost *cost, Error *error);
