// Each Keras layer as nodes.
#include <math.h>
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

// A layer that is called again gives a value of another name.
static const char *result_name(Keras *k, const Layer *layer, const char *part) {
    const char *name = quoted(k, FORMAT("%s%s", layer->path, part));
    for (int call = 2; map_get(&k->declared, name); call++)
        name = quoted(k, FORMAT("%s%s#%d", layer->path, part, call));
    map_put(&k->arena, &k->declared, name, k);
    return name;
}

static Tensor result(Keras *k, const Layer *layer, const char *op, const char *operands,
                     const char *attributes, Shape shape) {
    Tensor y = {result_name(k, layer, ""), shape};
    add_node(k, y.name, op, operands, attributes);
    return y;
}

static void add_bias(Keras *k, const char *y, const char *bias) {
    add_node(k, y, "add", FORMAT("%s, %s", y, bias), "");
}

static int64_t size_option(Keras *k, const Layer *layer, const char *key, int64_t fallback) {
    int64_t size = fallback;
    const Json *value = option(k, layer->config, key, JSON_NUMBER);
    if (value ? !json_count(value, &size) || size < 1 || size > INT32_MAX : !fallback)
        refuse(k, value ? value : layer->entry, "'%s' must be a positive whole number", key);
    return k->error->status ? 1 : size;
}

static bool is_last_axis(const Json *axis, Shape shape) {
    if (axis && axis->kind == JSON_ARRAY) return axis->count == 1 && is_last_axis(axis->items, shape);
    return !axis || axis->number == -1 || axis->number == shape.rank - 1;
}

static Tensor leaky(Keras *k, Tensor y, const char *x, const char *below) {
    add_node(k, "\"positive\"", "gt", FORMAT("%s, 0", x), "");
    add_node(k, y.name, "where", FORMAT("\"positive\", %s, %s", x, below), "");
    return y;
}

static Tensor sloped(Keras *k, const Layer *layer, Tensor x, double slope) {
    add_node(k, "\"below\"", "mul", FORMAT("%s, %s", x.name, number_as_text(k, slope)), "");
    return leaky(k, (Tensor){result_name(k, layer, ".active"), x.shape}, x.name, "\"below\"");
}

static Tensor exponential_unit(Keras *k, const Layer *layer, Tensor x, double alpha, double scale) {
    add_node(k, "\"below\"", "clamp", x.name, ", \"max\": 0");
    add_node(k, "\"below\"", "exp", "\"below\"", "");
    add_node(k, "\"below\"", "sub", "\"below\", 1", "");
    add_node(k, "\"below\"", "mul", FORMAT("\"below\", %s", number_as_text(k, alpha)), "");
    Tensor y = leaky(k, (Tensor){result_name(k, layer, ".active"), x.shape}, x.name, "\"below\"");
    if (scale != 1) add_node(k, y.name, "mul", FORMAT("%s, %s", y.name, number_as_text(k, scale)), "");
    return y;
}

static Tensor activate(Keras *k, const Layer *layer, Tensor x, const char *name) {
    static const char *const table[][3] = {{"relu", "relu", ""},
                                           {"gelu", "gelu", ""},
                                           {"tanh", "tanh", ""},
                                           {"sigmoid", "sigmoid", ""},
                                           {"silu", "silu", ""},
                                           {"swish", "silu", ""},
                                           {"softplus", "softplus", ""},
                                           {"exponential", "exp", ""},
                                           {"relu6", "clamp", ", \"min\": 0, \"max\": 6"},
                                           {"softmax", "softmax", ", \"dim\": -1"},
                                           {"logsoftmax", "log_softmax", ", \"dim\": -1"}};
    if (!*name || !strcmp(name, "linear")) return x;
    if (!strcmp(name, "leakyrelu")) return sloped(k, layer, x, 0.2);
    if (!strcmp(name, "elu")) return exponential_unit(k, layer, x, 1, 1);
    if (!strcmp(name, "selu")) return exponential_unit(k, layer, x, 1.6732632423543772, 1.0507009873554805);
    for (int i = 0; i < COUNT_OF(table); i++) {
        if (strcmp(name, table[i][0]) != 0) continue;
        bool has_logits = !strcmp(name, "softmax") || !strcmp(name, "sigmoid");
        Tensor y = {result_name(k, layer, FORMAT(".%s", name)), x.shape, has_logits ? x.name : NULL,
                    !strcmp(name, "sigmoid")};
        add_node(k, y.name, table[i][1], x.name, table[i][2]);
        return y;
    }
    refuse(k, layer->entry, "tpcc does not implement the activation '%s'", name);
    return x;
}

