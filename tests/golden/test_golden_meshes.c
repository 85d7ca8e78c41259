// Every golden case on several meshes, in the interpreter, against its own whole step.
#include "support/simulation.h"

static const struct {
    Mesh mesh;
    MemoryChoices memory;
} divisions[] = {
    {{.fsdp = 3}},
    {{.tp = 3}},
    {{.tp = 2, .fsdp = 2}, {.recomputes = true}},
    {{.fsdp = 2, .dp = 2}},
    {{.tp = 2}, {.micro_batches = 3}},
    {{.fsdp = 2}, {.micro_batches = 2}},
};

enum { MOST = 4 };

static void keep_legal_graph(void *context, const char *pass, const Graph *graph) {
    Graph **kept = context;
    if (!strcmp(pass, "legalize")) *kept = graph_decompose(graph, &(Error){0});
}

// After every pass that makes a graph. NULL after an error.
static Graph *graph_of_rank(Simulation *s, int rank, MemoryChoices memory) {
    Graph *legal = NULL;
    PassContext context = s->context;
    context.memory = memory;
    context.observer = (Observer){keep_legal_graph, &legal};
    s->model->signature.mesh.rank = rank;
    fusion_free(plan_step(s->step, &context));
    return legal;
}

static void expect_division_agrees(Simulation *s, Mesh mesh, MemoryChoices memory) {
    Signature *signature = &s->model->signature;
    signature->mesh = mesh;
    for (Variable *param = signature->params.items; param < END_OF(signature->params); param++)
        memset(param->splits, 0, sizeof param->splits);
    EXPECT(choose_param_splits(s->model->builder.graph, signature, &s->error), &s->error);
    signature_lay_out(signature);
    Graph *graphs[MOST];
    for (int rank = 0; rank < mesh_size(mesh); rank++) {
        graphs[rank] = graph_of_rank(s, rank, memory);
        EXPECT(graphs[rank], &s->error);
    }
    // Constants fold in f32.
    const char *fault = simulation_fault(s, graphs, 1e-5);
    if (fault)
        fail_test(FORMAT("%s with tp %d, fsdp %d, dp %d and %d micro-batches: %s", s->folder, mesh.tp,
                         mesh.fsdp, mesh.dp, memory.micro_batches, fault));
}

static void every_case_agrees_on_every_mesh(void **state) {
    Strings folders = find_sources("tests/golden/cases/*");
    for (int f = 0; f < folders.count; f++) {
        const char *folder = folders.items[f];
        bool trains = path_exists(FORMAT("%s/expected-train.safetensors", folder));
        bool mixes_examples = ends_with(folder, "batch-statistics");
        Simulation s;
        simulation_open(&s, &(EngineOptions){.path = FORMAT("%s/model.json", folder), .target = "cpu"},
                        trains ? GOAL_TRAIN : GOAL_GRADIENTS);
        s.folder = folder;
        s.step = build_step(s.model->builder.graph, &s.context);
        simulation_run_whole(&s);
        for (int d = 0; d < COUNT_OF(divisions); d++)
            if (!divisions[d].memory.micro_batches || (trains && !mixes_examples))
                expect_division_agrees(&s, divisions[d].mesh, divisions[d].memory);
        simulation_close(&s);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_case_agrees_on_every_mesh)};
    return RUN_TESTS(tests);
}
