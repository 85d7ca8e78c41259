// Which programs a plan file holds, so that it runs where there is no compiler.
#include "engine/engine.h"

enum { MOST_RANKS_AHEAD = 8, MOST_LONE_OUTPUTS = 4 }; // further ranks compile their own parts when they start

// A prediction has no labels, so it asks for outputs without the loss: all of them, or one.
static bool compile_predictions(Engine *engine, const Model *model, int64_t batch, Error *error) {
    const Strings *outputs = &model->outputs;
    bool ok = !outputs->count ||
              engine_program(engine, &(Request){GOAL_FORWARD, .outputs = *outputs, .batch = batch}, error);
    for (int i = 0; ok && i < outputs->count && outputs->count <= MOST_LONE_OUTPUTS; i++)
        ok = engine_program(
            engine, &(Request){GOAL_FORWARD, .outputs = {&outputs->items[i], 1}, .batch = batch}, error);
    return ok;
}

static bool compile_batch(Engine *engine, const Model *model, Request step, int64_t batch, Error *error) {
    step.batch = batch;
    return engine_program(engine, &step, error) &&
           engine_program(engine, &(Request){GOAL_FORWARD, .batch = batch}, error) &&
           (!engine->plan.inference || compile_predictions(engine, model, batch, error));
}

static bool takes_one_example(Engine *engine) {
    Model *model = engine_lower(engine, &(Request){GOAL_FORWARD, .batch = 1}, &(Error){0});
    bool takes = model;
    model_free(model);
    return takes;
}

static bool compile_rank(Engine *engine, const Counts *more_batches, Error *error) {
    Request step;
    Model *model = engine_main_request(engine, &step, error) ? engine_lower(engine, &step, error) : NULL;
    bool ok = model && compile_batch(engine, model, step, 0, error) &&
              (model->signature.batch_dim || !more_batches->count ||
               FAIL(error, "--also-batch needs a model with a \"batch\""));
    if (ok && engine->plan.inference && model->signature.batch_dim && takes_one_example(engine))
        ok = compile_batch(engine, model, step, 1, error);
    for (int i = 0; ok && i < more_batches->count; i++)
        ok = compile_batch(engine, model, step, more_batches->items[i], error);
    model_free(model);
    return ok;
}

bool engine_write_plan(Engine *engine, const Counts *more_batches, const char *path, Error *error) {
    Plan *plan = &engine->plan;
    Mesh *mesh = &engine->device->mesh;
    bool ok = true;
    for (; ok && mesh->rank < (mesh_size(*mesh) <= MOST_RANKS_AHEAD ? mesh_size(*mesh) : 1); mesh->rank++)
        ok = compile_rank(engine, more_batches, error);
    mesh->rank = 0;
    plan->files.count = 0;
    for (int i = 0; i < engine->sources.files.count; i++)
        VEC_PUSH(&plan->arena, plan->files,
                 (PlanEntry){engine->sources.files.items[i].name, engine->sources.files.items[i].text});
    return ok && plan_write(plan, path, error);
}
