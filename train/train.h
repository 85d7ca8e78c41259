// The one training loop, which the command and the library share.
#pragma once

#include "runtime/checkpoint.h"
#include "runtime/weights.h"
#include "train/evaluate.h"

// What one step did. Each list of values has one entry for each of `names`.
typedef struct {
    int64_t step, total_steps, epoch; // from 1, and from the start of the run
    double grad_norm, lr;
    Strings names; // "loss", and then the metrics
    double *values;
    double *epoch_means; // so far, weighted by examples
    bool ends_epoch;
    const Scores *evaluation; // NULL unless the step ended with one
    const Scores *baseline;   // the evaluation before training; NULL after the first step
    int64_t examples, tokens; // tokens are 0 unless the model has input_ids
    double loss_scale;        // 0 unless the loss is scaled
    double seconds;           // without saving and evaluation
} StepReport;

// Each is optional, and is called on every rank. If one returns true, on any rank, all save and stop;
// after a signal, the run then fails with STATUS_STOPPED.
typedef struct {
    bool (*on_baseline)(void *context, const StepReport *of_no_step);
    bool (*on_step)(void *context, const StepReport *report);
    bool (*on_save)(void *context, const StepReport *latest);
    bool (*was_signalled)(void *context);
    // Writes the weights and what goes with them, in place of the files of --weights. False after a failure.
    bool (*save_weights)(void *context, const Signature *weights, const char *folder, const Base *left_out);
    void *context;
    // Appends to the error why the step that has just run was not finite.
    void (*explain_divergence)(Engine *engine, const Request *request, const Executable *ran,
                               const StepSettings *settings, Error *error);
} TrainHooks;

// How far the weights on a device have been trained.
typedef struct {
    int64_t steps, epochs; // an epoch counts once it has begun
    LossScaler scaler;
} Standing;

Standing standing_at(const Progress *progress);

typedef struct {
    TrainOptions options;
    DataSource data, eval_data; // in place of the options' paths, which callers copy into them
    bool counts_tokens;         // as in evaluation_request
    TrainHooks hooks;
    // These are for a caller that has loaded the weights itself, and goes on with them afterwards.
    Standing *standing;     // where a new run begins; it follows each step
    StepSettings *settings; // whose rates each step takes, as they then are
    bool keeps_schedule;    // so it ends at `settings->total_steps`, which is otherwise set to the run's end
} TrainJob;

// With those that the options override.
Rates chosen_rates(const TrainOptions *options, Rates rates);
// Without a folder, it saves nothing.
MUST_USE bool train(Engine *engine, const TrainJob *job, Error *error);
