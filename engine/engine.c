#include "engine/engine.h"

#include <string.h>

#include "engine/choose_target.h"
#include "engine/fit_memory.h"
#include "base/hash.h"
#include "codegen/emit.h"

static bool is_summary(const Request *request) { return request->summary || request->goal == GOAL_TRAIN; }

// The place of the loss among the roots, or -1.
static int loss_root(const Model *model) {
    const Graph *graph = model->builder.graph;
    for (int i = 0; model->loss && i < graph->roots.count; i++)
        if (!strcmp(graph->roots.items[i].name, model->loss)) return i;
    return -1;
}

// Every rank takes all the examples, because each keeps the whole cache.
void add_positions_input(Signature *signature, int64_t window, Arena *arena) {
    int64_t batch =
        signature->inputs.items[signature_find_input(signature, TOKENS_INPUT)].tensor.shape.dims[0];
    for (int i = 0; i < signature->inputs.count; i++) signature->inputs.items[i].batched = false;
    VEC_PUSH(arena, signature->inputs, (InputSpec){{"tpcc.positions", I32, SHAPE(batch, window)}});
}

static bool add_results(Model *model, const Request *request, Error *error) {
    if (request->window) {
        add_positions_input(&model->signature, request->window, &model->arena);
        return model_add_result(model, "logits", true);
    }
    bool summary = is_summary(request), needs_loss = summary || request->goal != GOAL_FORWARD;
    if (needs_loss && !model->loss)
        return FAIL(error, "the model has no \"loss\", so there is nothing to differentiate or train");
    const Strings *names = summary                  ? &model->metrics
                           : request->outputs.count ? &request->outputs
                                                    : &model->outputs;
    if (summary && !model_add_result(model, model->loss, true)) return false;
    for (int i = 0; i < names->count; i++)
        if (!(summary && !strcmp(names->items[i], model->loss)) &&
            !model_add_result(model, names->items[i], summary))
            return false;
    return !model->loss || loss_root(model) >= 0 || (request->outputs.count && !needs_loss) ||
           model_add_result(model, model->loss, false);
}

static Model *lower(Engine *engine, const Request *request, Error *error) {
    Arena scratch = {0};
    DimSettings dims = {0};
    for (int i = 0; i < engine->plan.flags.count; i++)
        if (!starts_with(engine->plan.flags.items[i].name, "--"))
            VEC_PUSH(
                &scratch, dims,
                (DimSetting){engine->plan.flags.items[i].name, engine->plan.flags.items[i].contents.data});
    for (int i = 0; i < request->bound.count; i++) VEC_PUSH(&scratch, dims, request->bound.items[i]);
    const char *batch_dim =
        request->batch ? json_get_string(sources_main(&engine->sources, error), "batch") : NULL;
    if (batch_dim)
        VEC_PUSH(&scratch, dims, (DimSetting){batch_dim, arena_format(&scratch, "%" PRId64, request->batch)});
    LowerOptions options = {dims, engine->precision, engine->adaptation, request->goal == GOAL_TRAIN,
                            request->window};
    Model *model = model_lower(&engine->sources, &options, error);
    arena_free(&scratch);
    if (model && add_results(model, request, error)) return model;
    model_free(model);
    return NULL;
}

bool has_same_params(const Signature *a, const Signature *b) {
    bool same = a->params.count == b->params.count;
    for (int i = 0; same && i < a->params.count; i++)
        same = shape_equal(a->params.items[i].tensor.shape, b->params.items[i].tensor.shape);
    return same;
}

// The splits come from the model's own forward pass, whatever is asked for, so that all its programs agree.
static bool split_params(Engine *engine, Model *model, const Request *request, Error *error) {
    Signature *signature = &model->signature;
    if (mesh_size(signature->mesh) == 1) return true;
    const Model *settled = engine->resident && has_same_params(&engine->resident->signature, signature)
                               ? engine->resident
                               : NULL;
    if (!settled && (!engine->partitioned || !has_same_params(&engine->partitioned->signature, signature))) {
        Model *forward = lower(engine, &(Request){GOAL_FORWARD, .bound = request->bound}, error);
        if (!forward) return false;
        if (!has_same_params(&forward->signature, signature)) {
            model_free(forward);
            if (!(forward = lower(engine,
                                  &(Request){GOAL_FORWARD, .bound = request->bound, .batch = request->batch},
                                  error)))
                return false;
        }
        model_free(engine->partitioned);
        engine->partitioned = forward;
        forward->signature.mesh = signature->mesh;
        if (!choose_param_splits(forward->builder.graph, &forward->signature, error)) return false;
    }
    for (int i = 0; i < signature->params.count; i++) {
        const ParamSpec *chosen = &(settled ? settled : engine->partitioned)->signature.params.items[i];
        memcpy(signature->params.items[i].splits, chosen->splits, sizeof chosen->splits);
        if (chosen->why_whole)
            signature->params.items[i].why_whole = arena_string(&model->arena, chosen->why_whole);
    }
    signature_lay_out(signature);
    return true;
}

