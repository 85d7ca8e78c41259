// CUDA kernels on the simulated GPU, against the f64 interpreter, at the sizes that reach each of their
// paths.
#include <stdlib.h>
#include <string.h>

#include "support/oracle.h"

// The launches of the last model's training step.
static const char *launches(const char *flags) {
    return shell(0, "tpcc inspect model.json --launches %s", flags);
}

// Tensor cores round the weights of a softmax, and products round the gradients of activations.
static OracleOptions narrowed(const char *type) {
    return (OracleOptions){.autocast = type,
                           .attention = "own",
                           .tolerance = strcmp(type, "f16") ? 2e-2 : 3e-3,
                           .skip_slopes = true};
}

static void expect_tensor_cores(int size, const char *type, const char *sources, const char *rest,
                                bool training) {
    OracleOptions options = narrowed(type);
    options.training = training;
    expect_agreement(small_model(arena_format(&test_arena, sources, size, size, size),
                                 FORMAT("{'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v'%s}", rest)),
                     options);
    const char *code = shell(0, "tpcc inspect model.json --autocast %s --dump-ir emit", type);
    expect_contains(code, "backward = 0, tensor_cores = 1");
    expect_contains(code, "backward = 1, tensor_cores = 1");
    assert_null(strstr(code, "backward = 1, tensor_cores = 0"));
    assert_true(json_figure(launches(FORMAT("--json --autocast %s", type)), "spilled_bytes") == 0);
}

static void tensor_core_attention_takes_ragged_lengths(void **state) {
    static const int sizes[] = {64, 80, 128, 192, 256};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        expect_tensor_cores(sizes[i], "f16", "q:1,2,131,%d k:1,1,197,%d v:1,1,197,%d", "], 'causal': true",
                            false);
        expect_tensor_cores(sizes[i], "bf16", "q:2,2,67,%d k:2,2,33,%d v:2,2,33,%d keep:bool:2,1,67,33",
                            ", 'keep']", false);
    }
}

static void tensor_core_attention_takes_biases_dropout_and_blind_queries(void **state) {
    expect_tensor_cores(64, "f16", "q:1,2,70,%d k:1,2,90,%d v:1,2,90,%d bias:2,70,90",
                        ", 'bias'], 'causal': true, 'scale': 0.4", false);
    expect_tensor_cores(128, "f16", "q:1,1,70,%d k:1,1,70,%d v:1,1,70,%d", "], 'dropout': 0.25", true);
    expect_tensor_cores(32, "f16", "q:1,1,200,%d k:1,1,3,%d v:1,1,3,%d", "], 'causal': true", false);
    expect_tensor_cores(64, "bf16", "q:1,1,256,%d k:1,1,256,%d v:1,1,256,%d", "], 'causal': true", false);
}

static int count_launches(const char *flags, const char *words) {
    int count = 0;
    for (const char *at = launches(flags); (at = strstr(at, words)); at++) count++;
    return count;
}

#define ATTENTION(rest) "{'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v'" rest "}"

static void grouped_heads_are_summed_by_the_owner_of_their_keys(void **state) {
    expect_agreement(small_model("q:2,6,35,16 k:2,2,67,16 v:2,2,67,16 bias:6,35,67",
                                 ATTENTION(", 'bias'], 'causal': true")),
                     narrowed("f16"));
    const char *flags = "--attention own --autocast f16";
    assert_int_equal(count_launches(flags, "  attention backward"), 2);
    expect_contains(shell(0, "tpcc inspect model.json %s --dump-ir legalize", flags),
                    "[2, 67, 2, 16] = result");
}

static void a_long_group_with_few_keys_is_shared_among_blocks(void **state) {
    expect_agreement(small_model("q:1,8,259,16 k:1,2,67,16 v:1,2,67,16", ATTENTION("], 'causal': true")),
                     narrowed("f16"));
    assert_int_equal(count_launches("--attention own --autocast f16", "  attention backward"), 3);
    expect_agreement(small_model("q:1,2,513,3 k:1,1,5,3 v:1,1,5,9", ATTENTION("]")),
                     (OracleOptions){.skip_slopes = true});
    assert_int_equal(count_launches("", "  attention backward"), 3);
}

