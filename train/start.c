// All that comes before a run's first step. Whatever could fail is tried here, and not hours later.
#include <math.h>
#include <string.h>

#include "train/run_facts.h"
#include "train/trainer.h"

Rates chosen_rates(const TrainOptions *options, Rates rates) {
    if (options->lr >= 0) rates.lr = options->lr;
    if (options->weight_decay >= 0) rates.weight_decay = options->weight_decay;
    if (options->warmup >= 0 || options->warmup_share >= 0) {
        rates.warmup = max64(options->warmup, 0);
        rates.warmup_share = fmax(options->warmup_share, 0);
    }
    if (options->lr_floor >= 0) rates.floor = options->lr_floor;
    if (options->decay_share >= 0) rates.decay_share = options->decay_share;
    if (options->schedule >= 0) rates.schedule = (LrSchedule)options->schedule;
    return rates;
}

Standing standing_at(const Progress *progress) {
    return (Standing){.steps = progress->step,
                      .epochs = progress->epoch + (progress->row > 0),
                      .scaler = *progress->scaler};
}

static bool check_options(const Trainer *t) {
    const TrainOptions *options = t->options;
    bool evaluates = has_data(&t->job->eval_data);
    if (options->eval_every > 0 && !evaluates) return FAIL(t->error, "--eval-every needs --eval-data");
    if (options->keep_best && !evaluates) return FAIL(t->error, "--keep-best needs --eval-data");
    if (options->eval_ema && !evaluates) return FAIL(t->error, "--eval-ema needs --eval-data");
    bool saves = options->resume || options->overwrite || options->keep_best || options->keep > 0 ||
                 options->adapters_only || options->save_every > 0 || options->save_minutes > 0;
    return options->folder || !saves || FAIL(t->error, "to save or resume a run, give it a folder (-o)");
}

static bool folder_holds(Trainer *t, const char *name) {
    return path_exists(path_join(&t->arena, t->options->folder, name));
}

// No rank looks at the folder before it is ours.
static bool take_folder(Trainer *t, bool *resumes) {
    const TrainOptions *options = t->options;
    if (!options->folder) return true;
    bool claimed = !engine_leads(t->engine) ||
                   run_folder_claim(&t->folder, options->folder, t->engine->warnings, t->error);
    if (!all_ranks_succeed(ranks_of(t), claimed, t->error)) return false;
    t->checkpoint = path_join(&t->arena, options->folder, CHECKPOINT_NAME);
    bool has_checkpoint = folder_holds(t, CHECKPOINT_NAME), has_weights = folder_holds(t, WEIGHTS_NAME);
    *resumes = has_checkpoint && options->resume;
    if (*resumes) return true;
    if (options->overwrite) {
        t->replaces_run = has_checkpoint || has_weights || folder_holds(t, BEST_FOLDER "/" WEIGHTS_NAME);
        return true;
    }
    if (has_checkpoint)
        return FAIL(t->error,
                    "%s already holds a run; add --resume to continue it, or --overwrite to replace it",
                    options->folder);
    return !has_weights ||
           FAIL(t->error,
                "%s already holds a model.safetensors, but no checkpoint; add --overwrite to replace it",
                options->folder);
}

static void name_values(Trainer *t) {
    const Strings *metrics = &t->engine->resident->metrics;
    Strings *names = &t->progress.sum_names;
    VEC_PUSH(&t->arena, *names, "loss");
    for (int i = 0; i < metrics->count; i++)
        if (strcmp(metrics->items[i], t->engine->resident->loss) != 0)
            VEC_PUSH(&t->arena, *names, metrics->items[i]);
    t->progress.sums = NEW_ARRAY(&t->arena, double, names->count);
    t->values = NEW_ARRAY(&t->arena, double, names->count);
    t->epoch_means = NEW_ARRAY(&t->arena, double, names->count);
}

static bool suits_the_model(const Trainer *t) {
    const TrainSpec *train = &signature_of_run(t)->train;
    if (t->options->weight_decay > 0 && !train->takes_weight_decay)
        return FAIL(t->error, "--weight-decay is given, but %s takes none", train->optimizer.name);
    return !t->options->eval_ema || train->averages ||
           FAIL(t->error, "--eval-ema needs a model with \"ema\" in its \"train\"");
}

static bool open_data(Trainer *t) {
    if (!batches_open(&t->batches, t->engine, &t->job->data, (Request){GOAL_TRAIN}, t->error)) return false;
    if (t->options->profile && t->options->steps == 1) executable_start_timing(t->batches.feeder.full);
    name_values(t);
    t->files_of_data = files_noted_in(t->job->data.path, &t->arena);
    t->progress.facts.base_weights = t->engine->weights;
    bool notes_facts = t->options->folder && engine_leads(t->engine);
    return !notes_facts || gather_facts(&t->batches, &t->arena, &t->progress.facts, t->error);
}

