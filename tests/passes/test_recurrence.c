// Recurrent layers as loops: their programs do not grow with the length, and no flag changes their results.
#include "support/support.h"

enum { BATCH = 7, LENGTH = 6, WIDTH = 3 };

static void write_model(void) {
    write_json("m.json",
               "{'tpcc': 1, 'include': ['std/nn', 'std/recurrent'], 'dims': {'B': 7, 'T': 6}, 'batch': 'B', "
               "'inputs': {'x': {'shape': ['B', 'T', 3]}}, 'params': {'first': {'shape': [4], 'init': "
               "{'normal': 1}}}, "
               "'nodes': [{'out': ['y', 'h', 'c'], 'op': 'LSTM', 'name': 'lstm', 'in': ['x', 0, 'first'], "
               "'Hidden': 4, 'bidirectional': true, 'batch_first': true}, "
               "{'out': 'y', 'op': 'Linear', 'name': 'between', 'in': ['y'], 'Out': 6}, "
               "{'out': 'y', 'op': 'tanh', 'in': ['y']}, "
               "{'out': ['y', 'h'], 'op': 'GRU', 'name': 'gru', 'in': ['y', 'c'], 'Hidden': 4, 'Layers': 2, "
               "'batch_first': true}, {'out': 'loss', 'op': 'logsumexp', 'in': ['y'], 'dim': 2}, "
               "{'out': 'loss', 'op': 'mean', 'in': ['loss']}], 'outputs': ['h'], 'loss': 'loss'}");
    Shape shape = SHAPE(BATCH, LENGTH, WIDTH);
    WRITE_TENSORS("in.safetensors", {"x", F32, shape, random_values(shape_size(shape), 0, 1)});
}

static void the_plan_does_not_grow_with_the_length(void **state) {
    write_model();
    const char *brief = shell(0, "tpcc inspect m.json --json -D T=100"),
               *lengthy = shell(0, "tpcc inspect m.json --json -D T=200");
    expect_near(json_figure(lengthy, "planned_launches"), json_figure(brief, "planned_launches"), 0);
    expect_near(json_figure(lengthy, "unique_kernels"), json_figure(brief, "unique_kernels"), 0);
    assert_true(json_figure(lengthy, "launches") > 1.8 * json_figure(brief, "launches"));
}

static void expect_same_with(const char *const *flags, double tolerance) {
    write_model();
    shell(0, "tpcc run m.json --inputs in.safetensors --grads -o plain.safetensors");
    Strings names = tensor_names("plain.safetensors");
    for (; *flags; flags++) {
        shell(0, "tpcc run m.json --inputs in.safetensors --grads %s -o got.safetensors", *flags);
        for (int i = 0; i < names.count; i++)
            expect_tensor("got.safetensors", read_tensor("plain.safetensors", names.items[i]), tolerance);
    }
}

static void micro_batches_and_recomputing_change_nothing(void **state) {
    expect_same_with((const char *[]){"--micro-batches 3 --recompute all", NULL}, 1e-5);
}

static void autocast_changes_little(void **state) {
    expect_same_with((const char *[]){"--autocast bf16", NULL}, 3e-2);
}

static void meshes_change_nothing(void **state) {
    if (lacks_mpi()) skip();
    expect_same_with((const char *[]){"--fsdp 2 --micro-batches 2", "--tp 2", NULL}, 1e-5);
}

static void expect_refusal(const char *inputs, const char *weight, const char *cause) {
    write_json("m.json", FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': %s}, 'w': {'shape': %s}}, 'nodes': "
                                "[{'out': 'y', 'op': 'lstm', 'in': ['x', 'w']}], 'outputs': ['y']}",
                                inputs, weight));
    expect_contains(shell(2, "tpcc inspect m.json"), cause);
}

static void wrong_shapes_are_refused(void **state) {
    expect_refusal("[5, 2, 6]", "[6, 2]", "the weight must have the shape [4 * size, size]");
    expect_refusal("[5, 8]", "[8, 2]", "the inputs must have the shape [steps, batch, 8]");
    expect_refusal("[0, 2, 8]", "[8, 2]", "steps, not 0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_plan_does_not_grow_with_the_length),
        cmocka_unit_test(micro_batches_and_recomputing_change_nothing),
        cmocka_unit_test(autocast_changes_little),
        cmocka_unit_test(meshes_change_nothing),
        cmocka_unit_test(wrong_shapes_are_refused),
    };
    return RUN_TESTS(tests);
}
