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
    {{.cp = 3}},
    {{.pp = 3}, {.micro_batches = 3}},
    {{.pp = 2, .fsdp = 2}},
    {{.pp = 2, .tp = 2}, {.recomputes = true}},
    {{.cp = 2, .tp = 2}},
    {{.cp = 2, .fsdp = 2}, {.micro_batches = 2, .recomputes = true}},
};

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
