// Generation against the full forward pass, and sampling against its definition.
#include <math.h>
#include <string.h>

#include "runtime/sampling.h"
#include "support/support.h"

enum { VOCABULARY = 37, NEW_TOKENS = 6 };

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 -D T=20"

// Weights as large as these make every position matter.
static void import_model(const char *config) {
    write_json(
        "config.json",
        FORMAT("{'vocab_size': %d, 'hidden_size': 24, 'num_attention_heads': 4, 'num_hidden_layers': 2, %s}",
               VOCABULARY, config));
    shell(0, "tpcc import config.json -o m.json");
}

#define LLAMA                                                                                                \
    "'model_type': 'llama', 'intermediate_size': 20, 'num_key_value_heads': 2, 'initializer_range': 0.4"

static void write_model(const char *nodes) {
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'include': ['std/retnet', 'std/recurrent', 'std/hybrid', 'std/experts'], "
                      "'dims': {'B': 2, 'T': 8}, 'batch': 'B', "
                      "'inputs': {'input_ids': {'shape': ['B', 'T'], "
                      "'dtype': 'i64'}, 'extra': {'shape': []}}, 'nodes': [{'out': 'x', 'op': 'Embedding', "
                      "'name': 'e', 'in': ['input_ids'], 'Count': %d, 'Width': 12}, %s,"
                      "{'out': 'logits', 'op': 'linear', 'in': ['x', 'e.weight']}]}",
                      VOCABULARY, nodes));
}

static const char *prompt_flag(const double *tokens, int64_t length) {
    const char *flag = "--tokens ";
    for (int64_t i = 0; i < length; i++) flag = FORMAT("%s%g,", flag, tokens[i]);
    return flag;
}

// Samples after prompts of those lengths, and holds each log-probability against a run on the whole
// sequences.
static void expect_rows_equal_full(const char *flags, const char *shared_flags, const int64_t *lengths,
                                   int64_t rows, double tolerance) {
    int64_t width = lengths[0] + NEW_TOKENS - 1;
    double *ids = random_values(rows * width, VOCABULARY, 5);
    const char *prompts = "";
    for (int row = 0; row < rows; row++)
        prompts = FORMAT("%s %s", prompts, prompt_flag(ids + row * width, lengths[row]));
    shell(0, "tpcc generate m.json %s %s %s --max-tokens %d --temperature 3 --stop none -o got.safetensors",
          flags, shared_flags, prompts, NEW_TOKENS);
    const double *tokens = read_tensor("got.safetensors", "tokens").values;
    for (int64_t row = 0; row < rows; row++)
        memcpy(ids + row * width + lengths[row], tokens + row * NEW_TOKENS,
               (NEW_TOKENS - 1) * sizeof(double));
    WRITE_TENSORS("in.safetensors", {"input_ids", I32, SHAPE(rows, width), ids});
    shell(0, "tpcc run m.json --target cpu --inputs in.safetensors --outputs logits -o full.safetensors %s",
          shared_flags);
    const double *logits = read_tensor("full.safetensors", "logits").values;
    double *want = NEW_ARRAY(&test_arena, double, rows *NEW_TOKENS);
    for (int64_t i = 0; i < rows * NEW_TOKENS; i++) {
        const double *line =
            logits + (i / NEW_TOKENS * width + lengths[i / NEW_TOKENS] - 1 + i % NEW_TOKENS) * VOCABULARY;
        double total = 0;
        for (int v = 0; v < VOCABULARY; v++) total += exp(line[v]);
        want[i] = line[(int)tokens[i]] - log(total);
    }
    expect_tensor("got.safetensors", (TestTensor){"logprobs", F32, SHAPE(rows, NEW_TOKENS), want}, tolerance);
}

static void expect_cached_equals_full(const char *flags, Shape lengths, double tolerance) {
    expect_rows_equal_full(flags, "", lengths.dims, lengths.rank, tolerance);
}

