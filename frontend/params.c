// The `inputs`, `params` and `train` sections.
#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "frontend/lowering.h"
#include "ir/build.h"

static bool read_tensor(Lowering *l, const Scope *scope, const Json *json, const char *name,
                        TensorSpec *tensor) {
    const Json *shape = json_require(json, "shape", arena_format(l->arena, "'%s'", name), l->error),
               *dtype = json_get(json, "dtype");
    int index = F32;
    if (!shape || (dtype && !json_expect_word(dtype, dtype_names, "'dtype'", &index, l->error))) return false;
    *tensor = (TensorSpec){name, (DType)index};
    l->b->origin = (Origin){users_position(scope, json->key_pos), name, .module = scope->prefix};
    return eval_shape(scope->dims, shape, name, &tensor->shape);
}

bool declare_inputs(Lowering *l, Scope *scope, const Json *inputs) {
    static const char *const keys[] = {"shape", "dtype", NULL};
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
        VEC_PUSH(l->arena, signature->inputs, input);
        bind_value(l, scope, json->key, value_of(l->b, ir_stored(l->b, &op_input, i, input.tensor)));
    }
    return true;
}

static bool read_init(Lowering *l, const Scope *scope, const Json *init, ParamSpec *param) {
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

static bool read_annotation(Lowering *l, const Scope *scope, const Json *tp, ParamSpec *param) {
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

static bool read_param(Lowering *l, const Scope *scope, const Json *json, ParamSpec *param) {
    const Json *trainable = json_get(json, "trainable"), *decay = json_get(json, "decay");
    *param = (ParamSpec){.trainable = true, .decays = true};
    if (!scope->prefix)
        return FAIL_AT(l->error, json->key_pos,
                       "the parameter '%s' needs a prefix: give the module's call a \"name\"", json->key);
    if (!read_tensor(l, scope, json, arena_format(l->arena, "%s%s", scope->prefix, json->key),
                     &param->tensor))
        return false;
    if (!dtype_is_float(param->tensor.dtype))
        return FAIL_AT(l->error, json->pos, "the parameter '%s' must be floating point", param->tensor.name);
    return read_init(l, scope, json_get(json, "init"), param) &&
           read_annotation(l, scope, json_get(json, "tp"), param) &&
           (!trainable || eval_flag(scope->dims, trainable, "'trainable'", &param->trainable)) &&
           (!decay || eval_flag(scope->dims, decay, "'decay'", &param->decays));
}

// How it is stored does not change the type that the model sees.
const Value *add_param(Lowering *l, ParamSpec param) {
    DType declared = param.tensor.dtype, stored = l->model->signature.precision.params;
    if (stored) param.tensor.dtype = stored;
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
    ParamSpec param;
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
    param.trainable &= !scope->frozen;
    map_put(l->arena, &scope->values, json->key, (void *)(value ? value : add_param(l, param)));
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

// Leaves `value` alone when `json` is absent.
static bool read_below(Lowering *l, const Json *json, const char *what, double limit, double *value) {
    if (!json) return true;
    if (!eval_number(&l->model->dims, json, what, value)) return false;
    if (*value < 0) return FAIL_AT(l->error, json->pos, "%s must not be negative", what);
    return *value < limit || FAIL_AT(l->error, json->pos, "%s must be less than %g", what, limit);
}

static bool read_optimizer(Lowering *l, const Json *train, TrainSpec *spec) {
    const Json *optimizer = json_get(train, "optimizer"), *betas = json_get(train, "betas");
    const Json *momentum = json_get(train, "momentum"), *eps = json_get(train, "eps"),
               *eps_first = json_get(train, "eps_first");
    int index = OPTIMIZER_ADAMW;
    if (optimizer && !json_expect_word(optimizer, optimizer_names, "'optimizer'", &index, l->error))
        return false;
    spec->optimizer = (Optimizer)index;
    spec->rates.weight_decay = index == OPTIMIZER_ADAMW ? 0.01 : 0;
    const Json *foreign = index != OPTIMIZER_SGD ? momentum : betas ? betas : eps ? eps : eps_first;
    if (foreign)
        return FAIL_AT(l->error, foreign->key_pos, "%s does not take '%s'", optimizer_names[index],
                       foreign->key);
    if (betas && (betas->kind != JSON_ARRAY || betas->count != 2))
        return FAIL_AT(l->error, betas->pos, "'betas' must be a list of two numbers");
    for (int i = 0; betas && i < 2; i++)
        if (!read_below(l, &betas->items[i], "a beta", 1, &spec->betas[i])) return false;
    return (!eps_first || eval_flag(&l->model->dims, eps_first, "'eps_first'", &spec->eps_first)) &&
           read_below(l, momentum, "'momentum'", INFINITY, &spec->momentum) &&
           read_below(l, eps, "'eps'", INFINITY, &spec->eps) &&
           read_below(l, json_get(train, "clip_norm"), "'clip_norm'", INFINITY, &spec->clip_norm);
}

static bool read_rates(Lowering *l, const Json *train, Rates *rates) {
    const Json *schedule = json_get(train, "schedule"), *warmup = json_get(train, "warmup");
    int index = SCHEDULE_CONSTANT;
    if (schedule && !json_expect_word(schedule, schedule_names, "'schedule'", &index, l->error)) return false;
    rates->schedule = (LrSchedule)index;
    double in_range;
    return read_below(l, json_get(train, "lr"), "'lr'", INFINITY, &rates->lr) &&
           read_below(l, json_get(train, "weight_decay"), "'weight_decay'", INFINITY, &rates->weight_decay) &&
           read_below(l, warmup, "'warmup'", INT32_MAX, &in_range) &&
           (!warmup || eval_integer(&l->model->dims, warmup, "'warmup'", &rates->warmup));
}

static bool exempt_from_decay(Lowering *l, const Json *patterns) {
    Signature *signature = &l->model->signature;
    if (patterns && !json_expect(patterns, JSON_ARRAY, "'no_decay'", l->error)) return false;
    for (int i = 0; patterns && i < patterns->count; i++) {
        const Json *pattern = &patterns->items[i];
        if (!json_expect(pattern, JSON_STRING, "a pattern", l->error)) return false;
        bool matched = false;
        for (int p = 0; p < signature->params.count; p++) {
            if (fnmatch(pattern->string, signature->params.items[p].tensor.name, 0)) continue;
            signature->params.items[p].decays = false;
            matched = true;
        }
        if (!matched) return FAIL_AT(l->error, pattern->pos, "no parameter matches '%s'", pattern->string);
    }
    return true;
}

bool declare_training(Lowering *l, const Json *train) {
    static const char *const keys[] = {"optimizer", "lr",           "momentum",  "betas",
                                       "eps",       "weight_decay", "clip_norm", "warmup",
                                       "schedule",  "no_decay",     "eps_first", NULL};
    if (train && !json_expect_keys(train, keys, "'train'", l->error)) return false;
    TrainSpec *spec = &l->model->signature.train;
    *spec = (TrainSpec){.betas = {0.9, 0.999}, .eps = 1e-8, .clip_norm = INFINITY, .rates.lr = 1e-3};
    if (!read_optimizer(l, train, spec) || !read_rates(l, train, &spec->rates) ||
        !exempt_from_decay(l, json_get(train, "no_decay")))
        return false;
    signature_add_state(&l->model->signature, l->arena);
    signature_lay_out(&l->model->signature);
    return true;
}
