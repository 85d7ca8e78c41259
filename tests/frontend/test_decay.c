// Which parameters of an imported model decay.
#include "support/support.h"

static void expect_only_matrices_decay(const char *path, Strings lora) {
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &(EngineOptions){path, .target = "cpu", .how.lora = lora}, &error), &error);
    Model *model = engine_lower(&engine, &(Request){GOAL_TRAIN}, &error);
    EXPECT(model, &error);
    int vectors = 0;
    for (const Variable *param = model->signature.params.items; param < END_OF(model->signature.params);
         param++) {
        bool is_vector = param->tensor.shape.rank == 1;
        if (param->decays == is_vector)
            fail_msg("%s %s", param->tensor.name, is_vector ? "decays" : "does not decay");
        vectors += is_vector;
    }
    assert_true(vectors > 0);
    model_free(model);
    engine_close(&engine);
}

static void norms_and_biases_do_not_decay_in_any_family(void **state) {
    static const char *const configs[][2] = {
        {"'model_type': 'gpt2'", "c_attn"},
        {"'model_type': 'opt'", "q_proj"},
        {"'model_type': 'opt', 'do_layer_norm_before': false, 'word_embed_proj_dim': 8", "q_proj"},
        {"'model_type': 'llama'", "q_proj"},
        {"'model_type': 'llama', 'attention_bias': true, 'mlp_bias': true", "q_proj"},
        {"'model_type': 'qwen2', 'num_key_value_heads': 2", "q_proj"},
    };
    for (int i = 0; i < COUNT_OF(configs); i++) {
        write_json(
            "config.json",
            FORMAT(
                "{'vocab_size': 9, 'hidden_size': 24, 'num_attention_heads': 4, 'num_hidden_layers': 2, %s}",
                configs[i][0]));
        shell(0, "tpcc import config.json -o m.json");
        Strings lora = {0};
        expect_only_matrices_decay("m.json", lora);
        VEC_PUSH(&test_arena, lora, configs[i][1]);
        expect_only_matrices_decay("m.json", lora);
    }
    expect_only_matrices_decay(find_sources("models/grpo-llama.json").items[0], (Strings){0});
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(norms_and_biases_do_not_decay_in_any_family)};
    return RUN_TESTS(tests);
}
