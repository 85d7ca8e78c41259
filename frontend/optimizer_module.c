#include "frontend/optimizer_module.h"

#include <string.h>

#include "frontend/modules.h"
#include "frontend/nodes.h"
#include "ir/build.h"

// In the order of a rule's inputs.
static const char *const input_names[] = {"weight", "grad", "lr", "weight_decay", "step", NULL};

static const char *input_name(const Json *input) { return input->key ? input->key : input->string; }

bool optimizer_takes(const Json *module, const char *input) {
    const Json *inputs = json_get(module, "inputs");
    for (int i = 0; inputs && i < inputs->count; i++)
        if (input_name(&inputs->items[i]) && !strcmp(input_name(&inputs->items[i]), input)) return true;
    return false;
}

bool is_optimizer(const Json *module) { return optimizer_takes(module, "grad"); }

// Settings

// These two reach the module as inputs, since they change without recompiling.
static bool is_rate(const Json *dim) { return !strcmp(dim->key, "lr") || !strcmp(dim->key, "weight_decay"); }

// NULL if it is left at its default.
static const Json *given_setting(const Optimizer *optimizer, const char *name) {
    const Json *given = json_get(optimizer->given, name);
    if (!given && optimizer->base) return given_setting(optimizer->base, name);
    return given && given->kind != JSON_NULL ? given : NULL;
}

static bool bind_word(Lowering *l, const Json *dim, const Json *given, DimScope *dims, Text *shown) {
    const char **words = NEW_ARRAY(l->arena, const char *, dim->count + 1);
    for (int i = 0; i < dim->count; i++) {
        if (!json_expect(&dim->items[i], JSON_STRING, "a choice", l->error)) return false;
        words[i] = dim->items[i].string;
    }
    int place = 0;
    if (given && !json_expect_word(given, words, arena_format(l->arena, "'%s'", dim->key), &place, l->error))
        return false;
    dims_set(dims, dim->key, place);
    text_put(shown, words[place]);
    return true;
}

static bool bind_list(Lowering *l, const Json *dim, const Json *list, DimScope *dims, Text *shown) {
    if (list->kind != JSON_ARRAY || list->count != dim->count)
        return FAIL_AT(l->error, list->pos, "'%s' must be a list of %d numbers", dim->key, dim->count);
    const char *what = arena_format(l->arena, "each of '%s'", dim->key);
    text_put(shown, "[");
    for (int i = 0; i < list->count; i++) {
        double value;
        if (!eval_number(&l->model->dims, &list->items[i], what, &value)) return false;
        dims_set(dims, arena_format(l->arena, "%s_%d", dim->key, i), value);
        text_printf(shown, "%s%.15g", i ? ", " : "", value);
    }
    text_put(shown, "]");
    return true;
}

static bool bind_number(Lowering *l, const Json *dim, const Json *given, DimScope *dims, Text *shown) {
    const char *what = arena_format(l->arena, "'%s'", dim->key);
    double value = 0;
    bool flag = false;
    if (dim->kind == JSON_BOOL ? !eval_flag(&l->model->dims, given, what, &flag)
                               : !eval_number(&l->model->dims, given, what, &value))
        return false;
    if (flag) value = 1;
    dims_set(dims, dim->key, value);
    text_printf(shown, "%.15g", value);
    return true;
}

static bool bind_setting(Lowering *l, const Optimizer *optimizer, const Json *dim, DimScope *dims,
                         Text *shown) {
    const Json *given = given_setting(optimizer, dim->key);
    bool is_list = dim->kind == JSON_ARRAY;
    if (is_list && dim->count && dim->items[0].kind == JSON_STRING)
        return bind_word(l, dim, given, dims, shown);
    if (is_list) return bind_list(l, dim, given ? given : dim, dims, shown);
    if (!given && dim->kind == JSON_NULL)
        return FAIL_AT(l->error, optimizer->pos, "%s needs '%s'", optimizer->module->key, dim->key);
    if (given || dim->kind != JSON_STRING) return bind_number(l, dim, given ? given : dim, dims, shown);
    dims_define(dims, dim->key, dim); // it may depend on the parameter's shape
    text_put(shown, dim->string);
    return true;
}

static bool bind_settings(Lowering *l, const Optimizer *optimizer, DimScope *dims,
                          OptimizerSettings *settings) {
    const Json *declared = json_get(optimizer->module, "dims");
    for (int i = 0; declared && i < declared->count; i++) {
        const Json *dim = &declared->items[i];
        if (is_rate(dim)) continue;
        Text shown = {0};
        bool ok = bind_setting(l, optimizer, dim, dims, &shown);
        VEC_PUSH(l->arena, *settings, (OptimizerSetting){dim->key, text_finish(&shown, l->arena).data});
        if (!ok) return false;
    }
    return true;
}

bool list_settings(Lowering *l, const Optimizer *optimizer, OptimizerSettings *settings) {
    return bind_settings(l, optimizer, &(DimScope){.arena = l->arena, .error = l->error}, settings);
}

