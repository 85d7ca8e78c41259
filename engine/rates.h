// How fast this rank computes, and moves through memory, as measured now.
#pragma once

#include "engine/engine.h"

// For this rank's threads, or its GPU.
typedef struct {
    double flops, bytes; // a second
} Ceilings;

typedef enum { READING, UPDATING, MULTIPLYING } Exercise;

// The best of a few runs, on a device of its own. It frees the program.
double best_seconds(const Engine *engine, Program *program, Error *error);
// Bytes or FLOPs a second, at a size that no cache holds.
double exercise_fully(const Engine *engine, Exercise kind, Error *error);
// What one large product reaches, and one pass over memory. It takes a fraction of a second.
Ceilings measure_plain_rates(const Engine *engine, Error *error);
