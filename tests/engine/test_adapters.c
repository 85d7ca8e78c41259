// Adapters and checkpoints are never passed over, or taken to mean something else.
#include "support/support.h"

#define TRAIN "tpcc train m.json --data data --threads 1 --quiet"
#define LORA_RUN TRAIN " --weights base --lora a --keep 2 --save-every 1 -o run"
#define RUN "tpcc run m.json --inputs data --threads 1"

static int train_a_base(void **state) {
    shell(0, "rm -rf base run again first merged merged? right");
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 2, 'D': 2, 'gain': 'D/2', 'half': 'B/2', 'rest': 'B-half'}, "
               "'batch': 'B', 'inputs': {'x': {'shape': ['B', 'D']}}, 'params': {"
               "'a.weight': {'shape': ['D', 'D'], 'init': {'normal': 1}}, "
               "'b': {'shape': ['D'], 'init': 'ones'}}, 'nodes': ["
               "{'out': 'y', 'op': 'linear', 'in': ['x', 'a.weight', 'b']}, "
               "{'out': 'y', 'op': 'mul', 'in': ['y', {'expr': 'gain'}]}, "
               "{'out': 'loss', 'op': 'mse_loss', 'in': ['y', 'x']}], 'outputs': ['y'], "
               "'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 0.01}}");
    WRITE_TENSORS("data", {"x", F32, SHAPE(2, 2), VALUES(1, 2, -1, 0.5)});
    shell(0, TRAIN " --steps 0 -o base");
    return 0;
}

static void resuming_notices_what_alters_the_state(void **state) {
    shell(0, LORA_RUN " --steps 1");
    static const char *const changes[][2] = {{"--lora-alpha 64", "--lora-rank was 2, but is now 8"},
                                             {"--lora-rank 4", "from another model"},
                                             {"--unfreeze b", "other parameters are trained"}};
    for (int i = 0; i < COUNT_OF(changes); i++)
        expect_contains(shell(2, LORA_RUN " --steps 2 --resume %s", changes[i][0]), changes[i][1]);
    assert_string_equal(shell(0, LORA_RUN " --steps 2 --resume --lora-alpha 16 -D B=4"), "");
    expect_contains(shell(0, LORA_RUN " --steps 3 --resume --lora-alpha 4 --allow-changes"), "is now 0.5");
    expect_contains(shell(2, "sed -i s,D/2,D/4, m.json && " LORA_RUN " --steps 4 --resume --lora-alpha 4"),
                    "gain was 1, but is now 0.5");
}

static void resuming_notices_another_base_but_needs_none(void **state) {
    shell(0, LORA_RUN " --steps 1 && " TRAIN " --steps 0 --seed 1 --overwrite -o base");
    expect_contains(shell(2, LORA_RUN " --steps 2 --resume"), "other values for the frozen 'a.weight'");
    assert_string_equal(shell(0, "rm -r base && " LORA_RUN " --steps 2 --resume"), "");
}

static void another_momentum_draws_a_warning(void **state) {
    shell(0, "sed -i 's/\"lr\"/\"momentum\": 0.9, &/' m.json && " TRAIN " --steps 1 -o run");
    expect_contains(shell(0, "sed -i s/0.9/0.5/ m.json && " TRAIN " --steps 2 --resume -o run"),
                    "momentum was 0.9, but is now 0.5");
}

static void kept_checkpoints_run_and_merge(void **state) {
    shell(0, LORA_RUN " --steps 1 && cp -r run first && " LORA_RUN " --steps 2 --resume");
    shell(0, "mv run/checkpoint-0000000001.safetensors kept");
    assert_string_equal(
        shell(0, RUN " --lora a --weights kept -o got && " RUN " --lora a --weights first -o want"), "");
    shell(0, "tpcc diff got want && tpcc merge kept -o merged && tpcc merge first -o right && "
             "tpcc diff merged/model.safetensors right/model.safetensors");
    expect_contains(shell(2, RUN " --weights kept -o x"), "repeat the run's --lora flags");
    shell(0, "rm first/model.safetensors && " RUN " --lora a --weights first -o got && tpcc diff got want");
    expect_contains(shell(2, "truncate -s -4 first/checkpoint.safetensors && "
                             "printf XXXX >>first/checkpoint.safetensors && tpcc merge first -o x"),
                    "fails its checksum");
}

static void adapters_need_a_base_and_must_be_used(void **state) {
    expect_contains(shell(0, TRAIN " --lora a --steps 1 -o run"), "frozen at its random initial values");
    WRITE_TENSORS("peft", {"base_model.model.a.lora_A.weight", F32, SHAPE(1, 2), VALUES(1, 2)});
    for (int i = 0; i < 2; i++)
        expect_contains(shell(2, RUN " %s --weights base --weights peft -o x", i ? "--lora a" : ""),
                        "the model uses none of them");
}

static void a_config_sends_transformers_away_only_from_adapters(void **state) {
    write_json("base/config.json", "{'model_type': 'llama', 'rate': 1.0}");
    shell(0, LORA_RUN " --steps 1");
    expect_contains(read_text("run/config.json"), "\"transformers_weights\": \"these-weights-have-LoRA");
    shell(0, TRAIN " --weights run --lora a --steps 1 -o again && cmp run/config.json again/config.json");
    static const char *const sources[] = {"run", "run/model.safetensors", "run/checkpoint.safetensors"};
    for (int i = 0; i < COUNT_OF(sources); i++)
        shell(0, "tpcc merge %s -o merged%d && cmp base/config.json merged%d/config.json", sources[i], i, i);
    write_json("run/config.json", "{'model_type': 'llama', 'rate': 1.0, 'transformers_weights': 'last'}");
    shell(0, "tpcc merge run -o merged && cmp base/config.json merged/config.json");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(resuming_notices_what_alters_the_state, train_a_base),
        cmocka_unit_test_setup(resuming_notices_another_base_but_needs_none, train_a_base),
        cmocka_unit_test_setup(another_momentum_draws_a_warning, train_a_base),
        cmocka_unit_test_setup(kept_checkpoints_run_and_merge, train_a_base),
        cmocka_unit_test_setup(adapters_need_a_base_and_must_be_used, train_a_base),
        cmocka_unit_test_setup(a_config_sends_transformers_away_only_from_adapters, train_a_base),
    };
    return RUN_TESTS(tests);
}
