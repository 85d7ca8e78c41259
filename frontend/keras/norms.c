// Layer, batch and group normalisation.
#include "frontend/keras/keras.h"

static Value gain_or_one(Keras *k, const Layer *layer, Shape width) {
    return flag_option(k, layer->config, "scale", true) ? add_weight(k, layer, "gamma", "gamma", width, 1)
                                                        : literal(1);
}

static Value offset_or_zero(Keras *k, const Layer *layer, Shape width) {
    return flag_option(k, layer->config, "center", true) ? add_weight(k, layer, "beta", "beta", width, 1)
                                                         : literal(0);
}

static double epsilon_of(Keras *k, const Layer *layer) {
    return number_option(k, layer->config, "epsilon", 1e-3);
}

Tensor apply_layer_norm(Keras *k, const Layer *layer, Tensor x) {
    if (!is_last_axis(json_get(layer->config, "axis"), x.shape.rank))
        refuse(k, layer->entry, "LayerNormalization must be over the last axis");
    Shape width = SHAPE(shape_last(x.shape));
    Value gain = gain_or_one(k, layer, width), offset = offset_or_zero(k, layer, width);
    Tensor y = new_result(k, layer, x.shape);
    JsonTree *node = add_node(k, y.value, "layer_norm", gain.name ? IN(x.value, gain) : IN(x.value));
    json_add_double(node, "eps", epsilon_of(k, layer));
    if (offset.name) add_node(k, y.value, "add", IN(y.value, offset));
    return y;
}

static int channels_axis(Keras *k, const Layer *layer, Tensor x) {
    double given = number_option(k, layer->config, "axis", -1),
           axis = given < 0 ? given + x.shape.rank : given;
    if (axis < 1 || axis >= x.shape.rank)
        refuse(k, layer->entry, "the layer '%s' has no such axis", layer->path);
    return k->error->status ? 0 : (int)axis;
}

Tensor apply_group_norm(Keras *k, const Layer *layer, Tensor x) {
    int axis = channels_axis(k, layer, x);
    Shape width = SHAPE(x.shape.dims[axis]);
    Value gain = gain_or_one(k, layer, width), offset = offset_or_zero(k, layer, width);
    bool has_one_channel_each = number_option(k, layer->config, "groups", 0) == -1;
    Tensor y = new_result(k, layer, x.shape);
    JsonTree *node = add_along(k, y.value, "group_norm", IN(x.value, gain, offset), axis);
    json_add_integer(node, "num_groups",
                     has_one_channel_each ? width.dims[0] : size_option(k, layer, "groups", 0));
    json_add_double(node, "eps", epsilon_of(k, layer));
    return y;
}

// A layer that is called again moves its statistics on from where the earlier call left them.
static Update *update_of(Keras *k, const Layer *layer, const char *name, Shape width) {
    Layer untrained = *layer;
    untrained.frozen = true;
    Value statistic = add_weight(k, &untrained, name, name, width, 1);
    Update *update = map_get(&k->updates_by_param, statistic.name);
    if (update) return update;
    update = arena_copy(&k->arena, &(Update){statistic, statistic}, sizeof *update);
    map_put(&k->arena, &k->updates_by_param, statistic.name, update);
    VEC_PUSH(&k->arena, k->updates, update);
    return update;
}

// A frozen one uses its moving statistics in training too, as in Keras.
Tensor apply_batch_norm(Keras *k, const Layer *layer, Tensor x) {
    int axis = channels_axis(k, layer, x);
    Shape width = SHAPE(x.shape.dims[axis]);
    Value gain = gain_or_one(k, layer, width), offset = offset_or_zero(k, layer, width);
    Update *mean = update_of(k, layer, "moving_mean", width);
    Update *variance = update_of(k, layer, "moving_variance", width);
    Values operands = IN(x.value, mean->value, variance->value, gain, offset);
    Tensor y = new_result(k, layer, x.shape);
    JsonTree *node;
    if (layer->frozen || layer->inference) {
        node = add_node(k, y.value, "batch_norm", operands);
        json_add_bool(node, "training", false);
    } else {
        mean->value = new_value(k, layer, ".next_mean");
        variance->value = new_value(k, layer, ".next_variance");
        node = add_node_with_results(k, IN(y.value, mean->value, variance->value), "batch_norm", operands);
        json_add_double(node, "momentum", 1 - number_option(k, layer->config, "momentum", 0.99));
        json_add_integer(node, "correction", 0);
    }
    json_add_integer(node, "dim", axis);
    json_add_double(node, "eps", epsilon_of(k, layer));
    return y;
}

void add_updates(Keras *k) {
    JsonTree *updates = NULL;
    for (int i = 0; i < k->updates.count; i++) {
        const Update *update = k->updates.items[i];
        if (update->value.name == update->param.name) continue;
        if (!updates) updates = json_add_object(k->model, "updates");
        json_add_string(updates, update->param.name, update->value.name);
    }
}
