// The import command. golden/import_variants.py holds what it writes against transformers.
#include <string.h>

#include "support/support.h"

#define FILES SOURCE_FOLDER "/tests/files"

static void write_config(const char *folder, const char *more) {
    shell(0, "mkdir -p %s", folder);
    write_json(FORMAT("%s/config.json", folder), FORMAT("{'model_type': 'gpt2', 'n_embd': 8, 'n_head': 2, "
                                                        "'n_layer': 1, 'n_positions': 4, 'vocab_size': 20%s}",
                                                        more));
}

// Copies the tensors of `from`, without the prefix, into two shards.
static void write_bare_shards(const char *from, const char *folder) {
    Strings names = tensor_names(from);
    TestTensor *tensors = NEW_ARRAY(&test_arena, TestTensor, names.count);
    const char *index = "";
    for (int i = 0; i < names.count; i++) {
        tensors[i] = read_tensor(from, names.items[i]);
        tensors[i].name += strlen("transformer.");
        index =
            FORMAT("%s%s'%s': '%s.safetensors'", index, i ? ", " : "", tensors[i].name, i < 3 ? "a" : "b");
    }
    write_tensors(FORMAT("%s/a.safetensors", folder), tensors, 3);
    write_tensors(FORMAT("%s/b.safetensors", folder), tensors + 3, names.count - 3);
    write_json(FORMAT("%s/model.safetensors.index.json", folder), FORMAT("{'weight_map': {%s}}", index));
}

static void gpt2_loads_with_and_without_its_prefix(void **state) {
    write_config("full", "");
    write_config("bare", ", 'torch_dtype': 'float16'");
    shell(0,
          "echo {} >bare/tokenizer.json; tpcc import full -o full.json && tpcc train full.json --data '" FILES
          "/tokens.npy' --steps 1 -o full");
    write_bare_shards("full/model.safetensors", "bare");
    shell(0, "tpcc import bare -o bare.json && ! grep -q 'transformer\\.' bare.json");
    for (int i = 0; i < 4; i++)
        shell(0, "tpcc run %s.json --weights %s --inputs '" FILES "/tokens.npy' -o out%d && cmp out0 out%d",
              i / 2 ? "bare" : "full", i % 2 ? "bare" : "full", i, i);
    shell(0, "tpcc train bare.json --weights bare --data '" FILES
             "/tokens.npy' --steps 1 -o tuned && sed s/float16/float32/ bare/config.json | cmp - "
             "tuned/config.json && test -f "
             "tuned/tokenizer.json");
    assert_int_equal(read_tensor("tuned/model.safetensors", "h.0.attn.c_attn.weight").shape.dims[1], 24);
}

static void import_refuses_what_it_would_get_wrong(void **state) {
    static const char *const refusals[][2] = {
        {", 'add_cross_attention': true", "does not implement 'add_cross_attention'"},
        {", 'activation_function': 'mish'", "not 'mish'"},
        {", 'architectures': ['GPT2ForTokenClassification']", "not 'GPT2ForTokenClassification'"},
        {"", "an lm_head.weight that differs from the embedding"},
    };
    write_config("hf", ", 'tie_word_embeddings': false");
    WRITE_TENSORS("hf/model.safetensors", {"wte.weight", F32, SHAPE(1), VALUES(1)},
                  {"lm_head.weight", F32, SHAPE(1), VALUES(2)});
    shell(0, "tpcc import hf -o untied.json && grep -q lm_head untied.json");
    for (int i = 0; i < COUNT_OF(refusals); i++) {
        write_config("hf", refusals[i][0]);
        expect_contains(shell(2, "tpcc import hf -o never.json"), refusals[i][1]);
        assert_false(path_exists("never.json"));
    }
}

static const char *import_llama(int status, const char *type, const char *settings) {
    write_json(
        "config.json",
        FORMAT("{'model_type': '%s', 'hidden_size': 8, 'num_attention_heads': 2, 'num_key_value_heads': 1, "
               "'num_hidden_layers': 2, 'vocab_size': 1, %s}",
               type, settings));
    return shell(status,
                 "tpcc import . -o m.json && tpcc inspect m.json -D F=1 --inference >shown && cat m.json");
}

