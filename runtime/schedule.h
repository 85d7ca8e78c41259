// The learning rate at each step of a run.
#pragma once

#include "model/signature.h"

static inline bool needs_run_length(Rates rates) {
    return rates.schedule != SCHEDULE_CONSTANT || rates.warmup_share > 0;
}
// Steps count from 1.
double scheduled_lr(Rates rates, int64_t step, int64_t total_steps);
