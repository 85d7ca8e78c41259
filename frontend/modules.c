#include "frontend/modules.h"

#include <string.h>

#include "frontend/params.h"
#include "frontend/updates.h"

static bool define_module(Lowering *l, const Json *module) {
    static const char *const keys[] = {"dims",    "inputs", "params",   "nodes", "outputs",
                                       "updates", "state",  "requires", NULL};
    const Json *earlier = map_get(&l->modules, module->key);
    if (earlier)
        return FAIL_AT(l->error, module->key_pos, "the module '%s' is already defined at %s:%d", module->key,
                       earlier->pos.file, earlier->pos.line);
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
        long double value = given ? given->number : 0;
        if (given && given->kind != JSON_BOOL && !eval_exact(callers, given, "a module's attribute", &value))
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

bool bind_module_inputs(Lowering *l, Scope *scope, const Json *inputs, Values operands) {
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

// The text, which is part of `name`, with each expression in braces as its value. NULL after an error.
static const char *with_numbers(Lowering *l, DimScope *dims, const Json *name, const char *text) {
    const char *done = "";
    for (const char *open, *close; (open = strchr(text, '{')) && (close = strchr(open, '}'));
         text = close + 1) {
        Json expression = {JSON_STRING, name->pos,
                           .string = arena_substring(l->arena, open + 1, (size_t)(close - open - 1))};
        int64_t number;
        if (!eval_integer(dims, &expression, "a number in a name", &number)) return NULL;
        done = arena_format(l->arena, "%s%.*s%" PRId64, done, (int)(open - text), text, number);
    }
    return arena_format(l->arena, "%s%s", done, text);
}

// A name that starts with a slash ignores the caller's prefix.
static bool choose_prefix(Lowering *l, const Scope *caller, const Json *name, const char **prefix) {
    const char *rest = name->string + (*name->string == '/'), *ending = *rest ? "." : "";
    *prefix = rest == name->string ? caller->prefix : "";
    if (!*prefix) return true;
    const char *own = with_numbers(l, caller->dims, name, rest);
    if (own) *prefix = arena_format(l->arena, "%s%s%s", *prefix, own, ending);
    return own;
}

// It follows the suffixes of the calls around it.
static bool extend_suffix(Lowering *l, Scope *scope, DimScope *dims, const Json *suffix) {
    if (!json_expect(suffix, JSON_STRING, "'suffix'", l->error)) return false;
    const char *own = with_numbers(l, dims, suffix, suffix->string);
    if (own) scope->suffix = arena_format(l->arena, "%s%s", scope->suffix ? scope->suffix : "", own);
    return own;
}

static const Json *suffix_of(const ModuleCall *call) {
    return json_get(json_get(call->module, "dims"), "suffix") ? NULL : json_get(call->node, "suffix");
}

static bool read_rounds(Lowering *l, ModuleCall *call, int operand_count) {
    const Json *repeat = json_get(call->node, "repeat"), *index = json_get(call->node, "index");
    call->rounds = 1;
    if (!repeat) return true;
    if (!eval_integer(call->scope.dims, repeat, "'repeat'", &call->rounds) ||
        (index && !json_expect(index, JSON_STRING, "'index'", l->error)))
        return false;
    if (call->rounds < 0 || call->rounds > MOST_REPEATS)
        return FAIL_AT(l->error, repeat->pos, "'repeat' must be from 0 to %d, not %" PRId64, MOST_REPEATS,
                       call->rounds);
    return json_get(call->module, "outputs")->count <= operand_count ||
           REJECT(l->b, "a repeated module needs an input for each of its outputs");
}

bool read_call(Lowering *l, const Scope *caller, const Json *module, const Json *node, int operand_count,
               ModuleCall *call) {
    if (caller->depth == DEEPEST_NESTING)
        return REJECT(l->b, "modules nest more than %d deep; does '%s' call itself?", DEEPEST_NESTING,
                      module->key);
    if (json_get(module, "state") || json_get(module, "requires"))
        return REJECT(l->b, "'%s' has 'state' or 'requires', so only \"train\" can use it, as its optimizer",
                      module->key);
    const Json *dims = json_get(module, "dims"), *name = json_get(node, "name");
    bool repeated = json_get(node, "repeat");
    Strings known = {0};
    for (int i = 0; dims && i < dims->count; i++) VEC_PUSH(l->arena, known, dims->items[i].key);
    const char *const call_keys[] = {"name", "suffix", "trainable", "repeat", repeated ? "index" : NULL,
                                     NULL};
    for (int i = 0; i < COUNT_OF(call_keys); i++) VEC_PUSH(l->arena, known, call_keys[i]);
    if (!check_node_keys(l, node, known.items) ||
        (name && !json_expect(name, JSON_STRING, "'name'", l->error)))
        return false;

    Scope scope = {.suffix = caller->suffix,
                   .dims = caller->dims,
                   .depth = caller->depth + 1,
                   .precision = l->b->origin.precision,
                   .call_site = caller->call_site};
    const Json *trainable = json_get(dims, "trainable") ? NULL : json_get(node, "trainable");
    bool trains = true;
    if ((name && !choose_prefix(l, caller, name, &scope.prefix)) ||
        (trainable && !eval_flag(caller->dims, trainable, "'trainable'", &trains)))
        return false;
    scope.module = l->b->origin.module;
    scope.updates = json_get(module, "updates");
    scope.frozen = caller->frozen || !trains;
    *call = (ModuleCall){.module = module, .node = node, .scope = scope, .repeats = repeated};
    return read_rounds(l, call, operand_count);
}

bool enter_round(Lowering *l, const ModuleCall *call, int64_t round, Values operands, ModuleRound *entered) {
    const Json *module = call->module, *index = json_get(call->node, "index"), *suffix = suffix_of(call);
    Scope *scope = &entered->scope;
    *scope = call->scope;
    if (call->repeats && scope->prefix && !suffix)
        scope->prefix = arena_format(l->arena, "%s%" PRId64 ".", scope->prefix, round);

    DimScope callers = {.arena = l->arena, .error = l->error, .parent = call->scope.dims};
    if (call->repeats && index) dims_set(&callers, index->string, (double)round);
    entered->dims = (DimScope){.arena = l->arena, .error = l->error, .parent = &l->model->dims};
    scope->dims = &entered->dims;
    return count_growth(l, call->node->pos) && (!suffix || extend_suffix(l, scope, &callers, suffix)) &&
           bind_dims(l, scope->dims, &callers, json_get(module, "dims"), call->node) &&
           bind_module_inputs(l, scope, json_get(module, "inputs"), operands) &&
           declare_params(l, scope, json_get(module, "params"));
}

bool leave_round(Lowering *l, const ModuleCall *call, const ModuleRound *round, Value *results) {
    const Json *outputs = json_get(call->module, "outputs");
    for (int i = 0; i < outputs->count; i++) {
        const Value *value = find_value(l, &round->scope, &outputs->items[i]);
        if (!value) return false;
        results[i] = *value;
    }
    return declare_updates(l, &round->scope, json_get(call->module, "params"));
}
