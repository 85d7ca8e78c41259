// The training loop: batches, evaluation, the log, and saving and resuming.
#pragma once

#include "engine/engine.h"
#include "runtime/weights.h"

// What one step did. Each list of values has one entry for each of `names`.
typedef struct {
    int64_t step, total_steps, epoch; // from 1
    double grad_norm, lr;
    Strings names; // "loss", and then the metrics
    const double *values;
    const double *epoch_means; // weighted by examples; NULL unless the step ended an epoch
    const double *eval_means;  // NULL unless the step ended with an evaluation
    int64_t examples, tokens;  // tokens are 0 unless the model has input_ids
    double loss_scale;         // 0 unless the loss is scaled
    double seconds;            // without saving and evaluation
} StepReport;

// A negative number means that it was not given.
typedef struct {
    const char *data, *eval_data, *folder, *log;
    Strings weights, init_missing;
    int64_t steps, epochs, seed, save_every, eval_every, keep;
    bool no_shuffle, resume, overwrite, allow_changes, keep_best, profile;
    double lr, weight_decay, save_minutes;
    int64_t warmup, schedule;
    void (*on_step)(void *context, const StepReport *report);
    void *context;
    bool (*wants_stop)(void); // optional; if it says so on any rank, all save and fail with STATUS_STOPPED
} TrainOptions;

// The model's, with those that the options override.
Rates chosen_rates(const TrainOptions *options, const Signature *signature);
MUST_USE bool train(Engine *engine, const TrainOptions *options, Error *error);
