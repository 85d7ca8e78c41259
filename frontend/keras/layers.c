// Each Keras layer as nodes.
#include <math.h>
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

bool is_last_axis(const Json *axis, int rank) {
    if (axis && axis->kind == JSON_ARRAY) return axis->count == 1 && is_last_axis(axis->items, rank);
    return !axis || axis->number == -1 || axis->number == rank - 1;
}

const Tensor *layer_operand(const Layer *layer, const char *argument) {
    int place = word_index(layer->kind->arguments, argument);
    return place < 0 ? NULL : layer->operands[place].items;
}

double dropout_rate(Keras *k, const Layer *layer, const char *key) {
    double rate = number_option(k, layer->config, key, 0);
    if (layer->inference) return 0;
    if (rate > 0 && k->inference_call)
        sink_printf(k->warnings,
                    "'%s' drops in training, though Keras may carry training=False over to it from '%s'",
                    layer->path, k->inference_call);
    return rate;
}

Tensor drop_whole_channels(Keras *k, const Layer *layer, Tensor x, const char *key) {
    double rate = dropout_rate(k, layer, key);
    if (rate == 0) return x;
    Shape draws = x.shape;
    for (int axis = 1; axis < draws.rank - 1; axis++) draws.dims[axis] = 1;
    Tensor y = {new_value(k, layer, ".kept"), x.shape};
    JsonTree *ones = add_node(k, y.value, "full", (Values){0});
    add_shape(k, ones, draws);
    json_add_integer(ones, "value", 1);
    json_add_double(add_node(k, y.value, "dropout", IN(y.value)), "p", rate);
    add_node(k, y.value, "mul", IN(x.value, y.value));
    return y;
}

Tensor biased_and_activated(Keras *k, const Layer *layer, Tensor y) {
    if (flag_option(k, layer->config, "use_bias", true))
        add_node(k, y.value, "add",
                 IN(y.value, add_weight(k, layer, "bias", "bias", SHAPE(shape_last(y.shape)), 1)));
    return apply_activation(k, layer, y);
}

static Tensor dense(Keras *k, const Layer *layer, Tensor x) {
    int64_t units = size_option(k, layer, "units", 0);
    Value kernel = add_weight(k, layer, "kernel", "kernel", SHAPE(shape_last(x.shape), units), 1);
    Tensor y = new_result(k, layer, shape_with(x.shape, x.shape.rank - 1, units));
    add_node(k, y.value, "matmul", IN(x.value, kernel));
    return biased_and_activated(k, layer, y);
}

// Keras's inputs are floats unless they say otherwise.
static Tensor embedding(Keras *k, const Layer *layer, Tensor x) {
    int64_t width = size_option(k, layer, "output_dim", 0);
    Value table = add_weight(k, layer, "embeddings", "embeddings",
                             SHAPE(size_option(k, layer, "input_dim", 0), width), 1);
    Value ids = add_cast(k, layer, ".ids", x.value, "i32");
    Tensor y = new_result(k, layer, shape_insert(x.shape, x.shape.rank, width));
    add_node(k, y.value, "embedding", IN(ids, table));
    return y;
}

// A layer lines its operands up by the batch, where an op and tpcc line them up by the last axis.
static Tensor merge(Keras *k, const Layer *layer, Tensor x, const char *op) {
    Tensor y = new_result(k, layer, x.shape);
    for (int i = 1; i < layer->in.count; i++) {
        Shape other = layer->in.items[i].shape;
        if (other.rank != y.shape.rank && !is_keras_op(layer->entry))
            refuse(k, layer->entry, "the operands of '%s' must have as many axes", layer->path);
        add_node(k, y.value, op, IN(i > 1 ? y.value : x.value, layer->in.items[i].value));
        while (y.shape.rank < other.rank) y.shape = shape_insert(y.shape, 0, 1);
        for (int axis = 0, shift = y.shape.rank - other.rank; axis < other.rank; axis++)
            if (y.shape.dims[axis + shift] == 1) y.shape.dims[axis + shift] = other.dims[axis];
    }
    return layer->in.count > 1 ? y : x;
}

static Tensor add(Keras *k, const Layer *layer, Tensor x) { return merge(k, layer, x, "add"); }
static Tensor subtract(Keras *k, const Layer *layer, Tensor x) { return merge(k, layer, x, "sub"); }
static Tensor multiply(Keras *k, const Layer *layer, Tensor x) { return merge(k, layer, x, "mul"); }

