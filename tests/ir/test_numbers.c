// Long sums, large integers and signed zeros. What these expect holds on any target.
#include <math.h>
#include <string.h>

#include "support/support.h"

static double *repeated(double value, int64_t count) {
    double *values = NEW_ARRAY(&test_arena, double, count);
    for (int64_t i = 0; i < count; i++) values[i] = value;
    return values;
}

// Runs the inside of a model file on in.safetensors.
static const char *run(int status, const char *model, const char *flags) {
    write_json("m.json", FORMAT("{'tpcc': 1, %s}", model));
    return shell(status, "tpcc run m.json --inputs in.safetensors -o out.safetensors %s", flags);
}

static void expect_result(const char *name, Shape shape, const double *want, double tolerance) {
    expect_tensor("out.safetensors", (TestTensor){name, F32, shape, want}, tolerance);
}

static void expect_exactly(const char *name, const double *want) {
    TestTensor got = read_tensor("out.safetensors", name);
    for (int64_t i = 0; i < shape_size(got.shape); i++) {
        double value = got.values[i];
        bool same = isnan(want[i]) ? isnan(value) : value == want[i] && !signbit(value) == !signbit(want[i]);
        if (!same) fail_msg("%s[%" PRId64 "] is %g, not %g", name, i, value, want[i]);
    }
}

static void a_long_cumsum_and_its_gradient_do_not_drift(void **state) {
    const int64_t length = 30000, width = 3;
    double *sums = repeated(0, length * width), *gradient = repeated(0, length * width);
    for (int64_t i = 0; i < length * width; i++) {
        int64_t row = i / width;
        sums[i] = 0.1F * (double)(row + 1);
        gradient[i] = 0.1F * (double)(length - row);
    }
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(length, width), repeated(0.1, length * width)});
    run(0,
        "'inputs': {'x': {'shape': [30000, 3]}}, 'params': {'w': {'shape': [30000, 3], 'init': 'zeros'}}, "
        "'nodes': ["
        "{'out': 'y', 'op': 'add', 'in': ['x', 'w']}, {'out': 'y', 'op': 'cumsum', 'in': ['y'], 'dim': 0},"
        "{'out': 'z', 'op': 'transpose', 'in': ['x'], 'dim0': 0, 'dim1': 1}, {'out': 'z', 'op': 'cumsum', "
        "'in': ['z'], 'dim': 1},"
        "{'out': 'z', 'op': 'transpose', 'in': ['z'], 'dim0': 0, 'dim1': 1},"
        "{'out': 'loss', 'op': 'mul', 'in': ['x', 'y']}, {'out': 'loss', 'op': 'sum', 'in': ['loss']}],"
        "'outputs': ['y', 'z'], 'loss': 'loss'",
        "--grads");
    expect_result("y", SHAPE(length, width), sums, 1e-7);
    expect_result("z", SHAPE(length, width), sums, 1e-7);
    expect_result("grad.w", SHAPE(length, width), gradient, 1e-7);
}

// The rows are wider than a strip of the CPU's kernel, and each has one of these in turn.
static void a_cumsum_keeps_small_terms_infinities_and_nan(void **state) {
    enum { KINDS = 5, LENGTH = 4, WIDTH = 1101 };
    const double terms[KINDS][LENGTH] = {{0x1p30, 1, -0x1p30, 2},
                                         {1, INFINITY, 1, 1},
                                         {-INFINITY, 1, INFINITY, 1},
                                         {1, NAN, 1, 1},
                                         {-0.0, 0x1p127, 0x1p127, 1}},
                 sums[KINDS][LENGTH] = {{0x1p30, 0x1p30, 1, 3},
                                        {1, INFINITY, INFINITY, INFINITY},
                                        {-INFINITY, -INFINITY, NAN, NAN},
                                        {1, NAN, NAN, NAN},
                                        {0, 0x1p127, INFINITY, INFINITY}};
    double x[LENGTH * WIDTH], want[LENGTH * WIDTH];
    for (int i = 0; i < LENGTH * WIDTH; i++) {
        x[i] = terms[i % WIDTH % KINDS][i / WIDTH];
        want[i] = sums[i % WIDTH % KINDS][i / WIDTH];
    }
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(LENGTH, WIDTH), x});
    run(0,
        "'inputs': {'x': {'shape': [4, 1101]}}, 'nodes': [{'out': 'y', 'op': 'cumsum', 'in': ['x'], 'dim': "
        "0}], 'outputs': ['y']",
        "");
    expect_exactly("y", want);
}