// Its matrices are large enough for the kernels that stream them. Rows of 5 and 7 blocks end in part of a
// group, and the counts of prompts reach each of those kernels, with part of a vector left over.
static void narrow_weights_decode_as_they_run(void **state) {
    write_json("config.json", FORMAT("{'model_type': 'llama', 'vocab_size': %d, 'hidden_size': 160, "
                                     "'intermediate_size': 224, 'num_attention_heads': 5, "
                                     "'num_hidden_layers': 1, 'initializer_range': 0.1}",
                                     VOCABULARY));
    shell(0, "tpcc import config.json -o m.json");
    static const int64_t lengths[] = {9, 1, 4, 2, 8, 3, 5, 7, 6, 1, 2, 3, 4, 5, 6, 7, 8, 9, 2};
    static const struct {
        const char *flags, *weights;
        int prompts;
        double tolerance;
    } cases[] = {{"", "none", 19, 1e-5},
                 {"", "bf16", 1, 1e-2},
                 {"--autocast bf16", "bf16", 7, 2e-2},
                 {"", "q8_0", 1, 2e-2},
                 {"", "q4_0", 19, 2e-2},
                 {"--target cpu:emulated", "q4_0", 3, 2e-2},
                 {"--target cpu:emulated", "q8_0", 5, 2e-2},
                 {"--target cpu:emulated", "bf16", 19, 1e-2}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_rows_equal_full(cases[i].flags, FORMAT("--quantize %s", cases[i].weights), lengths,
                               cases[i].prompts, cases[i].tolerance);
}

static void a_product_kept_in_f32_does_not_round_its_input(void **state) {
    write_json(
        "m.json",
        FORMAT("{'tpcc': 1, 'include': ['std/nn'], 'dims': {'B': 1, 'T': 8}, 'batch': 'B', 'inputs': "
               "{'input_ids': {'shape': ['B', 'T'], 'dtype': 'i32'}}, 'nodes': [{'out': 'x', 'op': "
               "'Embedding', 'name': 'e', 'in': ['input_ids'], 'Count': %d, 'Width': 1024}, {'out': 'x', "
               "'op': 'cos', 'in': ['x']}, {'out': 'logits', 'op': 'linear', 'in': ['x', 'e.weight'], "
               "'precision': 'f32'}]}",
               VOCABULARY));
    expect_rows_equal_full("", "--quantize q8_0", (const int64_t[]){3}, 1, 1e-3);
}

// The longest prompt takes two windows.
static void attention_decodes_as_it_runs(void **state) {
    import_model(LLAMA);
    expect_cached_equals_full("", SHAPE(135, 1, 9), 1e-5);
    expect_cached_equals_full("--autocast bf16", SHAPE(5), 5e-2);
}

// There are too few positions to round the length up.
static void a_table_of_positions_is_used_to_its_end(void **state) {
    import_model("'model_type': 'opt', 'ffn_dim': 20, 'max_position_embeddings': 16, 'init_std': 0.4");
    expect_cached_equals_full("", SHAPE(11, 2), 1e-5);
    expect_contains(shell(2, "tpcc generate m.json --tokens 1,2,3 --max-tokens 15"), "need 17 positions");
}

// The longest prompt takes two windows, and the first state is a parameter's row.
static void recurrent_layers_decode_as_they_run(void **state) {
    write_model("{'out': 'first', 'op': 'slice', 'in': ['e.weight'], 'end': 1}, "
                "{'out': ['x', 'h', 'c'], 'op': 'LSTM', 'name': 'a', 'in': ['x', 0, 'first'], 'Hidden': 12, "
                "'Layers': 2, 'batch_first': true}, {'out': ['x', 'h'], 'op': 'GRU', 'name': 'b', 'in': "
                "['x', 'first'], "
                "'Hidden': 12, 'batch_first': true}");
    expect_cached_equals_full("", SHAPE(135, 1, 9), 1e-5);
    write_model("{'out': ['x', 'h'], 'op': 'RNN', 'name': 'a', 'in': ['x', 0], 'Hidden': 6, "
                "'batch_first': true, 'bidirectional': true}");
    expect_contains(shell(2, "tpcc generate m.json --tokens 1,2"), "reads the positions backwards");
}

static void retention_decodes_as_it_runs(void **state) {
    write_model("{'out': 'r', 'op': 'GatedRetention', 'name': 'r', 'in': ['x'], 'Heads': 2, 'std': 0.4}, "
                "{'out': 'x', 'op': 'add', 'in': ['x', 'r']}");
    expect_cached_equals_full("", SHAPE(135, 1, 9), 1e-5);
}

static void any_retention_decodes_as_it_runs(void **state) {
    write_model(
        "{'out': 'x', 'op': 'SplitHeads', 'in': ['x'], 'Heads': 3}, {'out': 'x', 'op': 'retention', "
        "'in': ['x', 'x', 'x'], 'decay': [0, -0.6, 1], 'scale': 0.02}, {'out': 'x', 'op': 'MergeHeads', "
        "'in': ['x']}");
    expect_cached_equals_full("", SHAPE(7, 2), 1e-5);
}

static void hybrids_and_experts_decode_as_they_run(void **state) {
    write_model(
        "{'out': 'at', 'op': 'arange', 'end': 'T'}, "
        "{'out': 'r', 'op': 'GatedDeltaNet', 'name': 'a', 'in': ['x', 'at'], 'Heads': 4, 'KeyHeads': 2, "
        "'KeySize': 5, 'std': 0.4}, {'out': 'x', 'op': 'add', 'in': ['x', 'r']}, "
        "{'out': 'r', 'op': 'Mamba2', 'name': 'b', 'in': ['x', 'at'], 'Heads': 2, 'Size': 3, 'State': 5, "
        "'std': 0.2, 'packed': true}, {'out': 'x', 'op': 'add', 'in': ['x', 'r']}, "
        "{'out': ['x', 'balance', 'load'], 'op': 'MixtureOfExperts', 'name': 'c', 'in': ['x'], "
        "'Experts': 5, 'Chosen': 2, 'Inner': 7, 'std': 0.2}");
    expect_cached_equals_full("", SHAPE(135, 1, 9), 1e-4);
}

// Positions come first and merge with the examples, and the bias depends on the distance.
static void other_layouts_and_a_bias_decode_too(void **state) {
    write_model("{'out': 't', 'op': 'arange', 'end': 'T', 'dtype': 'f32'}, {'out': 'q', 'op': 'unsqueeze', "
                "'in': ['t'], 'dim': 1},"
                "{'out': 'near', 'op': 'sub', 'in': ['t', 'q']},"
                "{'out': 'wave', 'op': 'expand', 'in': ['q'], 'shape': ['T', 'B']}, {'out': 'wave', 'op': "
                "'reshape', 'in': ['wave'], 'shape': ['T*B', 1]},"
                "{'out': 'wave', 'op': 'sin', 'in': ['wave']}, {'out': 'x', 'op': 'transpose', 'in': ['x'], "
                "'dim0': 0, 'dim1': 1},"
                "{'out': 'x', 'op': 'reshape', 'in': ['x'], 'shape': ['T*B', 12]}, {'out': 'x', 'op': 'add', "
                "'in': ['x', 'wave']},"
                "{'out': 'x', 'op': 'reshape', 'in': ['x'], 'shape': ['T', 'B', 2, 6]}, {'out': 'x', 'op': "
                "'permute', 'in': ['x'], 'dims': [1, 2, 0, 3]},"
                "{'out': 'x', 'op': 'attention', 'in': ['x', 'x', 'x', 'near'], 'causal': true, 'scale': "
                "0.1}, {'out': 'x', 'op': 'MergeHeads', 'in': ['x']}");
    expect_cached_equals_full("", SHAPE(7, 3), 1e-5);
}

#define LAGS                                                                                                 \
    "{'out': 'j', 'op': 'arange', 'end': 'T'}, {'out': 'i', 'op': 'unsqueeze', 'in': ['j'], 'dim': 1},"      \
    "{'out': 'lag', 'op': 'sub', 'in': ['i', 'j']}, {'out': 'm', 'op': 'ge', 'in': ['lag', 0]},"

// `nodes` change the causal mask `m`.
static void write_masked_model(const char *nodes, const char *rest) {
    write_model(FORMAT(LAGS
                       "%s {'out': 'x', 'op': 'SplitHeads', 'in': ['x'], 'Heads': 2}, {'out': 'x', 'op': "
                       "'attention', 'in': ['x', 'x', 'x', 'm'%s, 'scale': 0.2}, {'out': 'x', 'op': "
                       "'MergeHeads', 'in': ['x']}",
                       nodes, rest));
}

#define WINDOW                                                                                               \
    "{'out': 'near', 'op': 'lt', 'in': ['lag', 9]}, {'out': 'm', 'op': 'logical_and', 'in': ['m', 'near']},"

// The longest prompt goes round the ring twice.
static void a_window_decodes_from_a_ring(void **state) {
    write_masked_model(WINDOW "{'out': 'sinks', 'op': 'arange', 'end': 2, 'dtype': 'f32'},",
                       ", 'sinks'], 'softcap': 2");
    expect_cached_equals_full("", SHAPE(300, 1, 134), 1e-5);
    expect_cached_equals_full("", SHAPE(20), 1e-5);
    const char *step =
        shell(0, "tpcc generate m.json --tokens 1 --max-tokens 1000 --dump-ir decode | grep cache");
    expect_contains(step, "[1, 137, 12]");
    assert_null(strstr(step, "1024"));
}

static void other_masks_decode_as_they_run(void **state) {
    static const char *const masks[] = {
        "{'out': 'm', 'op': 'where', 'in': ['m', 0, -3e38]},",
        "{'out': 'm', 'op': 'where', 'in': ['m', 0.0, -1e4]},",
        // Learned slopes, with a finite penalty added.
        "{'out': 'far', 'op': 'full', 'shape': [2, 1], 'value': 0, 'dtype': 'i32'}, {'out': 'far', 'op': "
        "'Embedding', 'name': 's', 'in': ['far'], 'Count': 1, 'Width': 1}, {'out': 'far', 'op': 'mul', 'in': "
        "['far', 'lag']},"
        "{'out': 'm', 'op': 'where', 'in': ['m', 0, -1e9]}, {'out': 'm', 'op': 'add', 'in': ['far', 'm']},",
        // A table of biases by distance.
        WINDOW "{'out': 'far', 'op': 'clamp', 'in': ['lag'], 'min': 0, 'max': 4}, {'out': 'far', 'op': "
               "'Embedding', 'name': "
               "'r', 'in': ['far'], 'Count': 5, 'Width': 2}, {'out': 'far', 'op': 'permute', 'in': ['far'], "
               "'dims': [2, 0, 1]},"
               "{'out': 'm', 'op': 'where', 'in': ['m', 'far', -1e9]},",
        // A token sees only those that are no larger.
        "{'out': 'own', 'op': 'reshape', 'in': ['input_ids'], 'shape': ['B', 1, 'T', 1]}, {'out': 'other', "
        "'op': 'transpose', "
        "'in': ['own'], 'dim0': 2, 'dim1': 3}, {'out': 'small', 'op': 'le', 'in': ['other', 'own']},"
        "{'out': 'm', 'op': 'logical_and', 'in': ['m', 'small']},"};
    for (int i = 0; i < COUNT_OF(masks); i++) {
        write_masked_model(masks[i], "]");
        expect_cached_equals_full("", SHAPE(200, 3), 1e-5);
    }
    write_masked_model("{'out': 'm', 'op': 'ge', 'in': ['lag', -1]},", "]");
    expect_contains(shell(2, "tpcc generate m.json --tokens 1"),
                    "cannot prove that its mask hides every later key");
}

static void a_mesh_decodes_alike(void **state) {
    if (lacks_mpi()) skip();
    import_model(LLAMA);
    expect_cached_equals_full("--tp 2 --fsdp 2", SHAPE(7, 3), 1e-5);
    write_masked_model(WINDOW, "]");
    expect_cached_equals_full("--tp 2", SHAPE(200, 3), 1e-5);
    write_model("{'out': 'x', 'op': 'GatedRetention', 'name': 'r', 'in': ['x'], 'Heads': 2, 'std': 0.4}");
    expect_cached_equals_full("--tp 2", SHAPE(7, 3), 1e-5);
}

static void a_batch_equals_its_solo_runs(void **state) {
    import_model(LLAMA);
    const char *generate =
        "tpcc generate m.json --max-tokens 9 --top-p 0.99 --temperature 2 --stop 7 --samples 2";
    shell(0, "%s --tokens 1,2,3,4,5 >solo && %s --tokens 6 >>solo", generate, generate);
    shell(0, "%s --tokens 1,2,3,4,5 --tokens 6 >batch && cmp batch solo", generate);
    shell(0, "printf '1 2 3 4 5\\r\\n[6]\\n' >prompts");
    shell(0, "%s --prompts prompts -D B=3 >batch && cmp batch solo", generate);
    shell(0, "[ $(sort -u solo | wc -l) = 4 ]");
    shell(0, "%s --prompts prompts --seed 1 >reseeded", generate);
    shell(1, "cmp reseeded solo");
}

// Its next token is always the last one plus 1.
static void stop_tokens_end_a_completion(void **state) {
    write_json("m.json", "{'tpcc': 1, 'dims': {'B': 1, 'T': 4}, 'batch': 'B', 'inputs': {'input_ids': "
                         "{'shape': ['B', 'T'], 'dtype': 'i32'}}, 'nodes': ["
                         "{'out': 'all', 'op': 'arange', 'start': -1, 'end': 255}, {'out': 'x', 'op': "
                         "'unsqueeze', 'in': ['input_ids'], 'dim': 2},"
                         "{'out': 'x', 'op': 'eq', 'in': ['x', 'all']}, {'out': 'logits', 'op': 'mul', 'in': "
                         "['x', 99.5]}], 'generate': {'stop': [100]}}");
    assert_string_equal(shell(0, "tpcc generate m.json --prompt a --prompt xyzw --max-tokens 4"),
                        "abcd\nxyzwxyz{\n");
    assert_string_equal(shell(0, "tpcc generate m.json --tokens 98 --max-tokens 3 --stop none"),
                        "99,100,101\n");
    shell(0, "tpcc generate m.json --tokens 1 --tokens 2 --max-tokens 3 --stop 3,9 -o got.safetensors");
    expect_tensor("got.safetensors", (TestTensor){"tokens", I32, SHAPE(2, 3), VALUES(2, 3, 0, 3, 0, 0)}, 0);
    expect_tensor("got.safetensors", (TestTensor){"mask", BOOL, SHAPE(2, 3), VALUES(1, 1, 0, 1, 0, 0)}, 0);
}

static void what_cannot_be_generated_is_refused(void **state) {
    static const char *const models[][2] = {
        {"{'out': 'x', 'op': 'cumsum', 'in': ['x'], 'dim': 1}",
         "node 'x' (cumsum): cannot generate from this model, because this node mixes positions"},
        {"{'out': 'x', 'op': 'SplitHeads', 'in': ['x'], 'Heads': 1}, {'out': 'x', 'op': 'attention', 'in': "
         "['x', 'x', 'x']}",
         "mixes positions"},
        {"{'out': 'x', 'op': 'softmax', 'in': ['x'], 'dim': 0}", "mixes examples"},
        {"{'out': 'x', 'op': 'add', 'in': ['x', 'extra']}", "extra: cannot generate"}};
    for (int i = 0; i < COUNT_OF(models); i++) {
        write_model(models[i][0]);
        expect_contains(shell(2, "tpcc generate m.json --tokens 1 --tokens 2"), models[i][1]);
    }
    static const char *const commands[][2] = {
        {"--prompt ''", "empty"},
        {"--tokens 1,x", "token ids such as"},
        {"--tokens 256", "index 256 is out of range"},
        {"--prompt hello --max-tokens 17", "its shapes are made for 20"},
        {"--prompt a --top-p 1.5", "top-p"},
        {"--prompt a --top-p 0", "top-p must be over 0"},
        {"--prompt a --top-k 0", "--top-k takes a whole number from 1 up"},
        {"--prompt a --temperature nan", "--temperature takes a number from 0 up"},
        {"-D V=300 --prompt a", "give this one ids"},
        {"", "needs one of"}};
    for (int i = 0; i < COUNT_OF(commands); i++)
        expect_contains(shell(2, "tpcc generate " GPT " %s", commands[i][0]), commands[i][1]);
    shell(0, "tpcc generate " GPT " --tokens 1,2,3 >tokens && [ $(tr , ' ' <tokens | wc -w) = 18 ]");
}

static void expect_shares(Sampling sampling, const double *want) {
    enum { COUNT = 5, DRAWS = 1000 };
    const float logits[COUNT] = {logf(0.1F), logf(0.4F), -INFINITY, logf(0.2F), logf(0.3F)};
    Candidate room[COUNT];
    double shares[COUNT] = {0};
    for (int i = 0; i < DRAWS; i++) {
        Sample sample = sample_token(logits, COUNT, sampling, (i + 0.5) / DRAWS, room);
        expect_near(sample.logprob, logits[sample.token], 1e-6);
        shares[sample.token] += 1.0 / DRAWS;
    }
    for (int i = 0; i < COUNT; i++) expect_near(shares[i], want[i], want[i] == 0 ? 0 : 1.5 / DRAWS);
}

static void sampling_follows_its_definition(void **state) {
    expect_shares((Sampling){0, 0, 1}, VALUES(0, 1, 0, 0, 0));
    expect_shares((Sampling){1, 0, 1}, VALUES(0.1, 0.4, 0, 0.2, 0.3));
    expect_shares((Sampling){0.5, 99, 1}, VALUES(1 / 30., 16 / 30., 0, 4 / 30., 9 / 30.));
    expect_shares((Sampling){1, 2, 1}, VALUES(0, 4 / 7., 0, 0, 3 / 7.));
    expect_shares((Sampling){1, 0, 0.75}, VALUES(0, 4 / 9., 0, 2 / 9., 3 / 9.));
    expect_shares((Sampling){1, 3, 0.75}, VALUES(0, 4 / 7., 0, 0, 3 / 7.));
    expect_shares((Sampling){1e-300, 0, 1e-300}, VALUES(0, 1, 0, 0, 0));
    expect_shares((Sampling){1e30, 1, 1}, VALUES(0, 1, 0, 0, 0));
    expect_shares((Sampling){1e30, 2, 1}, VALUES(0, 0.5, 0, 0, 0.5));
    expect_shares((Sampling){1e30, 0, 1e-9}, VALUES(0, 1, 0, 0, 0));
    assert_int_equal(sample_token((float[]){1, NAN}, 2, (Sampling){0}, 0, (Candidate[2]){0}).token, -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attention_decodes_as_it_runs),
        cmocka_unit_test(narrow_weights_decode_as_they_run),
        cmocka_unit_test(a_product_kept_in_f32_does_not_round_its_input),
        cmocka_unit_test(a_table_of_positions_is_used_to_its_end),
        cmocka_unit_test(recurrent_layers_decode_as_they_run),
        cmocka_unit_test(retention_decodes_as_it_runs),
        cmocka_unit_test(any_retention_decodes_as_it_runs),
        cmocka_unit_test(hybrids_and_experts_decode_as_they_run),
        cmocka_unit_test(other_layouts_and_a_bias_decode_too),
        cmocka_unit_test(a_window_decodes_from_a_ring),
        cmocka_unit_test(other_masks_decode_as_they_run),
        cmocka_unit_test(a_mesh_decodes_alike),
        cmocka_unit_test(a_batch_equals_its_solo_runs),
        cmocka_unit_test(stop_tokens_end_a_completion),
        cmocka_unit_test(what_cannot_be_generated_is_refused),
        cmocka_unit_test(sampling_follows_its_definition),
    };
    return RUN_TESTS(tests);
}
