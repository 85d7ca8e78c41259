// What the CUDA passes do to linear layers, on the simulated GPU against the f64 interpreter.
#include <stdlib.h>
#include <string.h>

#include "support/oracle.h"

static const OracleOptions in_f16 = {.autocast = "f16", .tolerance = 1e-2, .skip_slopes = true};

// Of the last model's training step.
static const char *launches(const char *flags) {
    return shell(0, "tpcc inspect model.json --launches --autocast f16 %s", flags);
}

static int occurrences(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++) count++;
    return count;
}

#define ATTENTION_LAYER(op, q_bias, k_bias, v_bias)                                                          \
    "{'out': 'h', 'op': 'tanh', 'in': ['x']},"                                                               \
    "{'out': 'q', 'op': '" op "', 'in': ['h', 'wq'" q_bias "]},"                                             \
    "{'out': 'k', 'op': '" op "', 'in': ['h', 'wk'" k_bias "]},"                                             \
    "{'out': 'v', 'op': '" op "', 'in': ['h', 'wv'" v_bias "]},"                                             \
    "{'out': 'q', 'op': 'reshape', 'in': ['q'], 'shape': [2, 35, 2, 16]},"                                   \
    "{'out': 'q', 'op': 'transpose', 'in': ['q'], 'dim0': 1, 'dim1': 2},"                                    \
    "{'out': 'k', 'op': 'unsqueeze', 'in': ['k'], 'dim': 1},"                                                \
    "{'out': 'v', 'op': 'unsqueeze', 'in': ['v'], 'dim': 1},"                                                \
    "{'out': 'q', 'op': 'rope', 'in': ['q']}, {'out': 'k', 'op': 'rope', 'in': ['k']},"                      \
    "{'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v'], 'causal': true}"

static void layers_that_share_an_input_are_one_product(void **state) {
    const char *stored_by_output = "x:2,35,9 wq:32,9 wk:16,9 wv:16,9 bq:32 bk:16 bv:16";
    expect_agreement(small_model(stored_by_output, ATTENTION_LAYER("linear", ", 'bq'", ", 'bk'", ", 'bv'")),
                     in_f16);
    const char *list = launches("");
    assert_int_equal(occurrences(list, "cuBLASLt  "), 3);
    expect_contains(list, "matmul [70, 64, 9] NT f16 + bias");
    expect_contains(list, "matmul [70, 9, 64] NN f16");
    expect_contains(list, "matmul [64, 9, 70] TN f16 + bias gradient");

    expect_agreement(small_model(stored_by_output, ATTENTION_LAYER("linear", ", 'bq'", "", ", 'bv'")),
                     in_f16);
    assert_int_equal(occurrences(launches(""), "cuBLASLt  "), 3);

    expect_agreement(small_model("x:2,35,9 wq:9,32 wk:9,16 wv:9,16", ATTENTION_LAYER("matmul", "", "", "")),
                     in_f16);
    expect_contains(launches(""), "matmul [9, 64, 70] TN f16");
    assert_int_equal(occurrences(launches("--freeze wk"), "cuBLASLt  "), 4);
}

// The layers' gradients then arrive transposed.
static void joined_layers_may_be_multiplied_together_either_way(void **state) {
    static const char *const products[] = {
        "{'out': 'y', 'op': 'linear', 'in': ['q', 'k']}",
        "{'out': 'q', 'op': 'transpose', 'in': ['q'], 'dim0': 0, 'dim1': 1}, {'out': 'y', 'op': 'matmul', "
        "'in': ['q', 'k']}",
        "{'out': 'q', 'op': 'transpose', 'in': ['q'], 'dim0': 0, 'dim1': 1},"
        "{'out': 'k', 'op': 'transpose', 'in': ['k'], 'dim0': 0, 'dim1': 1}, {'out': 'y', 'op': 'mul', 'in': "
        "['q', 'k']}"};
    for (int i = 0; i < 2 * COUNT_OF(products); i++) {
        const char *layer = i % 2 ? "matmul" : "linear";
        const char *nodes =
            FORMAT("{'out': 'h', 'op': 'mul', 'in': ['x', 0.3]}, {'out': 'q', 'op': '%s', 'in': ['h', 'wq']},"
                   "{'out': 'k', 'op': '%s', 'in': ['h', 'wk']}, %s",
                   layer, layer, products[i / 2]);
        expect_agreement(small_model("x:8,8 wq:8,8 wk:8,8", nodes), in_f16);
    }
}