// With theta = 400 the two pairs of a head turn at 1 and 1/20.
static void rope_is_read_in_both_spellings(void **state) {
    expect_contains(import_llama(0, "llama", "'rope_theta': 400, 'rope_scaling': null"), "\"theta\": 400");
    expect_contains(
        import_llama(0, "qwen2", "'rope_parameters': {'rope_theta': 400, 'rope_type': 'default'}"),
        "\"theta\": 400");
    expect_contains(
        import_llama(0, "llama", "'rope_theta': 400, 'rope_scaling': {'type': 'linear', 'factor': 2}"),
        "0.5, 0.025]");
    expect_contains(import_llama(0, "llama",
                                 "'rope_parameters': {'rope_theta': 400, 'rope_type': 'llama3', 'factor': 2, "
                                 "'low_freq_factor': 1, "
                                 "'high_freq_factor': 4, 'original_max_position_embeddings': 64}"),
                    "1, 0.025]");
    const char *both = import_llama(0, "llama",
                                    "'rope_theta': 400, 'rope_parameters': {'rope_theta': 9}, "
                                    "'rope_scaling': {'type': 'linear', 'factor': 2}");
    expect_contains(both, "0.5, 0.025]");
    expect_contains(both, "'rope_scaling' replaces all of 'rope_parameters'");
    expect_contains(import_llama(0, "gemma4_text", "'rope_theta': 400"), "'rope_theta' means nothing");
}

