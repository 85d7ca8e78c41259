// The log of a training run: one JSON object a step.
#pragma once

#include <stdio.h>

#include "train/train.h"

// A zeroed log writes nothing.
typedef struct {
    const char *path;
    FILE *file;
    Text line;
} TrainLog;

// Keeps the lines of the first `steps_done` steps, so that a resumed run's log has each step once.
MUST_USE bool train_log_open(TrainLog *log, const char *path, int64_t steps_done, Error *error);
MUST_USE bool train_log_write(TrainLog *log, const StepReport *report, Error *error);
MUST_USE bool train_log_sync(TrainLog *log, Error *error);
void train_log_close(TrainLog *log);
