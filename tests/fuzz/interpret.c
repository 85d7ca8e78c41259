// Writes interpreted.safetensors: what the f64 interpreter makes of the results and gradients of the case in
// this folder. Nothing that decides how to compute them takes part.
//
// Given a mesh's flags, it also interprets each rank's graph, and fails unless they agree with the whole
// step.
#include "ir/interpret.h"

#include "engine/arguments.h"
#include "support/simulation.h"

static const Scalar *feed(void *context, const Node *source) {
    const Signature *signature = context;
    int64_t index = source->attrs[SOURCE_VALUE].i;
    Scalar *values = NEW_ARRAY(&test_arena, Scalar, node_size(source));
    if (source->op == &op_setting) return values;
    TestTensor stored = source->op == &op_input
                            ? read_tensor("inputs.safetensors", signature->inputs.items[index].tensor.name)
                            : read_tensor("weights.safetensors", signature->params.items[index].tensor.name);
    for (int64_t i = 0; i < node_size(source); i++)
        values[i] = dtype_is_float(source->dtype) ? (Scalar){.f = stored.values[i]}
                                                  : (Scalar){.i = (int64_t)stored.values[i]};
    return values;
}

static void interpret_mesh(const char *const *flags, Goal goal) {
    Error error = {0};
    Arguments arguments;
    EXPECT(parse_arguments(COMPILE, "tpcc-interpret", flags, &arguments, &error), &error);
    const How *how = &arguments.engine.how;
    MemoryChoices memory = {(int)how->micro_batches, .keeps_gathered = how->keep_gathered};
    if (how->recompute) memory = recomputing(memory, word_index(recompute_names, how->recompute));

    Simulation s;
    simulation_open(&s, &(EngineOptions){"model.json", .target = "cpu"}, goal);
    s.folder = ".";
    s.step = build_step(s.model->builder.graph, &s.context);
    simulation_run_whole(&s);
    expect_division_agrees(&s, mesh_of(how), memory);
    simulation_close(&s);
    arena_free(&arguments.arena);
}

int main(int count, char **words) {
    if (count > 1) {
        interpret_mesh((const char *const *)words + 1, GOAL_GRADIENTS);
        interpret_mesh((const char *const *)words + 1, GOAL_TRAIN);
    }
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &(EngineOptions){"model.json", .target = "cpu"}, &error), &error);
    Model *model = engine_lower(&engine, &(Request){GOAL_GRADIENTS}, &error);
    EXPECT(model, &error);
    PassContext context = engine_pass_context(&engine, model, GOAL_GRADIENTS, &error);
    Graph *step = build_step(model->builder.graph, &context);
    Scalar **values = step ? interpret(step, (Feed){feed, &model->signature}, &test_arena, &error) : NULL;
    EXPECT(values, &error);
    TestTensor *results = NEW_ARRAY(&test_arena, TestTensor, step->roots.count);
    for (int i = 0; i < step->roots.count; i++) {
        const Node *node = step->roots.items[i].value;
        double *numbers = NEW_ARRAY(&test_arena, double, node_size(node));
        for (int64_t j = 0; j < node_size(node); j++) numbers[j] = scalar_number(values[i][j], node->dtype);
        results[i] = (TestTensor){step->roots.items[i].name, node->dtype, node->shape, numbers};
    }
    write_tensors("interpreted.safetensors", results, step->roots.count);
    graph_free(step);
    model_free(model);
    engine_close(&engine);
    arena_free(&test_arena);
}
