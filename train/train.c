#include "train/train.h"

#include <math.h>
#include <string.h>

#include "engine/feeder.h"
#include "diagnose/profile.h"
#include "train/run_facts.h"
#include "train/run_folder.h"
#include "diagnose/trace.h"
#include "train/train_log.h"
#include "base/files.h"
#include "runtime/checkpoint.h"
#include "runtime/random.h"

typedef struct {
    Arena arena;
    Engine *engine;
    const TrainOptions *options;
    Error *error;
    Feeder batches, evaluation;
    RunFolder folder; // the leader's
    const char *checkpoint;
    bool replaces_run; // until its first save
    double saved_at;
    Progress progress;
    StepSettings settings;
    TrainLog log;
    int64_t tokens_per_row;
    double *values, *epoch_means, *eval_means; // one for each of progress.sum_names
} Trainer;

static const Signature *signature_of(const Trainer *t) { return &t->engine->resident->signature; }

static void name_values(Trainer *t) {
    const Program *program = t->batches.full->program;
    Strings *names = &t->progress.sum_names;
    VEC_PUSH(&t->arena, *names, "loss");
    for (int i = STEP_FIRST_METRIC; i < program->results.count; i++)
        VEC_PUSH(&t->arena, *names, program->results.items[i].tensor.name);
    double **lists[] = {&t->progress.sums, &t->values, &t->epoch_means, &t->eval_means};
    for (int i = 0; i < COUNT_OF(lists); i++) *lists[i] = NEW_ARRAY(&t->arena, double, names->count);
    int ids = signature_find_input(signature_of(t), "input_ids");
    if (ids >= 0) t->tokens_per_row = t->batches.data.columns[ids].row_size;
}

// Each of these is then recorded as it is now.
static bool accept_changes(const Trainer *t, const Text *changes) {
    if (!changes->length) return true;
    if (t->options->allow_changes) {
        sink_printf(t->engine->warnings, "since %s was saved:%s", t->checkpoint, changes->data);
        return true;
    }
    return FAIL(t->error, "cannot resume: since %s was saved,%s\nto go on all the same, add --allow-changes",
                t->checkpoint, changes->data);
}

static bool fits_the_run(const Trainer *t) {
    const TrainOptions *options = t->options;
    const Progress *saved = &t->progress;
    if (saved->data_rows != t->batches.data.rows)
        return FAIL(t->error, "cannot resume: the run's data had %" PRId64 " rows, but %s has %" PRId64,
                    saved->data_rows, options->data, t->batches.data.rows);
    if (options->seed >= 0 && options->seed != saved->seed)
        return FAIL(t->error, "cannot resume: the run began with --seed %" PRId64 ", not %" PRId64,
                    saved->seed, options->seed);
    return !(options->no_shuffle && saved->shuffle) ||
           FAIL(t->error, "cannot resume: the run began without --no-shuffle");
}

static bool resume(Trainer *t) {
    Text changes = {0};
    bool ok = checkpoint_load(t->checkpoint, signature_of(t), t->engine->device, &t->progress, &changes,
                              t->error) &&
              fits_the_run(t) && accept_changes(t, &changes);
    text_free(&changes);
    return ok;
}

static bool start_afresh(Trainer *t) {
    const TrainOptions *options = t->options;
    t->progress.data_rows = t->batches.data.rows;
    t->progress.seed = max64(options->seed, 0);
    t->progress.shuffle = !options->no_shuffle;
    WeightSource source = {options->weights, options->init_missing, (uint64_t)t->progress.seed};
    return weights_load(signature_of(t), &source, t->engine->device, t->engine->warnings, t->error);
}

Rates chosen_rates(const TrainOptions *options, const Signature *signature) {
    Rates rates = signature->train.rates;
    if (options->lr >= 0) rates.lr = options->lr;
    if (options->weight_decay >= 0) rates.weight_decay = options->weight_decay;
    if (options->warmup >= 0) rates.warmup = options->warmup;
    if (options->schedule >= 0) rates.schedule = (LrSchedule)options->schedule;
    return rates;
}

