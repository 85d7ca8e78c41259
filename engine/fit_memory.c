// --memory-limit: the cheapest recomputation and micro-batching with which a step fits.
#include "engine/fit_memory.h"

#include "engine/plan_cost.h"

// What a flag has set is left alone.
static int most_micro_batches(const Engine *engine, const Signature *signature) {
    if (engine->how.micro_batches) return (int)engine->how.micro_batches;
    int64_t each = ceil_div(max64(signature->batch_size, 1), peers_count(signature->mesh, PEERS_DATA));
    return (int)min64(each, MOST_MICRO_BATCHES);
}

// The first choices that fit, or else the smallest. Micro-batches come first: they add launches, but no
// arithmetic.
static PlanCost search(const Engine *engine, Model *model, Goal goal) {
    MemoryChoices given = engine_pass_context(engine, model, goal, NULL).memory;
    int fewest = (int)max64(given.micro_batches, 1);
    int most = most_micro_batches(engine, &model->signature);
    bool may_recompute = given.recomputes || !engine->how.recompute;
    PlanCost least = {.need.total = INT64_MAX};
    for (int recomputes = given.recomputes; recomputes <= may_recompute; recomputes++)
        for (int turns = fewest; least.need.total > engine->how.memory_limit;
             turns = (int)min64(2 * (int64_t)turns, most)) {
            MemoryChoices choices = given;
            choices.micro_batches = turns;
            choices.recomputes = recomputes;
            PlanCost attempt = plan_cost(engine, model, goal, choices, NULL);
            if (attempt.refusal.status) least.refusal = attempt.refusal;
            if (attempt.need.total < least.need.total) {
                least.choices = choices;
                least.need = attempt.need;
            }
            if (turns == most || attempt.refusal.status) break;
        }
    return least;
}

// The least part of the forward pass that will do in place of all of it.
static MemoryChoices recompute_less(const Engine *engine, Model *model, Goal goal, MemoryChoices fitting) {
    for (int quarters = 1; quarters < ALL_QUARTERS; quarters++) {
        MemoryChoices less = recomputing(fitting, quarters);
        if (plan_cost(engine, model, goal, less, NULL).need.total <= engine->how.memory_limit) return less;
    }
    return fitting;
}

// Advice is tried before it is given.

typedef struct {
    const Engine *engine;
    Request request;
    MemoryChoices smallest; // with the flags as they are
} Adviser;

// The request that gives this model again.
static Request request_like(Model *model, Goal goal) {
    Request request = {goal};
    Arena *arena = &model->arena;
    const Map *dims = &model->dims.dims;
    for (int i = 0; i < dims->capacity; i++) {
        const char *name = dims->slots[i].key;
        double value;
        if (name && dims_get(&model->dims, name, &value))
            VEC_PUSH(arena, request.bound, (DimSetting){name, arena_format(arena, "%.17g", value)});
    }
    const Graph *graph = model->builder.graph;
    for (int i = 0; i < graph->roots.count; i++) VEC_PUSH(arena, request.outputs, graph->roots.items[i].name);
    return request;
}

// What a rank needs with other types or another mesh, or INT64_MAX.
static int64_t need_with(const Adviser *adviser, const How *how, Mesh mesh) {
    Device device;
    Engine other = engine_on_mesh(adviser->engine, mesh, &device);
    other.how = *how;
    Error error = {0};
    Model *model = engine_lower(&other, &adviser->request, &error);
    int64_t need = INT64_MAX;
    if (model) {
        MemoryChoices choices = adviser->smallest;
        choices.micro_batches =
            (int)min64(choices.micro_batches, most_micro_batches(&other, &model->signature));
        need = plan_cost(&other, model, adviser->request.goal, choices, NULL).need.total;
    }
    model_free(model);
    model_free(other.partitioned);
    return need;
}

static bool advise_types(const Adviser *adviser, Error *error) {
    static const struct {
        const char *flags;
        bool params, state, products; // which of them become bf16
        const char *quantize;
    } options[] = {
        {"--param-dtype bf16", .params = true},
        {"--param-dtype bf16 --state-dtype bf16", .params = true, .state = true},
        {"--autocast bf16", .products = true},
        {"--param-dtype bf16 --state-dtype bf16 --autocast bf16", .params = true, .state = true,
         .products = true},
        {"--quantize q8_0", .quantize = "q8_0"},
        {"--quantize q4_0", .quantize = "q4_0"},
    };
    const Engine *engine = adviser->engine;
    for (int i = 0; i < COUNT_OF(options); i++) {
        How narrower = engine->how;
        if (options[i].params) narrower.param_dtype = "bf16";
        if (options[i].state) narrower.state_dtype = "bf16";
        if (options[i].products) narrower.autocast = "bf16";
        if (options[i].quantize) narrower.quantize = options[i].quantize;
        if (need_with(adviser, &narrower, engine->device->mesh) > engine->how.memory_limit) continue;
        error_append(error, "\nit fits with %s", options[i].flags);
        return true;
    }
    return false;
}

// It doubles the ranks until they stop helping.
static bool advise_ranks(const Adviser *adviser, int64_t need, Error *error) {
    const Engine *engine = adviser->engine;
    Mesh mesh = engine->device->mesh;
    while (2 * mesh_size(mesh) <= MOST_RANKS) {
        mesh.fsdp = 2 * (int)max64(mesh.fsdp, 1);
        int64_t before = need;
        need = need_with(adviser, &engine->how, mesh);
        if (need <= engine->how.memory_limit) {
            error_append(error, "\nit fits with --fsdp %d", mesh.fsdp);
            return true;
        }
        if (need >= before && mesh.fsdp > 2) break; // two ranks also add the room to gather in
    }
    return false;
}

static void refuse(const Engine *engine, Model *model, Goal goal, const PlanCost *least, Error *error) {
    MemoryChoices choices = least->choices;
    Footprint need = least->need;
    error_set(error, STATUS_ENVIRONMENT,
              "the step does not fit in --memory-limit %s. At best (%d micro-batch%s, %s recomputation) a "
              "rank needs %s:\n"
              "  %10s  weights\n  %10s  optimizer state\n  %10s  activations and gradients\n  %10s  buffers",
              phrase_bytes(engine->how.memory_limit).text, choices.micro_batches,
              choices.micro_batches == 1 ? "" : "es", choices.recomputes ? "with" : "no",
              phrase_bytes(need.total).text, phrase_bytes(need.weights).text, phrase_bytes(need.state).text,
              phrase_bytes(need.arena).text, phrase_bytes(need.scratch).text);
    // A plan that shares another's weights has their types and their mesh.
    if (!engine->owner) {
        Adviser adviser = {engine, request_like(model, goal), choices};
        bool types_help = advise_types(&adviser, error),
             ranks_help = advise_ranks(&adviser, need.total, error);
        if (!types_help && !ranks_help)
            error_append(error, "\nneither narrower types nor more ranks alone make it fit");
    }
    if (least->refusal.status) error_append(error, "\nnote: %s", least->refusal.message);
}

bool fit_memory(const Engine *engine, Model *model, Goal goal, MemoryChoices *choices, Error *error) {
    PlanCost least = search(engine, model, goal);
    *choices = least.choices;
    if (least.need.total == INT64_MAX)
        *error = least.refusal;
    else if (least.need.total > engine->how.memory_limit)
        refuse(engine, model, goal, &least, error);
    else if (choices->recomputes && !engine->how.recompute)
        *choices = recompute_less(engine, model, goal, *choices);
    return least.need.total <= engine->how.memory_limit;
}
