#include "frontend/nodes.h"

#include "frontend/apply.h"
#include "frontend/modules.h"
#include "ir/build.h"

static bool read_operand(Lowering *l, const Scope *scope, const Json *json, Value *value) {
    static const char *const keys[] = {"expr", NULL};
    if (json->kind == JSON_STRING) {
        const Value *found = find_value(l, scope, json);
        if (found) *value = *found;
        return found;
    }
    if (json->kind == JSON_OBJECT) {
        if (!json_expect_keys(json, keys, "an operand", l->error)) return false;
        json = json_require(json, "expr", "an operand", l->error);
    }
    Number number;
    if (!json || !read_number(scope, json, "an operand that is not a name", &number)) return false;
    DType dtype = number_attr(number.value).whole ? I64 : F32;
    *value =
        (Value){ir_full(l->b, SCALAR_SHAPE, dtype, number.value), dtype, .literal = true, .number = number};
    return true;
}

static bool read_operands(Lowering *l, const Scope *scope, const Json *in, Values *operands) {
    if (in && !json_expect(in, JSON_ARRAY, "'in'", l->error)) return false;
    for (int i = 0; in && i < in->count; i++) {
        Value value;
        if (!read_operand(l, scope, &in->items[i], &value)) return false;
        VEC_PUSH(l->arena, *operands, value);
    }
    return true;
}

static bool read_result_names(Lowering *l, const Json *out, Strings *names) {
    bool several = out->kind == JSON_ARRAY;

    for (int i = 0; i < (several ? out->count : 1); i++) {
        const Json *name = several ? &out->items[i] : out;
        if (!json_expect(name, JSON_STRING, "'out'", l->error)) return false;
        VEC_PUSH(l->arena, *names, name->string);
    }
    return names->count || FAIL_AT(l->error, out->pos, "'out' needs at least one name");
}

static bool reject_unknown_op(Lowering *l, const Json *name) {
    Suggestion near = {.wanted = name->string};
    for (int i = 0; op_at(i); i++)
        if (op_at(i)->lower) suggest(&near, op_at(i)->name);
    suggest_keys(&near, &l->modules);
    return FAIL_AT(l->error, name->pos, "unknown op '%s'%s", name->string, did_you_mean(&near).text);
}

static void describe_operands(Error *error, const Json *in, Values operands) {
    for (int i = 0; i < operands.count; i++) {
        const Value *value = &operands.items[i];
        if (!value->literal)
            error_append(error, "\n  %s: %s%s", in->items[i].string, dtype_names[value->dtype],
                         phrase_shape(value->node->shape).text);
    }
}

// Each round's results replace the first operands of the next.
static bool call_module(Lowering *l, const Scope *caller, const Json *module, const Json *node,
                        Values operands, Values *results) {
    ModuleCall call;
    if (!read_call(l, caller, module, node, operands.count, &call)) return false;
    int result_count = json_get(module, "outputs")->count;
    Value *carried = NEW_ARRAY(l->arena, Value, max64(operands.count, result_count));
    for (int i = 0; i < operands.count; i++) carried[i] = operands.items[i];
    operands.items = carried;

    Origin origin = l->b->origin;
    for (int64_t number = 0; number < call.rounds; number++) {
        ModuleRound round;
        l->b->origin = origin;
        if (!enter_round(l, &call, number, operands, &round) ||
            !lower_nodes(l, &round.scope, json_get(module, "nodes")) ||
            !leave_round(l, &call, &round, carried))
            return false;
    }
    *results = (Values){carried, result_count, result_count};
    return true;
}

static bool lower_node(Lowering *l, Scope *scope, const Json *node) {
    const Json *op_name = json_require(node, "op", "a node", l->error),
               *out = json_require(node, "out", "a node", l->error);
    Strings names = {0};
    if (!op_name || !out || !json_expect(op_name, JSON_STRING, "'op'", l->error) ||
        !read_result_names(l, out, &names))
        return false;
    const Json *module = map_get(&l->modules, op_name->string), *in = json_get(node, "in");
    // A new op must not break a model that has a module of its name, nor that module break the library.
    const Op *op = module && !starts_with(node->pos.file, LIBRARY_PREFIX) ? NULL : op_find(op_name->string);
    if (!op && !module) return reject_unknown_op(l, op_name);

    const char *assigns = arena_format(l->arena, "%s%s", scope->prefix ? scope->prefix : "", names.items[0]);
    const char *label = arena_format(l->arena, "node '%s' (%s)", assigns, op_name->string);
    scope->call_site = users_position(scope, node->pos);
    const Json *precision = json_get(node, "precision");
    int asked = 0;
    if (precision && !json_expect_word(precision, float_names, "'precision'", &asked, l->error)) return false;
    Origin origin = {.pos = scope->call_site,
                     .label = label,
                     .precision = precision ? float_named(float_names[asked]) : scope->precision,
                     .module = scope->prefix ? scope->prefix : scope->module,
                     .assigns = assigns};
    l->b->origin = origin;
    int first_new = l->b->graph->nodes.count;
    Values operands = {0}, results = {0};
    if (!read_operands(l, scope, in, &operands)) return false;
    if (!(op ? apply_op(l, scope, op, node, operands, names.count, &results)
             : call_module(l, scope, module, node, operands, &results))) {
        if (!op)
            error_append(l->error, "\n%s:%d:%d: note: in %s", node->pos.file, node->pos.line,
                         node->pos.column, label);
        describe_operands(l->error, in, operands);
        return false;
    }
    if (results.count != names.count)
        return FAIL_AT(l->error, out->pos, "%s gives %d result%s, but 'out' names %d", label, results.count,
                       plural(results.count), names.count);
    for (int i = 0; i < names.count; i++) {
        l->b->origin = origin;
        if (precision && results.items[i].node->dtype == F32)
            results.items[i].node =
                ir_convert(l->b, ir_convert(l->b, results.items[i].node, origin.precision), F32);
        // A module's result goes by its caller's name for it.
        if (scope->prefix && results.items[i].node->id >= first_new) results.items[i].node->name = NULL;
        bind_value(l, scope, names.items[i], results.items[i]);
    }
    return true;
}

bool lower_nodes(Lowering *l, Scope *scope, const Json *nodes) {
    if (nodes && !json_expect(nodes, JSON_ARRAY, "'nodes'", l->error)) return false;
    for (int i = 0; nodes && i < nodes->count; i++) {
        const Json *node = &nodes->items[i];
        bool wanted;
        if (!count_growth(l, node->pos) || !json_expect(node, JSON_OBJECT, "a node", l->error) ||
            !eval_condition(scope, node, &wanted))
            return false;
        if (wanted && !lower_node(l, scope, node)) return false;
    }
    return true;
}
