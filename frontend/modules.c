// Modules: reusable pieces of graph with their own dims and parameters. Calls are expanded in place.
#include <string.h>

#include "frontend/lowering.h"

static bool define_module(Lowering *l, const Json *module) {
    static const char *const keys[] = {"dims", "inputs", "params", "nodes", "outputs", NULL};
    const Json *earlier = map_get(&l->modules, module->key);
    if (earlier)
        return FAIL_AT(l->error, module->key_pos, "the module '%s' is already defined at %s:%d", module->key,
                       earlier->pos.file, earlier->pos.line);
    if (op_find(module->key))
        return FAIL_AT(l->error, module->key_pos, "a module cannot be named '%s': that is an op",
                       module->key);
    if (!json_expect_keys(module, keys, "a module", l->error)) return false;
    const Json *dims = json_get(module, "dims"), *inputs = json_get(module, "inputs"),
               *outputs = json_require(module, "outputs", "a module", l->error);
    if (!outputs || !json_expect(outputs, JSON_ARRAY, "'outputs'", l->error)) return false;
    if (dims && !json_expect(dims, JSON_OBJECT, "'dims'", l->error)) return false;
    if (inputs && inputs->kind != JSON_OBJECT &&
        !json_expect(inputs, JSON_ARRAY, "a module's 'inputs'", l->error))
        return false;
    map_put(l->arena, &l->modules, module->key, (void *)module);
    return true;
}

static bool collect_from(Lowering *l, const Json *file, Strings *seen, int depth) {
    static const char *const library_keys[] = {"tpcc", "name", "include", "modules", "$schema", NULL};
    VEC_PUSH(l->arena, *seen, file->pos.file);
    const Json *includes = json_get(file, "include"), *modules = json_get(file, "modules");
    if (includes && !json_expect(includes, JSON_ARRAY, "'include'", l->error)) return false;
    for (int i = 0; includes && i < includes->count; i++) {
        if (depth == DEEPEST_NESTING)
            return FAIL_AT(l->error, includes->pos, "includes nest more than %d deep", DEEPEST_NESTING);
        if (seen->count > MOST_INCLUDES)
            return FAIL_AT(l->error, includes->pos, "the model includes more than %d files", MOST_INCLUDES);
        const Json *included = sources_include(l->sources, &includes->items[i], l->error);
        if (!included) return false;
        if (strings_find(seen, included->pos.file) >= 0) continue;
        if (!check_format_version(included, l->error) ||
            !json_expect_keys(included, library_keys, "an included file", l->error) ||
            !collect_from(l, included, seen, depth + 1))
            return false;
    }
    if (modules && !json_expect(modules, JSON_OBJECT, "'modules'", l->error)) return false;
    for (int i = 0; modules && i < modules->count; i++)
        if (!define_module(l, &modules->items[i])) return false;
    return true;
}

bool collect_modules(Lowering *l, const Json *file) { return collect_from(l, file, &(Strings){0}, 0); }

// A dim takes the call's value, worked out in the caller's dims, or else its default. Null means required.
static bool bind_dims(Lowering *l, DimScope *own, DimScope *callers, const Json *dims, const Json *node) {
    for (int i = 0; dims && i < dims->count; i++) {
        const Json *dim = &dims->items[i], *given = json_get(node, dim->key);
        if (!given && dim->kind == JSON_NULL) return REJECT(l->b, "the attribute '%s' is missing", dim->key);
        double value = given ? given->number : 0;
        if (given && given->kind != JSON_BOOL && !eval_number(callers, given, "a module's attribute", &value))
            return false;
        if (given)
            dims_set(own, dim->key, value);
        else
            dims_define(own, dim->key, dim);
    }
    return true;
}

// In a pattern such as ["...", "In"], a new name takes the operand's size and anything else must equal it.
static bool match_shape(Lowering *l, DimScope *dims, const Json *pattern, Shape shape) {
    if (pattern->kind == JSON_NULL) return true;
    if (!json_expect(pattern, JSON_ARRAY, "an input's shape pattern", l->error)) return false;
    int open = pattern->count && pattern->items[0].string && !strcmp(pattern->items[0].string, "...");
    int listed = pattern->count - open;
    if (shape.rank < listed || (!open && shape.rank > listed))
        return REJECT(l->b, "the input '%s' must have %s%d axes, not %d", pattern->key,
                      open ? "at least " : "", listed, shape.rank);
    for (int i = 0; i < listed; i++) {
        const Json *size = &pattern->items[open + i];
        int axis = shape.rank - listed + i;
        int64_t expected = shape.dims[axis];
        if (size->string && is_dim_name(size->string) && !map_get(&dims->dims, size->string))
            dims_set(dims, size->string, (double)expected);
        else if (!eval_integer(dims, size, "a size", &expected))
            return false;
        if (expected != shape.dims[axis])
            return REJECT(l->b, "dim %d of the input '%s' must be %" PRId64 ", not %" PRId64, axis,
                          pattern->key, expected, shape.dims[axis]);
    }
    return true;
}

static bool bind_inputs(Lowering *l, Scope *scope, const Json *inputs, Values operands) {
    int count = inputs ? inputs->count : 0;
    if (operands.count != count)
        return REJECT(l->b, "'in' has %d operand%s, but the module takes %d", operands.count,
                      plural(operands.count), count);
    for (int i = 0; i < count; i++) {
        const Json *input = &inputs->items[i];
        if (!(input->key ? match_shape(l, scope->dims, input, operands.items[i].node->shape)
                         : json_expect(input, JSON_STRING, "an input", l->error)))
            return false;
        bind_value(l, scope, input->key ? input->key : input->string, operands.items[i]);
    }
    return true;
}

