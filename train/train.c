// The loop itself: a step, perhaps an evaluation, the log and the hooks, and then whether to save or stop.
#include "train/train.h"

#include <math.h>

#include "train/trainer.h"

// Where the run stands, for a step to fill in.
static StepReport blank_report(const Trainer *t) {
    const Progress *at = &t->progress;
    return (StepReport){.step = steps_done(t),
                        .total_steps = t->last_step - at->first_step,
                        .epoch = at->epoch - at->first_epoch + 1,
                        .names = at->sum_names};
}

static bool report_divergence(Trainer *t, const Batch *batch) {
    error_set(t->error, STATUS_FAILED,
              "training diverged at step %" PRId64
              ": the loss is %g and the gradient norm %g; nothing from this step was saved",
              t->report.step, t->values[0], t->report.grad_norm);
    if (!t->job->hooks.explain_divergence) return false;
    Request request = batches_latest_request(&t->batches, batch);
    t->job->hooks.explain_divergence(t->engine, &request, batch->executable, &t->settings, t->error);
    return false;
}

static void read_results(Trainer *t, const Batch *batch) {
    const Executable *ran = batch->executable;
    StepReport *report = &t->report;
    t->values[0] = executable_scalar(ran, STEP_LOSS);
    for (int i = 1; i < report->names.count; i++)
        t->values[i] = executable_scalar(ran, STEP_FIRST_METRIC + i - 1);
    report->values = t->values;
    report->grad_norm = executable_scalar(ran, STEP_GRAD_NORM);
    report->lr = executable_scalar(ran, STEP_LR);
    report->examples = batch->rows;
    report->tokens = batch->tokens;
    report->loss_scale = ran->program->scales_loss ? t->settings.loss_scale : 0;
}

static bool take_step(Trainer *t) {
    const Progress *at = &t->progress;
    const StepSettings *callers = t->job->settings;
    double start = seconds_now();
    t->settings.step = at->step + 1;
    if (callers) {
        t->settings.rates = callers->rates;
        t->settings.total_steps = callers->total_steps;
    }
    Place place = {at->epoch, at->row, at->shuffle, t->settings.seed};
    bool more = t->settings.step < t->last_step;
    Batch batch;
    if (!batches_run(&t->batches, place, more, &t->settings, &batch, t->error)) return false;
    // A program's first run, which touches its memory for the first time, is left out.
    if (t->options->profile) executable_start_timing(batch.executable);

    t->report = blank_report(t);
    t->report.step++;
    read_results(t, &batch);
    t->report.seconds = seconds_now() - start;
    return (isfinite(t->values[0]) && isfinite(t->report.grad_norm)) || report_divergence(t, &batch);
}

static void advance(Trainer *t) {
    Progress *at = &t->progress;
    StepReport *report = &t->report;
    at->step++;
    at->row += report->examples;
    curve_add(&at->curve, TRAINING_LOSS, report->step, t->values[0]);
    report->ends_epoch = at->row == at->data_rows;
    report->epoch_means = t->epoch_means;
    for (int i = 0; i < at->sum_names.count; i++) {
        at->sums[i] += t->values[i] * (double)report->examples;
        t->epoch_means[i] = at->sums[i] / (double)at->row;
        if (report->ends_epoch) at->sums[i] = 0;
    }
    if (report->ends_epoch) {
        at->epoch++;
        at->row = 0;
    }
    if (t->job->standing) *t->job->standing = standing_at(at);
}

// Before the first step there is no average yet.
static bool evaluate_first_weights(Trainer *t) {
    if (!t->options->eval_ema) return evaluate_batches(&t->evaluation, &t->arena, &t->baseline, t->error);
    Batches plain;
    Request request = evaluation_request(t->job->counts_tokens);
    bool ok = batches_open(&plain, t->engine, &t->job->eval_data, request, t->error) &&
              evaluate_batches(&plain, &t->arena, &t->baseline, t->error);
    batches_close(&plain);
    return ok;
}

// What training is to improve on. It is no candidate for --keep-best.
static bool evaluate_baseline(Trainer *t) {
    const TrainHooks *hooks = &t->job->hooks;
    if (!has_data(&t->job->eval_data) || t->progress.step) return true;
    if (!evaluate_first_weights(t)) return false;
    t->report.baseline = &t->baseline;
    if (hooks->on_baseline) t->asked_to_stop |= hooks->on_baseline(hooks->context, &t->report);
    return true;
}

