#include "base/signature.h"

#include <string.h>

const char *const optimizer_names[] = {"sgd", "adam", "adamw", NULL};
const char *const schedule_names[] = {"constant", "linear", "cosine", NULL};

void signature_lay_out(Signature *signature, Arena *arena) {
    // PyTorch's names, which checkpoints keep.
    static const char *const none[] = {NULL}, *const momentum[] = {"momentum_buffer", NULL};
    static const char *const moments[] = {"exp_avg", "exp_avg_sq", NULL};
    const TrainSpec *train = &signature->train;
    const char *const *kinds = train->optimizer != OPTIMIZER_SGD ? moments
                               : train->momentum != 0            ? momentum
                                                                 : none;
    for (int i = 0; i < signature->params.count; i++) {
        ParamSpec *param = &signature->params.items[i];
        param->offset = signature->weight_bytes;
        signature->weight_bytes += round_up(tensor_bytes(&param->tensor), TENSOR_ALIGNMENT);
        for (const char *const *kind = kinds; param->trainable && *kind; kind++) {
            const char *name = arena_format(arena, "%s/%s", *kind, param->tensor.name);
            StateSpec state = {
                {name, signature->precision.state ? signature->precision.state : F32, param->tensor.shape},
                i,
                signature->state_bytes};
            signature->state_bytes += round_up(tensor_bytes(&state.tensor), TENSOR_ALIGNMENT);
            VEC_PUSH(arena, signature->states, state);
        }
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