static void a_feature_that_tpcc_lacks_is_named(void **state) {
    static const char *const cases[][3] = {
        {"llama", "'rope_scaling': {'rope_type': 'dynamic', 'factor': 4}", "not 'dynamic'"},
        {"phi3", "'pad_token_id': 0, 'rope_scaling': {'type': 'su', 'short_factor': [1]}",
         "2 positive numbers in 'long_factor'"},
        {"gemma3_text", "'use_bidirectional_attention': true",
         "does not implement 'use_bidirectional_attention'"},
        {"gemma4_text", "'use_bidirectional_attention': 'all'", "not 'all'"},
        {"gemma4_text", "'enable_moe_block': true", "does not implement 'enable_moe_block'"},
        {"gemma4_text", "'per_layer_config': {'1': {'sliding_window': 3}}",
         "does not implement 'sliding_window'"},
        {"qwen3", "'layer_types': ['full_attention']", "lists 1 layers, but the model has 2"},
        {"llama", "'head_dim': 2.5", "'head_dim' must be a positive whole number"},
        {"llama", "'rope_scaling': {'rope_type': 'linear'}", "needs a positive 'factor'"},
        {"llama", "'rope_parameters': {'mrope_section': [1]}", "does not implement 'mrope_section'"},
        {"llama", "'partial_rotary_factor': 0.5", "does not implement 'partial_rotary_factor'"},
        {"llama", "'sliding_window': 8", "does not implement 'sliding_window'"},
        {"llama", "'quantization_config': {'bits': 4}", "does not implement 'quantization_config'"},
        {"llama", "'layer_types': ['full_attention', 'sliding_attention']", "not 'sliding_attention'"},
        {"gemma3_text", "'rope_scaling': {'type': 'linear', 'factor': 2}", "write 'rope_type' for 'type'"},
        {"gemma4_text", "'rope_scaling': {'factor': 2}", "does not implement 'rope_scaling'"},
        {"mistral", "'sliding_window': -3", "a window cannot be negative"},
        {"llava", "'text_config': {'model_type': 'olmo2'}", "knows 'olmo2', but not within 'llava'"},
        {"qwen3_moe", "'num_experts': 0", "'num_experts' must be a positive whole number"},
        {"opt", "'layerdrop': 0.1", "does not implement 'layerdrop'"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_contains(import_llama(2, cases[i][0], cases[i][1]), cases[i][2]);
    expect_contains(import_llama(0, "llama", "'novelty': 3"),
                    "warning: the config's 'novelty' means nothing");
    expect_contains(import_llama(0, "qwen3_moe", "'mlp_only_layers': [0, 2]"), "lists 2, which is no layer");
}

static void the_tie_flag_must_agree_with_the_checkpoint(void **state) {
    const TestTensor both[] = {{"model.embed_tokens.weight", F32, SHAPE(1), VALUES(1)},
                               {"lm_head.weight", F32, SHAPE(1), VALUES(2)}};
    write_tensors("model.safetensors", both, 2);
    expect_contains(import_llama(2, "llama", "'tie_word_embeddings': true"), "differs from the embedding");
    write_tensors("model.safetensors", both, 1);
    expect_contains(import_llama(2, "llama", "'tie_word_embeddings': false"), "has no lm_head.weight");
    write_tensors("model.safetensors", both + 1, 1);
    expect_contains(import_llama(0, "llama", "'tie_word_embeddings': true"),
                    "\"Tokens\", \"name\": \"lm_head\"");
    shell(0, "rm model.safetensors");
}

static void every_family_takes_the_grpo_loss_and_stop_tokens(void **state) {
    static const char *const types[] = {"gpt2", "llama", "opt"};
    write_json("generation_config.json", "{'eos_token_id': [5, 6]}");
    for (int i = 0; i < COUNT_OF(types); i++) {
        write_json("config.json", FORMAT("{'model_type': '%s', 'hidden_size': 8, 'num_attention_heads': 2, "
                                         "'num_hidden_layers': 1, 'vocab_size': 9}",
                                         types[i]));
        expect_contains(shell(0, "tpcc import . --loss grpo -o m.json && cat m.json"), "\"stop\": [5, 6]");
        expect_contains(shell(0, "tpcc inspect m.json -D beta=0.1 -D T=4"),
                        "reference_logprobs: f32[2, 8, 4]");
    }
}

static void an_unknown_family_is_not_a_misspelling(void **state) {
    const char *refusal = import_llama(2, "qwen4", "'x': 1");
    expect_contains(refusal, "qwen3_moe or smollm3, but not 'qwen4'");
    expect_contains(refusal, "from_torch");
    assert_null(strstr(refusal, "did you mean"));
}

static void a_family_can_come_from_a_file(void **state) {
    write_json("config.json", "{'model_type': 'mine', 'hidden_size': 8, 'num_attention_heads': 2, 'span': 3, "
                              "'num_hidden_layers': 1, 'intermediate_size': 4, 'vocab_size': 9}");
    write_json("mine.json", "{'model_type': 'mine', 'extends': 'llama', 'architectures': [], 'defaults': "
                            "{'span': 0}, 'dims': {'window': {'key': 'span'}}, 'per_layer': {'sliding': 1}}");
    expect_contains(shell(0, "tpcc import . --family mine.json -o m.json && tpcc inspect m.json"),
                    "a window of 3");
    expect_contains(shell(2, "tpcc import . --family mine.json -o mine.json"), "the family");
    expect_contains(
        shell(2, "sed s/sliding/slidng/ mine.json >typo.json && tpcc import . --family typo.json -o m.json"),
        "nothing in this family uses 'slidng'; did you mean 'sliding'");
    shell(0, "sed -i s/\\\"defaults/\\\"default/ mine.json");
    expect_contains(shell(2, "tpcc import . --family mine.json -o m.json"), "did you mean 'defaults'");
}

static void position_ids_are_optional_and_part_documents(void **state) {
    import_llama(0, "mistral", "'intermediate_size': 4, 'initializer_range': 0.5, 'sliding_window': 2");
    WRITE_TENSORS("alone.safetensors", {"input_ids", I32, SHAPE(2, 3), VALUES(1, 2, 3, 4, 5, 6)});
    WRITE_TENSORS("packed.safetensors", {"input_ids", I32, SHAPE(1, 6), VALUES(1, 2, 3, 4, 5, 6)},
                  {"position_ids", I64, SHAPE(1, 6), VALUES(0, 1, 2, 0, 1, 2)});
    const char *run = "tpcc run m.json -D V=7 --outputs logits -o out.safetensors --inputs";
    shell(0, "%s alone.safetensors", run);
    const double *alone = read_tensor("out.safetensors", "logits").values;
    shell(0, "%s packed.safetensors", run);
    expect_tensor("out.safetensors", (TestTensor){"logits", F32, SHAPE(1, 6, 7), alone}, 1e-5);
    expect_contains(shell(2, "%s packed.safetensors -D packed=0", run), "contradicts -D packed=0");
    expect_contains(shell(2, "%s alone.safetensors -D packed=1", run),
                    "no tensor for the input 'position_ids'");
    WRITE_TENSORS("typo.safetensors", {"input_ids", I32, SHAPE(1, 1), VALUES(1)},
                  {"positions_ids", I64, SHAPE(1, 1), VALUES(0)});
    expect_contains(shell(0, "%s typo.safetensors", run), "is not used; did you mean 'position_ids'");
}

static void other_towers_outlive_a_resume_without_weights(void **state) {
    shell(0, "mkdir -p whole");
    write_json(
        "whole/config.json",
        "{'model_type': 'llava', 'text_config': {'model_type': 'llama', 'hidden_size': 2, "
        "'num_attention_heads': 1, 'num_hidden_layers': 1, 'intermediate_size': 1, 'vocab_size': 256}}");
    shell(0, "tpcc import whole -o m.json");
    const TestTensor tower = {"vision_tower.gain", F32, SHAPE(2), VALUES(3, 4)};
    write_tensors("whole/model.safetensors", &tower, 1);
    const char *train = "tpcc train m.json -D T=4 --data '" FILES "/tokens.npy' -o whole-run";
    shell(0, "%s --steps 1 --weights whole --init-missing '*'", train);
    shell(0, "%s --steps 2 --resume", train);
    expect_tensor("whole-run/model.safetensors", tower, 0);
}

// The first release wrote other nodes for this config.
static void a_released_run_resumes_after_a_fresh_import(void **state) {
    shell(0, "cp -r '" FILES "/release-0.1.0/imported' . && tpcc import imported/config.json -o m.json");
    const char *train =
        "tpcc train m.json -D T=4 --data '" FILES "/tokens.npy' --steps 2 --resume -o imported/run";
    expect_contains(shell(2, "%s -D eps=0.1", train), "eps was 1e-06");
    shell(0, "%s", train);
    const char *name = "model.layers.0.self_attn.q_proj.weight";
    expect_tensor("imported/run/model.safetensors", read_tensor("imported/second-step.safetensors", name),
                  1e-5);
}

// Keras itself wrote these files. tests/python holds the results to its own.
static void keras_models_import_with_their_defaults(void **state) {
    Strings files = find_sources("tests/files/keras/*.json");
    for (int i = 0; i < files.count; i++)
        shell(0, "tpcc import '%s' -o m.json && tpcc bench m.json --steps 1", files.items[i]);
    const char *model =
        shell(0, "tpcc import \"$SOURCE/tests/files/keras/classifier.json\" -o m.json && cat m.json");
    expect_contains(model, "[64, 128], \"init\": {\"uniform\": 0.17677669}"); // the root of 6 / (64 + 128)
    expect_contains(model, "\"eps\": 1e-07,\n    \"eps_first\": true");
    assert_true(json_figure(shell(0, "tpcc inspect m.json --json"), "parameters") == 18986);
    expect_contains(shell(2, "sed s/Dense/PReLU/ \"$SOURCE/tests/files/keras/classifier.json\" >k.json; tpcc "
                             "import k.json -o m.json"),
                    "is a PReLU");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gpt2_loads_with_and_without_its_prefix),
        cmocka_unit_test(import_refuses_what_it_would_get_wrong),
        cmocka_unit_test(keras_models_import_with_their_defaults),
        cmocka_unit_test(rope_is_read_in_both_spellings),
        cmocka_unit_test(a_feature_that_tpcc_lacks_is_named),
        cmocka_unit_test(an_unknown_family_is_not_a_misspelling),
        cmocka_unit_test(a_family_can_come_from_a_file),
        cmocka_unit_test(position_ids_are_optional_and_part_documents),
        cmocka_unit_test(other_towers_outlive_a_resume_without_weights),
        cmocka_unit_test(a_released_run_resumes_after_a_fresh_import),
        cmocka_unit_test(the_tie_flag_must_agree_with_the_checkpoint),
        cmocka_unit_test(every_family_takes_the_grpo_loss_and_stop_tokens),
    };
    return RUN_TESTS(tests);
}
