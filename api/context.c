// Contexts and plans, and what surrounds every call.
#include <stdlib.h>
#include <string.h>

#include "api/library.h"
#include "engine/import.h"

const char *tpcc_version(void) { return TPCC_VERSION; }

tpcc_context *tpcc_create(void) {
    tpcc_context *context = calloc(1, sizeof *context);
    if (context && (context->plain_locale = newlocale(LC_ALL_MASK, "C", 0))) return context;
    free(context);
    return NULL;
}

static void close_plan(tpcc_plan *plan) {
    tally_free(&plan->evaluation);
    arena_free(&plan->scores);
    arena_free(&plan->kept.arena);
    engine_close(&plan->engine);
}

// After an abandoned call nothing can be trusted, so what the plans hold is left to the process.
void tpcc_destroy(tpcc_context *context) {
    if (!context) return;
    if (context->plans.count && !context->broken) {
        Engine *owner = &context->plans.items[0]->engine;
        if (context->error.status != STATUS_ENVIRONMENT) engine_leave_ranks(owner);
        for (int i = 0; i < context->plans.count; i++) close_plan(context->plans.items[i]);
    }
    if (!context->broken) {
        arena_free(&context->provenance.arena);
        arena_free(&context->arena);
    }
    freelocale(context->plain_locale);
    free(context);
}

const char *tpcc_message(const tpcc_context *context) {
    return context ? context->error.message : "the context is NULL";
}

void tpcc_on_warning(tpcc_context *context, void (*handler)(void *user, const char *text), void *user) {
    if (context) context->warnings = (Sink){handler, user};
}

void tpcc_on_poll(tpcc_context *context, int (*should_stop)(void *user), void *user) {
    if (context) context->poll = (Poll){should_stop, user};
}

static const char *input_name(const Signature *signature, tpcc_list list, int index) {
    for (const InputSpec *input = signature->inputs.items; input < END_OF(signature->inputs); input++) {
        bool is_optional = input->sets_dim;
        if (is_optional != (list == TPCC_OPTIONAL_INPUTS) || (list == TPCC_BATCHED_INPUTS && !input->batched))
            continue;
        if (index-- == 0) return input->tensor.name;
    }
    return NULL;
}

static const char *trainable_name(const Signature *signature, int index) {
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
        if (!is_trained(param)) continue;
        if (index-- == 0) return param->tensor.name;
    }
    return NULL;
}

static const char *name_at(const Strings *names, int index) {
    return index < names->count ? names->items[index] : NULL;
}

const char *tpcc_name(const tpcc_plan *plan, tpcc_list list, int index) {
    if (!plan || index < 0) return NULL;
    const Model *model = plan->engine.resident;
    switch (list) {
    case TPCC_INPUTS:
    case TPCC_BATCHED_INPUTS:
    case TPCC_OPTIONAL_INPUTS: return input_name(&model->signature, list, index);
    case TPCC_OUTPUTS: return name_at(&model->outputs, index);
    case TPCC_LOSS: return index == 0 ? model->loss : NULL;
    case TPCC_METRICS: return name_at(&model->metrics, index);
    case TPCC_TRAINABLE: return trainable_name(&model->signature, index);
    }
    return NULL;
}

tpcc_file tpcc_source(const tpcc_plan *plan, int index) {
    if (!plan || index < 0 || index >= plan->engine.sources.files.count) return (tpcc_file){0};
    const SourceFile *file = &plan->engine.sources.files.items[index];
    return (tpcc_file){file->name, file->text.data, file->text.length};
}

tpcc_setting tpcc_flag(const tpcc_plan *plan, int index) {
    if (!plan || index < 0 || index >= plan->engine.plan.flags.count) return (tpcc_setting){0};
    const PlanEntry *flag = &plan->engine.plan.flags.items[index];
    return (tpcc_setting){flag->name, flag->contents.data};
}

int tpcc_rank(const tpcc_context *context) {
    return context && context->plans.count ? context->plans.items[0]->engine.device->mesh.rank : 0;
}

static void abandon_call(void *abandoned, bool internal, const char *message) {
    tpcc_context *context = abandoned;
    context->broken = true;
    context->error.status = STATUS_OK;
    error_set(&context->error, STATUS_ENVIRONMENT, "%s; the context can only be destroyed", message);
    longjmp(context->call.escape, 1);
}

// Numbers in models and in generated code have a decimal point, whatever locale the caller has chosen.
bool enter_call(tpcc_context *context) {
    if (context->broken) return false;
    context->error = (Error){0};
    context->call.callers_handler = on_fatal((FatalHandler){abandon_call, context});
    context->call.callers_locale = uselocale(context->plain_locale);
    return true;
}

tpcc_status leave_call(tpcc_context *context, bool succeeded) {
    arena_free(&context->scratch);
    uselocale(context->call.callers_locale);
    on_fatal(context->call.callers_handler);
    return (tpcc_status)context->error.status;
}

void suspend_call(tpcc_context *context, OpenCall *suspended) {
    *suspended = context->call;
    leave_call(context, true);
}