// That of a setting which the condition mentions, if one was given.
static SourcePos position_to_blame(const Optimizer *optimizer, const char *condition) {
    const Json *declared = json_get(optimizer->module, "dims");
    for (int i = 0; declared && i < declared->count; i++) {
        const Json *given = given_setting(optimizer, declared->items[i].key);
        if (given && strstr(condition, given->key)) return given->pos;
    }
    return optimizer->pos;
}

static bool check_settings(Lowering *l, const Optimizer *optimizer, DimScope *dims) {
    const Json *conditions = json_get(optimizer->module, "requires");
    if (conditions && !json_expect(conditions, JSON_ARRAY, "'requires'", l->error)) return false;
    for (int i = 0; conditions && i < conditions->count; i++) {
        const Json *condition = &conditions->items[i];
        bool holds;
        if (!json_expect(condition, JSON_STRING, "a condition", l->error) ||
            !eval_flag(dims, condition, "a condition", &holds))
            return false;
        if (!holds)
            return FAIL_AT(l->error, position_to_blame(optimizer, condition->string), "%s requires %s",
                           optimizer->module->key, condition->string);
    }
    return true;
}

// The rule

typedef struct {
    Lowering l; // with a builder of its own, and none of the model's values
    const Optimizer *optimizer;
    const Variable *param;
    Scope scope;
    UpdateRule *rule;
    Nodes first_states; // as each one is before the nodes
} RuleMaker;

static Node *rule_input(RuleMaker *m, int index, Shape shape) {
    return ir_stored(m->l.b, &op_input, index, (TensorSpec){NULL, F32, shape});
}

static Node *value_of_input(RuleMaker *m, int index) {
    Builder *b = m->l.b;
    const Optimizer *optimizer = m->optimizer;
    if (index == RULE_WEIGHT || index == RULE_GRADIENT) return rule_input(m, index, m->param->tensor.shape);
    if (index == RULE_WEIGHT_DECAY && !m->param->decays) return ir_full(b, SCALAR_SHAPE, F32, 0);
    if (index == RULE_WEIGHT_DECAY && optimizer->own_weight_decay)
        return ir_full(b, SCALAR_SHAPE, F32, optimizer->weight_decay);
    Node *scalar = rule_input(m, index, SCALAR_SHAPE);
    return index == RULE_LR && optimizer->lr_scale != 1 ? ir_scale(b, scalar, optimizer->lr_scale) : scalar;
}

static bool bind_rule_inputs(RuleMaker *m) {
    Lowering *l = &m->l;
    const Json *inputs = json_get(m->optimizer->module, "inputs");
    Values operands = {0};
    for (const Json *input = inputs->items; input < END_OF(*inputs); input++) {
        Json name = input->key ? (Json){JSON_STRING, input->key_pos, .string = input->key} : *input;
        int index;
        if (!json_expect_word(&name, input_names, "an optimizer's input", &index, l->error)) return false;
        VEC_PUSH(l->arena, operands, value_of(l->b, value_of_input(m, index)));
    }
    if (bind_module_inputs(l, &m->scope, inputs, operands)) return true;
    error_append(l->error, "\n  give such parameters another optimizer, with 'groups'");
    return false;
}

static bool read_state(RuleMaker *m, const Json *json, TensorSpec *state) {
    Lowering *l = &m->l;
    const Json *shape = json_get(json, "shape"), *dtype = json_get(json, "dtype");
    DType by_flag = l->model->signature.precision.state;
    *state = (TensorSpec){json->key, by_flag ? by_flag : F32, m->param->tensor.shape};
    bool is_taken = word_index(input_names, json->key) >= 0 || !strcmp(json->key, "param") ||
                    !strcmp(json->key, WEIGHT_AVERAGE);
    if (is_taken || !is_dim_name(json->key))
        return FAIL_AT(l->error, json->key_pos, "an optimizer's state cannot be named '%s'", json->key);
    int named = 0;
    if (dtype && !json_expect_word(dtype, float_names, "'dtype'", &named, l->error)) return false;
    if (dtype) state->dtype = float_named(float_names[named]);
    return !shape || eval_shape(m->scope.dims, shape, json->key, &state->shape);
}

// The store begins as zeros, so any other first value is chosen by the step.
static bool declare_state(RuleMaker *m, const Json *json) {
    Lowering *l = &m->l;
    const Json *init = json_get(json, "init");
    TensorSpec state;
    double first = 0;
    if (!read_state(m, json, &state) || (init && !eval_number(m->scope.dims, init, "'init'", &first)))
        return false;
    Node *value = rule_input(m, RULE_FIRST_STATE + m->rule->states.count, state.shape);
    if (first != 0) {
        Node *is_first_step = ir_with(l->b, &op_eq, rule_input(m, RULE_STEP, SCALAR_SHAPE), 1);
        value = ir_where(l->b, is_first_step, ir_like(l->b, value, first), value);
    }
    VEC_PUSH(l->arena, m->rule->states, state);
    VEC_PUSH(l->arena, m->first_states, value);
    bind_value(l, &m->scope, state.name, value_of(l->b, value));
    return true;
}

