// A mesh or micro-batches must not change a result. Most expected values are worked out by hand.
#include <math.h>
#include <string.h>

#include "support/support.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 -D H=2 -D T=8"

static void run_with(const char *flags) {
    shell(0, "tpcc run m.json --inputs in.safetensors %s -o out.safetensors", flags);
}

static void expect_result(const char *name, Shape shape, const double *values) {
    expect_tensor("out.safetensors", (TestTensor){name, F32, shape, values}, 1e-6);
}

static void expect_same_tensors(const char *path, const char *reference, double tolerance) {
    Strings names = tensor_names(reference);
    assert_int_equal(tensor_names(path).count, names.count);
    for (int i = 0; i < names.count; i++)
        expect_tensor(path, read_tensor(reference, names.items[i]), tolerance);
}

static void a_mean_over_uneven_shards_weighs_each_row_alike(void **state) {
    write_json("m.json", "{'tpcc': 1, 'dims': {'B': 3}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 4]}},"
                         "'nodes': [{'out': 'm', 'op': 'mean', 'in': ['x']}], 'outputs': ['m']}");
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(3, 4), VALUES(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11)});
    run_with("--fsdp 2");
    expect_result("m", (Shape){0}, VALUES(5.5));
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(1, 4), VALUES(0, 1, 2, 3)});
    run_with("--fsdp 2 -D B=1");
    expect_result("m", (Shape){0}, VALUES(1.5));
}

// The loss of class 0 against the logits [0, z] is log(1 + e^z), which is 4 for the first z and 0 for the
// rest.
static void a_masked_mean_counts_tokens_and_not_parts(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'z': {'shape': ['B', 3, 2]}, 'y': "
        "{'shape': ['B', 3], 'dtype': 'i32'}}, 'params': {'b': {'shape': [2], 'init': 'zeros'}}, 'nodes': ["
        "{'out': 'z', 'op': 'add', 'in': ['z', 'b']}, {'out': 'loss', 'op': 'cross_entropy', 'in': ['z', "
        "'y']}], 'loss': 'loss'}");
    const double *logits = VALUES(0, log(exp(4) - 1), 0, 0, 0, 0, 0, -50, 0, -50, 0, -50),
                 slope = 1 - exp(-4);
    const struct {
        const double *labels, loss, tokens;
    } cases[] = {{VALUES(0, -100, -100, 0, 0, 0), 1, 4},
                 {VALUES(0, -100, -100, -100, -100, -100), 4, 1},
                 {VALUES(-100, -100, -100, -100, -100, -100), 0, INFINITY}};
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        WRITE_TENSORS("in.safetensors", {"z", F32, SHAPE(2, 3, 2), logits},
                      {"y", I32, SHAPE(2, 3), cases[i / 2].labels});
        run_with(i % 2 ? "--grads --micro-batches 2" : "--grads --dp 2");
        expect_result("loss", (Shape){0}, VALUES(cases[i / 2].loss));
        expect_result("grad.b", SHAPE(2), VALUES(-slope / cases[i / 2].tokens, slope / cases[i / 2].tokens));
    }
}

static void a_nan_on_any_rank_wins_a_maximum_or_minimum(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 3]}}, 'nodes': ["
               "{'out': 'top', 'op': 'amax', 'in': ['x'], 'dim': 0},"
               "{'out': 'least', 'op': 'amin', 'in': ['x'], 'dim': 0}], 'outputs': ['top', 'least']}");
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(2, 3), VALUES(NAN, 1, -2, 3, NAN, 4)});
    run_with("--dp 2");
    for (int i = 0; i < 2; i++) {
        const double *got = read_tensor("out.safetensors", i ? "top" : "least").values;
        assert_true(isnan(got[0]) && isnan(got[1]) && got[2] == (i ? 4 : -2));
    }
}

// The gradient of w is x, and that of r is 3 if it counts.
static void train_clipped(const char *flags, int with_replicated, const double *x) {
    write_json(
        "m.json",
        FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': [2]}}, 'params': {'w': {'shape': [2], 'init': "
               "'zeros', 'tp': 0}, 'r': {'shape': [], 'init': 'zeros'}}, 'nodes': [{'out': 'a', 'op': 'mul', "
               "'in': ['w', 'x']}, {'out': 'a', 'op': 'sum', 'in': ['a']}, {'out': 'b', 'op': 'mul', 'in': "
               "['r', %d]}, {'out': 'loss', 'op': 'add', 'in': ['a', 'b']}], 'loss': 'loss', 'train': "
               "{'optimizer': 'sgd', 'lr': 1, 'clip_norm': 1}}",
               3 * with_replicated));
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(2), x});
    shell(0, "tpcc train m.json --data in.safetensors --steps 1 %s --log log --overwrite -o run", flags);
    expect_near(log_column("log", "grad_norm", 1)[0], 5, 1e-6);
}