static bool borrow_params(Signature *signature, const Signature *lender, Goal goal, Error *error) {
    for (ParamSpec *param = signature->params.items; param < END_OF(signature->params); param++) {
        const TensorSpec *own = &param->tensor;
        int index = signature_find_param(lender, own->name);
        if (index < 0)
            return FAIL(
                error,
                "the first plan has no parameter '%s' to share; compile the plan that has them all first",
                own->name);
        const ParamSpec *lent = &lender->params.items[index];
        if (own->dtype != lent->tensor.dtype || !shape_equal(own->shape, lent->tensor.shape))
            return FAIL(error, "the parameter '%s' is %s%s here, but %s%s in the first plan", own->name,
                        dtype_names[own->dtype], phrase_shape(own->shape).text,
                        dtype_names[lent->tensor.dtype], phrase_shape(lent->tensor.shape).text);
        memcpy(param->splits, lent->splits, sizeof param->splits);
    }
    for (int i = 0; goal == GOAL_TRAIN && i < signature->states.count; i++) {
        const TensorSpec *own = &signature->states.items[i].tensor;
        int index = signature_find_state(lender, own->name);
        if (index < 0 || lender->states.items[index].tensor.dtype != own->dtype)
            return FAIL(error,
                        "the first plan's optimizer has no %s '%s'; compile the plan that trains first",
                        dtype_names[own->dtype], own->name);
    }
    signature->lender = lender;
    signature_lay_out(signature);
    return true;
}

Model *engine_lower(Engine *engine, const Request *request, Error *error) {
    Model *model = lower(engine, request, error);
    if (!model) return NULL;
    model->signature.mesh = engine->device->mesh;
    if (engine->owner
            ? borrow_params(&model->signature, &engine->owner->resident->signature, request->goal, error)
            : split_params(engine, model, request, error))
        return model;
    model_free(model);
    return NULL;
}

bool engine_settle(Engine *engine, Error *error) {
    engine->resident = engine_lower(engine, &(Request){GOAL_FORWARD}, error);
    return engine->resident &&
           (engine->owner ||
            device_clear(engine->device, SPACE_WEIGHTS, engine->resident->signature.weight_bytes, error));
}

// Where they lie, which of them train, and their adapters.
static Digest digest_params(const Signature *signature) {
    Digest digest = {0};
    for (const ParamSpec *param = signature->params.items; param < END_OF(signature->params); param++) {
        const double facts[] = {(double)param->offset, (double)shape_size(param->tensor.shape),
                                param->trainable, param->lora.scale};
        digest_add(&digest, (Bytes){(const char *)facts, sizeof facts});
        digest_add(&digest, (Bytes){(const char *)param->splits, sizeof param->splits});
    }
    for (int i = 0; i < signature->states.count; i++)
        digest_add(&digest, (Bytes){(const char *)&signature->states.items[i].offset, sizeof(int64_t)});
    const int64_t sizes[] = {signature->weight_bytes, signature->state_bytes};
    digest_add(&digest, (Bytes){(const char *)sizes, sizeof sizes});
    return digest;
}

static void describe_division(const Engine *engine, const Signature *signature, Text *key) {
    Mesh mesh = signature->mesh;
    MemoryChoices memory = engine->memory;
    text_printf(key, " rank %d of %d %d %d %s; memory %d %d %d %" PRId64 ";", mesh.rank, mesh.tp, mesh.fsdp,
                mesh.dp, digest_hex(digest_params(signature)).text, memory.micro_batches, memory.recomputes,
                memory.keeps_gathered, engine->memory_limit);
}

// Everything that can differ between two programs of one plan, except the target.
static const char *program_key(const Engine *engine, Model *model, const Request *request) {
    Text key = {0};
    Precision types = model->signature.precision;
    text_printf(&key, "goal %d%s; types %d %d %d;", request->goal, is_summary(request) ? " summary" : "",
                types.autocast, types.params, types.state);
    describe_division(engine, &model->signature, &key);
    if (request->window) text_printf(&key, " window %" PRId64 ";", request->window);
    if (engine_has_flag(engine, "--tf32")) text_put(&key, " tf32;");
    for (int i = 0; i < model->dims.dims.capacity; i++) {
        const char *name = model->dims.dims.slots[i].key;
        double value;
        if (name && dims_get(&model->dims, name, &value)) text_printf(&key, " %s=%.17g", name, value);
    }
    for (int i = 0; i < model->builder.graph->roots.count; i++)
        text_json_string(&key, model->builder.graph->roots.items[i].name);
    return text_finish(&key, &model->arena).data;
}

// A plan for "cpu" keeps any program that this processor can run.
static Program **find_program(const Engine *engine, const char *key) {
    const Plan *plan = &engine->plan;
    for (Program **program = plan->programs.items; program < END_OF(plan->programs); program++) {
        bool suits = strcmp(plan->target, "cpu")
                         ? !strcmp((*program)->target, target_name(engine->target).text)
                         : cpu_runs((*program)->target);
        if (suits && !strcmp((*program)->key, key)) return program;
    }
    return NULL;
}

