// --tp splits a fused QKV whose segments differ in size.
#include <string.h>

#include "support/simulation.h"

// The projection out is declared first, as in Phi-3.
static void import_model(int heads, int key_heads) {
    write_json(
        "config.json",
        FORMAT("{'model_type': 'phi3', 'hidden_size': %d, 'intermediate_size': 8, 'num_hidden_layers': 1, "
               "'num_attention_heads': %d, 'num_key_value_heads': %d, 'vocab_size': 128, 'pad_token_id': 0}",
               4 * heads, heads, key_heads));
    shell(0, "tpcc import . -o m.json");
}

static int count_collectives(const char *flags) {
    const char *list =
        strstr(shell(0, "tpcc inspect m.json -D T=8 -D B=2 --json %s", flags), "collective_list");
    int count = 0;
    for (; (list = strstr(list + 1, "\"bytes\"")); count++) continue;
    return count;
}

// With groups of two, the keys and values together are as large as the queries.
static void it_costs_no_more_collectives_than_equal_segments(void **state) {
    import_model(4, 4);
    int with_equal = count_collectives("--tp 2");
    assert_true(with_equal > 0);
    for (int group = 2; group <= 3; group++) {
        import_model(2 * group, 2);
        expect_contains(shell(0, "tpcc inspect m.json -D T=8 --tp 2"),
                        FORMAT("tp on axis 0 in 2 units of %d = %d + 4 + 4", 4 * group + 8, 4 * group));
        assert_int_equal(count_collectives("--tp 2"), with_equal);
    }
}

static void every_mesh_agrees(void **state) {
    static const Mesh meshes[] = {{.tp = 2}, {.tp = 4}, {.tp = 3, .fsdp = 2}, {.tp = 3, .cp = 2}};
    import_model(6, 3);
    for (int trains = 0; trains < 2; trains++) {
        Simulation s;
        DimSetting dims[] = {{"T", "6"}, {"B", "2"}};
        simulation_open(&s,
                        &(EngineOptions){.path = "m.json", .target = "cpu", .dims = {dims, COUNT_OF(dims)}},
                        trains ? GOAL_TRAIN : GOAL_GRADIENTS);
        s.step = build_step(s.model->builder.graph, &s.context);
        simulation_run_whole(&s);
        for (int i = 0; i < COUNT_OF(meshes); i++) expect_division_agrees(&s, meshes[i], (MemoryChoices){0});
        simulation_close(&s);
    }
}

static void it_is_loaded_and_saved_whole(void **state) {
    if (lacks_mpi()) skip();
    import_model(6, 3);
    shell(0, "head -c 300 \"$SOURCE/train/train.c\" >text");
    const char *train = "tpcc train m.json -D T=8 -D B=2 --data text --lr 0.01 --resume";
    shell(0, "%s --steps 4 -o whole", train);
    shell(0, "%s --steps 2 -o parts && %s --steps 4 --tp 2 -o parts", train, train);
    expect_tensor("parts/model.safetensors",
                  read_tensor("whole/model.safetensors", "model.layers.0.self_attn.qkv_proj.weight"), 1e-4);
    const char *generate =
        "tpcc generate m.json --weights whole --tokens 84,104 --max-tokens 8 --temperature 0";
    assert_string_equal(shell(0, "%s --tp 2 2>/dev/null", generate), shell(0, "%s 2>/dev/null", generate));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_costs_no_more_collectives_than_equal_segments),
        cmocka_unit_test(every_mesh_agrees),
        cmocka_unit_test(it_is_loaded_and_saved_whole),
    };
    return RUN_TESTS(tests);
}
