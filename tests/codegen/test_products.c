// The CPU's multipliers: on this processor's own instructions, and on an emulation of those that it may lack.
#include "support/oracle.h"

static const char *const targets[] = {"cpu", "cpu:emulated", "cpu:emulated-amx"};

static void expect_on_each_target(const char *model, OracleOptions options) {
    options.skip_slopes = true;
    options.threads = 3;
    for (int i = 0; i < COUNT_OF(targets); i++) {
        options.target = targets[i];
        expect_agreement(model, options);
    }
}

// Odd depths leave half a word, and odd strides keep words from being read where they lie.
static void pairs_take_every_layout_and_size(void **state) {
    const char *model = small_model(
        "x:45,1603 w:37,1603 even:50,1600 kept:1600,70 batch:2,9,31 other:2,31,17 half:bf16:45,1604",
        "{'out': 'p', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'q', 'op': 'matmul', 'in': ['even', "
        "'kept']},"
        "{'out': 'r', 'op': 'matmul', 'in': ['batch', 'other']},"
        "{'out': 'shifted', 'op': 'slice', 'in': ['half'], 'dim': 1, 'start': 1, 'end': 1601},"
        "{'out': 's', 'op': 'matmul', 'in': ['shifted', 'kept']},"
        "{'out': 'p', 'op': 'reshape', 'in': ['p'], 'shape': [-1]}, {'out': 'q', 'op': 'reshape', 'in': "
        "['q'], 'shape': [-1]},"
        "{'out': 'r', 'op': 'reshape', 'in': ['r'], 'shape': [-1]}, {'out': 's', 'op': 'reshape', 'in': "
        "['s'], 'shape': [-1]},"
        "{'out': 'y', 'op': 'cat', 'in': ['p', 'q', 'r', 's'], 'dim': 0},"
        "{'out': 'y', 'op': 'mul', 'in': ['y', 0.05]}");
    expect_on_each_target(model, (OracleOptions){.autocast = "bf16"});
}

// The weights and their gradients are rounded to bf16 too, as on a GPU's tensor cores.
static void attention_by_pairs_matches_the_interpreter(void **state) {
    const char *model = small_model(
        "q:2,4,71,13 k:2,2,131,13 v:2,2,131,35 bias:71,131",
        "{'out': 'a', 'op': 'attention', 'in': ['q', 'k', 'v'], 'causal': true},"
        "{'out': 'b', 'op': 'attention', 'in': ['q', 'k', 'v', 'bias'], 'causal': true, 'scale': -0.4},"
        "{'out': 'c', 'op': 'attention', 'in': ['q', 'k', 'v'], 'dropout': 0.3},"
        "{'out': 'y', 'op': 'cat', 'in': ['a', 'b', 'c'], 'dim': 3}");
    expect_on_each_target(model, (OracleOptions){.autocast = "bf16", .tolerance = 1e-2});
    expect_agreement(model, (OracleOptions){.training = true, .skip_slopes = true});
    model = small_model("q:1,2,113,72 k:1,1,150,72 v:1,1,150,80", // whole squares, and every kind of edge
                        "{'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v'], 'causal': true}");
    expect_on_each_target(model, (OracleOptions){.autocast = "bf16", .tolerance = 1e-2});
}

#define ADAPTED                                                                                              \
    "{'out': 'base', 'op': 'linear', 'in': ['x', 'w', 'bias']}, {'out': 'low', 'op': 'linear', 'in': ['x', " \
    "'a']},"                                                                                                 \
    "{'out': 'low', 'op': 'linear', 'in': ['low', 'b']}, {'out': 'y', 'op': 'add', 'in': ['base', 'low']},"  \
    "{'out': 'y', 'op': 'mul', 'in': ['y', 0.02]}"

// Fused, the sum is rounded and not its two terms.
static void a_shallow_product_joins_the_one_that_it_is_added_to(void **state) {
    const char *model = small_model("x:45,803 w:150,803 bias:150 a:5,803 b:150,5", ADAPTED);
    const char *launches = shell(0, "tpcc inspect %s --target cpu --launches", model);
    expect_contains(launches, "matmul [45, 150, 803] NT + rank 5");
    expect_contains(launches, "matmul [45, 803, 150] NN + rank 5");
    expect_agreement(model, (OracleOptions){.threads = 3});
    expect_on_each_target(model, (OracleOptions){.autocast = "bf16", .tolerance = 1e-2});
}

// Whole numbers give exact sums, so every way to multiply them must give the same bits.
static void large_products_cross_every_block(void **state) {
    static const int64_t sizes[][3] = {
        {2090, 70, 40}, {70, 650, 1030}, {40, 650, 1000}}; // rows, columns and depth
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        int64_t rows = sizes[i][0], columns = sizes[i][1], depth = sizes[i][2];
        WRITE_TENSORS("in", {"a", F32, SHAPE(rows, depth), random_values(rows * depth, 3, 1)},
                      {"at", F32, SHAPE(depth, rows), random_values(rows * depth, 3, 2)},
                      {"b", F32, SHAPE(depth, columns), random_values(depth * columns, 3, 3)},
                      {"w", F32, SHAPE(columns, depth), random_values(depth * columns, 3, 4)});
        write_json(
            "m.json",
            "{'tpcc': 1, 'dims': {'M': 1, 'N': 1, 'K': 1}, 'inputs': {'a': {'shape': ['M', 'K']}, "
            "'at': {'shape': ['K', 'M']}, 'b': {'shape': ['K', 'N']}, 'w': {'shape': ['N', 'K']}}, 'nodes': ["
            "{'out': 'p', 'op': 'linear', 'in': ['a', 'w']}, {'out': 't', 'op': 'transpose', 'in': ['at'], "
            "'dim0': 0, 'dim1': 1}, {'out': 'q', 'op': 'matmul', 'in': ['t', 'b']}], 'outputs': ['p', 'q']}");
        const char *run = "tpcc run m.json --inputs in --autocast bf16";
        shell(0, "%s --target cpu:emulated -o want", run);
        shell(0, "%s --target cpu:emulated-amx --threads 1 -o got && tpcc diff want got", run);
        shell(0, "%s --target cpu --threads 3 -o got && tpcc diff want got", run);
    }
}

static void results_do_not_depend_on_the_threads(void **state) {
    shell(0, "seq 8000 >text.txt");
    for (int threads = 1; threads <= 5; threads += 4)
        shell(0,
              "tpcc train \"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=192 --autocast bf16 --data text.txt "
              "--steps 2 "
              "--threads %d -o run%d",
              threads, threads);
    shell(0, "cmp run1/model.safetensors run5/model.safetensors");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pairs_take_every_layout_and_size),
        cmocka_unit_test(attention_by_pairs_matches_the_interpreter),
        cmocka_unit_test(a_shallow_product_joins_the_one_that_it_is_added_to),
        cmocka_unit_test(large_products_cross_every_block),
        cmocka_unit_test(results_do_not_depend_on_the_threads),
    };
    return RUN_TESTS(tests);
}
