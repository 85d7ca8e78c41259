// The run command, corner cases whose right answer is known, and the command line itself.
#include <math.h>

#include "support/support.h"

static void write_scale_model(void) {
    write_json("scale.json", "{'tpcc': 1, 'dims': {'B': 2, 'D': 7}, 'batch': 'B', 'inputs': {'x': {'shape': "
                             "['B', 'D']}, 't': {'shape': ['B']}},"
                             "'params': {'w': {'shape': [], 'init': {'constant': 2}}}, 'nodes': [{'out': "
                             "'y', 'op': 'mul', 'in': ['x', 'w']},"
                             "{'out': 'columns', 'op': 'sum', 'in': ['y'], 'dim': 0}, {'out': 'rows', 'op': "
                             "'sum', 'in': ['y'], 'dim': 1},"
                             "{'out': 'turned', 'op': 'transpose', 'in': ['y'], 'dim0': 0, 'dim1': 1},"
                             "{'out': 'loss', 'op': 'l1_loss', 'in': ['rows', 't']}], 'outputs': ['y', "
                             "'columns'], 'loss': 'loss'}");
    WRITE_TENSORS("in.safetensors", {"x", I64, SHAPE(3, 2), VALUES(1, 2, 3, 4, 5, 6)},
                  {"t", F16, SHAPE(3), VALUES(0, 0, 0)}, {"extra", F32, SHAPE(1), VALUES(0)});
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 2), VALUES(1, 2)});
}

// `columns` is as long as a batch, but is not per example.
static void batches_are_concatenated_or_stacked(void **state) {
    write_scale_model();
    shell(0, "tpcc run scale.json --inputs in.safetensors --grads -o out.safetensors");
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SHAPE(3, 2), VALUES(2, 4, 6, 8, 10, 12)}, 0);
    expect_tensor("out.safetensors", (TestTensor){"columns", F32, SHAPE(2, 2), VALUES(8, 12, 10, 12)}, 0);
    expect_tensor("out.safetensors", (TestTensor){"loss", F32, SHAPE(2), VALUES(10, 22)}, 0);
    expect_tensor("out.safetensors", (TestTensor){"grad.w", F32, SHAPE(2), VALUES(5, 11)}, 0);
    expect_contains(shell(2, "tpcc run scale.json --inputs in.safetensors --outputs turned -o never"),
                    "-D B=3");
    assert_false(path_exists("never"));
}

static void chosen_outputs_need_only_their_inputs(void **state) {
    write_scale_model();
    expect_contains(shell(2, "tpcc run scale.json --inputs x.safetensors -o out.safetensors"),
                    "no tensor for the input 't'\n  it holds: x\n  with --outputs");
    shell(0, "tpcc run scale.json --inputs x.safetensors --outputs rows,w -o out.safetensors");
    assert_int_equal(tensor_names("out.safetensors").count, 2);
    expect_tensor("out.safetensors", (TestTensor){"rows", F32, SHAPE(1), VALUES(6)}, 0);
    expect_contains(shell(2, "tpcc run scale.json --inputs x.safetensors --outputs row -o out.safetensors"),
                    "did you mean 'rows'?");
}

static void a_file_may_not_contradict_a_set_dim(void **state) {
    write_scale_model();
    shell(0, "tpcc run scale.json -D D=2 --inputs in.safetensors -o out.safetensors");
    shell(0, "tpcc compile scale.json -DD=3 --inference");
    expect_contains(shell(2, "tpcc run scale.plan --inputs in.safetensors -o out.safetensors"),
                    "makes D 2, which contradicts -D D=3");
    expect_contains(shell(2, "tpcc run scale.plan -D D=2 --grads --inputs in.safetensors -o out.safetensors"),
                    "--inference");
}

