// Runs the doctor's set-ups, and traces each gradient that is zero or not finite to its cause.
#include "diagnose/check.h"

#include <math.h>
#include <string.h>

#include "diagnose/random_batch.h"
#include "diagnose/reach.h"
#include "diagnose/trace.h"
#include "engine/feeder.h"

// One set-up's step.
typedef struct {
    const CheckOptions *options;
    CheckReport *report;
    Error *error;
    int setup;
    Pages *reference; // the f32 gradients, end to end
    Engine engine;
    Feeder feeder;
    Request request;
    Executable *executable;
    StepSettings settings;
} Trial;

static bool run_step(Trial *t) {
    Engine *engine = &t->engine;
    if (t->options->data) {
        if (!feeder_open(&t->feeder, engine, t->options->data, t->request, t->error)) return false;
        t->request = t->feeder.request;
        t->request.batch = t->feeder.data.batched ? t->feeder.batch : 0;
    }
    t->executable = engine_load(engine, &t->request, t->error);
    Sink warnings = t->setup == SETUP_F32 ? t->options->engine.warnings : (Sink){0};
    if (!t->executable ||
        !weights_load(&engine->resident->signature, &t->options->weights, engine->device, warnings, t->error))
        return false;
    if (!t->options->data) {
        fill_random_batch(t->executable);
        return engine_step(engine, t->executable, &t->settings, t->error);
    }
    for (int64_t i = 0; i < t->feeder.batch; i++) t->feeder.rows[i] = i;
    return feeder_run(&t->feeder, t->feeder.batch, &t->settings, t->error);
}

static bool list_params(Trial *t) {
    CheckReport *report = t->report;
    const Model *model = t->engine.resident;
    const char **reasons =
        explain_unreachable(model, model->builder.graph->roots.items[STEP_LOSS].value, &report->arena);
    int64_t total = 0;
    report->model_name = arena_string(&report->arena, model->signature.name);
    for (int i = 0; i < model->signature.params.count; i++) {
        const Variable *spec = &model->signature.params.items[i];
        if (!is_trained(spec)) continue;
        ParamReport param = {arena_string(&report->arena, spec->tensor.name), shape_size(spec->tensor.shape),
                             reasons[i]};
        if (param.unreachable) add_finding(report, FINDING_UNREACHABLE, param.unreachable, param.name, -1);
        VEC_PUSH(&report->arena, report->params, param);
        total += param.size;
    }
    return pages_reserve(t->reference, total * (int64_t)sizeof(float), "the f32 gradients", t->error);
}

// The gradients are the program's last results, in the order of the trainable parameters.
static const float *gradient_of(const Trial *t, int index) {
    return (const float *)
        t->executable->results[t->executable->program->results.count - t->report->params.count + index];
}

static bool measure(Trial *t) {
    CheckReport *report = t->report;
    const Program *program = t->executable->program;
    const Signature *signature = &t->engine.resident->signature;
    SetupReport *setup = &report->setups[t->setup];
    float *reference = (float *)t->reference->data;
    for (int i = 0; i < report->params.count; i++) {
        ParamReport *param = &report->params.items[i];
        if (t->setup == SETUP_F32) memcpy(reference, gradient_of(t, i), (size_t)param->size * sizeof(float));
        param->in[t->setup] =
            measure_gradient(gradient_of(t, i), t->setup == SETUP_F32 ? NULL : reference, param->size);
        setup->grad_norm = hypot(setup->grad_norm, param->in[t->setup].norm);
        reference += param->size;
    }
    for (int i = 0, index = 0; i < signature->params.count; i++) {
        const Variable *spec = &signature->params.items[i];
        if (is_trained(spec) && !report->params.items[index].unreachable) {
            const char *weights = device_read(t->engine.device, SPACE_WEIGHTS, spec->offset,
                                              tensor_bytes(&spec->tensor), t->error);
            if (!weights) return false;
            measure_update(&report->params.items[index].in[t->setup], spec, weights, gradient_of(t, index),
                           &signature->train, setup->grad_norm);
        }
        index += is_trained(spec);
    }
    setup->loss = executable_scalar(t->executable, STEP_LOSS);
    setup->loss_scale = program->scales_loss ? t->settings.loss_scale : 0;
    return true;
}

static bool is_broken(const ParamReport *param, int setup) {
    return !param->unreachable && (param->in[setup].non_finite || param->in[setup].zero_share == 1);
}

