// Where a step's time goes, and what the machine could do at best.
#pragma once

#include "engine/rates.h"

typedef struct {
    const Program *program; // NULL if nothing was timed
    double *seconds;        // each launch's mean
    Ceilings ceilings;
} Profile;

// Of the program that has taken the most time. It lives as long as the engine.
MUST_USE bool finish_profile(Engine *engine, Profile *profile, Error *error);