static bool choose_settings(Trainer *t) {
    const TrainOptions *options = t->options;
    const Progress *at = &t->progress;
    // Counted from where the run stands, since the batch size may have changed on resuming.
    int64_t epoch_end = at->step + ceil_div(at->data_rows - at->row, t->batches.batch);
    if (options->epochs > INT32_MAX / feeder_batches(&t->batches))
        return FAIL(t->error, "%" PRId64 " epochs would be more than 2^31 steps", options->epochs);
    int64_t total = options->steps >= 0
                        ? options->steps
                        : epoch_end + (options->epochs - at->epoch - 1) * feeder_batches(&t->batches);
    t->settings = (StepSettings){
        .total_steps = total, .seed = (uint64_t)at->seed, .rates = chosen_rates(options, signature_of(t))};
    if (at->step && total <= at->step)
        sink_printf(t->engine->warnings, "the run in %s has already done %" PRId64 " steps", options->folder,
                    at->step);
    return true;
}

// Everything that could fail is tried now, and not at the end of the first epoch.
static bool load_remaining_programs(Trainer *t) {
    const Progress *at = &t->progress;
    int64_t rows_left = at->data_rows - at->row, batch = t->batches.batch;
    bool ends_epoch = at->step + ceil_div(rows_left, batch) <= t->settings.total_steps;
    if (ends_epoch && !feeder_program(&t->batches, (rows_left - 1) % batch + 1, t->error)) return false;
    return !t->options->eval_data ||
           (feeder_open(&t->evaluation, t->engine, t->options->eval_data,
                        (Request){GOAL_FORWARD, .summary = true}, t->error) &&
            feeder_program(&t->evaluation, feeder_last_count(&t->evaluation), t->error));
}

static void choose_rows(const Trainer *t, int64_t epoch, int64_t first, int64_t count, int64_t *rows) {
    const Progress *at = &t->progress;
    uint64_t order = hash_combine(random_stream(t->settings.seed, "shuffle"), (uint64_t)epoch);
    if (at->shuffle && t->batches.buckets.dim)
        shuffle_by_length(&t->batches.buckets, t->batches.batch, order, first, count, rows);
    else
        for (int64_t i = 0; i < count; i++)
            rows[i] = at->shuffle ? shuffled_index(first + i, at->data_rows, order) : first + i;
}

// Called during a step with a full batch.
static bool look_ahead(void *context, int64_t *rows) {
    const Trainer *t = context;
    const Progress *at = &t->progress;
    int64_t batch = t->batches.batch, first = (at->row + batch) % at->data_rows;
    if (first + batch > at->data_rows || t->settings.step == t->settings.total_steps) return false;
    choose_rows(t, at->epoch + !first, first, batch, rows);
    return true;
}

static bool wait_for_all(const Trainer *t) {
    return ranks_largest(t->engine->device->ranks, &(int64_t){0}, t->error);
}

// No rank looks at the folder before it is ours, and nothing is written until they all have.
static bool prepare(Trainer *t) {
    const TrainOptions *options = t->options;
    bool leads = engine_leads(t->engine);
    if ((leads && !run_folder_claim(&t->folder, options->folder, t->engine->warnings, t->error)) ||
        !wait_for_all(t))
        return false;
    t->checkpoint = path_join(&t->arena, options->folder, CHECKPOINT_NAME);
    bool has_checkpoint = path_exists(t->checkpoint),
         has_weights = path_exists(path_join(&t->arena, options->folder, WEIGHTS_NAME));
    t->replaces_run = has_checkpoint && !options->resume;
    if (!options->overwrite && (has_checkpoint ? !options->resume : has_weights))
        return FAIL(t->error, "%s already holds %s; add %s--overwrite to replace it", options->folder,
                    has_checkpoint ? "a run" : "a model.safetensors, but no checkpoint",
                    has_checkpoint ? "--resume to continue it, or " : "");
    if (!feeder_open(&t->batches, t->engine, options->data, (Request){GOAL_TRAIN}, t->error)) return false;
    if (options->profile && options->steps == 1) start_profile(t->batches.full);
    t->batches.look_ahead = look_ahead;
    t->batches.context = t;
    name_values(t);
    return (!leads || gather_facts(&t->batches, &t->arena, &t->progress.facts, t->error)) &&
           (has_checkpoint && options->resume ? resume(t) : start_afresh(t)) && choose_settings(t) &&
           load_remaining_programs(t) && wait_for_all(t) &&
           (!leads || train_log_open(&t->log, options->log, t->progress.step, t->error));
}

