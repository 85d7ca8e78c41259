#include "frontend/updates.h"

#include "ir/build.h"

bool is_updated(const Lowering *l, const Scope *scope, const char *key) {
    return json_get(scope->updates, key) || json_get(l->updates, param_name(l, scope, key));
}

static bool refuse_name(Lowering *l, const Scope *scope, const Json *params, const Json *update) {
    Suggestion near = {.wanted = update->key};
    if (!scope->depth) suggest_keys(&near, &l->params);
    for (int i = 0; params && i < params->count; i++) suggest(&near, params->items[i].key);
    return FAIL_AT(l->error, update->key_pos, "'updates' names '%s', which is not a parameter of this %s%s",
                   update->key, scope->depth ? "module" : "model", did_you_mean(&near).text);
}

static bool declare_update(Lowering *l, const Scope *scope, const Value *target, const Json *update) {
    Variable *param = &l->model->signature.params.items[target->param - 1];
    const char *name = param->tensor.name;
    SourcePos pos = users_position(scope, update->key_pos);
    const Value *value = find_value(l, scope, update);
    if (!value) return false;
    if (is_trained(param))
        return FAIL_AT(l->error, pos,
                       "'updates' sets '%s', which the optimizer trains; declare it with "
                       "'trainable' false",
                       name);
    if (param->role == VARIABLE_UPDATED)
        return FAIL_AT(l->error, pos,
                       "'%s' is updated twice in one step; is its module called twice under one name?", name);
    if (!shape_equal(value->node->shape, param->tensor.shape))
        return FAIL_AT(l->error, pos, "'%s' has the shape %s, but its update '%s' has %s", name,
                       phrase_shape(param->tensor.shape).text, update->string,
                       phrase_shape(value->node->shape).text);
    if (value->node == target->node) return true; // as when its only change is under a false "if"
    param->role = VARIABLE_UPDATED;
    Root root = {.kind = ROOT_UPDATE,
                 .name = name,
                 .value = value->node,
                 .target = l->model->params.items[target->param - 1]};
    VEC_PUSH(l->arena, l->model->updates, root);
    return true;
}

bool declare_updates(Lowering *l, const Scope *scope, const Json *params) {
    const Json *updates = scope->updates;
    if (!updates) return true;
    if (!json_expect(updates, JSON_OBJECT, "'updates'", l->error)) return false;
    for (const Json *update = updates->items; update < END_OF(*updates); update++) {
        const Json *declared = json_get(params, update->key);
        bool wanted = true;
        if (declared && !eval_condition(scope, declared, &wanted)) return false;
        if (!wanted) continue;
        const Value *target =
            declared || !scope->depth ? map_get(&l->params, param_name(l, scope, update->key)) : NULL;
        if (!target) return refuse_name(l, scope, params, update);
        if (!declare_update(l, scope, target, update)) return false;
    }
    return true;
}