static bool expand(Lowering *l, Scope scope, const Json *module, const Json *node, Values operands,
                   Values *results) {
    DimScope *callers = scope.dims, own = {l->arena, l->error, .parent = &l->model->dims};
    scope.dims = &own;
    if (!count_growth(l, node->pos) || !bind_dims(l, &own, callers, json_get(module, "dims"), node) ||
        !bind_inputs(l, &scope, json_get(module, "inputs"), operands) ||
        !declare_params(l, &scope, json_get(module, "params")) ||
        !lower_nodes(l, &scope, json_get(module, "nodes")))
        return false;
    const Json *outputs = json_get(module, "outputs");
    *results = (Values){0};
    for (int i = 0; i < outputs->count; i++) {
        const Value *value = find_value(l, &scope, &outputs->items[i]);
        if (!value) return false;
        VEC_PUSH(l->arena, *results, *value);
    }
    return true;
}

// Each round's results replace the first operands of the next.
static bool expand_repeatedly(Lowering *l, Scope scope, const Json *module, const Json *node, Values operands,
                              Values *results) {
    const Json *repeat = json_get(node, "repeat"), *index = json_get(node, "index");
    int64_t rounds;
    if (!eval_integer(scope.dims, repeat, "'repeat'", &rounds) ||
        (index && !json_expect(index, JSON_STRING, "'index'", l->error)))
        return false;
    if (rounds < 0 || rounds > MOST_REPEATS)
        return FAIL_AT(l->error, repeat->pos, "'repeat' must be from 0 to %d, not %" PRId64, MOST_REPEATS,
                       rounds);
    int carried = json_get(module, "outputs")->count;
    if (carried > operands.count)
        return REJECT(l->b, "a repeated module needs an input for each of its outputs");
    operands.items = arena_copy(l->arena, operands.items, (size_t)operands.count * sizeof(Value));

    Origin origin = l->b->origin;
    DimScope with_index = {l->arena, l->error, .parent = scope.dims};
    for (int64_t round = 0; round < rounds; round++) {
        Scope inner = scope;
        inner.dims = &with_index;
        if (scope.prefix) inner.prefix = arena_format(l->arena, "%s%" PRId64 ".", scope.prefix, round);
        if (index) dims_set(&with_index, index->string, (double)round);
        l->b->origin = origin;
        if (!expand(l, inner, module, node, operands, results)) return false;
        for (int i = 0; i < results->count; i++) operands.items[i] = results->items[i];
    }
    *results = (Values){operands.items, carried, carried};
    return true;
}

// A name that starts with a slash ignores the caller's prefix, and an expression in braces becomes its value.
static bool choose_prefix(Lowering *l, const Scope *caller, const Json *name, const char **prefix) {
    const char *rest = name->string + (*name->string == '/'), *ending = *rest ? "." : "";
    *prefix = rest == name->string ? caller->prefix : "";
    for (const char *open, *close; *prefix && (open = strchr(rest, '{')) && (close = strchr(open, '}'));
         rest = close + 1) {
        Json expression = {JSON_STRING, name->pos,
                           .string = arena_substring(l->arena, open + 1, (size_t)(close - open - 1))};
        int64_t number;
        if (!eval_integer(caller->dims, &expression, "a number in a name", &number)) return false;
        *prefix = arena_format(l->arena, "%s%.*s%" PRId64, *prefix, (int)(open - rest), rest, number);
    }
    if (*prefix) *prefix = arena_format(l->arena, "%s%s%s", *prefix, rest, ending);
    return true;
}

bool call_module(Lowering *l, const Scope *caller, const Json *module, const Json *node, Values operands,
                 Values *results) {
    if (caller->depth == DEEPEST_NESTING)
        return REJECT(l->b, "modules nest more than %d deep; does '%s' call itself?", DEEPEST_NESTING,
                      module->key);
    const Json *dims = json_get(module, "dims"), *name = json_get(node, "name");
    bool repeated = json_get(node, "repeat");
    Strings known = {0};
    for (int i = 0; dims && i < dims->count; i++) VEC_PUSH(l->arena, known, dims->items[i].key);
    const char *const call_keys[] = {"name", "trainable", "repeat", repeated ? "index" : NULL, NULL};
    for (int i = 0; i < COUNT_OF(call_keys); i++) VEC_PUSH(l->arena, known, call_keys[i]);
    if (!check_node_keys(l, node, known.items) ||
        (name && !json_expect(name, JSON_STRING, "'name'", l->error)))
        return false;

    Scope scope = {.dims = caller->dims,
                   .depth = caller->depth + 1,
                   .precision = l->b->origin.precision,
                   .call_site = caller->call_site};
    const Json *trainable = json_get(dims, "trainable") ? NULL : json_get(node, "trainable");
    bool trains = true;
    if ((name && !choose_prefix(l, caller, name, &scope.prefix)) ||
        (trainable && !eval_flag(caller->dims, trainable, "'trainable'", &trains)))
        return false;
    scope.module = l->b->origin.module;
    scope.frozen = caller->frozen || !trains;
    return (repeated ? expand_repeatedly : expand)(l, scope, module, node, operands, results);
}
