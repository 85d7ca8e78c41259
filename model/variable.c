#include "model/variable.h"

#include <string.h>

void variable_place_like(Variable *variable, const Variable *other) {
    memcpy(variable->splits, other->splits, sizeof variable->splits);
    variable->stage = other->stage;
}

Shape variable_part(const Variable *variable, Mesh mesh) {
    if (!stage_holds(variable, mesh)) return SHAPE(0);
    Shape part = variable->tensor.shape;
    for (int axis = 0; axis < MESH_AXES; axis++) part = split_shape(part, variable->splits[axis], mesh);
    return part;
}

int64_t variable_part_bytes(const Variable *variable, Mesh mesh) {
    return dtype_size(variable->tensor.dtype, shape_size(variable_part(variable, mesh)));
}

int variables_find(const Variables *variables, const char *name) {
    for (int i = 0; i < variables->count; i++)
        if (!strcmp(variables->items[i].tensor.name, name)) return i;
    return -1;
}

const char *adapter_name(Arena *arena, const char *weight, char letter) {
    size_t stem = strlen(weight) - (ends_with(weight, ".weight") ? strlen(".weight") : 0);
    return arena_format(arena, "%.*s.lora_%c.weight", (int)stem, weight, letter);
}