static Tensor activation(Keras *k, const Layer *layer, Tensor x) {
    return activate(k, layer, x, plain_name(k, json_get(layer->config, "activation")));
}

static Tensor relu(Keras *k, const Layer *layer, Tensor x) {
    refuse_options(k, layer->config, (const char *const[]){"threshold", NULL});
    double slope = number_option(k, layer->config, "negative_slope", 0),
           most = number_option(k, layer->config, "max_value", INFINITY);
    Tensor y = slope != 0 ? sloped(k, layer, x, slope) : activate(k, layer, x, "relu");
    if (isfinite(most))
        add_node(k, y.name, "clamp", y.name, FORMAT(", \"max\": %s", number_as_text(k, most)));
    return y;
}

static Tensor leaky_relu(Keras *k, const Layer *layer, Tensor x) {
    return sloped(k, layer, x, number_option(k, layer->config, "negative_slope", 0.3));
}
static Tensor elu(Keras *k, const Layer *layer, Tensor x) {
    return exponential_unit(k, layer, x, number_option(k, layer->config, "alpha", 1), 1);
}

static Tensor softmax(Keras *k, const Layer *layer, Tensor x) {
    if (!is_last_axis(json_get(layer->config, "axis"), x.shape))
        refuse(k, layer->entry, "Softmax must be over the last axis");
    return activate(k, layer, x, "softmax");
}

static Tensor dense(Keras *k, const Layer *layer, Tensor x) {
    int64_t units = size_option(k, layer, "units", 0);
    const char *kernel = add_weight(k, layer, "kernel", "kernel", SHAPE(shape_last(x.shape), units), 1);
    Tensor y = result(k, layer, "matmul", FORMAT("%s, %s", x.name, kernel), "",
                      shape_with(x.shape, x.shape.rank - 1, units));
    if (flag_option(k, layer->config, "use_bias", true))
        add_bias(k, y.name, add_weight(k, layer, "bias", "bias", SHAPE(units), 1));
    return activation(k, layer, y);
}

// Keras's inputs are floats unless they say otherwise.
static Tensor embedding(Keras *k, const Layer *layer, Tensor x) {
    refuse_options(k, layer->config, (const char *const[]){"mask_zero", NULL});
    int64_t width = size_option(k, layer, "output_dim", 0);
    const char *table = add_weight(k, layer, "embeddings", "embeddings",
                                   SHAPE(size_option(k, layer, "input_dim", 0), width), 1);
    add_node(k, "\"whole ids\"", "cast", x.name, ", \"dtype\": \"i32\"");
    return result(k, layer, "embedding", FORMAT("\"whole ids\", %s", table), "",
                  shape_insert(x.shape, x.shape.rank, width));
}

static Tensor layer_normalization(Keras *k, const Layer *layer, Tensor x) {
    refuse_options(k, layer->config, (const char *const[]){"rms_scaling", NULL});
    if (!is_last_axis(json_get(layer->config, "axis"), x.shape))
        refuse(k, layer->entry, "LayerNormalization must be over the last axis");
    Shape width = SHAPE(shape_last(x.shape));
    const char *operands = flag_option(k, layer->config, "scale", true)
                               ? FORMAT("%s, %s", x.name, add_weight(k, layer, "gamma", "gamma", width, 1))
                               : x.name;
    Tensor y =
        result(k, layer, "layer_norm", operands,
               FORMAT(", \"eps\": %s", number_as_text(k, number_option(k, layer->config, "epsilon", 1e-3))),
               x.shape);
    if (flag_option(k, layer->config, "center", true))
        add_bias(k, y.name, add_weight(k, layer, "beta", "beta", width, 1));
    return y;
}

// To [batch, heads, positions, size].
static const char *project_heads(Keras *k, const Layer *layer, const char *role, Tensor x, int64_t heads,
                                 int64_t size) {
    const char *y = result_name(k, layer, FORMAT(".%s", role));
    if (x.shape.rank != 3) refuse(k, layer->entry, "MultiHeadAttention must take [batch, positions, width]");
    add_node(
        k, y, "reshape",
        add_weight(k, layer, FORMAT("%s.kernel", role), "kernel", SHAPE(shape_last(x.shape), heads, size), 1),
        FORMAT(", \"shape\": [-1, %" PRId64 "]", heads * size));
    add_node(k, y, "matmul", FORMAT("%s, %s", x.name, y), "");
    add_node(
        k, y, "reshape", y,
        FORMAT(", \"shape\": %s", shape_as_text(k, SHAPE(x.shape.dims[0], x.shape.dims[1], heads, size))));
    if (flag_option(k, layer->config, "use_bias", true))
        add_bias(k, y, add_weight(k, layer, FORMAT("%s.bias", role), "bias", SHAPE(heads, size), 1));
    add_node(k, y, "transpose", y, ", \"dim0\": 1, \"dim1\": 2");
    return y;
}

