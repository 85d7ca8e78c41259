// What the files of the training loop share.
#pragma once

#include "train/run_folder.h"
#include "train/train_log.h"

typedef struct {
    Arena arena;
    Engine *engine;
    const TrainJob *job;
    const TrainOptions *options; // the job's
    Error *error;
    Batches batches, evaluation;
    Progress progress;
    int64_t last_step; // counted as progress.step is
    StepSettings settings;
    bool asked_to_stop; // by a hook, on this rank

    StepReport report;            // of the latest step
    double *values, *epoch_means; // one for each of progress.sum_names
    Scores baseline, scores;
    Arena scores_arena;

    RunFolder folder; // the leader's
    TrainLog log;
    HuggingFaceFiles files_of_data; // saved with the weights
    Base base;                      // empty without --adapters-only
    const char *checkpoint;
    bool replaces_run; // until its first save
    double saved_at;
} Trainer;

static inline const Signature *signature_of_run(const Trainer *t) { return &t->engine->resident->signature; }
static inline Ranks *ranks_of(const Trainer *t) { return t->engine->device->ranks; }
static inline int64_t steps_done(const Trainer *t) { return t->progress.step - t->progress.first_step; }
static inline bool wait_for_all(const Trainer *t) {
    return ranks_largest(ranks_of(t), &(int64_t){0}, t->error);
}

// start.c
// Takes the folder, opens the data, loads or resumes, and compiles all that the run will need.
MUST_USE bool start_run(Trainer *t);

// save.c
MUST_USE bool save_run(Trainer *t);
// After an evaluation.
MUST_USE bool keep_if_best(Trainer *t);
