// Where a step's time goes, and what the machine could do at best.
#pragma once

#include "engine/engine.h"

// For this rank's threads, or its GPU.
typedef struct {
    double flops, bytes; // a second
} Ceilings;

typedef struct {
    const Program *program; // NULL if nothing was timed
    double *seconds;        // each launch's mean
    Ceilings ceilings;
} Profile;

// What one large product reaches, and one pass over memory. It takes a fraction of a second.
Ceilings measure_plain_rates(const Engine *engine, Error *error);
// Of the program that has taken the most time. It lives as long as the engine.
MUST_USE bool finish_profile(Engine *engine, Profile *profile, Error *error);
