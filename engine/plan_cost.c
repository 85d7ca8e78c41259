#include "engine/plan_cost.h"

#include "codegen/emit.h"
#include "passes/shard/shard.h"

static double total_seconds(ModelledTime time) { return time.computing + time.communicating; }

static void add_stage(PlanCost *cost, const Program *program, Footprint need, ModelledTime time) {
    double flops = 0, moved_bytes = 0;
    for (int i = 0; i < program->launches.count; i++) {
        double turns = (double)program->launches.items[i].turns;
        flops += turns * (double)launch_kernel(program, i)->flops;
        moved_bytes += turns * (double)launch_kernel(program, i)->bytes;
    }
    cost->flops = fmax(cost->flops, flops);
    cost->moved_bytes = fmax(cost->moved_bytes, moved_bytes);
    cost->launches += program->launches.count;
    if (need.total > cost->need.total) cost->need = need;
    if (total_seconds(time) > total_seconds(cost->time)) cost->time = time;
}

PlanCost plan_cost(const Engine *engine, Model *model, Goal goal, MemoryChoices choices,
                   const Machine *machine) {
    PlanCost cost = {choices};
    Signature *signature = &model->signature;
    const Mesh own = signature->mesh;
    PassContext context = engine_pass_context(engine, model, goal, &cost.refusal);
    context.memory = choices;
    context.only_sizes = true;
    DividedStep divided = {0};
    context.divided = &divided;
    for (int stage = 0; stage < peers_count(own, PEERS_PP) && !cost.refusal.status; stage++) {
        signature->mesh.rank = stage * stage_size(own);
        signature_lay_out(signature);
        Program *program = program_new();
        Fusion *fusion = run_pipeline(model->builder.graph, &context);
        if (fusion && emit_program(fusion, engine->target, &context, program)) {
            cost.stages[stage] = program_footprint(program, engine->device->threads);
            add_stage(&cost, program, cost.stages[stage],
                      machine ? model_program(machine, signature->mesh, program) : (ModelledTime){0});
        }
        fusion_free(fusion);
        program_free(program);
    }
    divided_step_free(&divided);
    if (cost.refusal.status) cost.need.total = INT64_MAX;
    signature->mesh = own;
    signature_lay_out(signature);
    return cost;
}

Engine engine_on_mesh(const Engine *engine, Mesh mesh, Device *device) {
    *device = (Device){.mesh = mesh, .threads = engine->device->threads};
    Engine other = *engine;
    other.device = device;
    other.owner = NULL;
    other.warnings = (Sink){0};
    other.resident = other.partitioned = NULL;
    return other;
}

bool estimate_step(Engine *engine, const Request *request, StepCost *cost, Error *error) {
    Model *model = engine_lower(engine, request, error);
    if (!model) return false;
    MemoryChoices choices = engine_pass_context(engine, model, request->goal, error).memory;
    PlanCost planned = plan_cost(engine, model, request->goal, choices, NULL);
    model_free(model);
    *cost = (StepCost){planned.need.total, planned.flops, planned.moved_bytes};
    if (planned.refusal.status) *error = planned.refusal;
    return !error->status;
}
