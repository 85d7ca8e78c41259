#include "frontend/model.h"

#include <stdlib.h>

#include "frontend/adapt.h"
#include "frontend/modules.h"
#include "frontend/nodes.h"
#include "frontend/params.h"
#include "frontend/quantize.h"
#include "frontend/training.h"
#include "frontend/updates.h"
#include "ir/build.h"

static bool apply_setting(Lowering *l, const DimSetting *setting) {
    DimScope *scope = &l->model->dims;
    if (!map_get(&scope->dims, setting->name)) {
        Suggestion near = {.wanted = setting->name};
        suggest_keys(&near, &scope->dims);
        return FAIL(l->error, "-D %s: the model has no such dim%s", setting->name, did_you_mean(&near).text);
    }
    Json definition = {JSON_STRING, .string = arena_string(l->arena, setting->value)};
    dims_define(scope, arena_string(l->arena, setting->name),
                arena_copy(l->arena, &definition, sizeof definition));
    return true;
}

static bool declare_dims(Lowering *l, const Json *dims, const DimSettings *settings) {
    DimScope *scope = &l->model->dims;
    if (dims && !json_expect(dims, JSON_OBJECT, "'dims'", l->error)) return false;
    for (int i = 0; dims && i < dims->count; i++) dims_define(scope, dims->items[i].key, &dims->items[i]);
    for (int i = 0; i < settings->count; i++)
        if (!apply_setting(l, &settings->items[i])) return false;
    double unused;
    for (int i = 0; dims && i < dims->count; i++)
        if (!dims_get(scope, dims->items[i].key, &unused)) return false;
    return true;
}

static void append_dims(Lowering *l, const Json *dims) {
    for (int i = 0; dims && i < dims->count; i++) {
        double value;
        if (dims_get(&l->model->dims, dims->items[i].key, &value))
            error_append(l->error, "%s%s = %g", i ? ", " : ", but here ", dims->items[i].key, value);
    }
}

// Each size is lowered afresh, so none escapes this.
static bool check_requirements(Lowering *l, const Json *requirements, const Json *dims) {
    if (requirements && !json_expect(requirements, JSON_ARRAY, "'requires'", l->error)) return false;
    for (int i = 0; requirements && i < requirements->count; i++) {
        const Json *condition = &requirements->items[i];
        bool holds;
        if (!json_expect(condition, JSON_STRING, "a condition", l->error) ||
            !eval_flag(&l->model->dims, condition, "a condition", &holds))
            return false;
        if (holds) continue;
        error_set_at(l->error, condition->pos, "the model requires %s", condition->string);
        append_dims(l, dims);
        return false;
    }
    return true;
}

static bool declare_batch(Lowering *l, const Json *batch) {
    if (!batch) return true;
    Signature *signature = &l->model->signature;
    if (!json_expect(batch, JSON_STRING, "'batch'", l->error)) return false;
    if (!is_dim_name(batch->string))
        return FAIL_AT(l->error, batch->pos, "'batch' must be the name of a dim");
    signature->batch_dim = batch->string;
    return eval_integer(&l->model->dims, batch, "the batch size", &signature->batch_size) &&
           (signature->batch_size >= 1 ||
            FAIL_AT(l->error, batch->pos, "the batch size '%s' must be at least 1", batch->string));
}

// `scalar_role` is set for values that must be scalars.
static bool check_result(Lowering *l, const Scope *top, const Json *name, const char *scalar_role) {
    const Value *value = find_value(l, top, name);
    if (!value) return false;
    return !scalar_role || node_size(value->node) == 1 ||
           FAIL_AT(l->error, name->pos, "%s must be a scalar, but '%s' has the shape %s", scalar_role,
                   name->string, phrase_shape(value->node->shape).text);
}

static bool list_results(Lowering *l, const Scope *top, const Json *list, const char *scalar_role,
                         Strings *names) {
    if (list && !json_expect(list, JSON_ARRAY, arena_format(l->arena, "'%s'", list->key), l->error))
        return false;
    for (int i = 0; list && i < list->count; i++) {
        if (!check_result(l, top, &list->items[i], scalar_role)) return false;
        if (strings_find(names, list->items[i].string) < 0) VEC_PUSH(l->arena, *names, list->items[i].string);
    }
    return true;
}

static bool declare_loss(Lowering *l, const Scope *top, const Json *loss) {
    if (!loss) return true;
    if (!check_result(l, top, loss, "the loss")) return false;
    l->model->loss = loss->string;
    DType dtype = find_value(l, top, loss)->dtype;
    return dtype_is_float(dtype) ||
           FAIL_AT(l->error, loss->pos, "the loss '%s' must be floating point, not %s", loss->string,
                   dtype_names[dtype]);
}

static bool declare_generation(Lowering *l, const Json *generate) {
    const Json *stop = json_get(generate, "stop"), *refill = json_get(generate, "refill");
    if ((generate && !json_expect_keys(generate, (const char *const[]){"stop", "refill", NULL}, "'generate'",
                                       l->error)) ||
        (stop && !json_expect(stop, JSON_ARRAY, "'stop'", l->error)))
        return false;
    if (refill && !eval_integer(&l->model->dims, refill, "'refill'", &l->model->refill)) return false;
    if (refill && l->model->refill < 2) return FAIL_AT(l->error, refill->pos, "'refill' must be at least 2");
    for (int i = 0; stop && i < stop->count; i++) {
        int64_t token;
        if (!eval_integer(&l->model->dims, &stop->items[i], "a stop token", &token)) return false;
        if (token < 0 || token > INT32_MAX)
            return FAIL_AT(l->error, stop->items[i].pos, "a stop token must be a token's id");
        VEC_PUSH(l->arena, l->model->stop, (int32_t)token);
    }
    return true;
}

