#include "frontend/params.h"

#include <string.h>

#include "frontend/updates.h"
#include "ir/build.h"

static bool read_tensor(Lowering *l, const Scope *scope, const Json *json, const char *name,
                        TensorSpec *tensor) {
    const Json *shape = json_require(json, "shape", arena_format(l->arena, "'%s'", name), l->error),
               *dtype = json_get(json, "dtype");
    int index = F32;
    if (!shape || (dtype && !json_expect_word(dtype, element_names, "'dtype'", &index, l->error)))
        return false;
    *tensor = (TensorSpec){name, (DType)index};
    l->b->origin = (Origin){users_position(scope, json->key_pos), name, .module = scope->prefix};
    return eval_shape(scope->dims, shape, name, &tensor->shape);
}

static bool read_option(Lowering *l, const Scope *scope, const Json *sets, InputSpec *input) {
    if (!sets) return true;
    if (!json_expect(sets, JSON_STRING, "'sets'", l->error)) return false;
    input->sets_dim = sets->string;
    if (!map_get(&scope->dims->dims, sets->string))
        return FAIL_AT(l->error, sets->pos, "'sets' must name one of the model's dims, not '%s'",
                       sets->string);
    return input->batched ||
           FAIL_AT(l->error, sets->pos, "an optional input needs the batch as its first axis");
}

// Generated text has no padding and is one document, so the inputs that would say otherwise need no values.
static Node *input_node(Lowering *l, int index, TensorSpec tensor) {
    Builder *b = l->b;
    if (l->options->generating && tensor.shape.rank == 2) {
        if (!strcmp(tensor.name, "attention_mask")) return ir_full(b, tensor.shape, tensor.dtype, 1);
        if (!strcmp(tensor.name, "position_ids"))
            return ir_cast(b, ir_coordinates(b, tensor.shape, 1), tensor.dtype);
    }
    return ir_stored(b, &op_input, index, tensor);
}

bool declare_inputs(Lowering *l, Scope *scope, const Json *inputs) {
    static const char *const keys[] = {"shape", "dtype", "sets", NULL};
    if (inputs && !json_expect(inputs, JSON_OBJECT, "'inputs'", l->error)) return false;
    Signature *signature = &l->model->signature;
    for (int i = 0; inputs && i < inputs->count; i++) {
        const Json *json = &inputs->items[i];
        InputSpec input = {0};
        if (!json_expect_keys(json, keys, "an input", l->error) ||
            !read_tensor(l, scope, json, json->key, &input.tensor))
            return false;
        for (int axis = 0; axis < input.tensor.shape.rank; axis++) {
            const char *size = json_get(json, "shape")->items[axis].string;
            if (size && is_dim_name(size)) input.axis_dims[axis] = size;
        }
        input.batched =
            signature->batch_dim && input.axis_dims[0] && !strcmp(input.axis_dims[0], signature->batch_dim);
        if (!read_option(l, scope, json_get(json, "sets"), &input)) return false;
        VEC_PUSH(l->arena, signature->inputs, input);
        bind_value(l, scope, json->key, value_of(l->b, input_node(l, i, input.tensor)));
    }
    return true;
}

static bool read_init(Lowering *l, const Scope *scope, const Json *init, Variable *param) {
    static const char *const words[] = {"zeros", "ones", NULL}, *const keys[] = {"constant", "normal",
                                                                                 "uniform", NULL};
    if (!init) return true;
    if (init->kind == JSON_STRING) {
        int index;
        if (!json_expect_word(init, words, "'init', unless it is {\"normal\": std} or {\"uniform\": bound},",
                              &index, l->error))
            return false;
        param->init = INIT_CONSTANT;
        param->init_value = index;
        return true;
    }
    if (!json_expect_keys(init, keys, "'init'", l->error)) return false;
    int given = 0;
    for (int i = 0; keys[i]; i++) {
        const Json *value = json_get(init, keys[i]);
        if (!value) continue;
        given++;
        param->init = (InitKind)(INIT_CONSTANT + i);
        if (!eval_number(scope->dims, value, keys[i], &param->init_value)) return false;
        if (i && param->init_value < 0)
            return FAIL_AT(l->error, value->pos, "'%s' must not be negative", keys[i]);
    }
    return given == 1 ||
           FAIL_AT(l->error, init->pos, "'init' takes exactly one of %s", phrase_words(keys).text);
}

