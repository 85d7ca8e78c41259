#include "engine/rates.h"

#include "codegen/emit.h"
#include "ir/build.h"

// Weights are cleared twice, so that their pages exist.
double best_seconds(const Engine *engine, Program *program, Error *error) {
    enum { RUNS = 8 };
    Device device = {engine->device->kind, engine->device->threads};
    double best = INFINITY;
    Executable *executable = error->status ? NULL : device_load(&device, program, error);
    bool ok = executable && device_clear(&device, SPACE_WEIGHTS, program->weight_bytes, error);
    for (int run = 0; ok && run < RUNS; run++) {
        double start = seconds_now();
        ok = device_run(&device, executable, &(StepSettings){0}, false, error);
        best = fmin(best, seconds_now() - start);
    }
    device_close(&device);
    program_free(program);
    return best;
}

// Returns bytes or FLOPs a second, on a square parameter.
static double exercise(const Engine *engine, Exercise kind, int64_t side, Error *error) {
    Arena names = {0};
    Builder b = builder_new(&names, error);
    Variable param = {
        {"w", kind == MULTIPLYING && engine->how.autocast ? precision_of(&engine->how).autocast : F32,
         SHAPE(side, side)}};
    Signature signature = {.params = {&param, 1}, .weight_bytes = tensor_bytes(&param.tensor)};
    Node *w = ir_stored(&b, &op_param, 0, param.tensor);
    b.phase = kind == UPDATING ? PHASE_UPDATE : PHASE_FORWARD;
    graph_add_root(b.graph, kind == UPDATING
                                ? (Root){ROOT_UPDATE, "w", ir_shift(&b, w, 1), w}
                                : (Root){ROOT_RESULT, "sums",
                                         ir_sum(&b, kind == READING ? w : ir_matmul(&b, w, w), axis_bit(1))});
    PassContext context = {&signature, .loss_root = -1, .error = error, .target = engine->target.kind,
                           .tf32 = engine->how.tf32};
    Fusion *fusion = plan_step(b.graph, &context);
    Program *program = program_new();
    bool ok = fusion && emit_program(fusion, engine->target, &context, program);
    fusion_free(fusion);
    graph_free(b.graph);
    arena_free(&names);
    double work = kind == MULTIPLYING ? 2 * pow((double)side, 3)
                                      : (double)(signature.weight_bytes * (kind == UPDATING ? 2 : 1));
    return work / best_seconds(engine, program, error) * ok;
}

// It grows until it takes long enough to trust, or fills more than any cache holds.
double exercise_fully(const Engine *engine, Exercise kind, Error *error) {
    enum { SMALLEST_SIDE = 128, LARGEST_SIDE = 8192 };
    const double long_enough = 2e-3;
    for (int64_t side = target_traits[engine->target.kind].is_accelerator ? SMALLEST_SIDE : LARGEST_SIDE;;
         side *= 4) {
        double rate = exercise(engine, kind, side, error),
               least_work = (double)(side * side) * (kind == MULTIPLYING ? (double)side : 4);
        if (error->status || side >= LARGEST_SIDE || least_work / rate > long_enough) return rate;
    }
}

Ceilings measure_plain_rates(const Engine *engine, Error *error) {
    enum { PRODUCT_SIDE = 1024, PASS_SIDE = 4096 };
    if (target_traits[engine->target.kind].is_accelerator)
        return (Ceilings){exercise_fully(engine, MULTIPLYING, error),
                          exercise_fully(engine, UPDATING, error)};
    return (Ceilings){exercise(engine, MULTIPLYING, PRODUCT_SIDE, error),
                      exercise(engine, UPDATING, PASS_SIDE, error)};
}