static void clipping_uses_the_norm_of_the_whole_gradient(void **state) {
    for (int i = 0; i < 2; i++) {
        train_clipped(i ? "--tp 2" : "--fsdp 2", 0, VALUES(3, 4));
        expect_tensor("run/model.safetensors", (TestTensor){"w", F32, SHAPE(2), VALUES(-0.6, -0.8)}, 1e-6);
        train_clipped(i ? "--tp 2" : "--fsdp 2", 1, VALUES(4, 0));
    }
}

static void a_bias_after_a_row_split_matmul_counts_once(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 5]}}, 'params': {'w': {'shape': [2, 5], 'init': 'ones', "
        "'tp': 1}, 'b': {'shape': [2], 'init': {'constant': 100}}}, 'nodes': [{'out': 'y', 'op': 'linear', "
        "'in': ['x', 'w', 'b']}, {'out': 'loss', 'op': 'sum', 'in': ['y']}], 'outputs': ['y'], 'loss': "
        "'loss'}");
    expect_contains(shell(0, "tpcc inspect m.json --tp 2 --json"),
                    "\"shape\": [2, 5], \"rank_shape\": [2, 3]");
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(1, 5), VALUES(1, 2, 3, 4, 5)});
    run_with("--grads --tp 2");
    expect_result("y", SHAPE(1, 2), VALUES(115, 115));
    expect_result("grad.b", SHAPE(2), VALUES(1, 1));
    expect_result("grad.w", SHAPE(2, 5), VALUES(1, 2, 3, 4, 5, 1, 2, 3, 4, 5));
}

// With the table e = [1, 2, 3] and the ids 0 and 2, the loss is (e0 + e2)(e0 + e1 + e2).
static void a_tied_weight_sums_both_gradients(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'ids': {'shape': ['B'], 'dtype': 'i32'}}, "
        "'params': {'e': {'shape': [3, 1]}}, 'nodes': [{'out': 'h', 'op': 'embedding', 'in': ['ids', 'e']}, "
        "{'out': 'z', 'op': 'linear', 'in': ['h', 'e']}, {'out': 'loss', 'op': 'sum', 'in': ['z']}], 'loss': "
        "'loss'}");
    WRITE_TENSORS("in.safetensors", {"ids", I32, SHAPE(2), VALUES(0, 2)});
    WRITE_TENSORS("w.safetensors", {"e", F32, SHAPE(3, 1), VALUES(1, 2, 3)});
    for (int i = 0; i < 2; i++) {
        run_with(FORMAT("--grads --weights w.safetensors --%s 2", i ? "tp" : "fsdp"));
        expect_result("grad.e", SHAPE(3, 1), VALUES(10, 4, 10));
    }
}

static void a_ragged_epoch_loses_no_row(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 3}, 'batch': 'B', 'inputs': {'x': {'shape': ['B']}}, 'params': {'w': "
        "{'shape': [], 'init': 'ones'}}, 'nodes': [{'out': 'y', 'op': 'mul', 'in': ['x', 'w']}, {'out': "
        "'loss', 'op': 'mean', 'in': ['y']}], 'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 0}}");
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(5), VALUES(1, 2, 3, 8, 16)});
    shell(0, "tpcc train m.json --data in.safetensors --epochs 1 --no-shuffle --dp 3 --log log --overwrite "
             "-o run");
    expect_near(log_column("log", "loss", 2)[1], 12, 0);
    expect_near(log_column("log", "epoch_loss", 2)[1], 6, 1e-6);
}

// Dropout, shuffling and the initial weights are all drawn here, and 131 tokens divide by nothing.
static void a_run_resumes_on_any_mesh(void **state) {
    shell(0, "head -c 300 \"$SOURCE/train/train.c\" >text");
    shell(
        0,
        "echo '{\"model_type\": \"gpt2\", \"n_embd\": 12, \"n_head\": 3, \"n_layer\": 1, \"n_positions\": 8, "
        "\"vocab_size\": 131}' >config.json && tpcc import . -o m.json");
    const char *train = "tpcc train m.json -D T=8 -D B=5 --data text --lr 0.01 --seed 3 --resume";
    shell(0, "%s --steps 12 --log whole/log -o whole", train);
    static const char *const meshes[] = {"--fsdp 2", "--fsdp 3", "--tp 2 --micro-batches 2", ""};
    for (int i = 0; i < COUNT_OF(meshes); i++)
        shell(0, "%s --steps %d %s --log parts/log -o parts", train, 3 * (i + 1), meshes[i]);
    assert_true(relative_error(log_column("parts/log", "loss", 12), log_column("whole/log", "loss", 12), 12,
                               0) < 1e-6);
    expect_tensor("parts/checkpoint.safetensors",
                  read_tensor("whole/checkpoint.safetensors", "exp_avg_sq/transformer.wte.weight"), 1e-4);
    expect_tensor("parts/model.safetensors", read_tensor("whole/model.safetensors", "transformer.wte.weight"),
                  1e-4);
}