static void plain_attention_takes_any_size(void **state) {
    const char *node = "{'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v'], 'causal': true}";
    expect_agreement(small_model("q:1,2,67,150 k:1,1,70,150 v:1,1,70,261", node), (OracleOptions){0});
    expect_agreement(small_model("q:1,2,67,1 k:1,1,70,1 v:1,1,70,64", node), (OracleOptions){0});
    expect_agreement(small_model("q:1,2,67,24 k:1,1,70,24 v:1,1,70,24", node), narrowed("f16"));
}

#define MLP                                                                                                  \
    "{'out': 'h', 'op': 'linear', 'in': ['x', 'w', 'b']}, {'out': 'h', 'op': 'gelu', 'in': ['h'], "          \
    "'approximate': 'tanh'},"                                                                                \
    "{'out': 'h', 'op': 'linear', 'in': ['h', 'u', 'c']}, {'out': 'h', 'op': 'relu', 'in': ['h']},"          \
    "{'out': 'h', 'op': 'matmul', 'in': ['h', 'z']}, {'out': 'h', 'op': 'mul', 'in': ['h', 0.1]},"           \
    "{'out': 'y', 'op': 'matmul', 'in': ['x', 'z']}, {'out': 'y', 'op': 'add', 'in': ['y', 'h']}"

// Also when cuBLASLt has no algorithm for the epilogue, or none at all.
static void products_take_their_epilogues(void **state) {
    const char *model = small_model("x:3,7,9 w:24,9 b:24 u:9,24 c:9 z:9,5", MLP);
    for (const char *ability = "210"; *ability; ability++) {
        setenv("TPCC_SIM_LT", FORMAT("%c", *ability), 1);
        expect_agreement(model, (OracleOptions){0});
        expect_agreement(model, narrowed("f16"));
    }
    expect_contains(shell(0, "tpcc bench model.json --steps 1"), "a much slower kernel computes it");
    expect_contains(shell(0, "TPCC_SIM_LT=1 tpcc bench model.json --steps 1"),
                    "its epilogue runs as a kernel of its own");
    unsetenv("TPCC_SIM_LT");
    static const char *const epilogues[] = {"f16 + bias + gelu", "f16 + bias + relu", "f16 + gelu slope"};
    for (int i = 0; i < COUNT_OF(epilogues); i++) expect_contains(launches("--autocast f16"), epilogues[i]);
    expect_contains(launches(""), "f32 + tensor");
    assert_null(strstr(launches(""), "+ gelu"));
}

#define HEAD                                                                                                 \
    "{'out': 'h', 'op': 'embedding', 'in': ['ids', 'table']}, {'out': 'h', 'op': 'linear', 'in': ['h', "     \
    "'table'%s]},"                                                                                           \
    "{'out': 'y', 'op': 'cross_entropy', 'in': ['h', 'labels'], 'label_smoothing': 0.1, 'ignore_index': 3}"

static void an_odd_vocabulary_is_padded(void **state) {
    expect_agreement(
        small_model("ids:i32<1003:2,35 labels:i32<5:2,35 table:1003,8 b:1003", FORMAT(HEAD, ", 'b'")),
        (OracleOptions){.training = true});
    expect_agreement(small_model("ids:i32<1003:2,35 labels:i32<5:2,35 table:1003,8", FORMAT(HEAD, "")),
                     narrowed("f16"));
    const char *list = launches("--autocast bf16");
    expect_contains(list, "matmul [70, 1024, 8] NT");
    expect_contains(list, "matmul [70, 8, 1024] NN");
    expect_contains(list, "matmul [1024, 8, 70] TN");
}

static void rows_too_long_for_registers_are_swept(void **state) {
    expect_agreement(
        small_model("ids:i32<17001:5 labels:i32<5:5 table:17001,4 b:17001", FORMAT(HEAD, ", 'b'")),
        (OracleOptions){0});
    expect_agreement(small_model("x:3,9001 w:9001", "{'out': 'y', 'op': 'layer_norm', 'in': ['x', 'w']}"),
                     (OracleOptions){0});
    // Most threads then meet nothing but minus infinity.
    expect_agreement(
        small_model(
            "x:2,20000",
            "{'out': 'i', 'op': 'arange', 'end': 20000}, {'out': 'keep', 'op': 'gt', 'in': ['i', 19900]},"
            "{'out': 'never', 'op': 'log', 'in': [0]}, {'out': 'h', 'op': 'where', 'in': ['keep', 'x', "
            "'never']},"
            "{'out': 'y', 'op': 'softmax', 'in': ['h'], 'dim': 1}"),
        (OracleOptions){0});
}

