#include "frontend/quantize.h"

static bool is_matrix(const Variable *param) {
    return param->tensor.shape.rank == 2 + param->of_experts && shape_size(param->tensor.shape) &&
           !param->adapter && param->role != VARIABLE_UPDATED;
}

// Flags that choose what trains always count, so that a run's flags give the model that it trained.
static bool takes_every_matrix(const Model *model, const LowerOptions *options) {
    const Adaptation *adaptation = &options->adaptation;
    if (adaptation->lora.count || adaptation->freeze.count || adaptation->unfreeze.count) return false;
    if (options->intent == NEVER_TRAINS || !model->loss) return true;
    const Variables *params = &model->signature.params;
    for (const Variable *param = params->items; param < END_OF(*params); param++)
        if (is_matrix(param) && !is_trained(param)) return false;
    return options->intent == MAY_TRAIN;
}

void choose_quantized(Model *model, const LowerOptions *options) {
    DType dtype = options->precision.frozen;
    const Variable *first_left = NULL;
    int taken = 0, left = 0;
    model->quantizes_all = takes_every_matrix(model, options);
    for (Variable *param = model->signature.params.items; param < END_OF(model->signature.params); param++) {
        if (!is_matrix(param) || (is_trained(param) && !model->quantizes_all)) continue;
        param->role = VARIABLE_FROZEN;
        if (!dtype_has_blocks(dtype) || shape_last(param->tensor.shape) % BLOCK_ELEMENTS == 0) {
            param->tensor.dtype = dtype;
            taken++;
        } else if (!left++) {
            first_left = param;
        }
    }
    if (first_left)
        VEC_PUSH(
            &model->arena, model->warnings,
            arena_format(&model->arena,
                         "--quantize %s needs rows that divide into blocks of %d, so it leaves %d %s in %s, "
                         "starting with '%s' %s",
                         dtype_names[dtype], BLOCK_ELEMENTS, left, left == 1 ? "matrix" : "matrices",
                         dtype_names[first_left->tensor.dtype], first_left->tensor.name,
                         phrase_shape(first_left->tensor.shape).text));
    else if (!taken)
        VEC_PUSH(&model->arena, model->warnings,
                 "--quantize changes nothing in training, since no matrix is frozen; see "
                 "--lora, --freeze and --inference");
}
