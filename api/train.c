// tpcc_train: the training loop, on the caller's data and with its callbacks.
#include <string.h>

#include "api/library.h"
#include "diagnose/divergence.h"
#include "train/run_folder.h"

// The context of the loop's hooks.
typedef struct {
    tpcc_plan *plan;
    const tpcc_training *training;
} Caller;

// That of a BatchMaker.
typedef struct {
    const Caller *caller;
    const tpcc_data *data;
} Binder;

// A callback that asked for gradients may have moved the plan's loss scale.
static void resume_run(const Caller *caller, const OpenCall *suspended) {
    resume_call(caller->plan->context, suspended);
    caller->plan->engine.scaler = caller->plan->context->standing.scaler;
}

static Executable *make_batch(void *binder_of_rows, const int64_t *rows, int64_t count, int64_t epoch,
                              Request *request) {
    const Binder *binder = binder_of_rows;
    const Caller *caller = binder->caller;
    tpcc_context *context = caller->plan->context;
    OpenCall suspended;
    suspend_call(context, &suspended);
    int failure = binder->data->bind_rows(caller->training->user, rows, (size_t)count, epoch);
    resume_run(caller, &suspended);
    if (!failure) return load_bound_batch(caller->plan, request);
    error_set(&context->error, STATUS_BAD_INPUT, "bind_rows failed, and returned %d", failure);
    return NULL;
}

// Returns whether the caller asks for a stop.
static bool tell(const Caller *caller, tpcc_moment moment, const StepReport *report, const Scores *scores) {
    if (!caller->training->on_event) return false;
    Arena arena = {0};
    ScoreList list = list_scores(scores, &arena);
    tpcc_event event = {.moment = moment,
                        .step = report->step,
                        .total_steps = report->total_steps,
                        .epoch = report->epoch,
                        .examples = report->examples,
                        .tokens = report->tokens,
                        .grad_norm = report->grad_norm,
                        .lr = report->lr,
                        .seconds = report->seconds,
                        .scores = list.items,
                        .count = (size_t)list.count};
    OpenCall suspended;
    suspend_call(caller->plan->context, &suspended);
    bool stops = caller->training->on_event(caller->training->user, &event);
    arena_free(&arena);
    resume_run(caller, &suspended);
    return stops;
}

static bool tell_of_baseline(void *caller, const StepReport *report) {
    return tell(caller, TPCC_AFTER_EVALUATION, report, report->baseline);
}

static bool tell_of_step(void *caller, const StepReport *report) {
    Scores of_step = {report->names, report->values}, of_epoch = {report->names, report->epoch_means};
    bool stops = tell(caller, TPCC_AFTER_STEP, report, &of_step);
    if (report->evaluation) stops |= tell(caller, TPCC_AFTER_EVALUATION, report, report->evaluation);
    if (report->ends_epoch || report->step == report->total_steps)
        stops |= tell(caller, TPCC_AFTER_EPOCH, report, &of_epoch);
    return stops;
}

static bool tell_of_save(void *caller, const StepReport *latest) {
    return tell(caller, TPCC_AFTER_SAVE, latest, &(Scores){0});
}

static bool ask_poll(void *context) {
    const Caller *caller = context;
    Poll poll = caller->plan->context->poll;
    return poll.should_stop && poll.should_stop(poll.context);
}

static bool save_weights(void *context, const Signature *weights, const char *folder, const Base *left_out) {
    const Caller *caller = context;
    const tpcc_training *training = caller->training;
    return save_folder(caller->plan->context, folder,
                       (Saving){training->note, training->files, training->file_count, left_out, weights});
}

static bool read_tensors(tpcc_plan *plan, const tpcc_data *data, Arena *arena, StoredTensors *tensors) {
    tpcc_context *context = plan->context;
    if (data->count && !given(context, data->tensors, "the list of tensors")) return false;
    for (size_t i = 0; i < data->count; i++) {
        const tpcc_tensor *tensor = &data->tensors[i];
        TensorSpec spec;
        if (!read_spec(context, tensor, &spec) || !given(context, tensor->data, "a tensor's data"))
            return false;
        if (strcmp(spec.name, LENGTHS_TENSOR) != 0 && find_input(plan, spec.name) < 0) return false;
        VEC_PUSH(arena, *tensors, as_stored(spec, tensor->data));
    }
    return true;
}

