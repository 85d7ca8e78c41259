// Dynamic loss scaling, for f16: as large as the gradients allow.
#pragma once

#include "runtime/device.h"

typedef struct {
    double scale;
    int64_t clean_steps; // since the scale last changed
} LossScaler;

#define FIRST_LOSS_SCALER ((LossScaler){65536})

// As device_run, but a step whose gradients overflow, and which therefore changed nothing, is redone at half
// the scale. If no scale helps, the results stay non-finite. `settings` is left with the scale that was used.
MUST_USE bool run_with_loss_scaling(Device *device, Executable *executable, StepSettings *settings,
                                    LossScaler *scaler, Error *error);
