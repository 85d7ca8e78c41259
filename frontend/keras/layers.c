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
    return layer->operands[word_index(layer->kind->arguments, argument)].items;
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

static Tensor dense(Keras *k, const Layer *layer, Tensor x) {
    int64_t units = size_option(k, layer, "units", 0);
    Value kernel = add_weight(k, layer, "kernel", "kernel", SHAPE(shape_last(x.shape), units), 1);
    Tensor y = new_result(k, layer, shape_with(x.shape, x.shape.rank - 1, units));
    add_node(k, y.value, "matmul", IN(x.value, kernel));
    if (flag_option(k, layer->config, "use_bias", true))
        add_node(k, y.value, "add", IN(y.value, add_weight(k, layer, "bias", "bias", SHAPE(units), 1)));
    return apply_activation(k, layer, y);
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

static Tensor layer_normalization(Keras *k, const Layer *layer, Tensor x) {
    if (!is_last_axis(json_get(layer->config, "axis"), x.shape.rank))
        refuse(k, layer->entry, "LayerNormalization must be over the last axis");
    Shape width = SHAPE(shape_last(x.shape));
    Values operands = flag_option(k, layer->config, "scale", true)
                          ? IN(x.value, add_weight(k, layer, "gamma", "gamma", width, 1))
                          : IN(x.value);
    Tensor y = new_result(k, layer, x.shape);
    double epsilon = number_option(k, layer->config, "epsilon", 1e-3);
    json_add_double(add_node(k, y.value, "layer_norm", operands), "eps", epsilon);
    if (flag_option(k, layer->config, "center", true))
        add_node(k, y.value, "add", IN(y.value, add_weight(k, layer, "beta", "beta", width, 1)));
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

static Tensor pool(Keras *k, const Layer *layer, Tensor x, const char *op) {
    if (x.shape.rank != 3)
        refuse(k, layer->entry, "the layer '%s' takes [batch, positions, width]", layer->path);
    if (k->error->status) return x;
    bool keeps = flag_option(k, layer->config, "keepdims", false);
    Tensor y = new_result(k, layer, keeps ? shape_with(x.shape, 1, 1) : shape_remove(x.shape, 1));
    json_add_bool(add_along(k, y.value, op, IN(x.value), 1), "keepdim", keeps);
    return y;
}

static Tensor max_pool(Keras *k, const Layer *layer, Tensor x) { return pool(k, layer, x, "amax"); }

static Tensor average_pool(Keras *k, const Layer *layer, Tensor x) {
    const Tensor *mask = layer_operand(layer, "mask");
    if (!mask) return pool(k, layer, x, "mean");
    if (mask->shape.rank != 2)
        refuse(k, layer->entry, "the mask of '%s' must be [batch, positions]", layer->path);
    Value kept = add_cast(k, layer, ".mask", mask->value, "bool");
    add_along(k, kept, "unsqueeze", IN(kept), 2);
    Tensor masked = {new_value(k, layer, ".masked"), x.shape};
    add_node(k, masked.value, "where", IN(kept, x.value, literal(0)));
    Tensor y = pool(k, layer, masked, "sum");
    Tensor ones = {add_cast(k, layer, ".ones", kept, "f32"), shape_with(x.shape, 2, 1)};
    add_node(k, y.value, "div", IN(y.value, pool(k, layer, ones, "sum").value));
    return y;
}

#define INPUTS WORDS("inputs", "training")
#define NONE ((const char *const[]){NULL})
#define PENALTIES(weight) weight "_regularizer", weight "_constraint"
#define ADAPTATIONS "lora_rank", "lora_alpha", "quantization_config"

// A seed is accepted and not used: tpcc draws from --seed.
const LayerKind layer_kinds[] = {
    {"Sequential", NULL, WORDS("layers", "build_input_shape"), WORDS("inputs", "training", "mask"),
     WORDS("mask")},
    {"Functional", NULL, WORDS("layers", "input_layers", "output_layers"),
     WORDS("inputs", "training", "mask"), WORDS("mask")},
    {"InputLayer", NULL, WORDS("batch_shape", "sparse", "optional"), INPUTS, WORDS("ragged")},
    {"Dense", dense, WORDS("units", "activation", "use_bias", "kernel_initializer", "bias_initializer"),
     INPUTS, WORDS(PENALTIES("kernel"), PENALTIES("bias"), ADAPTATIONS)},
    {"Embedding", embedding, WORDS("input_dim", "output_dim", "embeddings_initializer"), INPUTS,
     WORDS("mask_zero", PENALTIES("embeddings"), ADAPTATIONS)},
    {"LayerNormalization", layer_normalization,
     WORDS("axis", "epsilon", "center", "scale", "beta_initializer", "gamma_initializer"), INPUTS,
     WORDS("rms_scaling", PENALTIES("beta"), PENALTIES("gamma"))},
    {"MultiHeadAttention", apply_attention,
     WORDS("num_heads", "key_dim", "value_dim", "dropout", "use_bias", "output_shape", "attention_axes",
           "kernel_initializer", "bias_initializer", "seed"),
     WORDS("query", "value", "key", "query_mask", "value_mask", "key_mask", "attention_mask",
           "return_attention_scores", "training", "use_causal_mask"),
     WORDS("use_gate", "sliding_window", "return_attention_scores", PENALTIES("kernel"), PENALTIES("bias"))},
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
    {"GlobalAveragePooling1D", average_pool, WORDS("data_format", "keepdims"), WORDS("inputs", "mask"), NONE},
    {"GlobalMaxPooling1D", max_pool, WORDS("data_format", "keepdims"), INPUTS, NONE},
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

Tensor apply_layer(Keras *k, const Layer *layer) {
    Tensor x = layer->in.items[0];
    bool is_binary_op = word_index(layer->kind->arguments, "x2") >= 0;
    bool may_be_number = is_binary_op && layer->in.count > 1 && layer->in.items[1].shape.rank;
    if (x.shape.rank >= MAX_USER_RANK || (!x.shape.rank && !may_be_number))
        refuse(k, layer->entry, "the input of '%s' has too many axes, or none", layer->path);
    return k->error->status ? x : layer->kind->apply(k, layer, x);
}
