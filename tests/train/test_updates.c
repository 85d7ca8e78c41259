// A model's own `updates`. The results are worked out here, from the parameters that each step starts with.
#include <math.h>

#include "support/support.h"

enum { ROWS = 12, BATCH = 6, WIDTH = 40, STEPS = 4 };

// `mean` is a module's running mean of its input, `last` is the weight a step ago, and `before` two steps
// ago.
static const char MODEL[] =
    "{'tpcc': 1, 'dims': {'B': 6, 'D': 40}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 'D']}},"
    "'params': {'w': {'shape': ['D', 'D'], 'init': {'normal': 0.1}, 'tp': 0},"
    "  'last': {'shape': ['D', 'D'], 'init': 'zeros', 'trainable': false},"
    "  'before': {'shape': ['D', 'D'], 'init': 'zeros', 'trainable': false}},"
    "'modules': {'Centre': {'inputs': {'x': ['...', 'W']},"
    "  'params': {'mean': {'shape': ['W'], 'init': 'zeros', 'trainable': false}},"
    "  'nodes': [{'out': 'y', 'op': 'sub', 'in': ['x', 'mean']}, {'out': 'd', 'op': 'mean', 'in': ['y'], "
    "'dim': 0},"
    "    {'out': 'd', 'op': 'mul', 'in': ['d', 0.25]}, {'out': 'next', 'op': 'add', 'in': ['mean', 'd']}],"
    "  'outputs': ['y'], 'updates': {'mean': 'next'}}},"
    "'nodes': [{'out': 'h', 'op': 'Centre', 'name': 'centre', 'in': ['x']},"
    "  {'out': 'h', 'op': 'linear', 'in': ['h', 'w']}, {'out': 'old', 'op': 'linear', 'in': ['x', 'before']},"
    "  {'out': 'loss', 'op': 'mse_loss', 'in': ['h', 'old']}],"
    "'loss': 'loss', 'updates': {%s}, 'train': {'optimizer': 'sgd', 'lr': 0.5}}";

static const double *x;

static void write_model(void) {
    write_json("m.json", FORMAT(MODEL, "'last': 'w', 'before': 'last'"));
    x = random_values(ROWS * (int64_t)WIDTH, 0, 1);
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(ROWS, WIDTH), x});
}

static void train(const char *folder, int steps, const char *flags) {
    shell(0, "tpcc train m.json --data x.safetensors --no-shuffle --steps %d -o %s %s", steps, folder, flags);
}

static TestTensor saved(const char *folder, const char *name) {
    return read_tensor(FORMAT("%s/model.safetensors", folder), name);
}

static void expect_running_mean(const char *folder) {
    double mean[WIDTH] = {0};
    for (int step = 0; step < STEPS; step++)
        for (int column = 0; column < WIDTH; column++) {
            double sum = 0;
            for (int row = 0; row < BATCH; row++) sum += x[(step * BATCH + row) % ROWS * WIDTH + column];
            mean[column] += 0.25 * (sum / BATCH - mean[column]);
        }
    expect_tensor(FORMAT("%s/model.safetensors", folder),
                  (TestTensor){"centre.mean", F32, SHAPE(WIDTH), mean}, 1e-6);
}

static void expect_same_run(const char *folder, const char *as, double tolerance) {
    for (const char *const *name = (const char *const[]){"w", "last", "before", "centre.mean", NULL}; *name;
         name++)
        expect_tensor(FORMAT("%s/model.safetensors", folder), saved(as, *name), tolerance);
}

static void a_step_sees_the_old_values(void **state) {
    write_model();
    for (int steps = STEPS - 2; steps <= STEPS; steps++) train(FORMAT("steps%d", steps), steps, "");
    expect_running_mean("steps4");
    expect_tensor("steps4/model.safetensors",
                  (TestTensor){"last", F32, SHAPE(WIDTH, WIDTH), saved("steps3", "w").values}, 0);
    expect_tensor("steps4/model.safetensors",
                  (TestTensor){"before", F32, SHAPE(WIDTH, WIDTH), saved("steps2", "w").values}, 0);
}

