// The kernels of convolutions, at sizes that reach their blocks, pieces and tails; and the order in memory
// that images keep between them.
#include <string.h>

#include "support/oracle.h"

typedef struct {
    const char *op, *sources, *settings;
} Layer;

// The loss is a sum that nearly cancels and is held to an absolute error, so `scale` keeps its terms small.
static void expect_layers(const Layer *layers, int count, double scale, OracleOptions options) {
    options.threads = 3;
    options.skip_slopes = true;
    for (const Layer *layer = layers; layer < layers + count; layer++)
        expect_agreement(small_model(layer->sources, FORMAT("{'out': 'y', 'op': '%s', 'in': ['x', 'w'], %s},"
                                                            "{'out': 'y', 'op': 'mul', 'in': ['y', %g]}",
                                                            layer->op, layer->settings, scale)),
                         options);
}

static const Layer dense_layers[] = {
    {"conv2d", "x:2,3,61,45 w:7,3,7,7", "'stride': 2, 'padding': 3"},
    {"conv2d", "x:2,70,6,5 w:67,70,3,3", "'stride': 2, 'padding': [0, 1, 2, 1]"},
    {"conv1d", "x:2,6,1500 w:4,3,4", "'padding': [9, 0], 'dilation': 3, 'groups': 2"},
    {"conv2d", "x:2,16,21,19 w:7,16,1,1", "'stride': 1"},
    {"conv3d", "x:2,4,7,6,9 w:5,4,2,3,2", "'padding': [3, 0, 1], 'stride': [3, 1, 2], 'dilation': [1, 2, 1]"},
    {"conv_transpose2d", "x:1,5,50,19 w:5,17,4,3",
     "'stride': [2, 5], 'padding': 1, 'output_padding': [1, 4]"},
};

static const Layer depthwise_layers[] = {
    {"conv2d", "x:2,35,19,21 w:35,1,3,3", "'padding': 1, 'groups': 35"},
    {"conv2d", "x:3,16,23,20 w:32,1,5,4", "'padding': [2, 1, 0, 3], 'stride': [2, 3], 'groups': 16"},
    {"conv3d", "x:2,3,5,6,7 w:3,1,2,3,2", "'padding': 1, 'stride': 2, 'dilation': [2, 1, 3], 'groups': 3"},
    {"conv_transpose1d", "x:2,19,300 w:19,1,4", "'stride': 2, 'padding': 1, 'groups': 19"},
};

static void dense_and_grouped_layers_agree(void **state) {
    expect_layers(dense_layers, COUNT_OF(dense_layers), 0.1, (OracleOptions){0});
}

// On a CPU these are Winograd's: with the weights kept or not, and in pieces that end inside a tile.
static void wide_layers_of_three_by_three_agree(void **state) {
    static const Layer layers[] = {
        {"conv2d", "x:3,32,23,13 w:32,32,3,3", "'padding': [1, 0, 3, 1]"},
        {"conv2d", "x:8,144,3,5 w:80,144,3,3", "'padding': 1"},
    };
    expect_layers(layers, COUNT_OF(layers), 0.01, (OracleOptions){0});
}

static void depthwise_layers_agree(void **state) {
    expect_layers(depthwise_layers, COUNT_OF(depthwise_layers), 0.1, (OracleOptions){0});
}

static void layers_agree_in_half_precision(void **state) {
    expect_layers(dense_layers, 2, 0.1, (OracleOptions){.autocast = "bf16"});
    expect_layers(dense_layers + 2, 1, 0.1, (OracleOptions){.autocast = "f16"});
    expect_layers(depthwise_layers, 1, 0.1, (OracleOptions){.autocast = "bf16"});
}

static void a_depthwise_layer_carries_a_norms_sums(void **state) {
    const char *model =
        small_model("x:3,19,9,11 w:19,1,3,3 v:19,1,3,3 gain:19 shift:19",
                    "{'out': 'y', 'op': 'conv2d', 'in': ['x', 'w'], 'padding': 1, 'groups': 19},"
                    "{'out': 'y', 'op': 'batch_norm', 'in': ['y', 0, 1, 'gain', 'shift'], 'training': true},"
                    "{'out': 'y', 'op': 'silu', 'in': ['y']},"
                    "{'out': 'y', 'op': 'conv2d', 'in': ['y', 'v'], 'stride': 2, 'groups': 19}");
    expect_agreement(model, (OracleOptions){.threads = 3, .skip_slopes = true});
    const char *kernels = shell(0, "tpcc inspect %s --target cpu --dump-ir emit", model);
    expect_contains(kernels, "by [3, 3] depthwise: sum");
    expect_contains(kernels, "stride 2 depthwise: sub mul");
}

static const char *layers_on(const char *shape, const char *nodes) {
    return write_json("layers.json",
                      FORMAT("{'tpcc': 1, 'include': ['std/conv', 'std/nn'], 'inputs': {'x': {'shape': %s}}, "
                             "'nodes': [%s, {'out': 'loss', 'op': 'var', 'in': ['y']}], 'loss': 'loss'}",
                             shape, nodes));
}

