#include "frontend/lowering.h"

#include "ir/build.h"

bool count_growth(Lowering *l, SourcePos pos) {
    const Graph *graph = l->b->graph;
    for (; l->nodes_counted < graph->nodes.count; l->nodes_counted++)
        l->elements += (double)node_size(graph->nodes.items[l->nodes_counted]);
    if (++l->nodes_lowered > MOST_NODES)
        return FAIL_AT(l->error, pos, "the model expands to more than %d nodes", MOST_NODES);
    if (l->arena->bytes + graph->arena.bytes > LARGEST_LOWERING)
        return FAIL_AT(l->error, pos, "the model expands to a graph of more than %s",
                       phrase_bytes(LARGEST_LOWERING).text);
    return l->elements <= MOST_TOTAL_ELEMENTS ||
           FAIL_AT(l->error, pos, "the model's values have more than 2^54 elements in all");
}

void bind_value(Lowering *l, Scope *scope, const char *name, Value value) {
    Value *kept = arena_copy(l->arena, &value, sizeof value);
    kept->literal = false;
    map_put(l->arena, &scope->values, name, kept);
    if (!scope->prefix) return;
    const char *full_name = scope->depth ? arena_format(l->arena, "%s%s", scope->prefix, name) : name;
    if (scope->depth) map_put(l->arena, &l->inner, full_name, kept);
    node_name(value.node, full_name);
}

const Value *find_value(Lowering *l, const Scope *scope, const Json *name) {
    if (!json_expect(name, JSON_STRING, "a value's name", l->error)) return NULL;
    // A module sees its own values and every parameter. Only the top level looks into modules.
    const Map *visible[] = {&scope->values, &l->params, &l->inner};
    int count = scope->depth ? 2 : 3;
    for (int i = 0; i < count; i++) {
        const Value *value = map_get(visible[i], name->string);
        if (value) return value;
    }
    Suggestion near = {.wanted = name->string};
    for (int i = 0; i < count; i++) suggest_keys(&near, visible[i]);
    error_set_at(l->error, name->pos, "unknown value '%s'%s", name->string, did_you_mean(&near).text);
    if (map_get(&scope->dims->dims, name->string))
        error_append(l->error, "\n  to use the dim as a number, write {\"expr\": \"%s\"}", name->string);
    return NULL;
}

bool eval_condition(const Scope *scope, const Json *object, bool *wanted) {
    const Json *condition = json_get(object, "if");
    *wanted = true;
    return !condition || eval_flag(scope->dims, condition, "'if'", wanted);
}

Value value_of(Builder *b, Node *node) {
    DType wide = dtype_widened(node->dtype);
    return (Value){dtype_has_blocks(node->dtype) ? ir_convert(b, node, wide) : ir_cast(b, node, wide),
                   node->dtype};
}

bool check_node_keys(Lowering *l, const Json *node, const char *const *known) {
    static const char *const common[] = {"op", "in", "out", "if", "precision", "comment", NULL};
    for (int i = 0; i < node->count; i++) {
        const Json *member = &node->items[i];
        if (word_index(common, member->key) >= 0 || word_index(known, member->key) >= 0) continue;
        Suggestion near = {.wanted = member->key};
        suggest_words(&near, known);
        return FAIL_AT(l->error, member->key_pos, "%s: unknown attribute '%s' (it takes %s)%s",
                       l->b->origin.label, member->key, *known ? phrase_words(known).text : "none",
                       did_you_mean(&near).text);
    }
    return true;
}
