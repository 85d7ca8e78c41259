#include "base/signature.h"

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
    s->weight_bytes = s->state_bytes = 0;
    for (ParamSpec *param = s->params.items; param < s->params.items + s->params.count; param++)
        param->offset = place(&s->weight_bytes, param, param->tensor.dtype, s->mesh);
    for (StateSpec *state = s->states.items; state < s->states.items + s->states.count; state++)
        state->offset = place(&s->state_bytes, &s->params.items[state->param], state->tensor.dtype, s->mesh);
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