// They would be 49 times the input. The result, its gradient, the weights' and copies of the operands are up
// to 5.5.
static void no_windows_are_stored(void **state) {
    enum { INPUT_BYTES = 2 * 64 * 56 * 56 * 4 };
    for (int groups = 1; groups <= 64; groups *= 8) {
        const char *model = layers_on(
            "[2, 64, 56, 56]", FORMAT("{'out': 'y', 'op': 'Conv2d', 'name': 'a', 'in': ['x'], 'Out': 64, "
                                      "'Kernel': 7, 'padding': 3, 'groups': %d}",
                                      groups));
        assert_true(json_figure(shell(0, "tpcc inspect %s --json", model), "arena_bytes") < 6 * INPUT_BYTES);
    }
}

// A kernel that transposes has a load or store whose lanes are not neighbours.
static void only_the_input_and_weights_are_transposed(void **state) {
    const char *model = layers_on(
        "[2, 3, 11, 13]",
        "{'out': 'a', 'op': 'Conv2d', 'name': 'a', 'in': ['x'], 'Out': 20, 'Kernel': 3, 'padding': 1},"
        "{'out': 'b', 'op': 'batch_norm', 'in': ['a']}, {'out': 'b', 'op': 'relu', 'in': ['b']},"
        "{'out': 'b', 'op': 'max_pool2d', 'in': ['b'], 'kernel_size': 2},"
        "{'out': 'b', 'op': 'Conv2d', 'name': 'b', 'in': ['b'], 'Out': 20, 'Kernel': 1},"
        "{'out': 'b', 'op': 'group_norm', 'in': ['b'], 'num_groups': 2},"
        "{'out': 'b', 'op': 'ConvTranspose2d', 'name': 'c', 'in': ['b'], 'Out': 20, 'Kernel': 2, 'stride': "
        "2},"
        "{'out': 'b', 'op': 'pad', 'in': ['b'], 'pad': [1, 0, 0, 1]},"
        "{'out': 'y', 'op': 'cat', 'in': ['a', 'b'], 'dim': 1}, {'out': 'y', 'op': 'dropout', 'in': ['y'], "
        "'p': 0.1},"
        "{'out': 'y', 'op': 'Conv2d', 'name': 'd', 'in': ['y'], 'Out': 40, 'Kernel': 3, 'groups': 40}");
    expect_agreement(model, (OracleOptions){.training = true, .skip_slopes = true});
    const char *kernels = shell(0, "tpcc inspect %s --target cpu --dump-ir emit", model);
    int strided = 0;
    for (const char *line = strtok(FORMAT("%s", kernels), "\n"); line; line = strtok(NULL, "\n"))
        strided += strstr(line, "_f32(a") && strstr(line, ", lanes") && !strstr(line, ", 1, lanes") &&
                   !strstr(line, ", 0, lanes");
    assert_int_equal(strided, 2 * 3); // in each direction: the input, and the weights of a and c
}

static void bad_layers_are_refused(void **state) {
    static const char *const cases[][5] = {
        {"conv3d", "[2, 4, 5, 5]", "[4, 4, 3, 3]", "'stride': 1",
         "conv3d takes [batch, channels, depth, height, width]"},
        {"conv1d", "[2, 4, 5]", "[4, 4, 3]", "'groups': 2", "do not fit the weight in 2 groups"},
        {"conv1d", "[2, 4, 5]", "[4, 4, 3]", "'dilation': 3", "larger than the padded image"},
        {"conv2d", "[2, 4, 5, 5]", "[4, 4, 3, 3]", "'padding': [1, 1, 1]",
         "one or two for each of the 2 axes"},
        {"conv2d", "[2, 4, 5, 5]", "[4, 4, 3, 3]", "'stride': 0", "stride must be one number from 1"},
        {"conv_transpose1d", "[2, 4, 5]", "[4, 4, 3]", "'output_padding': 1",
         "smaller than the stride or the dilation"},
        {"conv_transpose1d", "[2, 4, 2]", "[4, 4, 3]", "'padding': 2", "leaves nothing"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *node = FORMAT("{'out': 'y', 'op': '%s', 'in': ['x', 'w'], %s}", cases[i][0], cases[i][3]);
        const char *model = write_json("bad.json", FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': %s}, 'w': "
                                                          "{'shape': %s}}, 'nodes': [%s], 'outputs': ['y']}",
                                                          cases[i][1], cases[i][2], node));
        expect_contains(shell(2, "tpcc inspect %s", model), cases[i][4]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_and_grouped_layers_agree),
        cmocka_unit_test(wide_layers_of_three_by_three_agree),
        cmocka_unit_test(depthwise_layers_agree),
        cmocka_unit_test(layers_agree_in_half_precision),
        cmocka_unit_test(a_depthwise_layer_carries_a_norms_sums),
        cmocka_unit_test(no_windows_are_stored),
        cmocka_unit_test(only_the_input_and_weights_are_transposed),
        cmocka_unit_test(bad_layers_are_refused),
    };
    return RUN_TESTS(tests);
}
