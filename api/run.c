// Running and training on the caller's buffers.
#include <string.h>

#include "api/library.h"
#include "base/hash.h"
#include "base/json_writer.h"
#include "runtime/schedule.h"

#define GRADIENT_PREFIX "grad."

static const Signature *signature_of(const tpcc_plan *plan) { return &plan->engine.resident->signature; }

static const tpcc_tensor *find_binding(const tpcc_plan *plan, const char *name) {
    for (int i = 0; i < plan->inputs.count; i++)
        if (!strcmp(plan->inputs.items[i].name, name)) return &plan->inputs.items[i];
    return NULL;
}

int find_input(tpcc_plan *plan, const char *name) {
    const Signature *signature = signature_of(plan);
    int index = signature_find_input(signature, name);
    if (index >= 0) return index;
    Suggestion near = {.wanted = name};
    for (int i = 0; i < signature->inputs.count; i++) suggest(&near, signature->inputs.items[i].tensor.name);
    error_set(&plan->context->error, STATUS_BAD_INPUT, "the model has no input '%s'%s", name,
              did_you_mean(&near).text);
    return -1;
}

static bool bind(tpcc_plan *plan, const tpcc_tensor *tensor) {
    tpcc_context *context = plan->context;
    const Signature *signature = signature_of(plan);
    TensorSpec spec;
    if (!read_spec(context, tensor, &spec)) return false;
    int index = find_input(plan, spec.name), kept = 0;
    if (index < 0) return false;
    const TensorSpec *input = &signature->inputs.items[index].tensor;
    if (tensor->data && spec.shape.rank != input->shape.rank)
        return FAIL(&context->error, "the input '%s' has %d axes, not %d", spec.name, input->shape.rank,
                    spec.shape.rank);
    for (int i = 0; i < plan->inputs.count; i++)
        if (strcmp(plan->inputs.items[i].name, spec.name) != 0)
            plan->inputs.items[kept++] = plan->inputs.items[i];
    plan->inputs.count = kept;
    if (!tensor->data) return true;
    VEC_PUSH(&context->arena, plan->inputs, *tensor);
    plan->inputs.items[kept].name = input->name;
    return true;
}

tpcc_status tpcc_bind(tpcc_plan *plan, const tpcc_tensor *input) {
    RETURN_STATUS(context_of(plan), bind(plan, input));
}

// The latest binding has the last word on a dim. An input that is needed and disagrees is caught when it is
// read.
Request request_for(const tpcc_plan *plan, Goal goal) {
    Arena *arena = &plan->context->scratch;
    const Signature *signature = signature_of(plan);
    Request request = {goal};
    for (const tpcc_tensor *tensor = plan->inputs.items; tensor < END_OF(plan->inputs); tensor++) {
        const InputSpec *input = &signature->inputs.items[signature_find_input(signature, tensor->name)];
        if (input->sets_dim) VEC_PUSH(arena, request.bound, (DimSetting){input->sets_dim, "1"});
        for (int axis = 0; axis < tensor->rank; axis++)
            if (input->axis_dims[axis])
                VEC_PUSH(arena, request.bound,
                         (DimSetting){input->axis_dims[axis],
                                      arena_format(arena, "%" PRId64, tensor->shape[axis])});
    }
    return request;
}

// The parameter whose gradient has that name, or -1.
static int differentiated(const tpcc_plan *plan, const char *name) {
    return starts_with(name, GRADIENT_PREFIX)
               ? signature_find_param(signature_of(plan), name + strlen(GRADIENT_PREFIX))
               : -1;
}

static bool describe(tpcc_plan *plan, tpcc_tensor *tensor) {
    tpcc_context *context = plan->context;
    if (!given(context, tensor, "the tensor") || !given(context, tensor->name, "a tensor's name"))
        return false;
    int param = differentiated(plan, tensor->name);
    if (param >= 0) {
        write_spec((TensorSpec){NULL, F32, signature_of(plan)->params.items[param].tensor.shape}, tensor);
        return true;
    }
    Request request = request_for(plan, GOAL_FORWARD);
    VEC_PUSH(&context->scratch, request.outputs, tensor->name);
    Model *model = engine_lower(&plan->engine, &request, &context->error);
    if (!model) return false;
    int input = signature_find_input(&model->signature, tensor->name);
    const Node *value = model->builder.graph->roots.items[0].value;
    write_spec(input >= 0 ? model->signature.inputs.items[input].tensor
                          : (TensorSpec){NULL, value->dtype, value->shape},
               tensor);
    model_free(model);
    return true;
}

tpcc_status tpcc_describe(tpcc_plan *plan, tpcc_tensor *tensor) {
    RETURN_STATUS(context_of(plan), describe(plan, tensor));
}

