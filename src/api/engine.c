#include "api/engine.h"

#include <stdlib.h>
#include <string.h>

#include "api/choose_target.h"
#include "api/fit_memory.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/process.h"
#include "codegen/emit.h"
#include "runtime/cpu/pool.h"

static bool read_source(Engine *engine, const char *path, Error *error) {
    Plan *plan = &engine->plan;
    Bytes file;
    if (path_is_folder(path))
        return FAIL(
            error, "%s is a folder, not a model or a plan; for a Hugging Face model, run `tpcc import` first",
            path);
    if (!read_file(&plan->arena, path, &file, error)) return false;
    if (!is_plan(file))
        sources_add(&engine->sources, arena_string(&plan->arena, path), file);
    else if (!plan_read(plan, file, path, error))
        return false;
    for (int i = 0; i < plan->files.count; i++)
        sources_add(&engine->sources, plan->files.items[i].name, plan->files.items[i].contents);
    return true;
}

static void set_flag(Plan *plan, const char *name, const char *value) {
    VEC_PUSH(
        &plan->arena, plan->flags,
        (PlanEntry){arena_string(&plan->arena, name), {arena_string(&plan->arena, value), strlen(value)}});
}

static const char *find_flag(const Plan *plan, const char *name) {
    for (int i = plan->flags.count - 1; i >= 0; i--)
        if (!strcmp(plan->flags.items[i].name, name)) return plan->flags.items[i].contents.data;
    return NULL;
}

static DType type_flag(Plan *plan, const char *name, const char *given) {
    if (given) set_flag(plan, name, given);
    int index = find_flag(plan, name) ? word_index(dtype_names, find_flag(plan, name)) : -1;
    return index >= F16 ? (DType)index : NO_DTYPE;
}

static int64_t count_flag(Plan *plan, const char *name, int64_t given) {
    if (given) set_flag(plan, name, arena_format(&plan->arena, "%" PRId64, given));
    return find_flag(plan, name) ? strtoll(find_flag(plan, name), NULL, 10) : 0;
}

static bool read_mesh_flags(Engine *engine, const EngineOptions *options, Error *error) {
    Plan *plan = &engine->plan;
    int64_t tp = count_flag(plan, "--tp", options->tp), fsdp = count_flag(plan, "--fsdp", options->fsdp),
            dp = count_flag(plan, "--dp", options->dp),
            turns = count_flag(plan, "--micro-batches", options->micro_batches);
    if ((double)max64(tp, 1) * (double)max64(fsdp, 1) * (double)max64(dp, 1) > MOST_RANKS)
        return FAIL(error, "a mesh has at most %d ranks", MOST_RANKS);
    if (turns > MOST_MICRO_BATCHES) return FAIL(error, "--micro-batches is at most %d", MOST_MICRO_BATCHES);
    if (options->recompute) set_flag(plan, "--recompute", options->recompute);
    const char *recompute = find_flag(plan, "--recompute");
    if (!options->alone) engine->device.mesh = (Mesh){(int)tp, (int)fsdp, (int)dp};
    engine->memory = (MemoryChoices){(int)turns, recompute && !strcmp(recompute, "all"),
                                     count_flag(plan, "--keep-gathered", options->keep_gathered)};
    engine->memory_limit = count_flag(plan, "--memory-limit", options->memory_limit);
    return true;
}

// The ranks of a host share its processors, unless the launcher has given each its own.
static bool join_job(Engine *engine, const EngineOptions *options, Error *error) {
    Device *device = &engine->device;
    Task task = options->will_run && !options->alone ? find_task() : (Task){0};
    int size = mesh_size(device->mesh), sharing = task.bound  ? 1
                                                  : task.size ? (int)max64(task.local_size, 1)
                                                              : size;
    device->threads =
        options->threads ? options->threads : (int)min64(max64(processor_count() / sharing, 1), MOST_THREADS);
    if (task.size && task.size != size)
        return FAIL(error,
                    "the job has %d task%s, but the mesh has %d rank%s; --fsdp, --tp and --dp must multiply "
                    "to the number of tasks",
                    task.size, plural(task.size), size, plural(size));
    if (task.size < 2) return true;
    device->mesh.rank = task.rank;
    if (task.rank) engine->warnings = engine->dumps = (Sink){0};
    device->ranks = ranks_join(device->mesh, options->timeout > 0 ? options->timeout : 600, error);
    return device->ranks;
}

