// The kernels of convolutions, at sizes that reach their blocks, pieces and tails; and the order in memory
// that images keep between them.
#include "support/oracle.h"

typedef struct {
    const char *op, *sources, *settings;
} Layer;

static void expect_layers(const Layer *layers, int count, OracleOptions options) {
    options.threads = 3;
    options.skip_slopes = true;
    for (const Layer *layer = layers; layer < layers + count; layer++)
        expect_agreement(small_model(layer->sources, FORMAT("{'out': 'y', 'op': '%s', 'in': ['x', 'w'], %s},"
                                                            "{'out': 'y', 'op': 'mul', 'in': ['y', 0.1]}",
                                                            layer->op, layer->settings)),
                         options);
}

static const Layer dense_layers[] = {
    {"conv2d", "x:2,3,61,45 w:18,3,7,7", "'stride': 2, 'padding': 3"},
    {"conv2d", "x:3,70,9,7 w:67,70,3,3", "'stride': 2, 'padding': [0, 1, 2, 1]"},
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
    expect_layers(dense_layers, COUNT_OF(dense_layers), (OracleOptions){0});
}

// On a CPU these are Winograd's: with the weights kept or not, and in pieces that end inside a tile.
static void wide_layers_of_three_by_three_agree(void **state) {
    static const Layer layers[] = {
        {"conv2d", "x:3,32,23,18 w:48,32,3,3", "'padding': [1, 0, 3, 1]"},
        {"conv2d", "x:8,208,3,5 w:80,208,3,3", "'padding': 1"},
    };
    expect_layers(layers, COUNT_OF(layers), (OracleOptions){0});
}

static void depthwise_layers_agree(void **state) {
    expect_layers(depthwise_layers, COUNT_OF(depthwise_layers), (OracleOptions){0});
}

static void layers_agree_in_half_precision(void **state) {
    expect_layers(dense_layers, 2, (OracleOptions){.autocast = "bf16"});
    expect_layers(dense_layers + 2, 1, (OracleOptions){.autocast = "f16"});
    expect_layers(depthwise_layers, 1, (OracleOptions){.autocast = "bf16"});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_and_grouped_layers_agree),
        cmocka_unit_test(wide_layers_of_three_by_three_agree),
        cmocka_unit_test(depthwise_layers_agree),
        cmocka_unit_test(layers_agree_in_half_precision),
    };
    return RUN_TESTS(tests);
}