static void publish(Model *model, const Map *values) {
    for (int i = 0; i < values->capacity; i++)
        if (values->slots[i].key)
            map_put(&model->arena, &model->values, values->slots[i].key, values->slots[i].value);
}

static bool lower_file(Lowering *l, const Json *file) {
    static const char *const keys[] = {"tpcc",    "name",    "include", "modules",  "dims",
                                       "batch",   "inputs",  "params",  "nodes",    "outputs",
                                       "loss",    "metrics", "train",   "generate", "requires",
                                       "updates", "family",  "$schema", NULL};
    if (!check_format_version(file, l->error) || !json_expect_keys(file, keys, "a model", l->error))
        return false;
    Model *model = l->model;
    const Json *name = json_get(file, "name");
    if (name && !json_expect(name, JSON_STRING, "'name'", l->error)) return false;
    model->signature.name = name ? name->string : file->pos.file;

    l->updates = json_get(file, "updates");
    Scope top = {.prefix = "", .dims = &model->dims, .updates = l->updates};
    bool ok =
        collect_modules(l, file) && declare_dims(l, json_get(file, "dims"), &l->options->dims) &&
        check_requirements(l, json_get(file, "requires"), json_get(file, "dims")) &&
        declare_batch(l, json_get(file, "batch")) && declare_inputs(l, &top, json_get(file, "inputs")) &&
        declare_params(l, &top, json_get(file, "params")) && lower_nodes(l, &top, json_get(file, "nodes")) &&
        declare_updates(l, &top, json_get(file, "params")) &&
        list_results(l, &top, json_get(file, "outputs"), NULL, &model->outputs) &&
        declare_loss(l, &top, json_get(file, "loss")) &&
        list_results(l, &top, json_get(file, "metrics"), "a metric", &model->metrics) &&
        count_growth(l, file->pos) && choose_trainable(l) && declare_training(l, json_get(file, "train")) &&
        declare_generation(l, json_get(file, "generate"));
    publish(model, &l->inner);
    publish(model, &l->params);
    publish(model, &top.values);
    return ok;
}

static Model *lower(Sources *sources, const LowerOptions *options, const Variables *quantized, Error *error) {
    const Json *file = sources_main(sources, error);
    if (!file) return NULL;
    Model *model = must_realloc(NULL, sizeof *model);
    *model = (Model){.builder = builder_new(&model->arena, error), .dims = {&model->arena, error}};
    model->builder.training = options->training;
    model->builder.differentiating = options->differentiating;
    model->builder.generating = options->generating;
    model->signature.precision = options->precision;
    Lowering l = {model, &model->arena, &model->builder, error, sources, options, quantized};
    if (lower_file(&l, file)) return model;
    model_free(model);
    return NULL;
}

// What is frozen is known only once the whole model has been lowered.
Model *model_lower(Sources *sources, const LowerOptions *options, Error *error) {
    if (options->held) return lower(sources, options, options->held, error);
    Model *plain = lower(sources, options, NULL, error);
    if (!plain || !options->precision.frozen) return plain;
    choose_quantized(plain, options);
    Model *model = lower(sources, options, &plain->signature.params, error);
    if (model) model->quantizes_all = plain->quantizes_all;
    for (int i = 0; model && i < plain->warnings.count; i++)
        VEC_PUSH(&model->arena, model->warnings, arena_string(&model->arena, plain->warnings.items[i]));
    model_free(plain);
    return model;
}

Model *model_of_signature(const Signature *signature, Error *error) {
    Model *model = must_realloc(NULL, sizeof *model);
    *model = (Model){.signature = *signature, .dims = {&model->arena, error}};
    model->signature.states = (Variables){0};
    Lowering l = {
        .model = model, .arena = &model->arena, .error = error, .options = &(LowerOptions){.training = true}};
    if (declare_training(&l, signature->train.source)) return model;
    model_free(model);
    return NULL;
}

void model_free(Model *model) {
    if (!model) return;
    for (int i = 0; i < model->rules.count; i++) graph_free(model->rules.items[i]);
    graph_free(model->builder.graph);
    arena_free(&model->arena);
    free(model);
}

const Node *model_value(const Model *model, const char *name) {
    const Value *value = map_get(&model->values, name);
    return value ? value->node : NULL;
}

bool model_add_result(Model *model, const char *name, bool as_f32) {
    Builder *b = &model->builder;
    const Value *value = map_get(&model->values, name);
    if (!value) {
        Suggestion near = {.wanted = name};
        suggest_keys(&near, &model->values);
        return FAIL(b->error, "the model has no value named '%s'%s", name, did_you_mean(&near).text);
    }
    b->origin = value->node->origin;
    graph_add_root(b->graph, (Root){ROOT_RESULT, arena_string(&model->arena, name),
                                    ir_cast(b, value->node, as_f32 ? F32 : value->dtype)});
    return true;
}

void model_add_updates(Model *model) {
    Builder *b = &model->builder;
    for (int i = 0; i < model->updates.count; i++) {
        Root root = model->updates.items[i];
        b->origin = root.value->origin;
        root.value = ir_cast(b, root.value, root.target->dtype);
        graph_add_root(b->graph, root);
    }
}
