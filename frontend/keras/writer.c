// Writing the parts of a model file.
#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

void add_size(Keras *k, JsonTree *parent, const char *key, int64_t size) {
    if (size >= 0)
        json_add_integer(parent, key, size);
    else if (size == BATCH_AXIS)
        json_add_string(parent, key, "B");
    else
        json_add_string(parent, key, size == BATCH_AXIS - 1 ? "T" : FORMAT("T%" PRId64, BATCH_AXIS - size));
}

void add_shape(Keras *k, JsonTree *parent, Shape shape) {
    JsonTree *sizes = json_add_list(parent, "shape");
    for (int i = 0; i < shape.rank; i++) add_size(k, sizes, NULL, shape.dims[i]);
}

void add_input(Keras *k, const char *name, Shape shape, const char *dtype) {
    JsonTree *input = json_add_object(k->inputs, name);
    add_shape(k, input, shape);
    json_add_string(input, "dtype", dtype);
}

// A layer that is called again gives a value of another name.
Value new_value(Keras *k, const Layer *layer, const char *part) {
    const char *name = FORMAT("%s%s", layer->path, part);
    for (int call = 2; map_get(&k->declared, name); call++) name = FORMAT("%s%s#%d", layer->path, part, call);
    map_put(&k->arena, &k->declared, name, k);
    return named(name);
}

JsonTree *add_node(Keras *k, Value out, const char *op, Values operands) {
    JsonTree *node = json_add_object(k->nodes, NULL);
    json_add_string(node, "out", out.name);
    json_add_string(node, "op", op);
    JsonTree *list = json_add_list(node, "in");
    for (const Value *operand = operands.items; operand < END_OF(operands); operand++) {
        if (operand->name)
            json_add_string(list, NULL, operand->name);
        else
            json_add_double(list, NULL, operand->number);
    }
    return node;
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