static void no_flag_changes_the_result(void **state) {
    write_model();
    train("plain", STEPS, "");
    static const char *const alone[] = {"--micro-batches 4", "--micro-batches 6 --recompute all",
                                        "--eval-data x.safetensors --eval-every 1",
                                        "--freeze centre --unfreeze last"};
    static const char *const meshes[] = {"--dp 2", "--fsdp 3", "--tp 2", "--tp 2 --fsdp 2 --micro-batches 2"};
    for (int i = 0; i < COUNT_OF(alone); i++) {
        train("other", STEPS, FORMAT("--overwrite %s", alone[i]));
        expect_same_run("other", "plain", 1e-5);
    }
    for (int i = 0; i < COUNT_OF(meshes) && !lacks_mpi(); i++) {
        train("other", STEPS, FORMAT("--overwrite %s", meshes[i]));
        expect_same_run("other", "plain", 1e-5);
    }
    train("resumed", STEPS - 1, "");
    train("resumed", STEPS, "--resume");
    expect_same_run("resumed", "plain", 0);
}

static void state_keeps_its_type_and_is_saved_beside_adapters(void **state) {
    write_model();
    train("narrow", STEPS, "--param-dtype bf16 --autocast bf16");
    expect_running_mean("narrow");
    train("scaled", STEPS, "--autocast f16");
    expect_running_mean("scaled");
    write_json("m.json", FORMAT(MODEL, "'last': 'before'"));
    train("base", 1, "--lr 0");
    WRITE_TENSORS("base.safetensors", saved("base", "w"), saved("base", "last"), saved("base", "before"),
                  {"centre.mean", F32, SHAPE(WIDTH), (double[WIDTH]){0}});
    train("adapted", STEPS - 1, "--weights base.safetensors --lora before");
    train("adapted", STEPS, "--weights base.safetensors --lora before --resume");
    shell(0, "tpcc merge adapted -o merged");
    expect_running_mean("merged");
}

// Its gradient overflows under the first loss scale, though the state's next value is finite.
static void a_skipped_step_changes_nothing(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 1]}}, 'params': {'w': {'shape': [1, 1], 'init': 'ones'},"
        "'count': {'shape': [], 'init': 'zeros', 'trainable': false}}, 'nodes': [{'out': 'y', 'op': "
        "'linear', 'in': ['x', 'w']},"
        "{'out': 'loss', 'op': 'sum', 'in': ['y']}, {'out': 'next', 'op': 'add', 'in': ['count', 1]}], "
        "'loss': 'loss',"
        "'updates': {'count': 'next'}, 'train': {'optimizer': 'sgd', 'lr': 0.125}}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 1), VALUES(1)});
    train("skips", STEPS, "--autocast f16 --log log");
    assert_true(log_column("log", "loss_scale", STEPS)[0] < 65536);
    expect_near(saved("skips", "count").values[0], (1 - saved("skips", "w").values[0]) / 0.125, 0);
}

static void a_wrong_update_is_refused(void **state) {
    static const char *const cases[][2] = {{"'w': 'last'", "which the optimizer trains"},
                                           {"'lest': 'w'", "did you mean 'last'"},
                                           {"'last': 'h'", "its update 'h' has [6, 40]"},
                                           {"'last': 'nothing'", "nothing"},
                                           {"'centre.mean': 'w'", "updated twice"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_json("m.json", FORMAT(MODEL, cases[i][0]));
        expect_contains(shell(2, "tpcc inspect m.json"), cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_sees_the_old_values),
        cmocka_unit_test(no_flag_changes_the_result),
        cmocka_unit_test(state_keeps_its_type_and_is_saved_beside_adapters),
        cmocka_unit_test(a_skipped_step_changes_nothing),
        cmocka_unit_test(a_wrong_update_is_refused),
    };
    return RUN_TESTS(tests);
}