// The source has its name already, and its path if a flag gave one.
static bool read_source(Binder *binder, Arena *arena, DataSource *source) {
    const tpcc_data *data = binder->data;
    tpcc_plan *plan = binder->caller->plan;
    Error *error = &plan->context->error;
    int ways = (source->path != NULL) + (data->count > 0) + (data->bind_rows != NULL);
    if (ways > 1) return FAIL(error, "%s must be just one of a file, tensors and bind_rows", source->name);
    if (data->batch_size < 0) return FAIL(error, "%s has a negative batch size", source->name);
    if (data->bind_rows && data->rows < 1) return FAIL(error, "%s has no rows", source->name);
    source->batch = data->batch_size;
    if (data->bind_rows) source->maker = (BatchMaker){make_batch, binder, data->rows};
    return read_tensors(plan, data, arena, &source->tensors);
}

static bool is_complete(const TrainJob *job, Error *error) {
    if (!has_data(&job->data)) return FAIL(error, "tpcc_train needs --data, tensors or bind_rows");
    return (job->options.steps >= 0) != (job->options.epochs >= 0) ||
           FAIL(error, "tpcc_train needs either --steps or --epochs");
}

static void will_read_all(FileUses *uses, const Strings *paths, const char *role) {
    for (int i = 0; i < paths->count; i++) will_read(uses, paths->items[i], role);
}

// A run that resumes replaces the weights that were loaded, which may then have come from its own folder.
static bool spares_what_was_read(tpcc_context *context, const TrainOptions *options) {
    const Provenance *provenance = &context->provenance;
    FileUses uses = {0};
    bool resumes = options->resume && options->folder &&
                   path_exists(path_join(&uses.arena, options->folder, CHECKPOINT_NAME));
    will_read_all(&uses, &context->model_files, "the model");
    if (!resumes) will_read_all(&uses, &provenance->files, "part of --weights");
    will_read_data(&uses, options->data, "part of --data");
    will_read_data(&uses, options->eval_data, "part of --eval-data");
    if (options->folder) will_write_run(&uses, options->folder, provenance->companions.count);
    will_write(&uses, options->log, "--log");
    return check_file_uses(&uses, &context->error) && (!options->log || spares_inputs(context, options->log));
}

static TrainJob job_for(Caller *caller, const Arguments *arguments) {
    tpcc_plan *plan = caller->plan;
    TrainOptions options = arguments->train;
    options.folder = arguments->output;
    if (options.seed < 0 && plan->has_seed) options.seed = (int64_t)plan->settings.seed;
    return (TrainJob){.options = options,
                      .data = {.path = options.data, .name = "the data"},
                      .eval_data = {.path = options.eval_data, .name = "the evaluation data"},
                      .counts_tokens = true,
                      .hooks = {.on_baseline = tell_of_baseline,
                                .on_step = tell_of_step,
                                .on_save = tell_of_save,
                                .was_signalled = ask_poll,
                                .save_weights = save_weights,
                                .context = caller,
                                .explain_divergence = explain_divergence},
                      .standing = &plan->context->standing,
                      .settings = &plan->settings,
                      .keeps_schedule = plan->has_length};
}

static bool run_job(tpcc_plan *plan, const TrainJob *job) {
    tpcc_context *context = plan->context;
    plan->engine.weights = context->provenance.sources;
    plan->engine.scaler = context->standing.scaler;
    context->training = true;
    context->keeps_base = job->options.adapters_only;
    bool ok = train(&plan->engine, job, &context->error);
    context->training = context->keeps_base = false;
    plan->engine.weights = (Strings){0};
    return ok;
}

static bool train_with(Caller *caller, Arguments *arguments) {
    tpcc_context *context = caller->plan->context;
    const tpcc_training *training = caller->training;
    TrainJob job = job_for(caller, arguments);
    Binder of_data = {caller, &training->data}, of_eval_data = {caller, &training->eval_data};
    return read_source(&of_data, &arguments->arena, &job.data) &&
           read_source(&of_eval_data, &arguments->arena, &job.eval_data) &&
           is_complete(&job, &context->error) &&
           check_files(context, training->files, training->file_count) &&
           spares_what_was_read(context, &job.options) && allocate_state(context) &&
           run_job(caller->plan, &job);
}

static bool train_plan(tpcc_plan *plan, const char *const *flags, const tpcc_training *training) {
    tpcc_context *context = plan->context;
    const tpcc_training by_flags_alone = {0};
    Caller caller = {plan, training ? training : &by_flags_alone};
    Arguments arguments;
    bool ok = read_flags(context, LIBRARY_TRAIN, "tpcc_train", flags, &arguments) &&
              outside_training(context, "tpcc_train") && owner_of(context, true) &&
              train_with(&caller, &arguments);
    arena_free(&arguments.arena);
    return ok;
}

tpcc_status tpcc_train(tpcc_plan *plan, const char *const *flags, const tpcc_training *training) {
    RETURN_STATUS(context_of(plan), train_plan(plan, flags, training));
}
