// Scatters, whole numbers, products and draws, against values worked out by hand.
#include "support/support.h"

// Its operands are the floats x and the integers i. The loss is the sum of y.
static void write_model(const char *nodes, const char *outputs) {
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'params': {'x': {'shape': [4]}}, "
                      "'inputs': {'i': {'shape': [4], 'dtype': 'i32'}}, 'nodes': [%s, "
                      "{'out': 'loss', 'op': 'sum', 'in': ['y']}], 'outputs': [%s], 'loss': 'loss'}",
                      nodes, outputs));
}

static const char *run_on(const double *x, const double *i, int status) {
    WRITE_TENSORS("w", {"x", F32, SHAPE(4), x});
    WRITE_TENSORS("in", {"i", I32, SHAPE(4), i});
    return shell(status, "tpcc run m.json --weights w --inputs in --grads -o out");
}

static void expect_four(const char *name, DType dtype, const double *values) {
    expect_tensor("out", (TestTensor){name, dtype, SHAPE(4), values}, 0);
}

static void the_later_of_two_values_stays(void **state) {
    write_model("{'out': 'tens', 'op': 'mul', 'in': ['x', 10]}, "
                "{'out': 'y', 'op': 'index_put', 'in': ['x', 'i', 'tens']}",
                "'y'");
    run_on(VALUES(1, 2, 3, 4), VALUES(3, 0, -1, 0), 0);
    expect_four("y", F32, VALUES(40, 2, 3, 30));
    expect_contains(run_on(VALUES(1, 2, 3, 4), VALUES(3, 0, -5, 0), 2), "index -5 is out of range");
}

static void a_product_passes_gradients_around_zeros(void **state) {
    write_model("{'out': 'y', 'op': 'cumprod', 'in': ['x'], 'dim': 0}", "'y'");
    run_on(VALUES(2, 0, 3, 0), VALUES(0, 0, 0, 0), 0);
    expect_four("grad.x", F32, VALUES(1, 2 + 6, 0, 0));
    write_model("{'out': 'y', 'op': 'scatter_reduce', 'in': ['x', 'i', 'x'], 'dim': 0, 'reduce': 'prod', "
                "'include_self': false}",
                "'y'");
    run_on(VALUES(0, 5, 0, 0), VALUES(0, 0, 2, 2), 0);
    expect_four("y", F32, VALUES(0, 5, 0, 0));
    expect_four("grad.x", F32, VALUES(5, 1, 0, 1));
}

static void division_rounds_as_in_python(void **state) {
    write_model("{'out': 'y', 'op': 'floor_divide', 'in': ['x', 0.1]}, "
                "{'out': 'down', 'op': 'floor_divide', 'in': [-7, 'i']}, "
                "{'out': 'rest', 'op': 'remainder', 'in': [-7, 'i']}, "
                "{'out': 'even', 'op': 'round', 'in': ['x']}",
                "'y', 'down', 'rest', 'even'");
    run_on(VALUES(1, -0.25, 2.5, -1.5), VALUES(2, -2, -1, 0), 0);
    expect_four("y", F32, VALUES(9, -3, 24, -15)); // in f32, 0.1 is a little over a tenth
    expect_four("down", I32, VALUES(-4, 3, 7, 0));
    expect_four("rest", I32, VALUES(1, -1, 0, 0));
    expect_four("even", F32, VALUES(1, 0, 2, -2));
    write_model("{'out': 'y', 'op': 'remainder', 'in': ['i', 0]}", "'y'");
    expect_contains(run_on(VALUES(0, 0, 0, 0), VALUES(0, 0, 0, 0), 2), "an integer is divided by zero");
}

static void a_module_keeps_a_name_that_an_op_has_too(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'params': {'x': {'shape': [4]}}, 'inputs': {'i': {'shape': [4], 'dtype': 'i32'}}, "
        "'modules': {'flip': {'inputs': ['v'], 'outputs': ['v'], 'nodes': [{'out': 'v', 'op': 'neg', 'in': "
        "['v']}]}}, "
        "'nodes': [{'out': 'y', 'op': 'flip', 'in': ['x']}, {'out': 'loss', 'op': 'sum', 'in': ['y']}], "
        "'outputs': ['y'], 'loss': 'loss'}");
    run_on(VALUES(1, 2, 3, 4), VALUES(0, 0, 0, 0), 0);
    expect_four("y", F32, VALUES(-1, -2, -3, -4));
}

static const double *draws_with(const char *flags) {
    shell(0, "tpcc run m.json --inputs in --grads -o out %s", flags);
    return read_tensor("out", "y").values;
}

static void draws_follow_the_seed_and_not_the_mesh(void **state) {
    enum { ROWS = 5, WIDTH = 7, COUNT = ROWS * WIDTH };
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 5}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 7]}}, "
               "'params': {'w': {'shape': [7], 'init': 'ones'}}, 'nodes': ["
               "{'out': 'noise', 'op': 'randn_like', 'in': ['x']}, "
               "{'out': 'chance', 'op': 'sigmoid', 'in': ['x']}, "
               "{'out': 'coin', 'op': 'bernoulli', 'in': ['chance']}, "
               "{'out': 'y', 'op': 'add', 'in': ['noise', 'coin']}, "
               "{'out': 'loss', 'op': 'mse_loss', 'in': ['y', 'w']}], 'outputs': ['y'], 'loss': 'loss'}");
    WRITE_TENSORS("in", {"x", F32, SHAPE(ROWS, WIDTH), random_values(COUNT, 0, 1)});
    const double *alone = draws_with("--seed 3");
    assert_true(relative_error(draws_with("--seed 4"), alone, COUNT, 0) > 0.5);
    assert_memory_equal(draws_with("--seed 3 --micro-batches 2"), alone, COUNT * sizeof *alone);
    if (!lacks_mpi()) assert_memory_equal(draws_with("--seed 3 --fsdp 3"), alone, COUNT * sizeof *alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_later_of_two_values_stays),
        cmocka_unit_test(a_product_passes_gradients_around_zeros),
        cmocka_unit_test(division_rounds_as_in_python),
        cmocka_unit_test(a_module_keeps_a_name_that_an_op_has_too),
        cmocka_unit_test(draws_follow_the_seed_and_not_the_mesh),
    };
    return RUN_TESTS(tests);
}
