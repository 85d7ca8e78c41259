// The folder of a training run, which one process owns at a time.
#pragma once

#include "base/files.h"
#include "engine/paths.h"
#include "runtime/weights.h"

#define PLOT_NAME "loss.svg"
#define BEST_FOLDER "best"
#define AVERAGE_FOLDER "ema"
// A run that replaces another keeps its log and its best weights under this ending until it first saves.
#define UNSAVED ".unsaved"
// Set for ranks that tpcc starts itself: the number of the process that they serve.
#define LAUNCHER_VARIABLE "TPCC_LAUNCHER"

// A zeroed one is not claimed.
typedef struct {
    Arena arena;
    const char *path, *lock_path;
    int lock;
    bool created;
} RunFolder;

// Makes it if need be, and clears away what a killed run was writing. Release it after a failure too.
MUST_USE bool run_folder_claim(RunFolder *folder, const char *path, Sink warnings, Error *error);
void run_folder_release(RunFolder *folder);
// Gives the checkpoint a second name with its step, and removes all but the last `count` such, up to that
// step.
MUST_USE bool keep_checkpoint(const RunFolder *folder, int64_t step, int64_t count, Error *error);
// All that a run may write or remove in that folder.
void will_write_run(FileUses *uses, const char *folder, bool with_config);
// Removes the kept checkpoints and the best weights of a run that is being replaced, and puts the new run's
// best weights in their place.
MUST_USE bool replace_earlier_run(const RunFolder *folder, Error *error);
