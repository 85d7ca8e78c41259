// Contexts and plans, and what surrounds every call.
#include <stdlib.h>

#include "engine/import.h"
#include "api/library.h"

const char *tpcc_version(void) { return TPCC_VERSION; }

tpcc_context *tpcc_create(void) {
    tpcc_context *context = calloc(1, sizeof *context);
    if (context && (context->plain_locale = newlocale(LC_ALL_MASK, "C", 0))) return context;
    free(context);
    return NULL;
}

// After an abandoned call nothing can be trusted, so what the plans hold is left to the process.
void tpcc_destroy(tpcc_context *context) {
    if (!context) return;
    if (context->plans.count && !context->broken) {
        Engine *owner = &context->plans.items[0]->engine;
        if (context->error.status != STATUS_ENVIRONMENT) engine_leave_ranks(owner);
        for (int i = 0; i < context->plans.count; i++) engine_close(&context->plans.items[i]->engine);
    }
    if (!context->broken) arena_free(&context->arena);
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

const char *tpcc_name(const tpcc_plan *plan, tpcc_list list, int index) {
    if (!plan || index < 0) return NULL;
    const Model *model = plan->engine.resident;
    const Signature *s = &model->signature;
    for (int i = 0; (list == TPCC_INPUTS || list == TPCC_BATCHED_INPUTS) && i < s->inputs.count; i++)
        if ((list == TPCC_INPUTS || s->inputs.items[i].batched) && !index--)
            return s->inputs.items[i].tensor.name;
    for (int i = 0; list == TPCC_TRAINABLE && i < s->params.count; i++)
        if (s->params.items[i].trainable && !index--) return s->params.items[i].tensor.name;
    const Strings *names = list == TPCC_OUTPUTS   ? &model->outputs
                           : list == TPCC_METRICS ? &model->metrics
                                                  : NULL;
    return names && index < names->count ? names->items[index]
           : list == TPCC_LOSS && !index ? model->loss
                                         : NULL;
}

int tpcc_rank(const tpcc_context *context) {
    return context && context->plans.count ? context->plans.items[0]->engine.device->mesh.rank : 0;
}

static void abandon_call(void *abandoned, bool internal, const char *message) {
    tpcc_context *context = abandoned;
    context->broken = true;
    context->error.status = STATUS_OK;
    error_set(&context->error, STATUS_ENVIRONMENT, "%s; the context can only be destroyed", message);
    longjmp(context->escape, 1);
}

// Numbers in models and in generated code have a decimal point, whatever locale the caller has chosen.
bool enter_call(tpcc_context *context) {
    if (context->broken) return false;
    context->error = (Error){0};
    context->callers_handler = on_fatal((FatalHandler){abandon_call, context});
    context->callers_locale = uselocale(context->plain_locale);
    return true;
}

tpcc_status leave_call(tpcc_context *context, bool succeeded) {
    arena_free(&context->scratch);
    uselocale(context->callers_locale);
    on_fatal(context->callers_handler);
    return (tpcc_status)context->error.status;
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

static bool import(tpcc_context *context, const char *folder, const char *const *flags,
                   const char *model_path) {
    Arguments arguments;
    bool ok =
        read_flags(context, IMPORT, "tpcc_import", flags, &arguments) &&
        given(context, folder, "the folder") && given(context, model_path, "the model's path") &&
        import_model(folder, (ImportedLoss)arguments.loss, model_path, context->warnings, &context->error);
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
    if (ok)
        plan->settings =
            (StepSettings){.total_steps = arguments->train.steps,
                           .seed = (uint64_t)max64(arguments->train.seed, 0),
                           .rates = chosen_rates(&arguments->train, &plan->engine.resident->signature)};
    else
        engine_close(&plan->engine);
    return ok;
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
    if (result) *result = ok ? plan : NULL;
    return ok;
}

tpcc_status tpcc_compile(tpcc_context *context, const char *path, const char *const *flags,
                         tpcc_plan **plan) {
    RETURN_STATUS(context, compile(context, path, flags, plan));
}

static bool save_plan(tpcc_plan *plan, const char *path) {
    Error *error = &plan->context->error;
    return given(plan->context, path, "the path") &&
           (!engine_leads(&plan->engine) || engine_write_plan(&plan->engine, &(Counts){0}, path, error)) &&
           ranks_largest(plan->engine.device->ranks, &(int64_t){0}, error);
}

tpcc_status tpcc_save_plan(tpcc_plan *plan, const char *path) {
    RETURN_STATUS(context_of(plan), save_plan(plan, path));
}