static bool declare_states(RuleMaker *m) {
    static const char *const keys[] = {"shape", "dtype", "init", "if", NULL};
    const Json *states = json_get(m->optimizer->module, "state");
    if (states && !json_expect(states, JSON_OBJECT, "'state'", m->l.error)) return false;
    for (int i = 0; states && i < states->count; i++) {
        bool wanted;
        if (!json_expect_keys(&states->items[i], keys, "an optimizer's state", m->l.error) ||
            !eval_condition(&m->scope, &states->items[i], &wanted))
            return false;
        if (wanted && !declare_state(m, &states->items[i])) return false;
    }
    return true;
}

static bool add_result(RuleMaker *m, const Json *name, Shape shape) {
    Lowering *l = &m->l;
    const Value *value = find_value(l, &m->scope, name);
    if (!value) return false;
    if (!shape_equal(value->node->shape, shape))
        return FAIL_AT(l->error, name->pos, "for the parameter '%s', '%s' must end with the shape %s, not %s",
                       m->param->tensor.name, name->string, phrase_shape(shape).text,
                       phrase_shape(value->node->shape).text);
    graph_add_root(l->b->graph, (Root){ROOT_RESULT, name->string, ir_cast(l->b, value->node, F32)});
    return true;
}

static bool add_results(RuleMaker *m) {
    const Json *module = m->optimizer->module, *outputs = json_get(module, "outputs");
    if (outputs->count != 1)
        return FAIL_AT(m->l.error, outputs->pos, "an optimizer has one output, the next weight");
    if (!add_result(m, &outputs->items[0], m->param->tensor.shape)) return false;
    for (int i = 0; i < m->rule->states.count; i++) {
        TensorSpec state = m->rule->states.items[i];
        Json name = {JSON_STRING, json_get(json_get(module, "state"), state.name)->key_pos,
                     .string = state.name};
        if (!add_result(m, &name, state.shape)) return false;
        if (m->l.b->graph->roots.items[i + 1].value == m->first_states.items[i] && shape_size(state.shape))
            return FAIL_AT(m->l.error, name.pos, "no node gives the state '%s' its next value", state.name);
    }
    return true;
}

static bool lower_rule(RuleMaker *m) {
    Lowering *l = &m->l;
    const Optimizer *optimizer = m->optimizer;
    const Json *module = optimizer->module;
    bool never_decays = optimizer->own_weight_decay && optimizer->weight_decay == 0;
    int params = l->model->params.count;
    dims_set(m->scope.dims, "decays", m->param->decays && !never_decays);
    if (!bind_settings(l, optimizer, m->scope.dims, &(OptimizerSettings){0}) || !bind_rule_inputs(m) ||
        !check_settings(l, optimizer, m->scope.dims) || !declare_states(m) ||
        !lower_nodes(l, &m->scope, json_get(module, "nodes")) || !add_results(m))
        return false;
    if (l->model->params.count != params || json_get(module, "params") || json_get(module, "updates"))
        return FAIL_AT(l->error, module->pos, "an optimizer has 'state', and no parameters or updates");
    return !l->b->graph->loop_turns.count ||
           FAIL_AT(l->error, module->pos, "an optimizer cannot have a loop");
}

static const UpdateRule *make_rule(Lowering *outer, const Optimizer *optimizer, const Variable *param) {
    Arena *arena = outer->arena;
    Builder b = builder_new(arena, outer->error);
    b.training = true;
    b.origin = (Origin){optimizer->pos,
                        arena_format(arena, "%s cannot train '%s', of shape %s", optimizer->module->key,
                                     param->tensor.name, phrase_shape(param->tensor.shape).text)};
    DimScope dims = {.arena = arena, .error = outer->error, .parent = &outer->model->dims};
    RuleMaker m = {.l = {.model = outer->model,
                         .arena = arena,
                         .b = &b,
                         .error = outer->error,
                         .options = outer->options,
                         .modules = *optimizer->modules,
                         .nodes_lowered = outer->nodes_lowered},
                   .optimizer = optimizer,
                   .param = param,
                   .scope = {.dims = &dims, .depth = 1, .call_site = optimizer->pos},
                   .rule = NEW(arena, UpdateRule)};
    VEC_PUSH(arena, outer->model->rules, b.graph);
    m.rule->graph = b.graph;
    bool ok = lower_rule(&m) && !builder_failed(&b);
    outer->nodes_lowered = m.l.nodes_lowered;
    return ok ? m.rule : NULL;
}

const UpdateRule *rule_for(Lowering *l, Optimizer *optimizer, const Variable *param) {
    Text key = {0};
    text_put(&key, param->decays ? "decays" : "");
    for (int axis = 0; axis < param->tensor.shape.rank; axis++)
        text_printf(&key, " %" PRId64, param->tensor.shape.dims[axis]);
    const UpdateRule *rule = map_get(&optimizer->rules, text_string(&key));
    if (!rule && (rule = make_rule(l, optimizer, param)))
        map_put(l->arena, &optimizer->rules, arena_string(l->arena, text_string(&key)), (void *)rule);
    text_free(&key);
    return rule;
}