// The vocabulary is large enough to be gathered on its own, and again for the backward pass.
static void large_parameters_are_gathered_and_scattered(void **state) {
    WRITE_TENSORS("in.safetensors", {"input_ids", I32, SHAPE(3, 8), random_values(24, 4099, 1)},
                  {"targets", I32, SHAPE(3, 8), random_values(24, 4099, 2)});
    const char *run = "tpcc run " GPT " -D V=4099 -D B=3 --inputs in.safetensors --outputs logits --grads";
    shell(0, "%s -o whole.safetensors", run);
    static const char *const meshes[] = {"--fsdp 2 --recompute all", "--fsdp 2 --keep-gathered", "--tp 2"};
    for (int i = 0; i < COUNT_OF(meshes); i++) {
        shell(0, "%s %s -o out.safetensors", run, meshes[i]);
        expect_same_tensors("out.safetensors", "whole.safetensors", 1e-4);
    }
}

static void every_rank_stops_at_a_bad_index(void **state) {
    double *ids = random_values(16, 256, 1);
    ids[15] = 256;
    WRITE_TENSORS("in.safetensors", {"input_ids", I32, SHAPE(2, 8), ids}, {"targets", I32, SHAPE(2, 8), ids});
    for (int i = 0; i < 2; i++)
        expect_contains(
            shell(2, "tpcc train " GPT " -D B=2 --data in.safetensors --no-shuffle --steps 1 --%s 2 -o bad",
                  i ? "tp" : "fsdp"),
            "index 256 is out of range: it must be from 0 to 255 (row 1");
}

// Four micro-batches are a loop of three and a short one. The faults are in the last rank's rows.
static void a_rank_holds_only_its_own_rows(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 14}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 4, 1000]}, 'n': "
        "{'shape': "
        "['B'], 'dtype': 'i32'}}, 'params': {'w': {'shape': [1000], 'init': 'ones'}}, 'nodes': ["
        "{'out': 'y', 'op': 'mul', 'in': ['x', 'w']}, {'out': 'y', 'op': 'sum', 'in': ['y'], 'dim': [1, 2]},"
        "{'out': 'y', 'op': 'mul', 'in': ['y', 'n']}, {'out': 'y', 'op': 'mul', 'in': ['y', 'y']}, {'out': "
        "'loss', 'op': 'mean', 'in': ['y']}],"
        "'outputs': ['y'], 'loss': 'loss'}");
    double *x = random_values(14 * 4000L, 0, 1), *n = random_values(14, 9, 2);
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(14, 4, 1000), x}, {"n", I64, SHAPE(14), n});
    shell(0, "tpcc run m.json --inputs in.safetensors --grads -o whole.safetensors");
    static const char *const meshes[] = {"--dp 2", "--fsdp 2 --micro-batches 4", "--dp 2 --cp 2",
                                         "--dp 2 --micro-batches 2 --pp 2"};
    for (int i = 0; i < COUNT_OF(meshes); i++) {
        if (!strstr(meshes[i], "--pp"))
            expect_contains(shell(0, "tpcc inspect m.json %s", meshes[i]),
                            "x: f32[14, 4, 1000], of which rank 0 holds 7 rows");
        run_with(FORMAT("--grads %s", meshes[i]));
        expect_same_tensors("out.safetensors", "whole.safetensors", 1e-5);
    }

    x[14 * 4000 - 1] = NAN;
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(14, 4, 1000), x}, {"n", I64, SHAPE(14), n});
    const char *train = "tpcc train m.json --data in.safetensors --no-shuffle --steps 1 --dp 2 -o rows";
    expect_contains(shell(1, "%s", train), "the input 'x' holds NaN");
    n[13] = 0x1p40;
    WRITE_TENSORS("in.safetensors", {"x", F32, SHAPE(14, 4, 1000), x}, {"n", I64, SHAPE(14), n});
    expect_contains(shell(2, "tpcc run m.json --inputs in.safetensors --dp 2 -o out.safetensors"),
                    "1099511627776");
}

int main(void) {
    if (lacks_mpi()) return EXIT_SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mean_over_uneven_shards_weighs_each_row_alike),
        cmocka_unit_test(a_masked_mean_counts_tokens_and_not_parts),
        cmocka_unit_test(a_nan_on_any_rank_wins_a_maximum_or_minimum),
        cmocka_unit_test(clipping_uses_the_norm_of_the_whole_gradient),
        cmocka_unit_test(a_bias_after_a_row_split_matmul_counts_once),
        cmocka_unit_test(a_tied_weight_sums_both_gradients),
        cmocka_unit_test(a_ragged_epoch_loses_no_row),
        cmocka_unit_test(a_run_resumes_on_any_mesh),
        cmocka_unit_test(large_parameters_are_gathered_and_scattered),
        cmocka_unit_test(every_rank_stops_at_a_bad_index),
        cmocka_unit_test(a_rank_holds_only_its_own_rows),
    };
    return RUN_TESTS(tests);
}
