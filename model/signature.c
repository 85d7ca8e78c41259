#include "model/signature.h"

#include <string.h>

const char *const schedule_names[] = {"constant", "linear", "cosine", "wsd", NULL};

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

// State of another shape is split only along an axis that it has in common with its parameter.
static void follow_splits(Variable *state, const Variable *param) {
    Shape own = state->tensor.shape, followed = param->tensor.shape;
    state->stage = param->stage;
    for (int by = 0; by < MESH_AXES; by++) {
        Split split = param->splits[by];
        bool has_axis = own.rank == followed.rank && own.dims[split.axis] == followed.dims[split.axis];
        state->splits[by] = has_axis ? split : (Split){0};
    }
}

void signature_lay_out(Signature *s) {
    for (Variable *state = s->states.items; state < END_OF(s->states); state++)
        follow_splits(state, &s->params.items[state->follows]);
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

Signature signature_of_averages(const Signature *signature, Arena *arena) {
    Signature averaged = *signature;
    averaged.params = (Variables){0};
    for (int i = 0; i < signature->params.count; i++) {
        Variable param = signature->params.items[i];
        if (is_trained(&param)) {
            const Variable *average = &signature->states.items[param.average];
            param.role = average->role;
            param.tensor.dtype = average->tensor.dtype;
            param.offset = average->offset;
        }
        VEC_PUSH(arena, averaged.params, param);
    }
    return averaged;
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