static Tensor concatenate(Keras *k, const Layer *layer, Tensor x) {
    double given = number_option(k, layer->config, "axis", -1);
    int axis = fabs(given) < x.shape.rank ? (int)given + (given < 0 ? x.shape.rank : 0) : 0;
    Values operands = {0};
    VEC_PUSH(&k->arena, operands, x.value);
    Shape shape = x.shape;
    for (int i = 1; i < layer->in.count && !k->error->status; i++) {
        int64_t size = layer->in.items[i].shape.dims[axis];
        if (size < 0 || shape.dims[axis] < 0 || size > INT32_MAX)
            refuse(k, layer->entry, "Concatenate needs an axis of fixed size");
        shape.dims[axis] += size;
        VEC_PUSH(&k->arena, operands, layer->in.items[i].value);
    }
    Tensor y = new_result(k, layer, shape);
    add_along(k, y.value, "cat", operands, axis);
    return y;
}

static Tensor dropout(Keras *k, const Layer *layer, Tensor x) {
    Tensor y = new_result(k, layer, x.shape);
    json_add_double(add_node(k, y.value, "dropout", IN(x.value)), "p", dropout_rate(k, layer, "rate"));
    return y;
}

// `open` is the axis whose size follows from the others, or 0.
static Tensor reshaped(Keras *k, const Layer *layer, Tensor x, Shape shape, int open) {
    Shape from = shape_remove(x.shape, 0), to = shape_remove(shape, 0);
    if (!shape_is_valid(from) || !shape_is_valid(to) || !shape_size(to)) {
        refuse(k, layer->entry, "the layer '%s' needs fixed sizes", layer->path);
        return x;
    }
    if (open) shape.dims[open] = shape_size(from) / shape_size(to);
    Tensor y = new_result(k, layer, shape);
    add_reshape(k, y.value, x.value, shape);
    return y;
}

static Tensor flatten(Keras *k, const Layer *layer, Tensor x) {
    return reshaped(k, layer, x, SHAPE(BATCH_AXIS, 1), 1);
}

static Tensor reshape(Keras *k, const Layer *layer, Tensor x) {
    const Json *target = option(k, layer->config, "target_shape", JSON_ARRAY);
    Shape shape = SHAPE(BATCH_AXIS);
    int open = 0;
    if (!target || target->count >= MAX_USER_RANK)
        refuse(k, layer->entry, "Reshape needs a target_shape of fewer than %d axes", MAX_USER_RANK);
    for (int i = 0; target && i < target->count && !k->error->status; i++) {
        shape.dims[shape.rank] = 1;
        if (!json_count(&target->items[i], &shape.dims[shape.rank])) open = shape.rank;
        shape.rank++;
    }
    return reshaped(k, layer, x, shape, open);
}

static Tensor permute(Keras *k, const Layer *layer, Tensor x) {
    const Json *given = option(k, layer->config, "dims", JSON_ARRAY);
    Tensor y = new_result(k, layer, x.shape);
    JsonTree *dims = json_add_list(add_node(k, y.value, "permute", IN(x.value)), "dims");
    json_add_integer(dims, NULL, 0);
    for (int axis = 1; axis < x.shape.rank; axis++) {
        int64_t from;
        if (!given || given->count != x.shape.rank - 1 || !json_count(&given->items[axis - 1], &from) ||
            from >= x.shape.rank) {
            refuse(k, layer->entry, "the 'dims' of '%s' must list its input's axes", layer->path);
            break;
        }
        json_add_integer(dims, NULL, from);
        y.shape.dims[axis] = x.shape.dims[from];
    }
    return y;
}

static Tensor repeat_vector(Keras *k, const Layer *layer, Tensor x) {
    Tensor y = new_result(k, layer, shape_insert(x.shape, 1, size_option(k, layer, "n", 0)));
    add_along(k, y.value, "unsqueeze", IN(x.value), 1);
    add_shape(k, add_node(k, y.value, "expand", IN(y.value)), y.shape);
    return y;
}

static Tensor rescaling(Keras *k, const Layer *layer, Tensor x) {
    Tensor y = new_result(k, layer, x.shape);
    add_conversion(k, y.value, x.value, "f32");
    add_node(k, y.value, "mul", IN(y.value, literal(number_option(k, layer->config, "scale", 1))));
    add_node(k, y.value, "add", IN(y.value, literal(number_option(k, layer->config, "offset", 0))));
    return y;
}

#define INPUTS WORDS("inputs", "training")
#define NONE ((const char *const[]){NULL})
#define WEIGHT(kind) kind "_initializer", kind "_regularizer"
#define ADAPTATIONS "lora_rank", "lora_alpha", "quantization_config"