static bool save_weights(Trainer *t, const char *folder, Arena *scratch) {
    bool leads = engine_leads(t->engine);
    return (!leads || make_folders(folder, 0777, t->error)) &&
           weights_save(signature_of(t), t->engine->device, path_join(scratch, folder, WEIGHTS_NAME),
                        t->error) &&
           (!leads || copy_hugging_face_files(&t->options->weights, folder, t->error));
}

static void make_way(Trainer *t) {
    if (t->replaces_run && engine_leads(t->engine)) forget_earlier_run(&t->folder);
    t->replaces_run = false;
}

static bool save_extras(Trainer *t, Arena *scratch) {
    const TrainOptions *options = t->options;
    Text plot = {0};
    curve_as_svg(&t->progress.curve, &plot);
    return write_file(path_join(scratch, options->folder, "loss.svg"), text_finish(&plot, scratch),
                      t->error) &&
           (options->keep <= 0 || keep_checkpoint(&t->folder, t->progress.step, options->keep, t->error));
}

// The log must not fall behind the checkpoint, which alone is enough to resume from.
static bool save(Trainer *t) {
    Arena scratch = {0};
    bool ok = train_log_sync(&t->log, t->error) &&
              checkpoint_save(t->checkpoint, signature_of(t), t->engine->device, &t->progress, t->error);
    if (ok) make_way(t);
    ok = ok && save_weights(t, t->options->folder, &scratch) &&
         (!engine_leads(t->engine) || save_extras(t, &scratch));
    arena_free(&scratch);
    t->saved_at = seconds_now();
    return ok;
}

static bool keep_if_best(Trainer *t) {
    Progress *at = &t->progress;
    if (!t->options->keep_best || !isfinite(t->eval_means[0]) ||
        (at->best_step && t->eval_means[0] >= at->best_loss))
        return true;
    at->best_step = at->step;
    at->best_loss = t->eval_means[0];
    make_way(t);
    Arena scratch = {0};
    bool ok = save_weights(t, path_join(&scratch, t->options->folder, BEST_FOLDER), &scratch);
    arena_free(&scratch);
    return ok;
}

static bool evaluate(Trainer *t) {
    int count = t->progress.sum_names.count;
    memset(t->eval_means, 0, (size_t)count * sizeof(double));
    for (int64_t batch = 0, rows; batch < feeder_batches(&t->evaluation); batch++) {
        const Executable *ran = feeder_run_in_order(&t->evaluation, batch, &rows, t->error);
        if (!ran) return false;
        for (int i = 0; i < count; i++)
            t->eval_means[i] += executable_scalar(ran, i) * (double)rows / (double)t->evaluation.data.rows;
    }
    return true;
}

// The step changed no weight, so running it again shows where things went wrong.
static void name_the_cause(Trainer *t, int64_t count) {
    Request request = feeder_request(&t->batches, count);
    Error obstacle = {0};
    Trace trace;
    if (trace_step(t->engine, &request, feeder_program(&t->batches, count, &obstacle), &t->settings, &trace,
                   &obstacle)) {
        const Node *culprit = NULL;
        for (int i = 0; i < trace.step->roots.count && !culprit; i++) {
            const Root *root = &trace.step->roots.items[i];
            if (i == STEP_LOSS || root->kind == ROOT_GRADIENT)
                culprit = trace_non_finite(&trace, root->value);
        }
        error_append(t->error, "\n%s",
                     culprit ? describe_non_finite(&trace, culprit, &t->arena)
                             : "every gradient is finite, but the sum of their squares overflows f32");
    } else {
        error_append(t->error, "\nthe cause could not be traced: %s", obstacle.message);
    }
    trace_free(&trace);
}