static void weights_that_do_not_fit_are_listed(void **state) {
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 64), random_values(64, 0, 1)});
    WRITE_TENSORS("w.safetensors", {"fc1.bias", F32, SHAPE(2), VALUES(0, 0)},
                  {"fc1.wieght", F32, SHAPE(1), VALUES(0)});
    const char *run = "tpcc run \"$SOURCE/models/mlp.json\" --weights w.safetensors --inputs x.safetensors "
                      "--outputs fc4.bias -o out.safetensors";
    const char *message = shell(2, "%s", run);
    expect_contains(message, "'fc1.weight' is missing; did you mean 'fc1.wieght'?");
    expect_contains(message, "'fc1.bias' is [2] in the file, but [128] in the model");
    WRITE_TENSORS("w.safetensors", {"fc4.bias", BF16, SHAPE(10), random_values(10, 9, 1)},
                  {"head", F32, SHAPE(1), VALUES(0)});
    expect_contains(shell(0, "%s --init-missing 'fc[123].*' --init-missing fc4.weight", run),
                    "1 tensor that the model does not use:\n  head");
    expect_tensor("out.safetensors", (TestTensor){"fc4.bias", F32, SHAPE(10), random_values(10, 9, 1)}, 0);
}

static void an_index_out_of_range_is_reported_with_its_row(void **state) {
    write_json("m.json", "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'ids': {'shape': ['B', 2], "
                         "'dtype': 'i64'}}, 'params': {'e': {'shape': [5, 3], 'init': 'ones'}},\n"
                         "'nodes': [{'out': 'y', 'op': 'embedding', 'in': ['ids', 'e']}], 'outputs': ['y']}");
    static const double bad[] = {5, -1, 4294967296};
    for (int i = 0; i < COUNT_OF(bad); i++) {
        WRITE_TENSORS("ids.safetensors", {"ids", I64, SHAPE(4, 2), VALUES(0, 1, 2, 3, 4, 4, 0, bad[i])});
        expect_contains(shell(2, "tpcc run m.json --inputs ids.safetensors -o never"),
                        FORMAT("m.json:2:11: node 'y' (embedding): index %.0f is out of range: it must be "
                               "from 0 to 4 (row 3 of",
                               bad[i]));
        assert_false(path_exists("never"));
    }
}

static void run_corner(const char *members) {
    write_json("m.json", FORMAT("{'tpcc': 1, %s, 'outputs': ['y'], 'loss': 'loss'}", members));
    shell(0, "tpcc run m.json --inputs in.safetensors --weights in.safetensors --grads -o out.safetensors");
}

#define SUM_OF_Y "{'out': 'loss', 'op': 'sum', 'in': ['y']}"

static void attention_lines_up_the_last_query_and_survives_a_blind_one(void **state) {
    WRITE_TENSORS("in.safetensors", {"q", F32, SHAPE(1, 1, 2, 1), VALUES(0, 0)},
                  {"v", F32, SHAPE(1, 1, 5, 1), VALUES(1, 2, 3, 4, 5)},
                  {"mask", BOOL, SHAPE(2, 1), VALUES(0, 1)});
    const char *model = "'inputs': {'mask': {'shape': [2, 1], 'dtype': 'bool'}}, 'params': {'q': {'shape': "
                        "[1, 1, 2, 1]}, 'v': {'shape': [1, 1, 5, 1]}},"
                        "'nodes': [{'out': 'y', 'op': 'attention', 'in': ['q', 'v', 'v'%s}, " SUM_OF_Y "]";
    run_corner(FORMAT(model, "], 'causal': true"));
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SHAPE(1, 1, 2, 1), VALUES(2.5, 3)}, 1e-6);
    run_corner(FORMAT(model, ", 'mask']"));
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SHAPE(1, 1, 2, 1), VALUES(0, 3)}, 1e-6);
    expect_tensor("out.safetensors", (TestTensor){"grad.q", F32, SHAPE(1, 1, 2, 1), VALUES(0, 2)}, 1e-6);
}

static void ignored_labels_add_nothing(void **state) {
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(2, 2), VALUES(1, -INFINITY, 3, 4)},
                  {"t", I32, SHAPE(2), VALUES(-100, -100)});
    run_corner("'inputs': {'t': {'shape': [2], 'dtype': 'i32'}}, 'params': {'x': {'shape': [2, 2]}}, "
               "'nodes': [{'out': 'y', 'op': 'cross_entropy', 'in': ['x', 't']}, " SUM_OF_Y "]");
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SCALAR_SHAPE, VALUES(0)}, 0);
    expect_tensor("out.safetensors", (TestTensor){"grad.x", F32, SHAPE(2, 2), VALUES(0, 0, 0, 0)}, 0);
}

