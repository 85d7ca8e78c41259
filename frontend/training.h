// The `train` section.
#pragma once

#include "frontend/lowering.h"

// It also gives the optimizer its state, so the parameters' roles must be settled.
MUST_USE bool declare_training(Lowering *l, const Json *train);
// What the model's own formula multiplies the rate by at that step, which counts from 1.
MUST_USE bool lr_factor_at(const TrainSpec *spec, int64_t step, double *factor, Error *error);
