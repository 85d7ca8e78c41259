#include "model/signature.h"

#include <string.h>

const char *const optimizer_names[] = {"sgd", "adam", "adamw", NULL};
const char *const schedule_names[] = {"constant", "linear", "cosine", NULL};

void signature_add_state(Signature *signature, Arena *arena) {
    // PyTorch's names, which checkpoints keep.
    static const char *const none[] = {NULL}, *const momentum[] = {"momentum_buffer", NULL};
    static const char *const moments[] = {"exp_avg", "exp_avg_sq", NULL};
    const TrainSpec *train = &signature->train;
    const char *const *kinds = train->optimizer != OPTIMIZER_SGD ? moments
                               : train->momentum != 0            ? momentum
                                                                 : none;
    for (int i = 0; i < signature->params.count; i++) {
        ParamSpec *param = &signature->params.items[i];
        for (const char *const *kind = kinds; param->trainable && *kind; kind++) {
            const char *name = arena_format(arena, "%s/%s", *kind, param->tensor.name);
            StateSpec state = {
                {name, signature->precision.state ? signature->precision.state : F32, param->tensor.shape},
                i};
            VEC_PUSH(arena, signature->states, state);
        }
    }
}

Shape param_part(const ParamSpec *param, Mesh mesh) {
    return split_shape(split_shape(param->tensor.shape, param->splits[BY_TP], mesh), param->splits[BY_DATA],
                       mesh);
}

static int64_t place(int64_t *used, const ParamSpec *param, DType dtype, Mesh mesh) {
    int64_t offset = *used;
    *used += round_up(shape_size(param_part(param, mesh)) * dtype_bytes(dtype), TENSOR_ALIGNMENT);
    return offset;
}

void signature_lay_out(Signature *s) {
    const Signature *all = s->lender ? s->lender : s;
    s->weight_bytes = s->state_bytes = 0;
    for (int i = 0; i < all->params.count; i++) {
        const ParamSpec *param = &all->params.items[i];
        int64_t offset = place(&s->weight_bytes, param, param->tensor.dtype, s->mesh);
        int own = s->lender ? signature_find_param(s, param->tensor.name) : i;
        if (own >= 0) s->params.items[own].offset = offset;
    }
    for (int i = 0; i < all->states.count; i++) {
        const StateSpec *state = &all->states.items[i];
        int64_t offset =
            place(&s->state_bytes, &all->params.items[state->param], state->tensor.dtype, s->mesh);
        int own = s->lender ? signature_find_state(s, state->tensor.name) : i;
        if (own >= 0) s->states.items[own].offset = offset;
    }
}

int64_t signature_parameter_count(const Signature *signature) {
    int64_t count = 0;
    for (int i = 0; i < signature->params.count; i++)
        count += shape_size(signature->params.items[i].tensor.shape);
    return count;
}

int signature_find_input(const Signature *signature, const char *name) {
    for (int i = 0; i < signature->inputs.count; i++)
        if (!strcmp(signature->inputs.items[i].tensor.name, name)) return i;
    return -1;
}

int signature_find_param(const Signature *signature, const char *name) {
    for (int i = 0; i < signature->params.count; i++)
        if (!strcmp(signature->params.items[i].tensor.name, name)) return i;
    return -1;
}

int signature_find_state(const Signature *signature, const char *name) {
    for (int i = 0; i < signature->states.count; i++)
        if (!strcmp(signature->states.items[i].tensor.name, name)) return i;
    return -1;
}

const char *adapter_name(Arena *arena, const char *weight, char letter) {
    size_t stem = strlen(weight) - (ends_with(weight, ".weight") ? strlen(".weight") : 0);
    return arena_format(arena, "%.*s.lora_%c.weight", (int)stem, weight, letter);
}
