// --memory-limit: the cheapest recomputation and micro-batching with which a step fits.
#include "engine/fit_memory.h"

#include "codegen/emit.h"

// Of the first rank, which has the largest shares, so that every rank chooses alike. The total is INT64_MAX
// if the model cannot be divided so.
static Footprint measure(const Engine *engine, const Model *model, Goal goal, MemoryChoices choices,
                         Error *refusal) {
    Program *program = program_new();
    PassContext context = engine_pass_context(engine, model, goal, refusal);
    context.memory = choices;
    context.only_sizes = true;
    Fusion *fusion = run_pipeline(model->builder.graph, &context);
    Footprint need = {.total = INT64_MAX};
    if (fusion && emit_program(fusion, engine->target, &context, program))
        need = program_footprint(program, engine->device->threads);
    fusion_free(fusion);
    program_free(program);
    return need;
}

static bool refuse(const Engine *engine, Footprint least, MemoryChoices choices, const Error *refusal,
                   Error *error) {
    error_set(error, STATUS_ENVIRONMENT,
              "the step does not fit in --memory-limit %s. At best (%d micro-batch%s, %s recomputation) a "
              "rank needs %s:\n"
              "  %10s  weights\n  %10s  optimizer state\n  %10s  activations and gradients\n  %10s  buffers",
              phrase_bytes(engine->memory_limit).text, choices.micro_batches,
              choices.micro_batches == 1 ? "" : "es", choices.recomputes ? "with" : "no",
              phrase_bytes(least.total).text, phrase_bytes(least.weights).text,
              phrase_bytes(least.state).text, phrase_bytes(least.arena).text,
              phrase_bytes(least.scratch).text);
    if (least.weights + least.state > least.arena)
        error_append(error, "\n--fsdp would divide the weights, their gradients and the optimizer state");
    if (refusal->status) error_append(error, "\nnote: %s", refusal->message);
    return false;
}

// Micro-batches come first: they add launches, but no arithmetic. What a flag has set is left alone.
bool fit_memory(const Engine *engine, Model *model, Goal goal, MemoryChoices *choices, Error *error) {
    Signature *signature = &model->signature;
    int rank = signature->mesh.rank;
    signature->mesh.rank = 0;
    signature_lay_out(signature);
    int64_t each = ceil_div(max64(signature->batch_size, 1), peers_count(signature->mesh, PEERS_DATA));
    int fewest = (int)max64(engine->memory.micro_batches, 1),
        most = engine->memory.micro_batches ? fewest : (int)min64(each, MOST_MICRO_BATCHES);
    Footprint least = {.total = INT64_MAX};
    Error refusal = {0};
    for (int recomputes = engine->memory.recomputes;
         recomputes <= (engine->memory.recomputes || !engine_has_flag(engine, "--recompute")); recomputes++)
        for (int turns = fewest; least.total > engine->memory_limit;
             turns = (int)min64(2 * (int64_t)turns, most)) {
            MemoryChoices tried = {turns, recomputes, engine->memory.keeps_gathered};
            Error cause = {0};
            Footprint need = measure(engine, model, goal, tried, &cause);
            if (cause.status) refusal = cause;
            if (need.total < least.total) {
                least = need;
                *choices = tried;
            }
            if (turns == most || cause.status || need.weights + need.state > engine->memory_limit) break;
        }
    signature->mesh.rank = rank;
    signature_lay_out(signature);
    if (least.total == INT64_MAX) *error = refusal;
    return least.total <= engine->memory_limit ||
           (least.total < INT64_MAX && refuse(engine, least, *choices, &refusal, error));
}
