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

#define SMALL_RUN TRAIN " --lora all-linear --adapters-only -o again"

static void a_small_run_is_the_whole_one(void **state) {
    shell(0, LORA_RUN " --steps 3 && " SMALL_RUN " --weights base --steps 1 && " SMALL_RUN
                      " --steps 3 --resume");
    assert_int_equal(tensor_names("again/model.safetensors").count, 2);
    assert_int_equal(tensor_names("again/checkpoint.safetensors").count, 2);
    shell(0, RUN " --lora a --weights run -o want");
    assert_string_equal(shell(0, RUN " --weights again -o got"), "");
    shell(0, "tpcc diff got want && " RUN
             " --weights again/checkpoint.safetensors -o got && tpcc diff got want");
    shell(0, "tpcc merge again -o merged && tpcc merge run -o right && "
             "tpcc diff right/model.safetensors merged/model.safetensors");
}

static void a_checkpoint_may_be_the_base(void **state) {
    shell(0, SMALL_RUN " --weights base/checkpoint.safetensors --steps 1 && " RUN " --weights again -o got");
    shell(0, LORA_RUN " --steps 1 && " RUN " --lora a --weights run -o want && tpcc diff got want");
}

static void a_small_run_needs_its_own_base(void **state) {
    expect_contains(shell(2, TRAIN " --weights base --adapters-only --steps 1 -o run"),
                    "nothing to leave out");
    shell(0, SMALL_RUN " --weights base --steps 1 && " RUN " --weights again -o want");
    expect_contains(shell(2, TRAIN " --weights again --steps 1 --overwrite -o base"), "would replace");
    expect_contains(shell(2, "mv base first && " RUN " --weights again -o got"), "is gone");
    shell(0, RUN " --weights first --weights again -o got && tpcc diff got want");
    expect_contains(shell(2, TRAIN " --steps 0 --seed 1 -o base && " RUN " --weights again -o got"),
                    "another base");
    shell(0, SMALL_RUN " --weights first --steps 2 --resume && " RUN " --weights again -o got");
    expect_contains(shell(2, SMALL_RUN " --weights base --steps 3 --resume"), "other values for the frozen");
}

static void write_peft(const char *settings) {
    shell(0, "mkdir -p again");
    write_json("again/adapter_config.json",
               FORMAT("{'peft_type': 'LORA', 'r': 1, 'lora_alpha': 3, %s}", settings));
    WRITE_TENSORS("again/adapter_model.safetensors",
                  {"base_model.model.a.lora_A.weight", F32, SHAPE(1, 2), VALUES(1, 0)},
                  {"base_model.model.a.lora_B.weight", F32, SHAPE(2, 1), VALUES(0, 2)});
}

static void pefts_adapters_are_read_or_refused(void **state) {
    write_peft("'use_dora': false, 'rank_pattern': {}");
    shell(0, RUN " --weights base -o want && " RUN " --weights base --weights again -o got");
    const double *plain = read_tensor("want", "y").values;
    expect_tensor("got",
                  (TestTensor){"y", F32, SHAPE(2, 2), VALUES(plain[0], plain[1] + 6, plain[2], plain[3] - 6)},
                  1e-6);
    expect_contains(shell(2, RUN " --weights base --weights again --lora a --lora-rank 1 -o x"),
                    "alpha / rank = 3, not 2");
    static const char *const refused[][2] = {{"'use_dora': true", "use_dora"},
                                             {"'alpha_pattern': {'a': 2}", "alpha_pattern"},
                                             {"'init_lora_weights': 'pissa'", "changes the base"}};
    for (int i = 0; i < COUNT_OF(refused); i++) {
        write_peft(refused[i][0]);
        expect_contains(shell(2, RUN " --weights base --weights again -o x"), refused[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(resuming_notices_what_alters_the_state, train_a_base),
        cmocka_unit_test_setup(resuming_notices_another_base_but_needs_none, train_a_base),
        cmocka_unit_test_setup(another_momentum_draws_a_warning, train_a_base),
        cmocka_unit_test_setup(a_small_run_is_the_whole_one, train_a_base),
        cmocka_unit_test_setup(a_checkpoint_may_be_the_base, train_a_base),
        cmocka_unit_test_setup(a_small_run_needs_its_own_base, train_a_base),
        cmocka_unit_test_setup(pefts_adapters_are_read_or_refused, train_a_base),
        cmocka_unit_test_setup(kept_checkpoints_run_and_merge, train_a_base),
        cmocka_unit_test_setup(adapters_need_a_base_and_must_be_used, train_a_base),
        cmocka_unit_test_setup(a_config_sends_transformers_away_only_from_adapters, train_a_base),
    };
    return RUN_TESTS(tests);
}
