// The train command. Most tests use a model whose loss is its one weight times the batch's mean input,
// so that every number in the log can be worked out by hand.
#include <math.h>
#include <string.h>

#include "runtime/random.h"
#include "support/support.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=32 -D T=16"

static void write_line_model(const char *train) {
    write_json(
        "line.json",
        FORMAT(
            "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'x': {'shape': ['B']}},"
            "'params': {'w': {'shape': [], 'init': 'ones'}, 'unused': {'shape': [], 'init': 'ones'}},"
            "'nodes': [{'out': 'y', 'op': 'mul', 'in': ['x', 'w']}, {'out': 'loss', 'op': 'mean', 'in': "
            "['y']},"
            "{'out': 'top', 'op': 'amax', 'in': ['x']}], 'loss': 'loss', 'metrics': ['top'], 'train': {%s}}",
            train));
    WRITE_TENSORS("five.safetensors", {"x", F32, SHAPE(5), VALUES(1, 2, 4, 8, 16)});
    WRITE_TENSORS("ones.safetensors", {"x", F32, SHAPE(2), VALUES(1, 1)});
}

static void expect_column(const char *key, int lines, const double *expected) {
    double error = relative_error(log_column("log", key, lines), expected, lines, 0);
    if (error > 1e-6) fail_test(FORMAT("'%s' is off by %g in:\n%s", key, error, read_text("log")));
}

static double trained(const char *name) { return read_tensor("run/model.safetensors", name).values[0]; }

static void a_short_last_batch_counts_by_its_examples(void **state) {
    write_line_model("'optimizer': 'sgd', 'lr': 0");
    WRITE_TENSORS("held.safetensors", {"x", F32, SHAPE(3), VALUES(1, 1, 7)});
    const char *shown = shell(0, "tpcc train line.json --data five.safetensors --eval-data held.safetensors "
                                 "--steps 4 --no-shuffle --log log --overwrite -o run");
    expect_column("step", 4, VALUES(1, 2, 3, 4));
    expect_column("loss", 4, VALUES(1.5, 6, 16, 1.5));
    expect_column("grad_norm", 4, VALUES(1.5, 6, 16, 1.5));
    expect_column("top", 4, VALUES(2, 8, 16, 2));
    expect_column("epoch_loss", 4, VALUES(NAN, NAN, 6.2, NAN));
    expect_column("epoch_top", 4, VALUES(NAN, NAN, 7.2, NAN));
    expect_column("eval_loss", 4, VALUES(NAN, NAN, 3, 3));
    expect_contains(shown, "step 4/4  loss 1.5000  top 2.0000");
    expect_contains(shown, "examples/s  0:00 left");
    expect_contains(shown, "epoch 1:  loss 6.2  top 7.2");
}

static void rates_change_without_a_compiler(void **state) {
    write_line_model("'optimizer': 'sgd', 'lr': 7");
    shell(0, "tpcc compile line.json");
    const char *train = "TPCC_CC=absent TPCC_CACHE_DIR=empty tpcc train line.plan --data ones.safetensors "
                        "--log log --overwrite -o run";
    shell(0, "%s --steps 6 --lr 0.5 --warmup 2 --schedule linear", train);
    expect_column("lr", 6, VALUES(0.25, 0.5, 0.5, 0.375, 0.25, 0.125));
    expect_near(trained("w"), -1, 1e-6);
    shell(0, "%s --steps 3 --lr 1 --schedule cosine", train);
    expect_column("lr", 3, VALUES(1, 0.75, 0.25));
    shell(0, "%s --steps 4 --lr 1 --warmup-share 0.3 --schedule cosine --lr-floor 0.2", train);
    expect_column("lr", 4, VALUES(0.5, 1, 1, 0.6));
    shell(0, "%s --steps 8 --lr 1 --warmup 2 --schedule wsd --decay-share 0.5", train);
    expect_column("lr", 8, VALUES(0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25));
    expect_contains(shell(2, "%s --steps 1 --warmup 1 --warmup-share 0.1", train), "either --warmup or");
    expect_contains(shell(2, "%s --steps 1 --lr-floor 2", train), "a share from 0 to 1");
    shell(0, "%s --steps 1 --lr 0.5 --weight-decay 0.5", train);
    expect_near(trained("w"), 0.25, 1e-7);
}