// Each table has two uses, so the second scatter adds to the first.
static void many_lookups_of_one_row_do_not_drift(void **state) {
    enum { COUNT = 50001 };
    double *ids = repeated(2, COUNT);
    ids[0] = ids[COUNT - 1] = 0;
    WRITE_TENSORS("in.safetensors", {"ids", I32, SHAPE(COUNT), ids}, {"few", I32, SHAPE(1), VALUES(1)});
    run(0,
        "'inputs': {'ids': {'shape': [50001], 'dtype': 'i32'}, 'few': {'shape': [1], 'dtype': 'i32'}},"
        "'params': {'rows': {'shape': [3, 2], 'init': 'ones'}, 'line': {'shape': [1, 3], 'init': 'ones'}}, "
        "'nodes': ["
        "{'out': 'a', 'op': 'embedding', 'in': ['ids', 'rows']}, {'out': 'a', 'op': 'sum', 'in': ['a']},"
        "{'out': 'b', 'op': 'embedding', 'in': ['few', 'rows']}, {'out': 'b', 'op': 'sum', 'in': ['b']},"
        "{'out': 'c', 'op': 'unsqueeze', 'in': ['ids'], 'dim': 0}, {'out': 'c', 'op': 'gather', 'in': "
        "['line', 'c'], 'dim': 1},"
        "{'out': 'c', 'op': 'sum', 'in': ['c']}, {'out': 'a', 'op': 'add', 'in': ['a', 'b']}, {'out': 'a', "
        "'op': 'add', 'in': ['a', 'c']},"
        "{'out': 'loss', 'op': 'mul', 'in': ['a', 0.1]}], 'loss': 'loss'",
        "--grads");
    double most = 0.1 * (COUNT - 2);
    expect_result("grad.rows", SHAPE(3, 2), VALUES(0.2, 0.2, 0.1, 0.1, most, most), 2e-5);
    expect_result("grad.line", SHAPE(1, 3), VALUES(0.2, 0, most), 2e-5);
    expect_near(read_tensor("out.safetensors", "grad.rows").values[2], 0.1, 1e-6);
    expect_near(read_tensor("out.safetensors", "grad.line").values[0], 0.2, 1e-6);
}

#define TALL                                                                                                 \
    "'inputs': {'x': {'shape': [1, 2]}}, 'params': {'w': {'shape': [1, 100000], 'init': 'ones'}}, 'nodes': " \
    "["                                                                                                      \
    "{'out': 'tall', 'op': 'expand', 'in': ['x'], 'shape': [2000001, 2]},"

static void long_columns_and_thin_products_do_not_drift(void **state) {
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(1, 2), VALUES(0.1, 0.1)});
    run(0, TALL "{'out': 'sum', 'op': 'sum', 'in': ['tall'], 'dim': 0}], 'outputs': ['sum']", "");
    expect_result("sum", SHAPE(2), VALUES(200000.1, 200000.1), 3e-5);
    // On a GPU the order of a product's terms is cuBLAS's.
    run(0,
        TALL
        "{'out': 'b', 'op': 'slice', 'in': ['tall'], 'end': 100000}, {'out': 'b', 'op': 'abs', 'in': ['b']},"
        "{'out': 'product', 'op': 'matmul', 'in': ['w', 'b']}], 'outputs': ['product']",
        "--target cpu");
    expect_result("product", SHAPE(1, 2), VALUES(10000, 10000), 3e-5);
}

typedef struct {
    const char *node; // all but its "out"
    double want[4];
} Case;

// Each case is one output of one model, which starts with `head` and the open list of its nodes.
static void expect_cases(const char *head, const Case *cases, int count, const char *flags) {
    const char *nodes = "", *outputs = "";
    for (int i = 0; i < count; i++) {
        nodes = FORMAT("%s, {'out': 'y%d', %s}", nodes, i, cases[i].node);
        outputs = FORMAT("%s%s'y%d'", outputs, i ? ", " : "", i);
    }
    run(0, FORMAT("%s%s], 'outputs': [%s]", head, nodes, outputs), flags);
    for (int i = 0; i < count; i++) expect_exactly(FORMAT("y%d", i), cases[i].want);
}