static bool take_step(Trainer *t, StepReport *report) {
    const Progress *at = &t->progress;
    double start = seconds_now();
    int64_t count = min64(t->batches.batch, at->data_rows - at->row);
    choose_rows(t, at->epoch, at->row, count, t->batches.rows);
    t->settings.step = at->step + 1;
    const Executable *ran = feeder_run(&t->batches, count, &t->settings, t->error);
    if (!ran) return false;
    // A program's first run, which touches its memory for the first time, is left out unless it is the only
    // one.
    if (t->options->profile) start_profile((Executable *)ran);

    for (int i = 0; i < at->sum_names.count; i++)
        t->values[i] = executable_scalar(ran, i ? STEP_FIRST_METRIC + i - 1 : STEP_LOSS);
    *report = (StepReport){t->settings.step,
                           t->settings.total_steps,
                           at->epoch + 1,
                           executable_scalar(ran, STEP_GRAD_NORM),
                           executable_scalar(ran, STEP_LR),
                           at->sum_names,
                           t->values,
                           .examples = count,
                           .tokens = count * (t->batches.length ? t->batches.length : t->tokens_per_row),
                           .loss_scale = ran->program->scales_loss ? t->settings.loss_scale : 0,
                           .seconds = seconds_now() - start};
    if (isfinite(t->values[0]) && isfinite(report->grad_norm)) return true;
    error_set(t->error, STATUS_FAILED,
              "training diverged at step %" PRId64
              ": the loss is %g and the gradient norm %g; nothing from this step was saved",
              report->step, t->values[0], report->grad_norm);
    name_the_cause(t, count);
    return false;
}

static void advance(Trainer *t, StepReport *report) {
    Progress *at = &t->progress;
    curve_add(&at->curve, TRAINING_LOSS, ++at->step, t->values[0]);
    at->row += report->examples;
    for (int i = 0; i < at->sum_names.count; i++) at->sums[i] += t->values[i] * (double)report->examples;
    if (at->row < at->data_rows) return;
    for (int i = 0; i < at->sum_names.count; i++) {
        t->epoch_means[i] = at->sums[i] / (double)at->data_rows;
        at->sums[i] = 0;
    }
    report->epoch_means = t->epoch_means;
    at->epoch++;
    at->row = 0;
}

// In order of urgency. Clocks and signals differ between ranks, so they agree on the most urgent.
enum { GO_ON, SAVE, STOP };

static bool agree_what_next(Trainer *t, int64_t *next) {
    const TrainOptions *options = t->options;
    bool due = (options->save_every > 0 && t->progress.step % options->save_every == 0) ||
               (options->save_minutes > 0 && seconds_now() - t->saved_at >= 60 * options->save_minutes);
    *next = options->wants_stop && options->wants_stop() ? STOP : due ? SAVE : GO_ON;
    return ranks_largest(t->engine->device->ranks, next, t->error);
}

// A rank that left early would make its launcher end the one that is writing.
static bool stop(Trainer *t) {
    if (!save(t) || !wait_for_all(t)) return false;
    error_set(t->error, STATUS_STOPPED,
              "stopped by a signal, and saved at step %" PRId64 "; repeat the command with --resume to go on",
              t->progress.step);
    return false;
}

static bool run_steps(Trainer *t) {
    const TrainOptions *options = t->options;
    t->saved_at = seconds_now();
    while (t->progress.step < t->settings.total_steps) {
        StepReport report;
        if (!take_step(t, &report)) return false;
        advance(t, &report);
        bool last = report.step == report.total_steps, due = options->eval_every > 0
                                                                 ? report.step % options->eval_every == 0
                                                                 : report.epoch_means != NULL;
        if (options->eval_data && (last || due)) {
            if (!evaluate(t) || !keep_if_best(t)) return false;
            report.eval_means = t->eval_means;
            curve_add(&t->progress.curve, EVALUATION_LOSS, report.step, t->eval_means[0]);
        }
        if (!train_log_write(&t->log, &report, t->error)) return false;
        if (options->on_step && engine_leads(t->engine)) options->on_step(options->context, &report);
        int64_t next = GO_ON;
        if (!last && !agree_what_next(t, &next)) return false;
        if (next == STOP) return stop(t);
        if (next == SAVE && !save(t)) return false;
    }
    return save(t);
}

bool train(Engine *engine, const TrainOptions *options, Error *error) {
    Trainer t = {.engine = engine, .options = options, .error = error, .progress.scaler = &engine->scaler};
    bool ok = prepare(&t) && run_steps(&t);
    train_log_close(&t.log);
    run_folder_release(&t.folder);
    feeder_close(&t.batches);
    feeder_close(&t.evaluation);
    arena_free(&t.arena);
    return ok;
}