// The engine would find it too, but only after lowering the model again.
static Executable *executable_for(tpcc_plan *plan, const Request *request) {
    tpcc_context *context = plan->context;
    Text text = {0};
    text_printf(&text, "%d %d %d", request->goal, request->pooled, request->averaged);
    for (int i = 0; i < request->bound.count; i++)
        text_printf(&text, " %s=%s", request->bound.items[i].name, request->bound.items[i].value);
    for (int i = 0; i < request->outputs.count; i++) json_print_string(&text, request->outputs.items[i]);
    const char *key = text_finish(&text, &context->scratch).data;
    Executable *executable = map_get(&plan->executables, key);
    if (!executable && (executable = engine_load(&plan->engine, request, &context->error)))
        map_put(&context->arena, &plan->executables, arena_string(&context->arena, key), executable);
    return executable;
}

static bool copy_inputs(tpcc_plan *plan, Executable *executable) {
    tpcc_context *context = plan->context;
    for (int i = 0; i < executable->program->inputs.count; i++) {
        const Port *port = &executable->program->inputs.items[i];
        const TensorSpec *own = &port->tensor;
        const tpcc_tensor *tensor = find_binding(plan, own->name);
        TensorSpec spec;
        if (!tensor) return FAIL(&context->error, "the input '%s' is needed, but not bound", own->name);
        if (!fit_tensor(context, tensor, whole_shape(port), &spec)) return false;
        StoredTensor from = as_stored(spec, tensor->data);
        char *to = executable_input(executable, i);
        for (int64_t at = 0; at < shape_size(own->shape); at += port_run(port))
            if (!tensor_read(&from, port_place(port, at), port_run(port), own->dtype,
                             to + dtype_size(own->dtype, at), &context->error))
                return false;
    }
    return true;
}

Executable *load_bound_batch(tpcc_plan *plan, Request *request) {
    request->bound = request_for(plan, request->goal).bound;
    Executable *executable = executable_for(plan, request);
    return executable && copy_inputs(plan, executable) ? executable : NULL;
}

// Without `copying` it only checks them, so that a step is never taken and then refused.
static bool visit_results(tpcc_context *context, const Executable *executable, const tpcc_tensor *results,
                          size_t count, bool copying) {
    const Program *program = executable->program;
    for (size_t i = 0; i < count; i++) {
        TensorSpec spec;
        int port = 0;
        if (!read_spec(context, &results[i], &spec)) return false;
        while (port < program->results.count &&
               strcmp(program->results.items[port].tensor.name, spec.name) != 0)
            port++;
        if (port == program->results.count)
            return FAIL(
                &context->error,
                "'%s' is not among the results: a step gives the loss, the metrics, grad_norm and lr, "
                "and a frozen parameter has no gradient",
                spec.name);
        StoredTensor from = as_stored(program->results.items[port].tensor, executable->results[port]);
        if (!fit_tensor(context, &results[i], from.shape, &spec) ||
            (copying &&
             !tensor_read(&from, 0, shape_size(from.shape), spec.dtype, results[i].data, &context->error)))
            return false;
    }
    return true;
}

static const Executable *execute(tpcc_plan *plan, const Request *request, StepSettings *settings,
                                 const tpcc_tensor *results, size_t count) {
    tpcc_context *context = plan->context;
    Executable *executable = executable_for(plan, request);
    return executable && visit_results(context, executable, results, count, false) &&
                   copy_inputs(plan, executable) &&
                   engine_step(&plan->engine, executable, settings, &context->error) &&
                   visit_results(context, executable, results, count, true)
               ? executable
               : NULL;
}

static StepSettings next_draws(tpcc_plan *plan) {
    return (StepSettings){.seed = hash_combine(plan->settings.seed, plan->runs++)};
}

static bool run(tpcc_plan *plan, const tpcc_tensor *results, size_t count) {
    tpcc_context *context = plan->context;
    if (!owner_of(context, true) || !given(context, results, "the list of results")) return false;
    Request request = request_for(plan, GOAL_FORWARD);
    for (size_t i = 0; i < count; i++) {
        if (!given(context, results[i].name, "a tensor's name")) return false;
        bool gradient = differentiated(plan, results[i].name) >= 0;
        const char *name = gradient ? plan->engine.resident->loss : results[i].name;
        if (gradient) request.goal = GOAL_GRADIENTS;
        if (name && strings_find(&request.outputs, name) < 0)
            VEC_PUSH(&context->scratch, request.outputs, name);
    }
    StepSettings settings = next_draws(plan);
    return execute(plan, &request, &settings, results, count);
}

tpcc_status tpcc_run(tpcc_plan *plan, const tpcc_tensor *results, size_t count) {
    RETURN_STATUS(context_of(plan), run(plan, results, count));
}