static const char *attention_mask(Keras *k, const Tensor *mask) {
    if (!mask) return "";
    add_node(k, "\"allowed\"", "cast", mask->name, ", \"dtype\": \"bool\"");
    add_node(k, "\"allowed\"", "unsqueeze", "\"allowed\"", ", \"dim\": -3");
    return ", \"allowed\"";
}

static Tensor multi_head_attention(Keras *k, const Layer *layer, Tensor query) {
    const Json *axes = option(k, layer->config, "attention_axes", JSON_ARRAY),
               *out_shape = json_get(layer->config, "output_shape");
    refuse_options(k, layer->keywords, (const char *const[]){"return_attention_scores", NULL});
    refuse_options(k, layer->config, (const char *const[]){"use_gate", "sliding_window", NULL});
    Tensor value = layer->value ? *layer->value : layer->in.items[layer->in.count > 1],
           key = layer->key            ? *layer->key
                 : layer->in.count > 2 ? layer->in.items[2]
                                       : value;
    bool causal = flag_option(k, layer->keywords, "use_causal_mask", false);
    int64_t heads = size_option(k, layer, "num_heads", 0), size = size_option(k, layer, "key_dim", 0),
            value_size = size_option(k, layer, "value_dim", size), width = shape_last(query.shape);
    if ((axes && (axes->count != 1 || axes->items->number != 1)) ||
        (out_shape && out_shape->kind != JSON_NULL &&
         !json_count(out_shape->count == 1 ? out_shape->items : out_shape, &width)))
        refuse(k, layer->entry, "MultiHeadAttention must attend over axis 1, and give one axis");
    if (causal && query.shape.dims[1] != key.shape.dims[1])
        refuse(k, layer->entry, "a causal mask needs as many keys as queries");
    const char *q = project_heads(k, layer, "query", query, heads, size),
               *keys = project_heads(k, layer, "key", key, heads, size),
               *v = project_heads(k, layer, "value", value, heads, value_size),
               *mixed = result_name(k, layer, ".mixed");
    add_node(k, mixed, "attention", FORMAT("%s, %s, %s%s", q, keys, v, attention_mask(k, layer->mask)),
             FORMAT(", \"causal\": %s, \"dropout\": %s", causal ? "true" : "false",
                    number_as_text(k, number_option(k, layer->config, "dropout", 0))));
    add_node(k, mixed, "transpose", mixed, ", \"dim0\": 1, \"dim1\": 2");
    add_node(k, mixed, "reshape", mixed,
             FORMAT(", \"shape\": %s", shape_as_text(k, shape_with(query.shape, 2, heads * value_size))));
    Tensor y =
        result(k, layer, "reshape",
               add_weight(k, layer, "attention_output.kernel", "kernel", SHAPE(heads, value_size, width), 2),
               FORMAT(", \"shape\": [-1, %" PRId64 "]", width), shape_with(query.shape, 2, width));
    add_node(k, y.name, "matmul", FORMAT("%s, %s", mixed, y.name), "");
    if (flag_option(k, layer->config, "use_bias", true))
        add_bias(k, y.name, add_weight(k, layer, "attention_output.bias", "bias", SHAPE(width), 1));
    return y;
}

