// The `train` section.
#pragma once

#include "frontend/lowering.h"

// It also gives the optimizer its state, so the parameters' roles must be settled.
MUST_USE bool declare_training(Lowering *l, const Json *train);