void engine_leave_ranks(Engine *engine) {
    engine->device.left_in_step = true;
    ranks_leave(engine->device.ranks, true);
    engine->device.ranks = NULL;
}

bool engine_open(Engine *engine, const EngineOptions *options, Error *error) {
    *engine = (Engine){.dump = options->dump, .dumps = options->dumps, .warnings = options->warnings};
    Plan *plan = &engine->plan;
    engine->sources.arena = &plan->arena;
    if (!read_source(engine, options->path, error)) return false;
    plan->inference |= options->inference;
    for (int i = 0; i < options->dims.count; i++) {
        if (starts_with(options->dims.items[i].name, "--"))
            return FAIL(error, "-D %s: that is not a dim's name", options->dims.items[i].name);
        set_flag(plan, options->dims.items[i].name, options->dims.items[i].value);
    }
    engine->scaler = FIRST_LOSS_SCALER;
    engine->precision = (Precision){type_flag(plan, "--autocast", options->autocast),
                                    type_flag(plan, "--param-dtype", options->param_dtype),
                                    type_flag(plan, "--state-dtype", options->state_dtype)};

    if (options->tf32) set_flag(plan, "--tf32", "on");
    if (!read_mesh_flags(engine, options, error) || !join_job(engine, options, error)) return false;
    TargetWish wish = {options->target, options->will_run, options->path, engine->warnings,
                       engine_needs_ranks(engine) ? mesh_size(engine->device.mesh) : 0};
    if (!choose_target(plan, &wish, &engine->target, error)) return false;
    engine->device.kind = engine->target.cpu ? &cpu_device : &cuda_device;
    engine->device.warnings = engine->warnings;
    return !options->tf32 || !engine->target.cpu ||
           FAIL(error, "--tf32 needs a GPU's tensor cores, but the target is %s", plan->target);
}

void engine_close(Engine *engine) {
    ranks_leave(engine->device.ranks, false);
    device_close(&engine->device);
    model_free(engine->partitioned);
    model_free(engine->resident);
    plan_free(&engine->plan);
}

bool engine_has_flag(const Engine *engine, const char *name) { return find_flag(&engine->plan, name); }

static bool is_summary(const Request *request) { return request->summary || request->goal == GOAL_TRAIN; }

// The place of the loss among the roots, or -1.
static int loss_root(const Model *model) {
    const Graph *graph = model->builder.graph;
    for (int i = 0; model->loss && i < graph->roots.count; i++)
        if (!strcmp(graph->roots.items[i].name, model->loss)) return i;
    return -1;
}

static bool add_results(Model *model, const Request *request, Error *error) {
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
    Model *model =
        model_lower(&engine->sources, &dims, engine->precision, request->goal == GOAL_TRAIN, error);
    arena_free(&scratch);
    if (model && add_results(model, request, error)) return model;
    model_free(model);
    return NULL;
}

static bool has_same_params(const Signature *a, const Signature *b) {
    bool same = a->params.count == b->params.count;
    for (int i = 0; same && i < a->params.count; i++)
        same = shape_equal(a->params.items[i].tensor.shape, b->params.items[i].tensor.shape);
    return same;
}

// The splits come from the model's own forward pass, whatever is asked for, so that all its programs agree.
static bool split_params(Engine *engine, Model *model, const Request *request, Error *error) {
    Signature *signature = &model->signature;
    signature->mesh = engine->device.mesh;
    if (mesh_size(signature->mesh) == 1) return true;
    if (!engine->partitioned || !has_same_params(&engine->partitioned->signature, signature)) {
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
        const ParamSpec *chosen = &engine->partitioned->signature.params.items[i];
        memcpy(signature->params.items[i].splits, chosen->splits, sizeof chosen->splits);
        if (chosen->why_whole)
            signature->params.items[i].why_whole = arena_string(&model->arena, chosen->why_whole);
    }
    signature_lay_out(signature);
    return true;
}

