// An engine's source, flags, ranks and target.
#include <string.h>

#include "base/bounds.h"
#include "base/files.h"
#include "base/process.h"
#include "engine/choose_target.h"
#include "engine/engine.h"
#include "engine/mesh_search.h"
#include "engine/saved_adapters.h"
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

// The plan's own come first, then those of its owner, and then those that are given now.
static bool merge_flags(Engine *engine, const EngineOptions *options, Error *error) {
    Plan *plan = &engine->plan;
    const How *given = &options->how;
    if (engine->owner) {
        inherit_how(plan, &engine->owner->plan);
        plan->target = engine->owner->plan.target;
        engine->inherits_patterns = !given->freeze.count && !given->unfreeze.count && !given->lora.count;
    }
    plan->inference |= options->inference;
    engine->intent = engine->owner ? engine->owner->intent : plan->inference ? NEVER_TRAINS : options->intent;
    keep_dims(plan, &options->dims);
    keep_how(plan, given);
    if (!read_how(plan, &engine->how, &engine->dims, error)) return false;
    if (engine->how.lora.count || engine->owner) return true;
    How implied = flags_of_saved_adapters(&options->weights, &plan->arena);
    if (!implied.lora.count) return true;
    keep_how(plan, &implied);
    return read_how(plan, &engine->how, &engine->dims, error);
}

static bool wants_search(const Engine *engine, const EngineOptions *options) {
    return options->ranks > 0 && !options->alone && !engine->owner &&
           how_ranks(&engine->how) != (double)options->ranks;
}

// Until the search, any mesh of that size will do.
static bool choose_mesh(Engine *engine, const EngineOptions *options, Error *error) {
    How *how = &engine->how;
    double ranks = how_ranks(how);
    if (ranks > MOST_RANKS) return FAIL(error, "a mesh has at most %d ranks", MOST_RANKS);
    if (options->machine && options->ranks <= 0) return FAIL(error, "--machine needs --ranks");
    if (wants_search(engine, options)) {
        engine->own_device.mesh = (Mesh){.dp = (int)options->ranks};
        return options->ranks % max64((int64_t)ranks, 1) == 0 ||
               FAIL(error,
                    "--ranks %" PRId64
                    " is no multiple of the %g that the mesh's other flags give, a plan's own among them",
                    options->ranks, ranks);
    }
    if (options->embedded && ranks == 0 && options->ranks <= 0 && !find_task().foreign_launcher) {
        how->fsdp = find_task().size;
        keep_how(&engine->plan, &(How){.fsdp = how->fsdp});
    }
    if (options->alone) return true;
    Mesh mesh = engine->own_device.mesh = mesh_of(how);
    return has_whole_expert_groups(mesh) || FAIL(error,
                                                 "--ep %d adds no ranks: it must divide the %d that share "
                                                 "the batch, which --fsdp and --dp give, "
                                                 "and divide --fsdp or be a multiple of it",
                                                 mesh.ep, peers_count(mesh, PEERS_DATA));
}

// The ranks of a host share its processors, unless the launcher has given each its own.
static bool join_job(Engine *engine, const EngineOptions *options, Error *error) {
    Device *device = engine->device;
    Task task = options->will_run && !options->alone ? find_task() : (Task){0};
    int size = mesh_size(device->mesh), sharing = task.bound  ? 1
                                                  : task.size ? (int)max64(task.local_size, 1)
                                                              : size;
    int64_t fair_share = min64(max64(processor_count() / sharing, 1), MOST_THREADS);
    device->threads = (int)(options->threads ? options->threads : fair_share);
    if (options->embedded && size == 1) return true;
    if (task.size && task.size != size)
        return FAIL(error,
                    "the job has %d task%s, but the mesh has %d rank%s; --fsdp, --tp, --dp, --cp and --pp "
                    "must multiply "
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

// The first rank searches, so that all agree. A process that is only going to start the ranks leaves it to
// them.
static bool search_for_mesh(Engine *engine, const EngineOptions *options, Error *error) {
    Device *device = engine->device;
    if (options->will_run && engine_needs_ranks(engine)) return true;
    MeshSearch *search = NEW(&engine->plan.arena, MeshSearch);
    bool found = find_machine(engine, options->machine, &search->machine, error) &&
                 (!engine_leads(engine) || search_meshes(engine, options, search, error));
    if (!all_ranks_succeed(device->ranks, found, error) ||
        !ranks_broadcast(device->ranks, search->best, sizeof *search->best, error))
        return false;
    engine->search = search;
    How chosen = flags_of_candidate(search->best[0]);
    keep_how(&engine->plan, &chosen);
    if (!read_how(&engine->plan, &engine->how, &engine->dims, error)) return false;
    int rank = device->mesh.rank;
    device->mesh = mesh_of(&engine->how);
    device->mesh.rank = rank;
    ranks_rearrange(device->ranks, device->mesh);
    return true;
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
                       .weights = options->weights,
                       .owner = options->owner,
                       .device = options->owner ? options->owner->device : &engine->own_device};
    Plan *plan = &engine->plan;
    engine->sources.arena = &plan->arena;
    engine->scaler = FIRST_LOSS_SCALER;
    if (!read_source(engine, options->path, error) || !merge_flags(engine, options, error) ||
        !choose_mesh(engine, options, error) || (!engine->owner && !join_job(engine, options, error)))
        return false;
    TargetWish wish = {options->target, options->will_run, options->path, engine->warnings,
                       engine_needs_ranks(engine) ? mesh_size(engine->device->mesh) : 0};
    if (!choose_target(plan, &wish, &engine->target, error)) return false;
    engine->own_device.kind = device_kinds[engine->target.kind];
    engine->own_device.warnings = engine->warnings;
    if (engine->owner && !agrees_with_owner(engine, options))
        return FAIL(error, "plans that share weights must have the first one's device, mesh and threads");
    if (wants_search(engine, options) && !search_for_mesh(engine, options, error)) return false;
    if (precision_of(&engine->how).fp8 && engine->target.kind == TARGET_CUDA &&
        !multiplies_fp8(engine->target))
        sink_printf(engine->warnings,
                    "FP8 needs sm_%d or later; on %s its rounding is emulated, which is slower than bf16",
                    FIRST_SM_WITH_FP8, plan->target);
    return !options->how.tf32 || target_traits[engine->target.kind].has_tf32 ||
           FAIL(error, "--tf32 needs a GPU's tensor cores, but the target is %s", plan->target);
}

bool engine_close(Engine *engine) {
    ranks_leave(engine->own_device.ranks, false);
    bool released = device_close(&engine->own_device);
    model_free(engine->partitioned);
    model_free(engine->resident);
    plan_free(&engine->plan);
    return released;
}