static void explain_zero(Trial *t, const Node *culprit, const char *param) {
    Arena *arena = &t->report->arena;
    FindingKind kind = FINDING_ZERO;
    const char *cause = "gives only zeros on this batch";
    if (culprit->dtype == F16 && culprit->count) {
        kind = FINDING_UNDERFLOW;
        cause = culprit->phase == PHASE_BACKWARD
                    ? "has a gradient that underflows f16, whose smallest value is 6e-8"
                    : "has values that underflow f16, whose smallest is 6e-8";
    } else if (culprit->op == &op_param && is_trained(variable_of(&t->engine.resident->signature, culprit))) {
        kind = FINDING_ZERO_AT_FIRST;
        cause = "is all zeros; gradients will flow through it once it has moved";
    } else if (!culprit->count) {
        cause = "is all zeros";
    } else if (culprit->phase == PHASE_BACKWARD) {
        cause = "passes no gradient back: it is dead or saturated for every element of this batch";
    }
    add_finding(t->report, kind, arena_format(arena, "%s %s", describe_origin(culprit, arena), cause), param,
                t->setup);
}

static void explain_non_finite(Trial *t, const Trace *trace, const Node *value, const char *param) {
    Arena *arena = &t->report->arena;
    const Node *culprit = trace_non_finite(trace, value);
    const char *cause = culprit ? describe_non_finite(trace, culprit, arena) : "a value overflows";
    add_finding(t->report, FINDING_NON_FINITE,
                t->options->data
                    ? cause
                    : arena_format(arena, "%s (on a random batch; --data tries a real one)", cause),
                param, t->setup);
}

// What is broken in f32 is not explained again in the other set-ups.
static bool explain_faults(Trial *t) {
    CheckReport *report = t->report;
    Strings broken = {0};
    bool first = t->setup == SETUP_F32, bad_loss = !isfinite(report->setups[t->setup].loss);
    if (!first && !isfinite(report->setups[SETUP_F32].loss)) return true;
    for (const ParamReport *param = report->params.items; param < END_OF(report->params); param++)
        if (is_broken(param, t->setup) && (first || !is_broken(param, SETUP_F32)))
            VEC_PUSH(&report->arena, broken, param->name);
    if (!broken.count && !bad_loss) return true;

    Trace trace;
    bool ok = trace_step(&t->engine, &t->request, t->executable, &t->settings, &trace, t->error);
    const Node *loss = ok ? trace_root(&trace, trace.model->loss) : NULL;
    if (ok && bad_loss) explain_non_finite(t, &trace, loss, NULL);
    for (int i = 0; ok && i < broken.count; i++) {
        const Node *gradient = trace_root(&trace, arena_format(&report->arena, "grad.%s", broken.items[i]));
        if (bad_loss || trace_non_finite(&trace, gradient))
            explain_non_finite(t, &trace, bad_loss ? loss : gradient, broken.items[i]);
        else
            explain_zero(t, trace_zero(&trace, gradient), broken.items[i]);
    }
    trace_free(&trace);
    return ok;
}

static bool try_setup(Trial *t) {
    CheckReport *report = t->report;
    bool narrow_params = t->setup == SETUP_BF16_PARAMS || t->setup == SETUP_BF16_PARAMS_AUTOCAST,
         autocast = t->setup >= SETUP_BF16_PARAMS_AUTOCAST;
    EngineOptions options = t->options->engine;
    options.how.autocast = autocast ? report->autocast : "none";
    options.alone = true;
    options.how.param_dtype = narrow_params ? "bf16" : "f32";
    // The findings say what the compiler's warnings would, and more.
    if (t->setup != SETUP_F32) options.warnings = (Sink){0};
    report->setups[t->setup].name =
        t->setup == SETUP_F32
            ? "f32"
            : arena_format(&report->arena, "%s params%s%s%s", options.how.param_dtype, autocast ? ", " : "",
                           autocast ? report->autocast : "", autocast ? " autocast" : "");
    report->setups[t->setup].flags = arena_format(&report->arena, "--param-dtype %s --autocast %s",
                                                  options.how.param_dtype, options.how.autocast);

    bool ok = engine_open(&t->engine, &options, t->error);
    t->engine.mutes_passes = true;
    ok = ok && run_step(t) && (t->setup != SETUP_F32 || list_params(t)) && measure(t) && explain_faults(t);
    feeder_close(&t->feeder);
    engine_close(&t->engine);
    return ok;
}

bool check_model(const CheckOptions *options, CheckReport *report, Error *error) {
    const char *autocast = options->engine.how.autocast;
    *report = (CheckReport){.autocast = autocast && strcmp(autocast, "none") != 0 ? autocast : "bf16"};
    Pages reference = {0};
    bool ok = true;
    for (int setup = 0; ok && setup < SETUP_COUNT; setup++)
        ok = try_setup(&(Trial){options, report, error, setup, &reference,
                                .request = {GOAL_GRADIENTS, .summary = true}});
    pages_free(&reference);
    if (ok) diagnose(report);
    return ok;
}