static bool read_annotation(Lowering *l, const Scope *scope, const Json *tp, Variable *param) {
    int64_t axis = -1, rank = param->tensor.shape.rank;
    param->annotated = tp;
    if (tp && !(tp->kind == JSON_STRING && !strcmp(tp->string, "replicated"))) {
        if (!eval_integer(scope->dims, tp, "'tp', unless it is \"replicated\",", &axis)) return false;
        if (axis < -rank || axis >= rank)
            return FAIL_AT(l->error, tp->pos, "'tp' names axis %" PRId64 ", but '%s' has the shape %s", axis,
                           param->tensor.name, phrase_shape(param->tensor.shape).text);
        axis += axis < 0 ? rank : 0;
    }
    param->tp_axis = (int)axis;
    return true;
}

static bool read_param(Lowering *l, const Scope *scope, const Json *json, Variable *param) {
    const Json *trainable = json_get(json, "trainable"), *decay = json_get(json, "decay");
    *param = (Variable){.decays = true};
    bool trains = true;
    if (!scope->prefix)
        return FAIL_AT(l->error, json->key_pos,
                       "the parameter '%s' needs a prefix: give the module's call a \"name\"", json->key);
    if (!read_tensor(l, scope, json, param_name(l, scope, json->key), &param->tensor)) return false;
    if (!dtype_is_float(param->tensor.dtype))
        return FAIL_AT(l->error, json->pos, "the parameter '%s' must be floating point", param->tensor.name);
    if (trainable && !eval_flag(scope->dims, trainable, "'trainable'", &trains)) return false;
    param->role = trains && !scope->frozen ? VARIABLE_TRAINED : VARIABLE_FROZEN;
    return read_init(l, scope, json_get(json, "init"), param) &&
           read_annotation(l, scope, json_get(json, "tp"), param) &&
           (!decay || eval_flag(scope->dims, decay, "'decay'", &param->decays));
}

// How it is stored does not change the type that the model sees.
const Value *add_param(Lowering *l, Variable param, DType stored) {
    DType declared = param.tensor.dtype;
    if (stored) param.tensor.dtype = stored;
    if (l->quantized) param.tensor.dtype = l->quantized->items[l->model->params.count].tensor.dtype;
    Node *node = ir_stored(l->b, &op_param, l->model->params.count, param.tensor);
    VEC_PUSH(l->arena, l->model->params, node);
    VEC_PUSH(l->arena, l->model->signature.params, param);
    Value *value = NEW(l->arena, Value);
    *value = (Value){value_of(l->b, node).node, declared, .param = l->model->params.count};
    map_put(l->arena, &l->params, param.tensor.name, value);
    return value;
}

// Declaring a name again, as two calls of a module under one name do, shares the parameter.
static bool declare_param(Lowering *l, Scope *scope, const Json *json) {
    Variable param;
    if (!read_param(l, scope, json, &param)) return false;
    const char *name = param.tensor.name;
    if (map_get(&scope->values, json->key))
        return FAIL_AT(l->error, json->key_pos, "'%s' is both an input and a parameter", json->key);
    const Value *value = map_get(&l->params, name);
    if (value && (value->dtype != param.tensor.dtype || !shape_equal(value->node->shape, param.tensor.shape)))
        return FAIL_AT(l->error, json->key_pos,
                       "the parameter '%s' is %s%s here, but was first declared as %s%s", name,
                       dtype_names[param.tensor.dtype], phrase_shape(param.tensor.shape).text,
                       dtype_names[value->dtype], phrase_shape(value->node->shape).text);
    // A running statistic moves by less than a narrow type's rounding, so --param-dtype leaves it alone.
    DType stored = is_updated(l, scope, json->key) ? NO_DTYPE : l->model->signature.precision.params;
    map_put(l->arena, &scope->values, json->key, (void *)(value ? value : add_param(l, param, stored)));
    return true;
}

bool declare_params(Lowering *l, Scope *scope, const Json *params) {
    static const char *const keys[] = {"shape", "dtype", "init", "trainable", "decay", "tp", "if", NULL};
    if (params && !json_expect(params, JSON_OBJECT, "'params'", l->error)) return false;
    for (int i = 0; params && i < params->count; i++) {
        bool wanted;
        if (!json_expect_keys(&params->items[i], keys, "a parameter", l->error) ||
            !eval_condition(scope, &params->items[i], &wanted))
            return false;
        if (wanted && !declare_param(l, scope, &params->items[i])) return false;
    }
    return true;
}