#define BIASED "activation", "use_bias", WEIGHT("bias")
#define WINDOWS "kernel_size", "strides", "padding", "data_format", "dilation_rate", BIASED
#define KERNEL_CONSTRAINTS "kernel_constraint", "bias_constraint"
#define NORM "axis", "epsilon", "center", "scale", WEIGHT("beta"), WEIGHT("gamma")
#define NORM_CONSTRAINTS "beta_constraint", "gamma_constraint"
#define POOLING apply_pooling, WORDS("pool_size", "strides", "padding", "data_format"), INPUTS, NONE
#define GLOBAL_POOLING(arguments) apply_global_pooling, WORDS("data_format", "keepdims"), arguments, NONE
#define SEQUENCES WORDS("sequences", "initial_state", "mask", "training")
// Unrolling changes no result, and without a mask nor does zero_output_for_mask.
#define RECURRENT(...)                                                                                       \
    NULL,                                                                                                    \
        WORDS("units", "return_sequences", "return_state", "go_backwards", "unroll", "zero_output_for_mask", \
              "dropout", "seed", BIASED, WEIGHT("kernel"), __VA_ARGS__),                                     \
        SEQUENCES,                                                                                           \
        WORDS("mask", "stateful", "recurrent_dropout", "recurrent_constraint", KERNEL_CONSTRAINTS),          \
        .apply_several = apply_recurrent
// clang-format off
#define IN_1D_AND_2D(name, ...) {name "1D", __VA_ARGS__}, {name "2D", __VA_ARGS__}
#define UP_TO_3D(name, ending, ...) \
    {name "1D" ending, __VA_ARGS__}, {name "2D" ending, __VA_ARGS__}, {name "3D" ending, __VA_ARGS__}
// clang-format on

// A seed is accepted and not used: tpcc draws from --seed.
const LayerKind layer_kinds[] = {
    {"Sequential", NULL, WORDS("layers", "build_input_shape"), WORDS("inputs", "training", "mask"),
     WORDS("mask")},
    {"Functional", NULL, WORDS("layers", "input_layers", "output_layers"),
     WORDS("inputs", "training", "mask"), WORDS("mask")},
    {"InputLayer", NULL, WORDS("batch_shape", "sparse", "optional"), INPUTS, WORDS("ragged")},
    {"Dense", dense, WORDS("units", WEIGHT("kernel"), BIASED), INPUTS,
     WORDS(KERNEL_CONSTRAINTS, ADAPTATIONS)},
    {"Embedding", embedding, WORDS("input_dim", "output_dim", WEIGHT("embeddings")), INPUTS,
     WORDS("mask_zero", "embeddings_constraint", ADAPTATIONS)},
    UP_TO_3D("Conv", "", apply_convolution, WORDS("filters", "groups", WEIGHT("kernel"), WINDOWS), INPUTS,
             WORDS(KERNEL_CONSTRAINTS, ADAPTATIONS)),
    UP_TO_3D("Conv", "Transpose", apply_transposed,
             WORDS("filters", "output_padding", WEIGHT("kernel"), WINDOWS), INPUTS,
             WORDS(KERNEL_CONSTRAINTS)),
    IN_1D_AND_2D("DepthwiseConv", apply_depthwise, WORDS("depth_multiplier", WEIGHT("depthwise"), WINDOWS),
                 INPUTS, WORDS("depthwise_constraint", "bias_constraint")),
    IN_1D_AND_2D("SeparableConv", apply_separable,
                 WORDS("filters", "depth_multiplier", WEIGHT("depthwise"), WEIGHT("pointwise"), WINDOWS),
                 INPUTS, WORDS("depthwise_constraint", "pointwise_constraint", "bias_constraint")),
    {"SimpleRNN", RECURRENT(WEIGHT("recurrent"))},
    {"GRU", RECURRENT(WEIGHT("recurrent"), "recurrent_activation", "reset_after")},
    {"LSTM", RECURRENT(WEIGHT("recurrent"), "recurrent_activation", "unit_forget_bias")},
    {"Bidirectional", NULL, WORDS("merge_mode", "layer", "backward_layer"), SEQUENCES, WORDS("mask"),
     .apply_several = apply_bidirectional},
    {"LayerNormalization", apply_layer_norm, WORDS(NORM), INPUTS, WORDS("rms_scaling", NORM_CONSTRAINTS)},
    {"GroupNormalization", apply_group_norm, WORDS("groups", NORM), WORDS("inputs", "mask"),
     WORDS("mask", NORM_CONSTRAINTS)},
    // The statistics are always the whole batch's, as they are in Keras with `synchronized`.
    {"BatchNormalization", apply_batch_norm,
     WORDS("momentum", "moving_mean_initializer", "moving_variance_initializer", "synchronized",
           "renorm_momentum", NORM),
     WORDS("inputs", "training", "mask"), WORDS("mask", "renorm", "renorm_clipping", NORM_CONSTRAINTS)},
    {"MultiHeadAttention", apply_attention,
     WORDS("num_heads", "key_dim", "value_dim", "dropout", "use_bias", "output_shape", "attention_axes",
           WEIGHT("kernel"), WEIGHT("bias"), "seed"),
     WORDS("query", "value", "key", "query_mask", "value_mask", "key_mask", "attention_mask",
           "return_attention_scores", "training", "use_causal_mask"),
     WORDS("use_gate", "sliding_window", "return_attention_scores", "activity_regularizer",
           KERNEL_CONSTRAINTS)},
    {"Add", add, NONE, INPUTS, NONE},
    {"Subtract", subtract, NONE, INPUTS, NONE},
    {"Multiply", multiply, NONE, INPUTS, NONE},
    {"Concatenate", concatenate, WORDS("axis"), INPUTS, NONE},
    {"Dropout", dropout, WORDS("rate", "seed"), INPUTS, WORDS("noise_shape")},
    {"Flatten", flatten, WORDS("data_format"), INPUTS, NONE},
    {"Reshape", reshape, WORDS("target_shape"), INPUTS, NONE},
    {"Activation", apply_activation, WORDS("activation"), INPUTS, NONE, .is_activation = true},
    {"ReLU", apply_relu, WORDS("max_value", "negative_slope"), INPUTS, WORDS("threshold"),
     .is_activation = true},
    {"LeakyReLU", apply_leaky_relu, WORDS("negative_slope"), INPUTS, NONE, .is_activation = true},
    {"ELU", apply_elu, WORDS("alpha"), INPUTS, NONE, .is_activation = true},
    // Keras would hand this mask on to later layers and to the loss.
    {"Softmax", apply_softmax, WORDS("axis"), WORDS("inputs", "mask"), WORDS("mask"), .is_activation = true},
    UP_TO_3D("MaxPooling", "", POOLING),
    UP_TO_3D("AveragePooling", "", POOLING),
    UP_TO_3D("GlobalMaxPooling", "", GLOBAL_POOLING(INPUTS)),
    {"GlobalAveragePooling1D", GLOBAL_POOLING(WORDS("inputs", "mask"))},
    {"GlobalAveragePooling2D", GLOBAL_POOLING(INPUTS)},
    {"GlobalAveragePooling3D", GLOBAL_POOLING(INPUTS)},
    UP_TO_3D("ZeroPadding", "", apply_zero_padding, WORDS("padding", "data_format"), INPUTS, NONE),
    UP_TO_3D("Cropping", "", apply_cropping, WORDS("cropping", "data_format"), INPUTS, NONE),
    UP_TO_3D("UpSampling", "", apply_upsampling, WORDS("size", "interpolation", "data_format"), INPUTS, NONE),
    UP_TO_3D("SpatialDropout", "", apply_spatial_dropout, WORDS("rate", "seed", "data_format"), INPUTS, NONE),
    {"Rescaling", rescaling, WORDS("scale", "offset"), INPUTS, NONE},
    {"Permute", permute, WORDS("dims"), INPUTS, NONE},
    {"RepeatVector", repeat_vector, WORDS("n"), INPUTS, NONE},
    {0},
};