static void a_parameter_that_the_loss_ignores_is_left_alone(void **state) {
    write_line_model("'optimizer': 'adamw', 'lr': 0.1, 'weight_decay': 1");
    expect_contains(shell(0, "tpcc train line.json --data ones.safetensors --steps 1 --overwrite -o run"),
                    "warning: the loss does not depend on the parameter 'unused'");
    assert_true(trained("unused") == 1);
    expect_near(trained("w"), 0.8, 1e-6);
    write_line_model("'optimizer': 'adamw', 'lr': 0.1, 'weight_decay': 1, 'no_decay': ['w*']");
    shell(0, "tpcc train line.json --data ones.safetensors --steps 1 --overwrite -o run");
    expect_near(trained("w"), 0.9, 1e-6);
}

static void eps_may_come_before_the_bias_correction(void **state) {
    for (int first = 0; first < 2; first++) {
        write_line_model(
            FORMAT("'optimizer': 'adam', 'lr': 1, 'betas': [0.5, 0.75], 'eps': 1, 'eps_first': %d", first));
        shell(0, "tpcc train line.json --data ones.safetensors --steps 1 --overwrite -o run");
        expect_near(trained("w"), first ? 1 - 0.5 / 1.5 : 0.5, 1e-6);
    }
}

static void shuffling_is_a_permutation(void **state) {
    for (int64_t count = 1; count < 1200; count += 1 + count / 8) {
        bool *seen = NEW_ARRAY(&test_arena, bool, count);
        for (int64_t i = 0; i < count; i++) {
            int64_t place = shuffled_index(i, count, (uint64_t)count);
            assert_in_range(place, 0, count - 1);
            assert_false(seen[place]);
            seen[place] = true;
        }
    }
}

static void each_epoch_and_each_seed_has_its_own_order(void **state) {
    write_line_model("'optimizer': 'sgd', 'lr': 0");
    const double *orders[2];
    for (int seed = 0; seed < 2; seed++) {
        shell(0,
              "tpcc train line.json -D B=1 --data five.safetensors --epochs 4 --seed %d --log log "
              "--overwrite -o run",
              seed);
        orders[seed] = log_column("log", "loss", 20);
        for (int epoch = 0; epoch < 4; epoch++)
            expect_near(log_column("log", "epoch_loss", 20)[5 * epoch + 4], 6.2, 1e-6);
        assert_memory_not_equal(orders[seed], orders[seed] + 10, 10 * sizeof(double));
    }
    assert_memory_not_equal(orders[0], orders[1], 20 * sizeof(double));
}

static void a_resumed_run_equals_an_unbroken_one(void **state) {
    shell(0, "head -c 700 \"$SOURCE/train/train.c\" >text");
    shell(0, "echo '{\"model_type\": \"gpt2\", \"n_embd\": 16, \"n_head\": 2, \"n_layer\": 1, "
             "\"vocab_size\": 256}' >config.json && tpcc import . -o dropout.json");
    const char *train = "tpcc train dropout.json -D T=16 --data text --seed 3 --warmup 6 --resume";
    shell(0, "%s --steps 25 --log whole/log -o whole", train);
    shell(0, "%s --steps 4 --log parts/log -o parts", train);
    // As if it had been killed after logging a step and a half that it had not saved.
    shell(0, "sed -n 5p whole/log >>parts/log && printf '{\"step\": 6, \"ep' >>parts/log");
    shell(0, "%s --steps 13 --log parts/log --threads 3 -o parts", train);
    shell(0, "%s --steps 25 --log parts/log -o parts && diff -r whole parts", train);
}

static void resuming_says_what_differs(void **state) {
    write_line_model("'optimizer': 'adam'");
    shell(0, "tpcc train line.json --data five.safetensors --steps 1 --overwrite -o run");
    expect_contains(shell(2, "tpcc train line.json --data five.safetensors --steps 2 -o run"),
                    "add --resume");
    expect_contains(shell(2, "tpcc train line.json --data ones.safetensors --steps 2 --resume -o run"),
                    "had 5 rows");
    expect_contains(
        shell(2, "tpcc train line.json --data five.safetensors --steps 2 --resume --seed 1 -o run"),
        "--seed 0");
    shell(0, "cp -r run cut && truncate -s -1 cut/checkpoint.safetensors && printf x "
             ">>cut/checkpoint.safetensors");
    expect_contains(shell(2, "tpcc train line.json --data five.safetensors --steps 2 --resume -o cut"),
                    "fails its checksum");
    write_line_model("'optimizer': 'sgd'");
    expect_contains(shell(2, "tpcc train line.json --data five.safetensors --steps 2 --resume -o run"),
                    "was trained with adam");
}

