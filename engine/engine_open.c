// An engine's source, flags, ranks and target.
#include <stdlib.h>
#include <string.h>

#include "engine/choose_target.h"
#include "engine/engine.h"
#include "base/bounds.h"
#include "base/files.h"
#include "base/process.h"
#include "runtime/cpu/pool.h"

static bool read_source(Engine *engine, const char *path, Error *error) {
    Plan *plan = &engine->plan;
    Bytes file;
    if (path_is_folder(path))
        return FAIL(
            error, "%s is a folder, not a model or a plan; for a Hugging Face model, run `tpcc import` first",
            path);
    if (!read_file_up_to(&plan->arena, path, ends_with(path, ".json") ? LARGEST_TEXT : LARGEST_PLAN, &file,
                         error))
        return false;
    if (!is_plan(file))
        sources_add(&engine->sources, arena_string(&plan->arena, path), file);
    else if (!plan_read(plan, file, path, error))
        return false;
    engine->programs_read = plan->programs.count;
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

// Those given now add to the plan's.
static Strings patterns_flag(Plan *plan, const char *name, const Strings *given) {
    Strings all = {0};
    for (int i = 0; i < given->count; i++) set_flag(plan, name, given->items[i]);
    for (const PlanEntry *flag = plan->flags.items; flag < END_OF(plan->flags); flag++)
        if (!strcmp(flag->name, name)) VEC_PUSH(&plan->arena, all, flag->contents.data);
    return all;
}

static bool read_adaptation(Engine *engine, const Adaptation *given, Error *error) {
    enum { DEFAULT_RANK = 8, LARGEST_RANK = 1 << 16 };
    Plan *plan = &engine->plan;
    if (given->alpha > 0) set_flag(plan, "--lora-alpha", arena_format(&plan->arena, "%.17g", given->alpha));
    const char *alpha = find_flag(plan, "--lora-alpha");
    int64_t asked = count_flag(plan, "--lora-rank", given->rank), rank = asked ? asked : DEFAULT_RANK;
    engine->adaptation =
        (Adaptation){patterns_flag(plan, "--freeze", &given->freeze),
                     patterns_flag(plan, "--unfreeze", &given->unfreeze),
                     patterns_flag(plan, "--lora", &given->lora),
                     rank,
                     alpha ? strtod(alpha, NULL) : 2 * (double)rank,
                     engine->owner && !given->freeze.count && !given->unfreeze.count && !given->lora.count};
    if (rank > LARGEST_RANK) return FAIL(error, "--lora-rank is at most %d", LARGEST_RANK);
    return engine->adaptation.lora.count || (!asked && !alpha) ||
           FAIL(error, "--lora-rank and --lora-alpha need --lora");
}

// The flags that decide what the weights are, and where.
static void inherit_flags(Plan *plan, const Plan *owners) {
    static const char *const names[] = {"--param-dtype", "--state-dtype", "--fsdp",     "--tp",
                                        "--dp",          "--freeze",      "--unfreeze", "--lora",
                                        "--lora-rank",   "--lora-alpha",  NULL};
    for (const PlanEntry *flag = owners->flags.items; flag < END_OF(owners->flags); flag++)
        if (word_index(names, flag->name) >= 0) set_flag(plan, flag->name, flag->contents.data);
    plan->target = owners->target;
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
    if (options->embedded && !tp && !fsdp && !dp) fsdp = count_flag(plan, "--fsdp", find_task().size);
    if (!options->alone) engine->own_device.mesh = (Mesh){(int)tp, (int)fsdp, (int)dp};
    engine->memory = (MemoryChoices){(int)turns, recompute && !strcmp(recompute, "all"),
                                     count_flag(plan, "--keep-gathered", options->keep_gathered)};
    engine->memory_limit = count_flag(plan, "--memory-limit", options->memory_limit);
    return true;
}

// The ranks of a host share its processors, unless the launcher has given each its own.
static bool join_job(Engine *engine, const EngineOptions *options, Error *error) {
    Device *device = engine->device;
    Task task = options->will_run && !options->alone ? find_task() : (Task){0};
    int size = mesh_size(device->mesh), sharing = task.bound  ? 1
                                                  : task.size ? (int)max64(task.local_size, 1)
                                                              : size;
    device->threads =
        options->threads ? options->threads : (int)min64(max64(processor_count() / sharing, 1), MOST_THREADS);
    if (options->embedded && size == 1) return true;
    if (task.size && task.size != size)
        return FAIL(error,
                    "the job has %d task%s, but the mesh has %d rank%s; --fsdp, --tp and --dp must multiply "
                    "to the number of tasks",
                    task.size, plural(task.size), size, plural(size));
    if (task.size < 2) return true;
    device->mesh.rank = task.rank;
    if (task.rank) {
        engine->warnings = (Sink){0};
        engine->dump = NULL;
    }
    device->ranks = ranks_join(device->mesh, options->timeout > 0 ? options->timeout : 600, error);
    return device->ranks;
}

void engine_leave_ranks(Engine *engine) {
    engine->device->left_in_step = true;
    ranks_leave(engine->device->ranks, true);
    engine->device->ranks = NULL;
}

static bool agrees_with_owner(const Engine *engine, const EngineOptions *options) {
    const Device *own = &engine->own_device, *shared = engine->device;
    bool same = own->kind == shared->kind && (!options->threads || options->threads == shared->threads);
    for (Peers peers = PEERS_TP; peers < PEERS_COUNT; peers++)
        same &= peers_count(own->mesh, peers) == peers_count(shared->mesh, peers);
    return same;
}

bool engine_open(Engine *engine, const EngineOptions *options, Error *error) {
    *engine = (Engine){.dump = options->dump,
                       .dumps = options->dumps,
                       .warnings = options->warnings,
                       .owner = options->owner,
                       .device = options->owner ? options->owner->device : &engine->own_device};
    Plan *plan = &engine->plan;
    engine->sources.arena = &plan->arena;
    if (!read_source(engine, options->path, error)) return false;
    plan->inference |= options->inference;
    if (engine->owner) inherit_flags(plan, &engine->owner->plan);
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
    if (!read_adaptation(engine, &options->adaptation, error) || !read_mesh_flags(engine, options, error) ||
        (!engine->owner && !join_job(engine, options, error)))
        return false;
    TargetWish wish = {options->target, options->will_run, options->path, engine->warnings,
                       engine_needs_ranks(engine) ? mesh_size(engine->device->mesh) : 0};
    if (!choose_target(plan, &wish, &engine->target, error)) return false;
    engine->own_device.kind = engine->target.cpu ? &cpu_device : &cuda_device;
    engine->own_device.warnings = engine->warnings;
    if (engine->owner && !agrees_with_owner(engine, options))
        return FAIL(error, "plans that share weights must have the first one's device, mesh and threads");
    return !options->tf32 || !engine->target.cpu ||
           FAIL(error, "--tf32 needs a GPU's tensor cores, but the target is %s", plan->target);
}

void engine_close(Engine *engine) {
    ranks_leave(engine->own_device.ranks, false);
    device_close(&engine->own_device);
    model_free(engine->partitioned);
    model_free(engine->resident);
    plan_free(&engine->plan);
}

bool engine_has_flag(const Engine *engine, const char *name) { return find_flag(&engine->plan, name); }
