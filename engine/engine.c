// An engine's programs: found in its plan or compiled into it, and then loaded and run.
#include "engine/engine.h"

#include <string.h>

#include "base/hash.h"
#include "base/json_writer.h"
#include "codegen/emit.h"
#include "engine/choose_target.h"
#include "engine/fit_memory.h"
#include "frontend/training.h"

bool engine_settle(Engine *engine, Error *error) {
    engine->resident = engine_lower(engine, &(Request){GOAL_FORWARD}, error);
    return engine->resident &&
           (engine->owner ||
            device_clear(engine->device, SPACE_WEIGHTS, engine->resident->signature.weight_bytes, error));
}

// Where they lie, which of them train, and their adapters.
static Digest digest_params(const Signature *signature) {
    Digest digest = {0};
    for (const Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
        const double facts[] = {(double)param->offset, (double)shape_size(param->tensor.shape),
                                param->role,           param->lora.scale,
                                param->tensor.dtype,   param->stage};
        digest_add(&digest, (Bytes){(const char *)facts, sizeof facts});
        digest_add(&digest, (Bytes){(const char *)param->splits, sizeof param->splits});
    }
    for (int i = 0; i < signature->states.count; i++)
        digest_add(&digest, (Bytes){(const char *)&signature->states.items[i].offset, sizeof(int64_t)});
    const int64_t sizes[] = {signature->weight_bytes, signature->state_bytes};
    digest_add(&digest, (Bytes){(const char *)sizes, sizeof sizes});
    return digest;
}

// Everything that can differ between two programs of one plan, except the target.
static const char *program_key(const Engine *engine, Model *model, const Request *request) {
    Text key = {0};
    Mesh mesh = model->signature.mesh;
    text_printf(&key, "goal %d%s;", request->goal, is_summary(request) ? " summary" : "");
    describe_how(&engine->how, &key);
    text_printf(&key, "; rank %d of %d; %s;", mesh.rank, mesh_size(mesh),
                digest_hex(digest_params(&model->signature)).text);
    if (request->window) text_printf(&key, " window %" PRId64 ";", request->window);
    if (request->samples) text_printf(&key, " samples%s;", request->penalises ? " with a penalty" : "");
    for (int i = 0; i < model->dims.dims.capacity; i++) {
        const char *name = model->dims.dims.slots[i].key;
        double value;
        if (name && dims_get(&model->dims, name, &value)) text_printf(&key, " %s=%.17g", name, value);
    }
    for (int i = 0; i < model->builder.graph->roots.count; i++)
        json_print_string(&key, model->builder.graph->roots.items[i].name);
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

static Program *compile(Engine *engine, Model *model, const Request *request, const char *key, Error *error) {
    PassContext context = engine_pass_context(engine, model, request->goal, error);
    if (request->window) {
        context.window = (Window){request->window, signature_find_input(&model->signature, TOKENS_INPUT),
                                  model->signature.inputs.count - 1};
        context.memory.micro_batches = 0;
    } else if (engine->how.memory_limit &&
               !fit_memory(engine, model, request->goal, &context.memory, error)) {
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
    if (request->averaged) program->state_bytes = model->signature.state_bytes;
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
    for (int i = 0; i < program->warnings.count && !engine->mutes_passes; i++)
        engine_warn(engine, program->warnings.items[i]);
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

static bool run_at_own_rate(Engine *engine, Executable *executable, StepSettings *settings, Error *error) {
    double lr = settings->rates.lr, factor = 1;
    if (settings->step > 0 &&
        !lr_factor_at(&engine->resident->signature.train, settings->step, &factor, error))
        return false;
    settings->rates.lr *= factor;
    bool ran = run_with_loss_scaling(engine->device, executable, settings, &engine->scaler, error);
    settings->rates.lr = lr;
    return ran;
}

bool engine_step(Engine *engine, Executable *executable, StepSettings *settings, Error *error) {
    if (!run_at_own_rate(engine, executable, settings, error)) return false;
    int index = executable_fault(executable);
    if (index < 0) return true;
    const IndexCheck *check = &executable->program->checks.items[index];
    const Fault *fault = &executable->faults[index];
    error_set(error, STATUS_BAD_INPUT, "%s: index %" PRId64 " is out of range: it must be from 0 to %" PRId64,
              check->where, fault->value, check->bound - 1);
    error->located = true;
    return false;
}