static void keep_warning(void *context, const char *text) {
    Program *program = context;
    VEC_PUSH(&program->arena, program->warnings, arena_string(&program->arena, text));
}

PassContext engine_pass_context(const Engine *engine, const Model *model, Goal goal, Error *error) {
    return (PassContext){&model->signature,
                         goal,
                         loss_root(model),
                         .error = error,
                         .autocast = model->signature.precision.autocast,
                         .cuda = !engine->target.cpu,
                         .tf32 = engine_has_flag(engine, "--tf32"),
                         .memory = engine->memory};
}

static Program *compile(Engine *engine, Model *model, const Request *request, const char *key, Error *error) {
    PassContext context = engine_pass_context(engine, model, request->goal, error);
    if (request->window) {
        context.window = (Window){request->window, signature_find_input(&model->signature, TOKENS_INPUT),
                                  model->signature.inputs.count - 1};
        context.memory.micro_batches = 0;
    } else if (engine->memory_limit && !fit_memory(engine, model, request->goal, &context.memory, error)) {
        return NULL;
    }
    Program *program = program_new();
    program->key = arena_string(&program->arena, key);
    context.dump = engine->dump;
    context.dumps = engine->dumps;
    context.warnings = (Sink){keep_warning, program};
    if (engine->dump && skips_pass(&context, engine->dump))
        sink_printf(engine->warnings, "there is nothing to dump: this program has no %s pass", engine->dump);
    engine->dump = NULL;
    Fusion *fusion = run_pipeline(model->builder.graph, &context);
    bool ok = fusion && emit_program(fusion, engine->target, &context, program);
    fusion_free(fusion);
    if (ok) return program;
    program_free(program);
    return NULL;
}

static const Program *program_for(Engine *engine, Model *model, const Request *request, Error *error) {
    Plan *plan = &engine->plan;
    if (plan->inference && request->goal != GOAL_FORWARD) {
        error_set(error, STATUS_BAD_INPUT,
                  "an --inference plan has no backward pass; compile the model without that flag");
        return NULL;
    }
    const char *key = program_key(engine, model, request);
    Program **found = find_program(engine, key);
    Program *program = found && !engine->dump ? *found : compile(engine, model, request, key, error);
    if (!program) return NULL;
    if (!found) {
        VEC_PUSH(&plan->arena, plan->programs, program);
    } else if (program != *found) { // compiled only for its dump
        program_free(program);
        program = *found;
    }
    for (int i = 0; i < program->warnings.count; i++) {
        if (strings_find(&engine->warned, program->warnings.items[i]) >= 0) continue;
        VEC_PUSH(&plan->arena, engine->warned, program->warnings.items[i]);
        sink_printf(engine->warnings, "%s", program->warnings.items[i]);
    }
    return program;
}

const Program *engine_program(Engine *engine, const Request *request, Error *error) {
    Model *model = engine_lower(engine, request, error);
    const Program *program = model ? program_for(engine, model, request, error) : NULL;
    model_free(model);
    return program;
}

static bool shares_weights(const Signature *resident, const Signature *other, Error *error) {
    if (resident->params.count != other->params.count)
        return FAIL(error, "the number of parameters changes with the size of the batch or the data");
    for (int i = 0; i < resident->params.count; i++) {
        const TensorSpec *a = &resident->params.items[i].tensor, *b = &other->params.items[i].tensor;
        if (!shape_equal(a->shape, b->shape))
            return FAIL(error, "the parameter '%s' is %s, but the shape of this data would make it %s",
                        a->name, phrase_shape(a->shape).text, phrase_shape(b->shape).text);
    }
    return true;
}

Executable *engine_load(Engine *engine, const Request *request, Error *error) {
    Model *model = engine_lower(engine, request, error);
    if (!model) return NULL;
    if (!engine->resident) engine->resident = model;
    const Program *program = shares_weights(&engine->resident->signature, &model->signature, error)
                                 ? program_for(engine, model, request, error)
                                 : NULL;
    if (model != engine->resident) model_free(model);
    return program ? device_load(engine->device, program, error) : NULL;
}

bool engine_main_request(Engine *engine, Request *request, Error *error) {
    const Json *file = sources_main(&engine->sources, error);
    *request = (Request){json_get(file, "loss") && !engine->plan.inference ? GOAL_TRAIN : GOAL_FORWARD};
    return file;
}

bool engine_step(Engine *engine, Executable *executable, StepSettings *settings, Error *error) {
    if (!run_with_loss_scaling(engine->device, executable, settings, &engine->scaler, error)) return false;
    int index = executable_fault(executable);
    if (index < 0) return true;
    const IndexCheck *check = &executable->program->checks.items[index];
    const Fault *fault = &executable->faults[index];
    error_set(error, STATUS_BAD_INPUT, "%s: index %" PRId64 " is out of range: it must be from 0 to %" PRId64,
              check->where, fault->value, check->bound - 1);
    error->located = true;
    return false;
}