static void norms_hold_their_rows_at_every_width(void **state) {
    static const int shapes[][2] = {{300, 8}, {77, 130}, {67, 768}, {5, 4100}, {2050, 64}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        int rows = shapes[i][0], width = shapes[i][1];
        expect_agreement(
            small_model(FORMAT("x:%d,%d r:bf16:%d,%d w:%d b:%d", rows, width, rows, width, width, width),
                        "{'out': 'h', 'op': 'add', 'in': ['x', 'r']}, {'out': 'y', 'op': 'layer_norm', 'in': "
                        "['h', 'w', 'b']}"),
            (OracleOptions){.training = true});
    }
}

// The simulated GPU stops at any two threads that add to one element, so passing shows that the order is
// fixed.
static void embedding_gradients_have_one_owner(void **state) {
    const char *node = "{'out': 'y', 'op': 'embedding', 'in': ['ids', 'table']}";
    expect_agreement(small_model("ids:i64<3:301 table:50,132", node), (OracleOptions){0});
    expect_agreement(small_model("ids:i32<50:301 table:50,7", node), (OracleOptions){0});
}

// Only the row that is read is ever touched, so the table costs no memory.
static void row_524288_of_width_4096_does_not_overflow(void **state) {
    enum { ROW = 524288, WIDTH = 4096 };
    write_json("m.json",
               "{'tpcc': 1, 'inputs': {'ids': {'shape': [1], 'dtype': 'i32'}}, 'params': {'table': {'shape': "
               "[524289, 4096]}},"
               "'nodes': [{'out': 'y', 'op': 'embedding', 'in': ['ids', 'table']}], 'outputs': ['y']}");
    Engine engine;
    Error error = {0};
    EXPECT(engine_open(&engine, &(EngineOptions){"m.json", .target = "cuda", .will_run = true}, &error),
           &error);
    Executable *executable = engine_load(&engine, &(Request){GOAL_FORWARD}, &error);
    float *row = executable ? (float *)device_write(engine.device, SPACE_WEIGHTS, sizeof(float) * ROW * WIDTH,
                                                    sizeof(float) * WIDTH, &error)
                            : NULL;
    EXPECT(row, &error);
    for (int i = 0; i < WIDTH; i++) row[i] = (float)i;
    *(int32_t *)executable_input(executable, 0) = ROW;
    EXPECT(device_write_back(engine.device, &error) &&
               engine_step(&engine, executable, &(StepSettings){0}, &error),
           &error);
    assert_memory_equal(executable->results[0], row, sizeof(float) * WIDTH);
    engine_close(&engine);
}

static void a_domain_past_2_to_the_31_gets_wide_indices(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'N': 1}, 'inputs': {'x': {'shape': ['N', 4096]}, 'b': {'shape': [4096]}},"
        "'nodes': [{'out': 'y', 'op': 'add', 'in': ['x', 'b']}], 'outputs': ['y']}");
    expect_contains(shell(0, "tpcc inspect m.json -D N=500000 --dump-ir emit"), "typedef u32 Index");
    expect_contains(shell(0, "tpcc inspect m.json -D N=524289 --dump-ir emit"), "typedef u64 Index");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tensor_core_attention_takes_ragged_lengths),
        cmocka_unit_test(tensor_core_attention_takes_biases_dropout_and_blind_queries),
        cmocka_unit_test(grouped_heads_are_summed_by_the_owner_of_their_keys),
        cmocka_unit_test(a_long_group_with_few_keys_is_shared_among_blocks),
        cmocka_unit_test(plain_attention_takes_any_size),
        cmocka_unit_test(products_take_their_epilogues),
        cmocka_unit_test(an_odd_vocabulary_is_padded),
        cmocka_unit_test(rows_too_long_for_registers_are_swept),
        cmocka_unit_test(norms_hold_their_rows_at_every_width),
        cmocka_unit_test(embedding_gradients_have_one_owner),
        cmocka_unit_test(row_524288_of_width_4096_does_not_overflow),
        cmocka_unit_test(a_domain_past_2_to_the_31_gets_wide_indices),
    };
    return RUN_TESTS(tests);
}