// The values are PyTorch's.
static void zeros_keep_their_signs_and_folding_rounds(void **state) {
    static const Case cases[] = {
        {"'op': 'add', 'in': ['x', 0]", {0, 0, -INFINITY, NAN}},
        {"'op': 'add', 'in': ['zeros', 'x']", {0, 0, -INFINITY, NAN}},
        {"'op': 'add', 'in': ['x', -0.0]", {-0.0, 0, -INFINITY, NAN}},
        {"'op': 'sub', 'in': ['x', 0]", {-0.0, 0, -INFINITY, NAN}},
        {"'op': 'sub', 'in': ['x', -0.0]", {0, 0, -INFINITY, NAN}},
        {"'op': 'sub', 'in': [0, 'x']", {0, 0, INFINITY, NAN}},
        {"'op': 'sub', 'in': ['x', 'x']", {0, 0, NAN, NAN}},
        {"'op': 'mul', 'in': ['x', 0]", {-0.0, 0, NAN, NAN}},
        {"'op': 'mul', 'in': ['x', -0.0]", {0, -0.0, NAN, NAN}},
        {"'op': 'pow', 'in': ['x', 0.5]", {-0.0, 0, NAN, NAN}},
        {"'op': 'pow', 'in': ['x', 'halves']", {0, 0, INFINITY, NAN}},
        {"'op': 'pow', 'in': ['x', -1]", {-INFINITY, INFINITY, -0.0, NAN}},
        {"'op': 'pow', 'in': ['x', 0]", {1, 1, 1, 1}},
        {"'op': 'maximum', 'in': ['x', 1]", {1, 1, 1, NAN}},
        {"'op': 'sin', 'in': ['x']", {-0.0, 0, NAN, NAN}},
        {"'op': 'log1p', 'in': ['x']", {-0.0, 0, NAN, NAN}},
        {"'op': 'sum', 'in': ['column'], 'dim': 1", {0, 0, -INFINITY, NAN}},
        {"'op': 'add', 'in': ['before', 'after']", {0, 0, 0, 0}},
        {"'op': 'mul', 'in': ['overflowed', 0]", {NAN, NAN, NAN, NAN}},
        {"'op': 'sub', 'in': ['rounded', 16777216]", {0, 0, 0, 0}},
    };
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(4), VALUES(-0.0, 0, -INFINITY, NAN)});
    expect_cases(
        "'inputs': {'x': {'shape': [4]}}, 'nodes': [{'out': 'zeros', 'op': 'full', 'shape': [4], 'value': 0},"
        "{'out': 'halves', 'op': 'full', 'shape': [4], 'value': 0.5}, {'out': 'column', 'op': 'unsqueeze', "
        "'in': ['x'], 'dim': 1},"
        "{'out': 'two', 'op': 'slice', 'in': ['x'], 'end': 2}, {'out': 'pad', 'op': 'full', 'shape': [2], "
        "'value': 0},"
        "{'out': 'before', 'op': 'cat', 'in': ['two', 'pad']}, {'out': 'after', 'op': 'cat', 'in': ['pad', "
        "'two']},"
        "{'out': 'overflowed', 'op': 'pow', 'in': ['halves', -200]}, {'out': 'rounded', 'op': 'add', 'in': "
        "['halves', 16777216]}",
        cases, COUNT_OF(cases), "");
}

// The backward pass drops its own zeros, but not those of the model that it computes again.
static void a_recomputed_zero_has_the_same_sign(void **state) {
    write_json("step.ir", "forward:\n  %x: f32[4] = input index=0\n  %y: f32[4] = add %x, 0\n"
                          "backward:\n  %g: f32[4] = add %y, 0\nresults:\n  result g = %g\n");
    assert_string_equal(shell(0, "tpcc opt step.ir --passes simplify | grep -c ' = add '"), "1\n");
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2, 2]}}, 'params': {'w': {'shape': [2, 2], "
                         "'init': 'ones'}}, 'nodes': ["
                         "{'out': 'z', 'op': 'mul', 'in': ['x', 'w']}, {'out': 'z', 'op': 'add', 'in': ['z', "
                         "0]}, {'out': 'z', 'op': 'div', 'in': [1, 'z']},"
                         "{'out': 'z', 'op': 'gt', 'in': ['z', 0]}, {'out': 'h', 'op': 'matmul', 'in': ['z', "
                         "'w']}, {'out': 'h', 'op': 'matmul', 'in': ['h', 'w']},"
                         "{'out': 'h', 'op': 'abs', 'in': ['h']}, {'out': 'loss', 'op': 'sum', 'in': "
                         "['h']}], 'loss': 'loss'}");
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(2, 2), repeated(-0.0, 4)});
    shell(0, "tpcc run m.json --inputs in.safetensors --grads --recompute all -o out.safetensors");
    expect_exactly("grad.w", repeated(8, 4));
}

// `big` is 2^60, built from data, so that each result is small enough to be read as a double.
#define LARGE_INTEGERS                                                                                       \
    "'dims': {'Set': 0, 'A': 1152921504606846977, 'C': 'A-1152921504606846976'}, 'inputs': {'x': {'shape': " \
    "[1], "                                                                                                  \
    "'dtype': 'i64'}}, 'nodes': ["                                                                           \
    "{'out': 'big', 'op': 'mul', 'in': ['x', 'x']}"

