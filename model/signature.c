#include "model/signature.h"

#include <string.h>

const char *const optimizer_names[] = {"sgd", "adam", "adamw", NULL};
const char *const schedule_names[] = {"constant", "linear", "cosine", "wsd", NULL};

void signature_add_state(Signature *signature, Arena *arena) {
    // PyTorch's names, which checkpoints keep.
    static const char *const none[] = {NULL}, *const momentum[] = {"momentum_buffer", NULL};
    static const char *const moments[] = {"exp_avg", "exp_avg_sq", NULL};
    const TrainSpec *train = &signature->train;
    const char *const *kinds = train->optimizer != OPTIMIZER_SGD ? moments
                               : train->momentum != 0            ? momentum
                                                                 : none;
    DType dtype = signature->precision.state ? signature->precision.state : F32;
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *param = &signature->params.items[i];
        for (const char *const *kind = kinds; is_trained(param) && *kind; kind++) {
            const char *name = arena_format(arena, "%s/%s", *kind, param->tensor.name);
            Variable state = {
                .tensor = {name, dtype, param->tensor.shape}, .role = VARIABLE_OF_OPTIMIZER, .follows = i};
            VEC_PUSH(arena, signature->states, state);
        }
    }
}

// Returns the bytes that they take.
static int64_t lay_end_to_end(Variables *variables, Mesh mesh) {
    int64_t used = 0;
    for (Variable *variable = variables->items; variable < END_OF(*variables); variable++) {
        variable->offset = used;
        used += round_up(variable_part_bytes(variable, mesh), TENSOR_ALIGNMENT);
    }
    return used;
}

static void lay_like(Variables *variables, const Variables *lent) {
    for (Variable *variable = variables->items; variable < END_OF(*variables); variable++) {
        int index = variables_find(lent, variable->tensor.name);
        if (index >= 0) variable->offset = lent->items[index].offset;
    }
}

void signature_lay_out(Signature *s) {
    for (Variable *state = s->states.items; state < END_OF(s->states); state++)
        memcpy(state->splits, s->params.items[state->follows].splits, sizeof state->splits);
    if (s->lender) {
        lay_like(&s->params, &s->lender->params);
        lay_like(&s->states, &s->lender->states);
        s->weight_bytes = s->lender->weight_bytes;
        s->state_bytes = s->lender->state_bytes;
    } else {
        s->weight_bytes = lay_end_to_end(&s->params, s->mesh);
        s->state_bytes = lay_end_to_end(&s->states, s->mesh);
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
    return variables_find(&signature->params, name);
}
