// Activations as nodes, whether a layer names one or is one.
#include <math.h>
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

// Those that are one op of tpcc's.
static const struct {
    const char *name, *op;
} simple[] = {{"relu", "relu"},         {"gelu", "gelu"},
              {"tanh", "tanh"},         {"sigmoid", "sigmoid"},
              {"silu", "silu"},         {"swish", "silu"},
              {"softplus", "softplus"}, {"exponential", "exp"},
              {"softmax", "softmax"},   {"logsoftmax", "log_softmax"}};

static const char *const composed[] = {"", "linear", "relu6", "leakyrelu", "elu", "selu", NULL};

static int find_simple(const char *name) {
    for (int i = 0; i < COUNT_OF(simple); i++)
        if (!strcmp(name, simple[i].name)) return i;
    return -1;
}

bool has_activation(const char *plain_name) {
    return find_simple(plain_name) >= 0 || word_index(composed, plain_name) >= 0;
}

// x where it is positive, and elsewhere `below`.
static Tensor leaky(Keras *k, const Layer *layer, Tensor x, Value below) {
    Tensor y = {new_value(k, layer, ".active"), x.shape};
    Value positive = new_value(k, layer, ".positive");
    add_node(k, positive, "gt", IN(x.value, literal(0)));
    add_node(k, y.value, "where", IN(positive, x.value, below));
    return y;
}

static Tensor sloped(Keras *k, const Layer *layer, Tensor x, double slope) {
    Value below = new_value(k, layer, ".below");
    add_node(k, below, "mul", IN(x.value, literal(slope)));
    return leaky(k, layer, x, below);
}

static Tensor exponential_unit(Keras *k, const Layer *layer, Tensor x, double alpha, double scale) {
    Value below = new_value(k, layer, ".below");
    json_add_integer(add_node(k, below, "clamp", IN(x.value)), "max", 0);
    add_node(k, below, "exp", IN(below));
    add_node(k, below, "sub", IN(below, literal(1)));
    add_node(k, below, "mul", IN(below, literal(alpha)));
    Tensor y = leaky(k, layer, x, below);
    if (scale != 1) add_node(k, y.value, "mul", IN(y.value, literal(scale)));
    return y;
}

static Tensor apply_simple(Keras *k, const Layer *layer, Tensor x, const char *name) {
    int index = find_simple(name);
    INVARIANT(index >= 0); // the survey has refused any other
    bool is_sigmoid = !strcmp(name, "sigmoid");
    bool has_logits = is_sigmoid || !strcmp(name, "softmax");
    Tensor y = {
        .value = new_value(k, layer, FORMAT(".%s", name)), .shape = x.shape, .is_sigmoid = is_sigmoid};
    if (has_logits) y.logits = x.value;
    JsonTree *node = add_node(k, y.value, simple[index].op, IN(x.value));
    if (ends_with(name, "softmax")) json_add_integer(node, "dim", -1);
    return y;
}

static Tensor at_most(Keras *k, Tensor y, double most) {
    json_add_double(add_node(k, y.value, "clamp", IN(y.value)), "max", most);
    return y;
}

Tensor apply_activation(Keras *k, const Layer *layer, Tensor x) {
    const Json *given = json_get(layer->config, "activation"), *config = json_get(given, "config");
    if (config && config->kind == JSON_OBJECT) {
        Layer inner = {.entry = given, .config = config, .kind = find_kind(given), .path = layer->path};
        return inner.kind->apply(k, &inner, x);
    }
    const char *name = plain_name(k, given);
    if (!*name || !strcmp(name, "linear")) return x;
    if (!strcmp(name, "relu6")) return at_most(k, apply_simple(k, layer, x, "relu"), 6);
    if (!strcmp(name, "leakyrelu")) return sloped(k, layer, x, 0.2);
    if (!strcmp(name, "elu")) return exponential_unit(k, layer, x, 1, 1);
    if (!strcmp(name, "selu")) return exponential_unit(k, layer, x, 1.6732632423543772, 1.0507009873554805);
    // Unlike the activation of that name, keras.ops.gelu approximates by default.
    if (!strcmp(name, "gelu") && is_keras_op(given)) {
        Tensor y = new_result(k, layer, x.shape);
        json_add_string(add_node(k, y.value, "gelu", IN(x.value)), "approximate", "tanh");
        return y;
    }
    return apply_simple(k, layer, x, name);
}

Tensor apply_relu(Keras *k, const Layer *layer, Tensor x) {
    double slope = number_option(k, layer->config, "negative_slope", 0);
    double most = number_option(k, layer->config, "max_value", INFINITY);
    Tensor y = slope != 0 ? sloped(k, layer, x, slope) : apply_simple(k, layer, x, "relu");
    return isfinite(most) ? at_most(k, y, most) : y;
}

Tensor apply_leaky_relu(Keras *k, const Layer *layer, Tensor x) {
    return sloped(k, layer, x, number_option(k, layer->config, "negative_slope", 0.3));
}

Tensor apply_elu(Keras *k, const Layer *layer, Tensor x) {
    return exponential_unit(k, layer, x, number_option(k, layer->config, "alpha", 1), 1);
}

Tensor apply_softmax(Keras *k, const Layer *layer, Tensor x) {
    const Json *axis = json_get(layer->config, "axis");
    if (is_last_axis(axis, x.shape.rank)) return apply_simple(k, layer, x, "softmax");
    if (axis->kind == JSON_ARRAY && axis->count == 1) axis = axis->items;
    if (axis->kind != JSON_NUMBER || fabs(axis->number) >= x.shape.rank)
        refuse(k, axis, "the layer '%s' has no such axis", layer->path);
    Tensor y = new_result(k, layer, x.shape);
    json_add_double(add_node(k, y.value, "softmax", IN(x.value)), "dim", axis->number);
    return y;
}