// Those of keras.ops whose calls differ from their layers'.
static const LayerKind op_kinds[] = {
    {"Add", add, NONE, WORDS("x1", "x2"), NONE},
    {"Subtract", subtract, NONE, WORDS("x1", "x2"), NONE},
    {"Multiply", multiply, NONE, WORDS("x1", "x2"), NONE},
    {0},
};

static const LayerKind *find_among(const LayerKind *kinds, const Json *entry) {
    while (kinds->name && !is_of_class(entry, kinds->name)) kinds++;
    return kinds->name ? kinds : NULL;
}

const LayerKind *find_kind(const Json *entry) {
    if (!is_keras_own(entry)) return NULL;
    const LayerKind *op = is_keras_op(entry) ? find_among(op_kinds, entry) : NULL;
    return op ? op : find_among(layer_kinds, entry);
}

Tensors apply_layer(Keras *k, const Layer *layer) {
    Tensor x = layer->in.items[0];
    bool is_binary_op = word_index(layer->kind->arguments, "x2") >= 0;
    bool may_be_number = is_binary_op && layer->in.count > 1 && layer->in.items[1].shape.rank;
    if (x.shape.rank >= MAX_USER_RANK || (!x.shape.rank && !may_be_number))
        refuse(k, layer->entry, "the input of '%s' has too many axes, or none", layer->path);
    Tensors out = {0};
    if (k->error->status) return out;
    if (layer->kind->apply_several) return layer->kind->apply_several(k, layer, x);
    VEC_PUSH(&k->arena, out, layer->kind->apply(k, layer, x));
    return out;
}