// A layer lines its operands up by the batch, where an op and tpcc line them up by the last axis.
static Tensor merge(Keras *k, const Layer *layer, Tensor x, const char *op) {
    const char *module = json_get_string(layer->entry, "module");
    Tensor y = {result_name(k, layer, ""), x.shape};
    for (int i = 1; i < layer->in.count; i++) {
        Shape other = layer->in.items[i].shape;
        if (other.rank != y.shape.rank && !(module && strstr(module, ".ops")))
            refuse(k, layer->entry, "the operands of '%s' must have as many axes", layer->path);
        add_node(k, y.name, op, FORMAT("%s, %s", i > 1 ? y.name : x.name, layer->in.items[i].name), "");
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
    const char *operands = x.name;
    Shape shape = x.shape;
    for (int i = 1; i < layer->in.count && !k->error->status; i++) {
        int64_t size = layer->in.items[i].shape.dims[axis];
        if (size < 0 || shape.dims[axis] < 0 || size > INT32_MAX)
            refuse(k, layer->entry, "Concatenate needs an axis of fixed size");
        shape.dims[axis] += size;
        operands = FORMAT("%s, %s", operands, layer->in.items[i].name);
    }
    return result(k, layer, "cat", operands, FORMAT(", \"dim\": %d", axis), shape);
}

static Tensor dropout(Keras *k, const Layer *layer, Tensor x) {
    refuse_options(k, layer->config, (const char *const[]){"noise_shape", NULL});
    return result(k, layer, "dropout", x.name,
                  FORMAT(", \"p\": %s", number_as_text(k, number_option(k, layer->config, "rate", 0))),
                  x.shape);
}

// `open` is the axis whose size follows from the others, or 0.
static Tensor reshaped(Keras *k, const Layer *layer, Tensor x, Shape shape, int open) {
    Shape from = shape_remove(x.shape, 0), to = shape_remove(shape, 0);
    if (!shape_is_valid(from) || !shape_is_valid(to) || !shape_size(to)) {
        refuse(k, layer->entry, "the layer '%s' needs fixed sizes", layer->path);
        return x;
    }
    if (open) shape.dims[open] = shape_size(from) / shape_size(to);
    return result(k, layer, "reshape", x.name, FORMAT(", \"shape\": %s", shape_as_text(k, shape)), shape);
}

static void require_channels_last(Keras *k, const Layer *layer) {
    if (!strcmp(plain_name(k, json_get(layer->config, "data_format")), "channelsfirst"))
        refuse(k, layer->entry, "tpcc does not implement channels_first");
}

static Tensor flatten(Keras *k, const Layer *layer, Tensor x) {
    require_channels_last(k, layer);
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
    require_channels_last(k, layer);
    if (x.shape.rank != 3)
        refuse(k, layer->entry, "the layer '%s' takes [batch, positions, width]", layer->path);
    if (k->error->status) return x;
    bool keeps = flag_option(k, layer->config, "keepdims", false);
    return result(k, layer, op, x.name, keeps ? ", \"dim\": 1, \"keepdim\": true" : ", \"dim\": 1",
                  keeps ? shape_with(x.shape, 1, 1) : shape_remove(x.shape, 1));
}

static Tensor average_pool(Keras *k, const Layer *layer, Tensor x) { return pool(k, layer, x, "mean"); }
static Tensor max_pool(Keras *k, const Layer *layer, Tensor x) { return pool(k, layer, x, "amax"); }

Tensor apply_layer(Keras *k, const Layer *layer) {
    static const struct {
        const char *name;
        Tensor (*apply)(Keras *, const Layer *, Tensor);
    } kinds[] = {{"Dense", dense},
                 {"Embedding", embedding},
                 {"LayerNormalization", layer_normalization},
                 {"MultiHeadAttention", multi_head_attention},
                 {"Add", add},
                 {"Subtract", subtract},
                 {"Multiply", multiply},
                 {"Concatenate", concatenate},
                 {"Dropout", dropout},
                 {"Flatten", flatten},
                 {"Reshape", reshape},
                 {"Activation", activation},
                 {"ReLU", relu},
                 {"LeakyReLU", leaky_relu},
                 {"ELU", elu},
                 {"Softmax", softmax},
                 {"GlobalAveragePooling1D", average_pool},
                 {"GlobalMaxPooling1D", max_pool}};
    const char *kind = json_get_string(layer->entry, "class_name"),
               *module = json_get_string(layer->entry, "module");
    Tensor x = layer->in.items[0];
    refuse_options(k, layer->config,
                   (const char *const[]){"activity_regularizer", "lora_rank", "quantization_config", NULL});
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        if (!kind || strcmp(kind, kinds[i].name) != 0 || (module && !starts_with(module, "keras"))) continue;
        bool merges = kinds[i].apply == add || kinds[i].apply == subtract || kinds[i].apply == multiply,
             may_be_number = merges && layer->in.count > 1 && layer->in.items[1].shape.rank;
        if (x.shape.rank >= MAX_USER_RANK || (!x.shape.rank && !may_be_number))
            refuse(k, layer->entry, "the input of '%s' has too many axes, or none", layer->path);
        return k->error->status ? x : kinds[i].apply(k, layer, x);
    }
    if (k->error->status) return x;
    refuse(k, layer->entry, "the layer '%s' is a %s, which tpcc does not import; it has Keras's own",
           layer->path, kind ? kind : "nameless kind");
    for (int i = 0; i < COUNT_OF(kinds); i++) error_append(k->error, "%s %s", i ? "," : "", kinds[i].name);
    return x;
}