#define GATED                                                                                                \
    "{'out': 'h', 'op': 'tanh', 'in': ['x']}, {'out': 'g', 'op': 'linear', 'in': ['h', 'gate']},"            \
    "{'out': 'g', 'op': 'gelu', 'in': ['g'], 'approximate': 'tanh'},"                                        \
    "{'out': 'u', 'op': 'linear', 'in': ['h', 'up']}, {'out': 'y', 'op': 'mul', 'in': ['g', 'u']}"

static void layers_stay_apart_where_joining_would_cost(void **state) {
    expect_agreement(small_model("x:13,9 gate:24,9 up:24,9", GATED), in_f16);
    assert_int_equal(occurrences(launches(""), "cuBLASLt  "), 3);
    // Without a narrow copy of the weights, joining them would make one.
    assert_int_equal(occurrences(shell(0, "tpcc inspect model.json --launches"), "cuBLASLt  "), 6);
    const char *model = "\"$SOURCE/models/llama-135m.json\" -D L=1 -D V=64 -D B=2 --fsdp 2 --autocast bf16";
    const char *few_rows = shell(0, "tpcc inspect %s --target cuda:sm_90 -D T=1024 --launches", model);
    expect_contains(few_rows, "matmul [1024, 960, 576]");
    assert_null(strstr(few_rows, "matmul [960, 576, 1024]"));
    assert_null(strstr(few_rows, "matmul [1024, 3072, 576]"));
    expect_agreement(small_model("x:13,9 gate:23,9 up:23,9", GATED), in_f16);
    assert_int_equal(occurrences(launches(""), "cuBLASLt  "), 6);
}

// Also where cuBLASLt has no algorithm that sums, or none at all.
static void a_weights_product_gives_its_biass_gradient(void **state) {
    static const char *const first_layers[] = {
        "{'out': 'h', 'op': 'linear', 'in': ['x', 'w', 'b']},",
        "{'out': 'h', 'op': 'matmul', 'in': ['x', 'w']}, {'out': 'h', 'op': 'add', 'in': ['h', 'b']},"};
    for (int i = 0; i < COUNT_OF(first_layers); i++) {
        const char *model =
            small_model("x:3,37,24 w:24,24 b:24 u:5,24",
                        FORMAT("%s {'out': 'h', 'op': 'gelu', 'in': ['h'], 'approximate': 'tanh'},"
                               "{'out': 'y', 'op': 'linear', 'in': ['h', 'u']}",
                               first_layers[i]));
        for (const char *ability = "210"; *ability; ability++) {
            setenv("TPCC_SIM_LT", FORMAT("%c", *ability), 1);
            expect_agreement(model, in_f16);
        }
        unsetenv("TPCC_SIM_LT");
        expect_contains(launches(""), "matmul [24, 24, 111] TN f16 + bias gradient");
        assert_null(strstr(launches(""), "columns [111, 24]"));
    }
}

// The gradient's rows are then contiguous, which cuBLASLt cannot sum. That is no fault to warn of.
static void a_bias_gradient_of_one_row_or_transposed_is_summed_apart(void **state) {
    expect_agreement(small_model("x:1,9 w:7,9 b:7 u:5,7",
                                 "{'out': 'h', 'op': 'linear', 'in': ['x', 'w', 'b']},"
                                 "{'out': 'y', 'op': 'linear', 'in': ['h', 'u']}"),
                     in_f16);
    assert_null(strstr(shell(0, "tpcc bench model.json --steps 1 --autocast f16"), "warning"));
    expect_agreement(small_model("x:67,9 w:7,9 b:7 u:5,67",
                                 "{'out': 'h', 'op': 'linear', 'in': ['x', 'w', 'b']},"
                                 "{'out': 'y', 'op': 'matmul', 'in': ['u', 'h']}"),
                     in_f16);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layers_that_share_an_input_are_one_product),
        cmocka_unit_test(joined_layers_may_be_multiplied_together_either_way),
        cmocka_unit_test(layers_stay_apart_where_joining_would_cost),
        cmocka_unit_test(a_weights_product_gives_its_biass_gradient),
        cmocka_unit_test(a_bias_gradient_of_one_row_or_transposed_is_summed_apart),
    };
    return RUN_TESTS(tests);
}
