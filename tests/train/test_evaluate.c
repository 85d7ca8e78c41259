// tpcc eval, and evaluation during training: the figures are those of the whole file, whatever the batch.
#include <math.h>
#include <string.h>

#include "support/support.h"

// The logits of token t are row t of the table: the logarithms of these probabilities.
static const double CHANCES[2][2] = {{0.75, 0.25}, {0.125, 0.875}};

static void write_language_model(const char *loss_nodes) {
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'dims': {'B': 2, 'T': 3}, 'batch': 'B', 'inputs': {"
                      "'input_ids': {'shape': ['B', 'T'], 'dtype': 'i32'},"
                      "'targets': {'shape': ['B', 'T'], 'dtype': 'i32'}}, 'params': {'e': {'shape': [2, 2]}},"
                      "'nodes': [{'out': 'logits', 'op': 'embedding', 'in': ['input_ids', 'e']}, %s],"
                      "'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 0}}",
                      loss_nodes));
    WRITE_TENSORS("w.safetensors",
                  {"e", F32, SHAPE(2, 2),
                   VALUES(log(CHANCES[0][0]), log(CHANCES[0][1]), log(CHANCES[1][0]), log(CHANCES[1][1]))});
    WRITE_TENSORS("d.safetensors", {"input_ids", I32, SHAPE(3, 3), VALUES(1, 0, 0, 0, 0, 0, 0, 0, 1)},
                  {"targets", I32, SHAPE(3, 3), VALUES(0, -100, -100, -100, -100, -100, 0, 1, 1)});
}

static double mean_token_loss(void) {
    return -(log(CHANCES[1][0]) + log(CHANCES[0][0]) + log(CHANCES[0][1]) + log(CHANCES[1][1])) / 4;
}

#define CROSS_ENTROPY "{'out': 'loss', 'op': 'cross_entropy', 'in': ['logits', 'targets']}"
#define EVAL "tpcc eval m.json --weights w.safetensors --data d.safetensors"

static void a_language_model_is_scored_over_all_its_targets(void **state) {
    write_language_model(CROSS_ENTROPY);
    const char *ways[] = {"-D B=1", "-D B=2", "-D B=8", "-D B=3 --micro-batches 2", "--fsdp 2", "--tp 2"};
    for (int i = 0; i < COUNT_OF(ways) - (lacks_mpi() ? 2 : 0); i++) {
        const char *printed = shell(0, EVAL " --json %s", ways[i]);
        expect_near(json_figure(printed, "loss"), mean_token_loss(), 1e-6);
        expect_near(json_figure(printed, "perplexity"), exp(mean_token_loss()), 1e-5);
        expect_near(json_figure(printed, "token_accuracy"), 0.5, 0);
        expect_near(json_figure(printed, "tokens"), 4, 0);
        expect_near(json_figure(printed, "rows"), 3, 0);
    }
    expect_contains(shell(0, EVAL), "token_accuracy   0.5\n");
    expect_contains(shell(2, "tpcc eval m.json"), "eval needs --data");
}

static void perplexity_leaves_out_the_rest_of_the_loss(void **state) {
    write_language_model(CROSS_ENTROPY ", {'out': 'loss', 'op': 'mul', 'in': ['loss', 3]},"
                                       "{'out': 'extra', 'op': 'cast', 'in': ['input_ids'], 'dtype': 'f32'},"
                                       "{'out': 'extra', 'op': 'mean', 'in': ['extra']},"
                                       "{'out': 'loss', 'op': 'sub', 'in': ['loss', 'extra']},"
                                       "{'out': 'loss', 'op': 'div', 'in': ['loss', 2]}");
    for (int batch = 1; batch <= 2; batch++) {
        const char *printed = shell(0, EVAL " --json -D B=%d", batch);
        expect_near(json_figure(printed, "loss"), (3 * mean_token_loss() - 2.0 / 9) / 2, 1e-6);
        expect_near(json_figure(printed, "perplexity"), exp(mean_token_loss()), 1e-5);
    }
}

static void tokens_are_those_that_the_loss_counts(void **state) {
    write_language_model(
        "{'out': 'scores', 'op': 'reshape', 'in': ['logits'], 'shape': [-1, 2]},"
        "{'out': 'logits', 'op': 'neg', 'in': ['scores']},"
        "{'out': 'labels', 'op': 'reshape', 'in': ['input_ids'], 'shape': [-1]},"
        "{'out': 'loss', 'op': 'cross_entropy', 'in': ['scores', 'labels'], 'ignore_index': 0}");
    const char *printed = shell(0, EVAL " --json");
    expect_near(json_figure(printed, "tokens"), 2, 0);
    expect_near(json_figure(printed, "perplexity"), 1 / CHANCES[1][1], 1e-6);
    expect_near(json_figure(printed, "token_accuracy"), 1, 0);
}

