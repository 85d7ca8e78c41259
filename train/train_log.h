// The log of a training run: one JSON object a step.
#pragma once

#include <stdio.h>

#include "train/train.h"

// A zeroed log writes nothing.
typedef struct {
    Arena arena;
    const char *path;
    const char *final_path; // if it is written beside another run's log, which it will replace
    FILE *file;
    Text line;
} TrainLog;

// Keeps the lines of the first `steps_done` steps, so that a resumed run's log has each step once.
MUST_USE bool train_log_open(TrainLog *log, const char *path, int64_t steps_done, Error *error);
// For a run that replaces another: a log that is at `path` already stays until train_log_take_place.
MUST_USE bool train_log_open_beside(TrainLog *log, const char *path, Error *error);
MUST_USE bool train_log_take_place(TrainLog *log, Error *error);
MUST_USE bool train_log_write(TrainLog *log, const StepReport *report, Error *error);
MUST_USE bool train_log_sync(TrainLog *log, Error *error);
void train_log_close(TrainLog *log);
