// Writing the parts of a model file.
#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

int64_t new_length(Keras *k, const char *formula) {
    VEC_PUSH(&k->arena, k->lengths, formula);
    return BATCH_AXIS - k->lengths.count;
}

const char *size_text(Keras *k, int64_t size) {
    return size == BATCH_AXIS ? "B" : size == BATCH_AXIS - 1 ? "T" : FORMAT("T%" PRId64, BATCH_AXIS - size);
}

// A size that is out of range becomes 0, which the layers that follow, or else the compiler, refuse.
int64_t derived_size(Keras *k, int64_t size, Linear rule) {
    if (size >= 0) return size > INT32_MAX ? 0 : max64(size * rule.times + rule.plus, 0) / rule.over;
    if (rule.times == rule.over && !rule.plus) return size;
    return new_length(k, FORMAT("floor((%s*%" PRId64 "%+" PRId64 ")/%" PRId64 ")", size_text(k, size),
                                rule.times, rule.plus, rule.over));
}

void add_size(Keras *k, JsonTree *parent, const char *key, int64_t size) {
    if (size >= 0)
        json_add_integer(parent, key, size);
    else
        json_add_string(parent, key, size_text(k, size));
}

void add_shape(Keras *k, JsonTree *parent, Shape shape) {
    JsonTree *sizes = json_add_list(parent, "shape");
    for (int i = 0; i < shape.rank; i++) add_size(k, sizes, NULL, shape.dims[i]);
}

JsonTree *add_input(Keras *k, const char *name, Shape shape, const char *dtype) {
    JsonTree *input = json_add_object(k->inputs, name);
    add_shape(k, input, shape);
    json_add_string(input, "dtype", dtype);
    return input;
}

// A layer that is called again gives a value of another name.
Value new_value(Keras *k, const Layer *layer, const char *part) {
    const char *name = FORMAT("%s%s", layer->path, part);
    for (int call = 2; map_get(&k->declared, name); call++) name = FORMAT("%s%s#%d", layer->path, part, call);
    map_put(&k->arena, &k->declared, name, k);
    return named(name);
}

static void add_values(JsonTree *list, Values values) {
    for (const Value *value = values.items; value < END_OF(values); value++) {
        if (value->name)
            json_add_string(list, NULL, value->name);
        else
            json_add_double(list, NULL, value->number);
    }
}

JsonTree *add_node_with_results(Keras *k, Values out, const char *op, Values operands) {
    JsonTree *node = json_add_object(k->nodes, NULL);
    if (out.count == 1)
        json_add_string(node, "out", out.items[0].name);
    else
        add_values(json_add_list(node, "out"), out);
    json_add_string(node, "op", op);
    add_values(json_add_list(node, "in"), operands);
    if (k->condition) json_add_string(node, "if", k->condition);
    return node;
}

JsonTree *add_node(Keras *k, Value out, const char *op, Values operands) {
    return add_node_with_results(k, IN(out), op, operands);
}

JsonTree *add_along(Keras *k, Value out, const char *op, Values operands, int dim) {
    JsonTree *node = add_node(k, out, op, operands);
    json_add_integer(node, "dim", dim);
    return node;
}

void add_reshape(Keras *k, Value out, Value x, Shape shape) {
    add_shape(k, add_node(k, out, "reshape", IN(x)), shape);
}

void add_conversion(Keras *k, Value out, Value x, const char *dtype) {
    json_add_string(add_node(k, out, "cast", IN(x)), "dtype", dtype);
}

Value add_cast(Keras *k, const Layer *layer, const char *part, Value x, const char *dtype) {
    Value y = new_value(k, layer, part);
    add_conversion(k, y, x, dtype);
    return y;
}

Tensor new_result(Keras *k, const Layer *layer, Shape shape) {
    return (Tensor){.value = new_value(k, layer, ""), .shape = shape};
}