static void a_written_cast_rounds_and_detach_cuts_only_its_own_path(void **state) {
    WRITE_TENSORS("in.safetensors", {"w", F32, SHAPE(1), VALUES(1.001)});
    run_corner("'params': {'w': {'shape': [1]}}, 'nodes': [{'out': 'y', 'op': 'detach', 'in': ['w']}, "
               "{'out': 'y', 'op': 'cast', 'in': ['y'], 'dtype': 'bf16'},"
               "{'out': 'y', 'op': 'cast', 'in': ['y'], 'dtype': 'f32'}, {'out': 'loss', 'op': 'mul', 'in': "
               "['y', 'w']}]");
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SHAPE(1), VALUES(1)}, 0);
    expect_tensor("out.safetensors", (TestTensor){"grad.w", F32, SHAPE(1), VALUES(1)}, 0);
}

static void nan_is_not_lost_in_a_maximum(void **state) {
    WRITE_TENSORS("in.safetensors", {"w", F32, SHAPE(3, 3), VALUES(NAN, 1, 2, 1, 2, NAN, -1, -3, -2)});
    run_corner("'params': {'w': {'shape': [3, 3]}}, 'nodes': [{'out': 'y', 'op': 'relu', 'in': ['w']}, "
               "{'out': 'y', 'op': 'amax', 'in': ['y'], 'dim': 1}, " SUM_OF_Y "]");
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SHAPE(3), VALUES(NAN, NAN, 0)}, 0);
}

// 60,000 terms that are each under half an ulp of the first.
static void a_long_sum_keeps_its_small_terms(void **state) {
    enum { COUNT = 60001 };
    double *x = NEW_ARRAY(&test_arena, double, COUNT);
    for (int i = 0; i < COUNT; i++) x[i] = i ? 5e-8 : 1;
    WRITE_TENSORS("in.safetensors", {"w", F32, SHAPE(COUNT), x});
    run_corner(
        "'params': {'w': {'shape': [60001]}}, 'nodes': [{'out': 'y', 'op': 'sum', 'in': ['w']}, " SUM_OF_Y
        "]");
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SCALAR_SHAPE, VALUES(1.003)}, 2e-6);
    x[COUNT / 2] = INFINITY;
    WRITE_TENSORS("in.safetensors", {"w", F32, SHAPE(COUNT), x});
    shell(0, "tpcc run m.json --inputs in.safetensors --weights in.safetensors -o out.safetensors");
    expect_tensor("out.safetensors", (TestTensor){"y", F32, SCALAR_SHAPE, VALUES(INFINITY)}, 0);
}

static void usage_errors_exit_2_and_help(void **state) {
    expect_contains(shell(2, "tpcc"), "usage: tpcc COMMAND");
    expect_contains(shell(2, "tpcc trian"), "did you mean 'train'?");
    expect_contains(shell(2, "tpcc train m.json --epoch 1"), "did you mean '--epochs'?");
    expect_contains(shell(2, "tpcc train m.json --data d -o run"), "either --steps or --epochs");
    expect_contains(shell(2, "tpcc train m.json --lr=fast"), "--lr takes a number");
    expect_contains(shell(2, "tpcc compile absent.json"), "cannot read absent.json");
    expect_contains(shell(2, "tpcc compile m.json --fsdp 0"), "--fsdp takes a whole number from 1 up");
    expect_contains(shell(2, "tpcc compile m.json --target tpu"), "unknown target 'tpu'");
    expect_contains(shell(2, "tpcc compile \"$SOURCE/models/mlp.json\" -D b=2"), "did you mean 'B'?");
    expect_contains(shell(0, "tpcc train --help"), "--weight-decay X");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(batches_are_concatenated_or_stacked),
        cmocka_unit_test(chosen_outputs_need_only_their_inputs),
        cmocka_unit_test(a_file_may_not_contradict_a_set_dim),
        cmocka_unit_test(weights_that_do_not_fit_are_listed),
        cmocka_unit_test(an_index_out_of_range_is_reported_with_its_row),
        cmocka_unit_test(attention_lines_up_the_last_query_and_survives_a_blind_one),
        cmocka_unit_test(ignored_labels_add_nothing),
        cmocka_unit_test(a_written_cast_rounds_and_detach_cuts_only_its_own_path),
        cmocka_unit_test(nan_is_not_lost_in_a_maximum),
        cmocka_unit_test(a_long_sum_keeps_its_small_terms),
        cmocka_unit_test(usage_errors_exit_2_and_help),
    };
    return RUN_TESTS(tests);
}