static bool fits_the_run(const Trainer *t, const Progress *saved) {
    const TrainOptions *options = t->options;
    const DataSource *data = &t->job->data;
    if (saved->data_rows != t->batches.rows)
        return FAIL(t->error, "cannot resume: the run's data had %" PRId64 " rows, but %s has %" PRId64,
                    saved->data_rows, data->path ? data->path : data->name, t->batches.rows);
    if (options->seed >= 0 && options->seed != saved->seed)
        return FAIL(t->error, "cannot resume: the run began with --seed %" PRId64 ", not %" PRId64,
                    saved->seed, options->seed);
    return !(options->no_shuffle && saved->shuffle) ||
           FAIL(t->error, "cannot resume: the run began without --no-shuffle");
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

static bool may_resume(void *trainer, const Progress *saved, const Text *changes) {
    return fits_the_run(trainer, saved) && accept_changes(trainer, changes);
}

static bool resume(Trainer *t) {
    Text changes = {0};
    bool ok = checkpoint_load_if(t->checkpoint, signature_of_run(t), t->engine->device, &t->progress,
                                 &changes, (CheckpointJudge){may_resume, t}, t->error);
    text_free(&changes);
    if (ok && t->job->standing) *t->job->standing = standing_at(&t->progress);
    return ok;
}

static bool start_afresh(Trainer *t) {
    const TrainOptions *options = t->options;
    const Standing *standing = t->job->standing;
    Progress *at = &t->progress;
    at->data_rows = t->batches.rows;
    at->seed = max64(options->seed, 0);
    at->shuffle = !options->no_shuffle;
    if (standing) {
        at->step = at->first_step = standing->steps;
        at->epoch = at->first_epoch = standing->epochs;
        return true;
    }
    WeightSource source = {options->weights, options->init_missing, (uint64_t)at->seed};
    return weights_load(signature_of_run(t), &source, t->engine->device, t->engine->warnings, t->error);
}

// A run that resumes has its base from the checkpoint.
static bool choose_base(Trainer *t) {
    if (!t->options->adapters_only || t->base.tensors.count) return true;
    return find_base(signature_of_run(t), t->engine->device, &t->engine->weights, t->options->folder,
                     &t->base, t->error) &&
           (t->base.tensors.count ||
            FAIL(t->error,
                 "--adapters-only has nothing to leave out: it needs --weights from outside the run's "
                 "folder, and --lora or --freeze"));
}

static int64_t end_of_epoch(const Trainer *t) {
    const Progress *at = &t->progress;
    return at->step + ceil_div(at->data_rows - at->row, t->batches.batch);
}

// Epochs are counted from where the run stands, since the batch size may have changed on resuming.
static bool find_last_step(Trainer *t) {
    const TrainOptions *options = t->options;
    const Progress *at = &t->progress;
    int64_t per_epoch = ceil_div(at->data_rows, t->batches.batch);
    if (options->epochs > INT32_MAX / per_epoch)
        return FAIL(t->error, "%" PRId64 " epochs would be more than 2^31 steps", options->epochs);
    int64_t later_epochs = at->first_epoch + options->epochs - at->epoch - 1;
    t->last_step =
        options->steps >= 0 ? at->first_step + options->steps : end_of_epoch(t) + later_epochs * per_epoch;
    if (steps_done(t) && t->last_step <= at->step)
        sink_printf(t->engine->warnings, "the run in %s has already done %" PRId64 " steps", options->folder,
                    steps_done(t));
    return true;
}

static void choose_settings(Trainer *t) {
    StepSettings *callers = t->job->settings;
    Rates rates = chosen_rates(t->options, callers ? callers->rates : signature_of_run(t)->train.rates);
    int64_t end = callers && t->job->keeps_schedule ? callers->total_steps : t->last_step;
    t->settings = (StepSettings){.total_steps = end, .seed = (uint64_t)t->progress.seed, .rates = rates};
    if (callers) *callers = t->settings;
    int64_t first = t->progress.first_step;
    if (end < t->last_step && rates.schedule != SCHEDULE_CONSTANT)
        sink_printf(t->engine->warnings,
                    "the schedule reaches zero after %" PRId64 " of these %" PRId64
                    " steps; compile with more steps, or with none",
                    max64(end - first, 0), t->last_step - first);
}

static bool load_remaining_programs(Trainer *t) {
    const DataSource *held_out = &t->job->eval_data;
    bool ends_epoch = end_of_epoch(t) <= t->last_step;
    if (ends_epoch && !batches_load_last(&t->batches, t->progress.row, t->error)) return false;
    if (!has_data(held_out)) return true;
    Request request = evaluation_request(t->job->counts_tokens);
    request.averaged = t->options->eval_ema;
    return batches_open(&t->evaluation, t->engine, held_out, request, t->error) &&
           batches_load_last(&t->evaluation, 0, t->error);
}

static bool open_log(Trainer *t) {
    const TrainOptions *options = t->options;
    if (!engine_leads(t->engine)) return true;
    if (!t->replaces_run) return train_log_open(&t->log, options->log, steps_done(t), t->error);
    remove_folder(path_join(&t->arena, options->folder, BEST_FOLDER UNSAVED));
    return train_log_open_beside(&t->log, options->log, t->error);
}

// Nothing is written until every rank is ready.
bool start_run(Trainer *t) {
    bool resumes = false;
    if (!check_options(t) || !take_folder(t, &resumes) || !open_data(t) || !suits_the_model(t)) return false;
    if (!(resumes ? resume(t) : start_afresh(t)) || !choose_base(t) || !find_last_step(t)) return false;
    choose_settings(t);
    return load_remaining_programs(t) && wait_for_all(t) &&
           all_ranks_succeed(ranks_of(t), open_log(t), t->error);
}