static bool evaluate_if_due(Trainer *t) {
    StepReport *report = &t->report;
    if (!has_data(&t->job->eval_data)) return true;
    if (t->progress.step == 1) report->baseline = &t->baseline;
    int64_t every = t->options->eval_every;
    bool due = every > 0 ? report->step % every == 0 : report->ends_epoch;
    if (!due && report->step < report->total_steps) return true;
    arena_free(&t->scores_arena);
    if (!evaluate_batches(&t->evaluation, &t->scores_arena, &t->scores, t->error)) return false;
    report->evaluation = &t->scores;
    curve_add(&t->progress.curve, EVALUATION_LOSS, report->step, t->scores.values[0]);
    return keep_if_best(t);
}

static bool run_step(Trainer *t) {
    const TrainHooks *hooks = &t->job->hooks;
    if (!take_step(t)) return false;
    advance(t);
    if (!evaluate_if_due(t) || !train_log_write(&t->log, &t->report, t->error)) return false;
    if (hooks->on_step) t->asked_to_stop |= hooks->on_step(hooks->context, &t->report);
    return true;
}

// In order of urgency. Clocks, signals and hooks differ between ranks, so they agree on the most urgent.
typedef enum { GO_ON, SAVE, STOP_AS_ASKED, STOP_ON_SIGNAL } Next;

static Next wish_after_step(const Trainer *t) {
    const TrainOptions *options = t->options;
    const TrainHooks *hooks = &t->job->hooks;
    if (hooks->was_signalled && hooks->was_signalled(hooks->context)) return STOP_ON_SIGNAL;
    if (options->save_every > 0 && steps_done(t) % options->save_every == 0) return SAVE;
    if (options->save_minutes > 0 && seconds_now() - t->saved_at >= 60 * options->save_minutes) return SAVE;
    return GO_ON;
}

static bool agree(const Trainer *t, Next wish, Next *agreed) {
    int64_t most_urgent = max64(wish, t->asked_to_stop ? STOP_AS_ASKED : GO_ON);
    if (!ranks_largest(ranks_of(t), &most_urgent, t->error)) return false;
    *agreed = (Next)most_urgent;
    return true;
}

static bool report_signal(const Trainer *t) {
    if (t->options->folder)
        error_set(t->error, STATUS_STOPPED,
                  "stopped by a signal, and saved at step %" PRId64
                  "; repeat the command with --resume to go on",
                  steps_done(t));
    else
        error_set(t->error, STATUS_STOPPED, "stopped by a signal after step %" PRId64, steps_done(t));
    return false;
}

static bool run_steps(Trainer *t) {
    t->saved_at = seconds_now();
    t->report = blank_report(t);
    if (!evaluate_baseline(t)) return false;
    for (bool first = true; t->progress.step < t->last_step; first = false) {
        Next next;
        if (!agree(t, first ? GO_ON : wish_after_step(t), &next)) return false;
        if (next != GO_ON && !save_run(t)) return false;
        if (next == SAVE && !agree(t, GO_ON, &next)) return false; // the save's hook may ask for a stop
        if (next == STOP_ON_SIGNAL) return report_signal(t);
        if (next == STOP_AS_ASKED) return true;
        if (!run_step(t)) return false;
    }
    return save_run(t);
}

bool train(Engine *engine, const TrainJob *job, Error *error) {
    Trainer t = {.engine = engine,
                 .job = job,
                 .options = &job->options,
                 .error = error,
                 .progress.scaler = &engine->scaler};
    if (job->options.adapters_only) t.progress.base = &t.base;
    bool ok = start_run(&t) && run_steps(&t);
    if (t.log.final_path)
        error_append(error, "\nthe earlier run is as it was, and this one's log is %s", t.log.path);
    train_log_close(&t.log);
    run_folder_release(&t.folder);
    batches_close(&t.batches);
    batches_close(&t.evaluation);
    arena_free(&t.base.arena);
    arena_free(&t.scores_arena);
    arena_free(&t.arena);
    return ok;
}