Model *engine_lower(Engine *engine, const Request *request, Error *error) {
    Model *model = lower(engine, request, error);
    if (!model || split_params(engine, model, request, error)) return model;
    model_free(model);
    return NULL;
}

static void describe_division(const Engine *engine, const Signature *signature, Text *key) {
    Mesh mesh = signature->mesh;
    MemoryChoices memory = engine->memory;
    Digest splits = {0};
    for (int i = 0; i < signature->params.count; i++)
        digest_add(&splits,
                   (Bytes){(const char *)signature->params.items[i].splits, sizeof(Split) * MESH_AXES});
    text_printf(key, " rank %d of %d %d %d %s; memory %d %d %d %" PRId64 ";", mesh.rank, mesh.tp, mesh.fsdp,
                mesh.dp, digest_hex(splits).text, memory.micro_batches, memory.recomputes,
                memory.keeps_gathered, engine->memory_limit);
}

// Everything that can differ between two programs of one plan, except the target.
static const char *program_key(const Engine *engine, Model *model, const Request *request) {
    Text key = {0};
    Precision types = model->signature.precision;
    text_printf(&key, "goal %d%s; types %d %d %d;", request->goal, is_summary(request) ? " summary" : "",
                types.autocast, types.params, types.state);
    describe_division(engine, &model->signature, &key);
    if (find_flag(&engine->plan, "--tf32")) text_put(&key, " tf32;");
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
    for (Program **program = plan->programs.items; program < plan->programs.items + plan->programs.count;
         program++) {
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
                         .tf32 = find_flag(&engine->plan, "--tf32"),
                         .memory = engine->memory};
}

static Program *compile(Engine *engine, Model *model, const Request *request, const char *key, Error *error) {
    PassContext context = engine_pass_context(engine, model, request->goal, error);
    if (engine->memory_limit && !fit_memory(engine, model, request->goal, &context.memory, error))
        return NULL;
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
            return FAIL(
                error,
                "the parameter '%s' is %s, but a short last batch or the evaluation data would make it %s",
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
    return program ? device_load(&engine->device, program, error) : NULL;
}

bool engine_main_request(Engine *engine, Request *request, Error *error) {
    const Json *file = sources_main(&engine->sources, error);
    *request = (Request){json_get(file, "loss") && !engine->plan.inference ? GOAL_TRAIN : GOAL_FORWARD};
    return file;
}

bool engine_write_plan(Engine *engine, const char *path, Error *error) {
    Plan *plan = &engine->plan;
    enum { MOST_RANKS_AHEAD = 8 }; // beyond these, each rank compiles its own part when it starts
    Request step, forward = {GOAL_FORWARD};
    Mesh *mesh = &engine->device.mesh;
    if (!engine_main_request(engine, &step, error)) return false;
    for (; mesh->rank < (mesh_size(*mesh) <= MOST_RANKS_AHEAD ? mesh_size(*mesh) : 1); mesh->rank++)
        if (!engine_program(engine, &step, error) || !engine_program(engine, &forward, error)) return false;
    mesh->rank = 0;
    plan->files.count = 0;
    for (int i = 0; i < engine->sources.files.count; i++)
        VEC_PUSH(&plan->arena, plan->files,
                 (PlanEntry){engine->sources.files.items[i].name, engine->sources.files.items[i].text});
    return plan_write(plan, path, error);
}

bool engine_step(Engine *engine, Executable *executable, StepSettings *settings, const int64_t *rows,
                 int64_t row_count, Error *error) {
    if (!run_with_loss_scaling(&engine->device, executable, settings, &engine->scaler, error)) return false;
    int index = executable_fault(executable);
    if (index < 0) return true;
    const IndexCheck *check = &executable->program->checks.items[index];
    const Fault *fault = &executable->faults[index];
    error_set(error, STATUS_BAD_INPUT, "%s: index %" PRId64 " is out of range: it must be from 0 to %" PRId64,
              check->where, fault->value, check->bound - 1);
    error->located = true;
    if (rows && check->shape.rank && check->shape.dims[0] == row_count && fault->position >= 0)
        error_append(error, " (row %" PRId64 " of the data, counting from 0)",
                     rows[fault->position / (shape_size(check->shape) / row_count)]);
    return false;
}