static void training_evaluates_first_and_logs_one_line_a_step(void **state) {
    write_language_model(CROSS_ENTROPY);
    const char *train = "tpcc train m.json --weights w.safetensors --data d.safetensors --eval-data "
                        "d.safetensors --log log --resume -o run";
    expect_contains(shell(0, "%s --steps 2", train),
                    FORMAT("eval before training, at step 0:  loss %.5g", mean_token_loss()));
    assert_null(strstr(shell(0, "%s --steps 3", train), "before training"));
    expect_near(log_column("log", "initial_loss", 3)[0], mean_token_loss(), 1e-6);
    expect_near(log_column("log", "eval_loss", 3)[1], mean_token_loss(), 1e-6);
    assert_true(isnan(log_column("log", "eval_loss", 3)[0]));
}

// Ways to write a masked mean by hand, and two that are not one.
static void means_written_by_hand_are_pooled(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 2]}, 'm': {'shape': "
        "['B', 2]}}, 'nodes': [{'out': 'xm', 'op': 'mul', 'in': ['x', 'm']},"
        "{'out': 'total', 'op': 'sum', 'in': ['xm']}, {'out': 'count', 'op': 'sum', 'in': ['m']},"
        "{'out': 'loss', 'op': 'div', 'in': ['total', 'count']},"
        "{'out': 'safe', 'op': 'clamp', 'in': ['count'], 'min': 1},"
        "{'out': 'share', 'op': 'div', 'in': ['m', 'safe']}, {'out': 'y', 'op': 'mul', 'in': ['x', 'share']},"
        "{'out': 'by_shares', 'op': 'sum', 'in': ['y']},"
        "{'out': 'top', 'op': 'mean', 'in': ['xm']}, {'out': 'bottom', 'op': 'mean', 'in': ['m']},"
        "{'out': 'bottom', 'op': 'add', 'in': ['bottom', 1e-9]},"
        "{'out': 'by_means', 'op': 'div', 'in': ['top', 'bottom']},"
        "{'out': 'top', 'op': 'sum', 'in': ['xm'], 'dim': 1}, {'out': 'n', 'op': 'sum', 'in': ['m'], 'dim': "
        "1},"
        "{'out': 'n', 'op': 'maximum', 'in': ['n', 1]}, {'out': 'y', 'op': 'div', 'in': ['top', 'n']},"
        "{'out': 'by_rows', 'op': 'mean', 'in': ['y']}, {'out': 'rows', 'op': 'mean', 'in': ['x']}],"
        "'loss': 'loss', 'metrics': ['by_shares', 'by_means', 'by_rows', 'rows']}");
    WRITE_TENSORS("d.safetensors", {"x", F32, SHAPE(3, 2), VALUES(8, 9, 7, 7, 1, 3)},
                  {"m", F32, SHAPE(3, 2), VALUES(1, 0, 0, 0, 1, 1)});
    for (int batch = 1; batch <= 3; batch++) {
        const char *printed = shell(0, "tpcc eval m.json --data d.safetensors --json -D B=%d", batch);
        expect_near(json_figure(printed, "loss"), 4, 1e-6);
        expect_near(json_figure(printed, "by_shares"), 4, 1e-6);
        expect_near(json_figure(printed, "by_means"), 4, 1e-6);
        expect_near(json_figure(printed, "by_rows"), (8 + 0 + 2) / 3.0, 1e-6);
        expect_near(json_figure(printed, "metric_rows"), 35 / 6.0, 1e-6);
        assert_null(strstr(printed, "perplexity"));
    }
}

static void one_label_a_row_may_be_ignored(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 1}, 'batch': 'B', 'inputs': {'logits': {'shape': ['B', 2]},"
               "'targets': {'shape': ['B'], 'dtype': 'i32'}}, 'nodes': [" CROSS_ENTROPY "],"
               "'loss': 'loss'}");
    WRITE_TENSORS("d.safetensors", {"logits", F32, SHAPE(3, 2), VALUES(0, 0, 0, 0, 0, 0)},
                  {"targets", I32, SHAPE(3), VALUES(0, -100, 1)});
    expect_near(json_figure(shell(0, "tpcc eval m.json --data d.safetensors --json"), "loss"), log(2), 1e-6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_language_model_is_scored_over_all_its_targets),
        cmocka_unit_test(perplexity_leaves_out_the_rest_of_the_loss),
        cmocka_unit_test(tokens_are_those_that_the_loss_counts),
        cmocka_unit_test(training_evaluates_first_and_logs_one_line_a_step),
        cmocka_unit_test(means_written_by_hand_are_pooled),
        cmocka_unit_test(one_label_a_row_may_be_ignored),
    };
    return RUN_TESTS(tests);
}