static void large_integers_are_exact(void **state) {
    static const Case cases[] = {
        {"'op': 'sub', 'in': [1152921504606846977, 'big']", {1}},
        {"'op': 'sub', 'in': [1152921504606846979.0, 'big']", {3}},
        {"'op': 'add', 'in': ['big', -1152921504606846975]", {1}},
        {"'op': 'minimum', 'in': ['x', 9223372036854775807]", {0x1p30}},
        {"'op': 'maximum', 'in': ['x', -9223372036854775808]", {0x1p30}},
        {"'op': 'eq', 'in': ['big', 1152921504606846977]", {0}},
        {"'op': 'sub', 'in': [9007199254740993, 9007199254740992]", {1}},
        {"'op': 'sub', 'in': [{'expr': 'A+1'}, 'big']", {2}},
        {"'op': 'add', 'in': ['x', {'expr': 'C'}]", {0x1p30 + 1}},
        {"'op': 'sub', 'in': [{'expr': 'Set'}, 'big']", {7}},
        {"'op': 'clamp', 'in': ['x'], 'max': 9223372036854775807", {0x1p30}},
        {"'op': 'sub', 'in': ['clamped', 'big']", {1}},
        {"'op': 'Minus', 'in': ['big'], 'N': 'A+3'", {-4}},
        {"'op': 'sub', 'in': ['full', 'big']", {5}},
        {"'op': 'sub', 'in': ['range', 'big']", {1, 3, 5}},
        {"'op': 'div', 'in': ['big', 18446744073709551616]", {0.0625}},
    };
    WRITE_TENSORS("in.safetensors", {"x", I64, SHAPE(1), VALUES(0x1p30)});
    expect_cases(
        "'modules': {'Minus': {'dims': {'N': null}, 'inputs': ['x'], 'outputs': ['y'],"
        "'nodes': [{'out': 'y', 'op': 'sub', 'in': ['x', {'expr': 'N'}]}]}}," LARGE_INTEGERS
        ", {'out': 'clamped', 'op': 'clamp', 'in': ['big'], 'min': 'A'}"
        ", {'out': 'full', 'op': 'full', 'shape': [1], 'dtype': 'i64', 'value': 1152921504606846981},"
        "{'out': 'range', 'op': 'arange', 'start': 1152921504606846977, 'end': 1152921504606846982, 'step': "
        "2, 'dtype': 'i64'}",
        cases, COUNT_OF(cases), "-D Set=1152921504606846983");
}

static void integers_that_do_not_fit_are_refused(void **state) {
    static const char *const nodes[] = {
        "'op': 'add', 'in': ['x', 9223372036854775808]",
        "'op': 'add', 'in': ['x', -9223372036854775809]",
        "'op': 'add', 'in': ['x', {'expr': '4294967296*4294967296'}]",
        "'op': 'clamp', 'in': ['x'], 'max': 18446744073709551615",
        "'op': 'full', 'shape': [1], 'dtype': 'i64', 'value': 1e19",
        "'op': 'full', 'shape': [1], 'dtype': 'i32', 'value': 9007199254740993",
        "'op': 'arange', 'start': 9007199254740993, 'end': 9007199254740995",
    };
    for (int i = 0; i < COUNT_OF(nodes); i++)
        expect_contains(run(2, FORMAT(LARGE_INTEGERS ", {'out': 'y', %s}], 'outputs': ['y']", nodes[i]), ""),
                        "does not fit in i");
}

static void the_text_of_the_ir_keeps_large_integers(void **state) {
    const char *graph = "%%x: i64[1] = input index=0\n%%y: i64[1] = add %%x, %s\n"
                        "%%z: i64[1] = clamp %%y min=9007199254740995\nresults:\n  result z = %%z\n";
    write_json("step.ir", FORMAT(graph, "9007199254740993"));
    const char *printed = shell(0, "tpcc opt step.ir --passes simplify");
    expect_contains(printed, "add %x, 9007199254740993");
    expect_contains(printed, "min=9007199254740995");
    write_json("step.ir", FORMAT(graph, "9223372036854775808"));
    expect_contains(shell(2, "tpcc opt step.ir --passes simplify"), "this constant is no i64");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_cumsum_and_its_gradient_do_not_drift),
        cmocka_unit_test(a_cumsum_keeps_small_terms_infinities_and_nan),
        cmocka_unit_test(many_lookups_of_one_row_do_not_drift),
        cmocka_unit_test(long_columns_and_thin_products_do_not_drift),
        cmocka_unit_test(zeros_keep_their_signs_and_folding_rounds),
        cmocka_unit_test(a_recomputed_zero_has_the_same_sign),
        cmocka_unit_test(large_integers_are_exact),
        cmocka_unit_test(integers_that_do_not_fit_are_refused),
        cmocka_unit_test(the_text_of_the_ir_keeps_large_integers),
    };
    return RUN_TESTS(tests);
}
