// The test and diff commands.
#include <math.h>
#include <string.h>

#include "support/support.h"

static void copy_case(const char *name) {
    shell(0, "rm -rf case; cp -r \"$SOURCE/tests/golden/cases/%s\" case", name);
}

static void change_value(const char *path, const char *name, int64_t index, double change) {
    Strings names = tensor_names(path);
    TestTensor *all = NEW_ARRAY(&test_arena, TestTensor, names.count);
    for (int i = 0; i < names.count; i++) all[i] = read_tensor(path, names.items[i]);
    ((double *)all[strings_find(&names, name)].values)[index] += change;
    write_tensors(path, all, names.count);
}

static void a_changed_value_is_pointed_at(void **state) {
    copy_case("model-mlp");
    change_value("case/expected.safetensors", "probabilities", 23, 0.01);
    const char *report = shell(1, "tpcc test case --bisect --junit report.xml");
    expect_contains(report, "probabilities: relative error");
    expect_contains(report, "the worst element is [2, 3]");
    expect_contains(report, "even the interpreter's 'probabilities' is off");
    expect_contains(read_text("report.xml"), "tests=\"1\" failures=\"1\" errors=\"0\"");
    write_json("case/tolerances.json", "{'tensors': {'prob*s': 0.01}}");
    shell(0, "tpcc test case");
    change_value("case/expected-train.safetensors", "log.loss", 1, 0.01);
    expect_contains(shell(1, "tpcc test case"), "log.loss: relative error");
    change_value("case/expected.safetensors", "probabilities", 0, NAN);
    write_json("case/tolerances.json", "{'value': 1e30}");
    expect_contains(shell(1, "tpcc test case"), "relative error inf");
}

static void a_planted_miscompile_is_bisected(void **state) {
    static const char *const cases[][2] = {
        {"simplify", "the pass 'simplify' is the first to change"},
        {"update", "the pass 'simplify' is the first to change"},
        {"kernel", "is the first to leave the interpreter, in node 'probabilities' (softmax)"},
        {"memory", "the pass 'memory' is at fault"}};
    copy_case("model-mlp");
    shell(0, "'%s-planted' test case", TPCC_COMMAND);
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_contains(shell(1, "PLANTED=%s '%s-planted' test case --bisect", cases[i][0], TPCC_COMMAND),
                        cases[i][1]);
}

// The loop's values lie in rows, and are right.
static void a_miscompile_after_a_recurrent_layer_is_bisected(void **state) {
    shell(0, "mkdir looped");
    write_json(
        "looped/model.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [3, 2, 8]}}, 'params': {'w': {'shape': [8, 2]}}, 'nodes': ["
        "{'out': 'h', 'op': 'lstm', 'in': ['x', 'w']}, {'out': 'y', 'op': 'exp', 'in': ['h']}], "
        "'outputs': ['y']}");
    WRITE_TENSORS("looped/inputs.safetensors", {"x", F32, SHAPE(3, 2, 8), random_values(48, 0, 1)});
    WRITE_TENSORS("looped/weights.safetensors", {"w", F32, SHAPE(8, 2), random_values(16, 0, 2)});
    shell(0, "tpcc test looped --record");
    expect_contains(shell(1, "PLANTED=kernel '%s-planted' test looped --bisect", TPCC_COMMAND),
                    "is the first to leave the interpreter, in node 'y' (exp)");
}

static void a_recorded_case_pins_its_model(void **state) {
    copy_case("model-mlp");
    shell(0, "rm case/expected*");
    expect_contains(shell(2, "tpcc test case absent --junit report.xml"), "--record writes one");
    expect_contains(read_text("report.xml"), "errors=\"2\"");
    shell(0, "tpcc test case --record && tpcc test case --micro-batches 2");
    shell(0, "sed -i s/relu/silu/g case/model.json");
    shell(1, "tpcc test case");
    change_value("case/weights.safetensors", "dense4.bias", 0, NAN);
    expect_contains(shell(1, "cp case/expected.safetensors kept; rm case/data*; tpcc test case --record"),
                    "it has a NaN");
    shell(0, "cmp kept case/expected.safetensors");
}

static void diff_shows_what_differs(void **state) {
    WRITE_TENSORS("a", {"same", F32, SHAPE(2), VALUES(NAN, 1)},
                  {"x", F32, SHAPE(2, 2), VALUES(1, 2, 3.5, 4)});
    WRITE_TENSORS("b", {"same", BF16, SHAPE(2), VALUES(NAN, 1)}, {"x", I64, SHAPE(2, 2), VALUES(1, 2, 3, 4)});
    WRITE_TENSORS("c", {"other", F32, SHAPE(1), VALUES(0)}, {"x", F32, SHAPE(4), VALUES(1, 2, 3, 4)});
    assert_string_equal(shell(1, "tpcc diff a b"), "x: relative error 9.13e-02; the worst element is [1, 0]: "
                                                   "3.5, expected 3\n1 tensor alike, 1 different\n");
    WRITE_TENSORS("exact", {"grad.w", F32, SHAPE(1), VALUES(1)}, {"grad.zero", F32, SHAPE(1), VALUES(0)});
    WRITE_TENSORS("rounded", {"grad.w", F32, SHAPE(1), VALUES(1)},
                  {"grad.zero", F32, SHAPE(1), VALUES(1e-8)});
    shell(0, "tpcc diff rounded exact --tolerance 1e-6");
    shell(1, "tpcc diff rounded exact");
    shell(0, "tpcc diff a a && tpcc diff a b --tolerance 0.1");
    assert_string_equal(shell(1, "tpcc diff a c"), "same: only in a\nx: the shapes are [2, 2] and "
                                                   "[4]\nother: only in c\n0 tensors alike, 3 different\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_changed_value_is_pointed_at),
        cmocka_unit_test(a_planted_miscompile_is_bisected),
        cmocka_unit_test(a_miscompile_after_a_recurrent_layer_is_bisected),
        cmocka_unit_test(a_recorded_case_pins_its_model),
        cmocka_unit_test(diff_shows_what_differs),
    };
    return RUN_TESTS(tests);
}