// If a call in between was abandoned, so is this one.
void resume_call(tpcc_context *context, const OpenCall *suspended) {
    context->call = *suspended;
    if (!enter_call(context)) longjmp(context->call.escape, 1);
}

bool outside_training(tpcc_context *context, const char *function) {
    return !context->training || FAIL(&context->error, "%s cannot be called during tpcc_train", function);
}

bool given(tpcc_context *context, const void *pointer, const char *what) {
    return pointer || FAIL(&context->error, "%s is NULL", what);
}

bool read_flags(tpcc_context *context, CommandId id, const char *function, const char *const *flags,
                Arguments *arguments) {
    bool ok = parse_arguments(id, function, flags ? flags : (const char *const[]){NULL}, arguments,
                              &context->error);
    return ok &&
           ((!arguments->path && !arguments->help) || FAIL(&context->error, "%s has no flag %s", function,
                                                           arguments->path ? arguments->path : "--help"));
}

static void pass_warning(void *context, const char *text) {
    sink_printf(((tpcc_context *)context)->warnings, "%s", text);
}

static bool spares_import(tpcc_context *context, const char *source, const char *output) {
    FileUses uses = {0};
    will_read_weights(&uses, source, "the source");
    if (!strcmp(path_name(source), "config.json"))
        will_read_weights(&uses, path_folder(&uses.arena, source), "the source");
    will_write(&uses, output, "the model's path");
    return check_file_uses(&uses, &context->error) && spares_inputs(context, output);
}

static bool import(tpcc_context *context, const char *folder, const char *const *flags,
                   const char *model_path) {
    Arguments arguments;
    bool ok = read_flags(context, IMPORT, "tpcc_import", flags, &arguments) &&
              given(context, folder, "the folder") && given(context, model_path, "the model's path") &&
              spares_import(context, folder, model_path) &&
              import_model(folder, (ImportOptions){(ImportedLoss)arguments.loss, arguments.family},
                           model_path, context->warnings, &context->error);
    arena_free(&arguments.arena);
    return ok;
}

tpcc_status tpcc_import(tpcc_context *context, const char *folder, const char *const *flags,
                        const char *model_path) {
    RETURN_STATUS(context, import(context, folder, flags, model_path));
}

static bool open_plan(tpcc_plan *plan, const char *path, Arguments *arguments) {
    tpcc_context *context = plan->context;
    Error *error = &context->error;
    EngineOptions options;
    if (!engine_options(arguments, &options, error)) return false;
    options.path = path;
    options.will_run = options.embedded = true;
    options.warnings = (Sink){pass_warning, context};
    options.owner = context->plans.count ? &context->plans.items[0]->engine : NULL;
    bool ok = engine_open(&plan->engine, &options, error) &&
              (!engine_needs_ranks(&plan->engine) ||
               FAIL(error, "the mesh has %d ranks, so start this program through mpirun or srun",
                    mesh_size(plan->engine.device->mesh))) &&
              engine_settle(&plan->engine, error);
    plan->engine.weights = (Strings){0}; // they may never be loaded
    plan->has_length = arguments->train.steps >= 0;
    plan->has_seed = arguments->train.seed >= 0;
    if (ok)
        plan->settings = (StepSettings){
            .total_steps = arguments->train.steps,
            .seed = (uint64_t)max64(arguments->train.seed, 0),
            .rates = chosen_rates(&arguments->train, plan->engine.resident->signature.train.rates)};
    else
        engine_close(&plan->engine);
    return ok;
}

// A plan file is not among them: it holds its sources, so saving it again loses nothing.
static void remember_model_files(tpcc_context *context, const Engine *engine) {
    for (int i = 0; !engine->plan.files.count && i < engine->sources.files.count; i++)
        remember_file(&context->arena, &context->model_files, engine->sources.files.items[i].name);
}

static bool compile(tpcc_context *context, const char *path, const char *const *flags, tpcc_plan **result) {
    tpcc_plan *plan = NEW(&context->arena, tpcc_plan);
    plan->context = context;
    Arguments arguments;
    bool ok = read_flags(context, LIBRARY_COMPILE, "tpcc_compile", flags, &arguments) &&
              given(context, path, "the path") && given(context, result, "the place for the plan") &&
              open_plan(plan, path, &arguments);
    arena_free(&arguments.arena);
    if (ok) VEC_PUSH(&context->arena, context->plans, plan);
    if (ok) remember_model_files(context, &plan->engine);
    if (result) *result = ok ? plan : NULL;
    return ok;
}

tpcc_status tpcc_compile(tpcc_context *context, const char *path, const char *const *flags,
                         tpcc_plan **plan) {
    RETURN_STATUS(context, compile(context, path, flags, plan));
}

static bool save_plan(tpcc_plan *plan, const char *path) {
    Error *error = &plan->context->error;
    return given(plan->context, path, "the path") && spares_inputs(plan->context, path) &&
           (!engine_leads(&plan->engine) || engine_write_plan(&plan->engine, &(Counts){0}, path, error)) &&
           ranks_largest(plan->engine.device->ranks, &(int64_t){0}, error);
}

tpcc_status tpcc_save_plan(tpcc_plan *plan, const char *path) {
    RETURN_STATUS(context_of(plan), save_plan(plan, path));
}
