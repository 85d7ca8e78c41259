// MultiHeadAttention as nodes, with the masks that its call may give.
#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

static void swap_heads_and_positions(Keras *k, Value x) {
    JsonTree *node = add_node(k, x, "transpose", IN(x));
    json_add_integer(node, "dim0", 1);
    json_add_integer(node, "dim1", 2);
}

// To [batch, heads, positions, size].
static Value project_heads(Keras *k, const Layer *layer, const char *role, Tensor x, int64_t heads,
                           int64_t size) {
    Value y = new_value(k, layer, FORMAT(".%s", role));
    if (x.shape.rank != 3) refuse(k, layer->entry, "MultiHeadAttention must take [batch, positions, width]");
    int64_t width = shape_last(x.shape);
    Value kernel = add_weight(k, layer, FORMAT("%s.kernel", role), "kernel", SHAPE(width, heads, size), 1);
    add_reshape(k, y, kernel, SHAPE(width, heads * size));
    add_node(k, y, "matmul", IN(x.value, y));
    add_reshape(k, y, y, SHAPE(x.shape.dims[0], x.shape.dims[1], heads, size));
    if (flag_option(k, layer->config, "use_bias", true))
        add_node(k, y, "add",
                 IN(y, add_weight(k, layer, FORMAT("%s.bias", role), "bias", SHAPE(heads, size), 1)));
    swap_heads_and_positions(k, y);
    return y;
}

// A mask of booleans that broadcasts to [batch, heads, queries, keys], or no name if the call gives none.
static Value allowed_pairs(Keras *k, const Layer *layer) {
    static const char *const arguments[] = {"value_mask", "key_mask", "attention_mask"};
    Value allowed = {0};
    int most_axes = 0;
    for (int i = 0; i < COUNT_OF(arguments); i++) {
        const Tensor *given = layer_operand(layer, arguments[i]);
        if (!given) continue;
        bool is_of_keys = i < 2;
        int axes = given->shape.rank + is_of_keys;
        if (axes < 2 || axes > 4 || (is_of_keys && axes != 3))
            refuse(k, layer->entry, "the %s of '%s' has %d axes", arguments[i], layer->path,
                   given->shape.rank);
        Value mask = add_cast(k, layer, FORMAT(".%s", arguments[i]), given->value, "bool");
        if (is_of_keys) add_along(k, mask, "unsqueeze", IN(mask), -2);
        if (allowed.name) add_node(k, mask, "logical_and", IN(mask, allowed));
        allowed = mask;
        most_axes = axes > most_axes ? axes : most_axes;
    }
    if (allowed.name && most_axes < 4) add_along(k, allowed, "unsqueeze", IN(allowed), -3);
    return allowed;
}

// Of each query: whether it sees a key. from_keras's check reads it by its name.
static Value sees_a_key(Keras *k, const Layer *layer, Value allowed, bool causal) {
    Value sees = add_cast(k, layer, ".sees", allowed, "f32");
    if (causal) {
        Value keys = new_value(k, layer, ".positions");
        Value earlier = new_value(k, layer, ".earlier");
        add_size(k, add_node(k, keys, "arange", (Values){0}), "end", layer->in.items[0].shape.dims[1]);
        add_along(k, earlier, "unsqueeze", IN(keys), 1);
        add_node(k, earlier, "le", IN(keys, earlier));
        add_node(k, sees, "mul", IN(sees, earlier));
    }
    json_add_bool(add_along(k, sees, "amax", IN(sees), -1), "keepdim", true);
    add_node(k, sees, "gt", IN(sees, literal(0)));
    return sees;
}

// Gives [batch, heads, positions, size].
static Value attend(Keras *k, const Layer *layer, Value q, Value keys, Value v, bool causal) {
    Value allowed = allowed_pairs(k, layer);
    Value mixed = new_value(k, layer, ".mixed");
    JsonTree *node = add_node(k, mixed, "attention", allowed.name ? IN(q, keys, v, allowed) : IN(q, keys, v));
    json_add_bool(node, "causal", causal);
    json_add_double(node, "dropout", dropout_rate(k, layer, "dropout"));
    // A query that sees no key gives zeros in tpcc, and in a Keras layer with dropout. In one without, it
    // gives the mean of the values.
    if (!allowed.name || number_option(k, layer->config, "dropout", 0) > 0) return mixed;
    Value mean = new_value(k, layer, ".mean_value");
    json_add_bool(add_along(k, mean, "mean", IN(v), 2), "keepdim", true);
    add_node(k, mixed, "where", IN(sees_a_key(k, layer, allowed, causal), mixed, mean));
    return mixed;
}

static int64_t output_width(Keras *k, const Layer *layer, Tensor query) {
    const Json *shape = json_get(layer->config, "output_shape");
    int64_t width = shape_last(query.shape);
    if (shape && shape->kind != JSON_NULL && !json_count(shape->count == 1 ? shape->items : shape, &width))
        refuse(k, shape, "the output_shape of '%s' must be one size", layer->path);
    return width;
}

Tensor apply_attention(Keras *k, const Layer *layer, Tensor query) {
    const Tensor *value = layer_operand(layer, "value"), *key = layer_operand(layer, "key");
    if (!value) value = &query;
    if (!key) key = value;
    if (layer_operand(layer, "query_mask"))
        sink_printf(k->warnings,
                    "the query_mask of '%s' has no effect, since Keras discards one given to a call",
                    layer->path);
    bool causal = is_set(call_argument(layer->kind, layer->call, "use_causal_mask"));
    if (causal && query.shape.dims[1] != key->shape.dims[1])
        refuse(k, layer->entry, "a causal mask needs as many keys as queries");
    int64_t heads = size_option(k, layer, "num_heads", 0), size = size_option(k, layer, "key_dim", 0);
    int64_t value_size = size_option(k, layer, "value_dim", size), width = output_width(k, layer, query);

    Value q = project_heads(k, layer, "query", query, heads, size);
    Value keys = project_heads(k, layer, "key", *key, heads, size);
    Value v = project_heads(k, layer, "value", *value, heads, value_size);
    Value mixed = attend(k, layer, q, keys, v, causal);
    swap_heads_and_positions(k, mixed);
    add_reshape(k, mixed, mixed, shape_with(query.shape, 2, heads * value_size));

    Value kernel =
        add_weight(k, layer, "attention_output.kernel", "kernel", SHAPE(heads, value_size, width), 2);
    Tensor y = new_result(k, layer, shape_with(query.shape, 2, width));
    add_reshape(k, y.value, kernel, SHAPE(heads * value_size, width));
    add_node(k, y.value, "matmul", IN(mixed, y.value));
    if (flag_option(k, layer->config, "use_bias", true))
        add_node(k, y.value, "add",
                 IN(y.value, add_weight(k, layer, "attention_output.bias", "bias", SHAPE(width), 1)));
    return y;
}