static void divergence_keeps_the_last_good_save(void **state) {
    write_line_model("'optimizer': 'sgd', 'lr': 0.25");
    WRITE_TENSORS("bad.safetensors", {"x", F32, SHAPE(4), VALUES(1, 1, INFINITY, 1)});
    expect_contains(shell(1, "tpcc train line.json --data bad.safetensors --steps 2 --no-shuffle "
                             "--save-every 1 --overwrite -o run"),
                    "diverged at step 2");
    expect_near(trained("w"), 0.75, 0);
}

static void text_is_cut_into_windows_and_learnt(void **state) {
    shell(0, "yes 'the quick brown fox' | head -c 3000 >text");
    expect_contains(
        shell(0, "tpcc train " GPT " --data text --steps 120 --lr 0.01 --log log --overwrite -o run"),
        "tokens/s");
    const double *loss = log_column("log", "loss", 120);
    expect_near(loss[0], log(256), 0.1);
    assert_true(loss[119] < 0.3);
    expect_contains(shell(2, "printf short >text; tpcc train " GPT " --data text --steps 1 -o other"),
                    "has 5 tokens, but one window needs 17");
}

static void dropout_is_active_only_in_training(void **state) {
    write_json("drop.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2]}}, 'params': {'w': {'shape': [20000], "
                            "'init': 'ones'}}, 'nodes': ["
                            "{'out': 'a', 'op': 'dropout', 'in': ['w'], 'p': 0.25}, {'out': 'b', 'op': "
                            "'dropout', 'in': ['w'], 'p': 0.25},"
                            "{'out': 'loss', 'op': 'mean', 'in': ['a']}, {'out': 'both', 'op': 'mul', 'in': "
                            "['a', 'b']}, {'out': 'both', 'op': 'mean', 'in': ['both']}],"
                            "'loss': 'loss', 'metrics': ['both'], 'train': {'optimizer': 'sgd', 'lr': 0}}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2), VALUES(0, 0)});
    shell(0, "tpcc train drop.json --data x.safetensors --eval-data x.safetensors --steps 2 --log log "
             "--overwrite -o run");
    const double *loss = log_column("log", "loss", 2);
    assert_true(loss[0] != loss[1]);
    expect_near(loss[0], 1, 0.02);
    expect_near(log_column("log", "both", 2)[0], 1, 0.03); // 4/3 if the two masks were one
    expect_near(log_column("log", "grad_norm", 2)[0], sqrt(loss[0] / 0.75 / 20000), 1e-7);
    expect_column("eval_loss", 2, VALUES(1, 1));
}

static void initial_weights_follow_their_distributions(void **state) {
    write_json("init.json", "{'tpcc': 1, 'params': {'n': {'shape': [40001], 'init': {'normal': 3}}, 'm': "
                            "{'shape': [40001], 'init': {'normal': 3}},"
                            "'u': {'shape': [40001], 'init': {'uniform': 3}}}, 'outputs': ['n', 'm', 'u']}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1), VALUES(0)});
    shell(0, "tpcc run init.json --inputs x.safetensors -o w.safetensors");
    const double *normal = read_tensor("w.safetensors", "n").values;
    expect_near(root_mean_square(normal, 40001), 3, 0.05);
    expect_near(root_mean_square(read_tensor("w.safetensors", "u").values, 40001), sqrt(3), 0.03);
    expect_near(relative_error(read_tensor("w.safetensors", "m").values, normal, 40001, 0), sqrt(2), 0.03);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_last_batch_counts_by_its_examples),
        cmocka_unit_test(rates_change_without_a_compiler),
        cmocka_unit_test(a_parameter_that_the_loss_ignores_is_left_alone),
        cmocka_unit_test(eps_may_come_before_the_bias_correction),
        cmocka_unit_test(shuffling_is_a_permutation),
        cmocka_unit_test(each_epoch_and_each_seed_has_its_own_order),
        cmocka_unit_test(a_resumed_run_equals_an_unbroken_one),
        cmocka_unit_test(resuming_says_what_differs),
        cmocka_unit_test(divergence_keeps_the_last_good_save),
        cmocka_unit_test(text_is_cut_into_windows_and_learnt),
        cmocka_unit_test(dropout_is_active_only_in_training),
        cmocka_unit_test(initial_weights_follow_their_distributions),
    };
    return RUN_TESTS(tests);
}
