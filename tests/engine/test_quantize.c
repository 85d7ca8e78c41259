// --quantize gives the model whose frozen matrices were rounded so, whatever else is asked of the step.
#include "support/support.h"

#define LORA "--lora q_proj --lora down_proj --lora-rank 2"
#define RUN "tpcc run m.json --inputs data --grads " LORA
#define TRAIN "tpcc train m.json --data data --quiet --lr 0.01 " LORA

static const char *const formats[] = {"bf16", "q8_0", "q4_0"};

// Rows have two and three blocks, and the 67 tokens divide evenly over no mesh.
static int make_a_base(void **state) {
    shell(0, "rm -rf base run whole merged");
    write_json("config.json",
               "{'model_type': 'llama', 'vocab_size': 67, 'hidden_size': 64, 'intermediate_size': 96, "
               "'num_attention_heads': 2, 'num_hidden_layers': 1, 'tie_word_embeddings': true, "
               "'initializer_range': 0.1}");
    WRITE_TENSORS("data", {"input_ids", I32, SHAPE(4, 9), random_values(36, 67, 1)},
                  {"targets", I32, SHAPE(4, 9), random_values(36, 67, 2)});
    shell(0, "tpcc import config.json -o m.json && tpcc train m.json --data data --steps 0 -o base");
    return 0;
}

static void expect_alike(const char *got, const char *want, double tolerance) {
    Strings names = tensor_names(want);
    for (int i = 0; i < names.count; i++) expect_tensor(got, read_tensor(want, names.items[i]), tolerance);
}

// A run saves the rounded values, so its folder is the reference, which needs no flag.
static void expect_the_rounded_model(const char *format, const char *flags) {
    shell(0, TRAIN " --weights base --quantize %s --steps 2 --overwrite -o run", format);
    shell(0, RUN " --weights run --target cpu -o want");
    shell(0, RUN " --weights run --quantize %s %s -o got", format, flags);
    expect_alike("got", "want", 1e-5);
}

static void each_format_gives_the_rounded_model(void **state) {
    static const double errors[][2] = {{1e-3, 3e-3}, {3e-3, 1e-2}, {0.05, 0.12}};
    const char *name = "model.layers.0.mlp.up_proj.weight";
    for (int i = 0; i < COUNT_OF(formats); i++) {
        expect_the_rounded_model(formats[i], "");
        TestTensor rounded = read_tensor("run/model.safetensors", name);
        double error = relative_error(rounded.values, read_tensor("base/model.safetensors", name).values,
                                      shape_size(rounded.shape), 0);
        assert_true(error > errors[i][0] && error < errors[i][1]);
    }
}

static void saving_memory_changes_nothing(void **state) {
    expect_the_rounded_model("q4_0", "--micro-batches 2 --recompute all");
}

static void meshes_change_nothing(void **state) {
    if (lacks_mpi()) skip();
    expect_the_rounded_model("q4_0", "--fsdp 2 --tp 2");
    expect_the_rounded_model("q8_0", "--tp 3");
    expect_the_rounded_model("bf16", "--fsdp 2");
}

static void autocast_rounds_the_values_that_blocks_hold(void **state) {
    shell(0, TRAIN " --weights base --quantize q8_0 --steps 2 -o run");
    shell(0, RUN " --weights run --autocast bf16 -o want");
    shell(0, RUN " --weights run --autocast bf16 --quantize q8_0 -o got");
    expect_alike("got", "want", 1e-2);
}

static void a_run_resumes_to_the_same_bits_and_merges(void **state) {
    shell(0, TRAIN " --weights base --quantize q4_0 --steps 4 -o whole");
    shell(0, TRAIN " --weights base --quantize q4_0 --steps 2 -o run");
    assert_string_equal(shell(0, TRAIN " --weights base --quantize q4_0 --steps 4 --resume -o run"), "");
    shell(0, "cmp run/model.safetensors whole/model.safetensors");
    expect_contains(shell(2, TRAIN " --weights base --quantize q8_0 --steps 5 --resume -o run"),
                    "--quantize");
    shell(0, "tpcc merge run -o merged && tpcc run m.json --inputs data --weights merged -o want");
    shell(0, RUN " --weights run --quantize q4_0 -o got");
    expect_alike("got", "want", 1e-5);
}

static void what_is_left_whole_is_named(void **state) {
    expect_contains(shell(0, "tpcc train m.json --data data --quantize q8_0 --steps 1 -o run"),
                    "no matrix is frozen");
    shell(0, "sed -i s/96/100/ config.json && tpcc import config.json -o m.json");
    expect_contains(shell(0, RUN " --quantize q8_0 -o got"),
                    "leaves 1 matrix in f32, starting with 'model.layers.0.mlp.down_proj.weight' [64, 100]");
}

static void lora_on_a_large_llama_fits_a_small_machine(void **state) {
    write_json("config.json",
               "{'model_type': 'llama', 'vocab_size': 128256, 'hidden_size': 4096, "
               "'intermediate_size': 14336, 'num_attention_heads': 32, 'num_key_value_heads': 8, "
               "'num_hidden_layers': 32, 'max_position_embeddings': 8192}");
    shell(0, "tpcc import config.json -o m.json");
    const char *inspect = "tpcc inspect m.json --target cpu --threads 2 -D B=1 -D T=2048 --lora '*_proj' "
                          "--recompute all --json --quantize";
    assert_true(json_figure(shell(0, "%s bf16", inspect), "peak_bytes") <= 18 * 0x1p30);
    assert_true(json_figure(shell(0, "%s q4_0", inspect), "peak_bytes") <= 7 * 0x1p30);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(each_format_gives_the_rounded_model, make_a_base),
        cmocka_unit_test_setup(saving_memory_changes_nothing, make_a_base),
        cmocka_unit_test_setup(meshes_change_nothing, make_a_base),
        cmocka_unit_test_setup(autocast_rounds_the_values_that_blocks_hold, make_a_base),
        cmocka_unit_test_setup(a_run_resumes_to_the_same_bits_and_merges, make_a_base),
        cmocka_unit_test_setup(what_is_left_whole_is_named, make_a_base),
        cmocka_unit_test(lora_on_a_large_llama_fits_a_small_machine),
    };
    return RUN_TESTS(tests);
}