static bool step(tpcc_plan *plan, const tpcc_tensor *results, size_t count) {
    tpcc_context *context = plan->context;
    if (!owner_of(context, true) || !outside_training(context, "tpcc_step") || !allocate_state(context))
        return false;
    if (needs_run_length(plan->settings.rates) && plan->settings.total_steps < 0)
        return FAIL(
            &context->error,
            "a decaying schedule needs the run's length, as --warmup-share does; compile with --steps");
    Request request = request_for(plan, GOAL_TRAIN);
    plan->settings.step = context->standing.steps + 1;
    plan->engine.scaler = context->standing.scaler;
    const Executable *ran = execute(plan, &request, &plan->settings, results, count);
    if (!ran) return false;
    double loss = executable_scalar(ran, STEP_LOSS), norm = executable_scalar(ran, STEP_GRAD_NORM);
    if (!isfinite(loss) || !isfinite(norm)) {
        error_set(&context->error, STATUS_FAILED,
                  "the loss is %g and the gradient norm %g, so the step changed nothing", loss, norm);
        return false;
    }
    context->standing.scaler = plan->engine.scaler;
    context->standing.steps++;
    return true;
}

tpcc_status tpcc_step(tpcc_plan *plan, const tpcc_tensor *results, size_t count) {
    RETURN_STATUS(context_of(plan), step(plan, results, count));
}

static int64_t bound_rows(const tpcc_plan *plan) {
    const Signature *signature = signature_of(plan);
    for (int i = plan->inputs.count - 1; i >= 0; i--) {
        const tpcc_tensor *tensor = &plan->inputs.items[i];
        if (signature->inputs.items[signature_find_input(signature, tensor->name)].batched)
            return tensor->shape[0];
    }
    return 1;
}

static bool evaluate(tpcc_plan *plan) {
    if (!owner_of(plan->context, true)) return false;
    Request request = evaluation_request(true);
    request.bound = request_for(plan, request.goal).bound;
    StepSettings settings = next_draws(plan);
    const Executable *ran = execute(plan, &request, &settings, NULL, 0);
    if (ran) tally_add(&plan->evaluation, ran, bound_rows(plan));
    return ran;
}

tpcc_status tpcc_evaluate(tpcc_plan *plan) { RETURN_STATUS(context_of(plan), evaluate(plan)); }

static bool prepare(tpcc_plan *plan, Request request) {
    request.bound = request_for(plan, request.goal).bound;
    return executable_for(plan, &request);
}

tpcc_status tpcc_prepare_step(tpcc_plan *plan) {
    RETURN_STATUS(context_of(plan), prepare(plan, (Request){GOAL_TRAIN}));
}

tpcc_status tpcc_prepare_evaluation(tpcc_plan *plan) {
    RETURN_STATUS(context_of(plan), prepare(plan, evaluation_request(true)));
}

ScoreList list_scores(const Scores *scores, Arena *arena) {
    ScoreList list = {0};
    for (int i = 0; i < scores->names.count; i++)
        VEC_PUSH(arena, list, (tpcc_score){scores->names.items[i], scores->values[i]});
    const tpcc_score of_tokens[] = {{"perplexity", scores->perplexity},
                                    {"token_accuracy", scores->token_accuracy}};
    for (int i = 0; scores->has_tokens && i < COUNT_OF(of_tokens); i++)
        if (strings_find(&scores->names, of_tokens[i].name) < 0) VEC_PUSH(arena, list, of_tokens[i]);
    return list;
}

static bool take_scores(tpcc_plan *plan, const tpcc_score **scores, size_t *count) {
    if (!given(plan->context, scores, "the place for scores") || !given(plan->context, count, "their count"))
        return false;
    Arena *arena = &plan->scores;
    arena_free(arena);
    Scores found = plan->evaluation.batches ? tally_scores(&plan->evaluation, arena) : (Scores){0};
    tally_free(&plan->evaluation);
    ScoreList list = list_scores(&found, arena);
    *scores = list.items;
    *count = (size_t)list.count;
    return true;
}

tpcc_status tpcc_take_scores(tpcc_plan *plan, const tpcc_score **scores, size_t *count) {
    RETURN_STATUS(context_of(plan), take_scores(plan, scores, count));
}

static bool set_lr(tpcc_plan *plan, double lr) {
    if (!isfinite(lr) || lr < 0)
        return FAIL(&plan->context->error, "the learning rate must be a number from 0 up, not %g", lr);
    plan->settings.rates.lr = lr;
    return true;
}

tpcc_status tpcc_set_lr(tpcc_plan *plan, double lr) { RETURN_STATUS(context_of(plan), set_lr(plan, lr)); }

static bool set_steps_left(tpcc_plan *plan, int64_t steps) {
    int64_t done = plan->context->has_state ? plan->context->standing.steps : 0;
    if (steps < 0 || steps > INT32_MAX - done)
        return FAIL(&plan->context->error, "a run has from 0 to 2^31 steps");
    plan->settings.total_steps = done + steps;
    plan->has_length = true;
    return true;
}

tpcc_status tpcc_set_steps_left(tpcc_plan *plan, int64_t steps) {
    RETURN_STATUS(context_of(plan), set_steps_left(plan, steps));
}
