#include "ir/graph.h"

#include <stdlib.h>

#include "ir/builder.h"
#include "ir/sections.h"

Graph *graph_new(Arena *names) {
    Graph *graph = must_realloc(NULL, sizeof *graph);
    *graph = (Graph){.names = names};
    return graph;
}

void graph_free(Graph *graph) {
    if (graph) arena_free(&graph->arena);
    free(graph);
}

void graph_add_root(Graph *graph, Root root) { VEC_PUSH(&graph->arena, graph->roots, root); }

static void add_uses(const Graph *graph, const bool *kept, int *uses) {
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        uses[root->value->id]++;
        if (root->target) uses[root->target->id]++;
    }
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        uses[id] += has_effect(node) || (kept && kept[id]);
        for (int i = 0; uses[id] && i < node->count; i++) uses[node->in[i]->id]++;
    }
}

// Marks each `next` that only a later turn needs, and says whether it found any.
static bool keep_for_later_turns(const Graph *graph, const int *uses, bool *kept) {
    bool found = false;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (node->op == &op_next && !uses[id] && uses[node->in[NEXT_CARRY]->id]) found = kept[id] = true;
    }
    return found;
}

int *graph_count_uses(const Graph *graph, Arena *arena) {
    int *uses = NEW_ARRAY(arena, int, graph->nodes.count);
    bool *kept = graph->loop_turns.count ? NEW_ARRAY(arena, bool, graph->nodes.count) : NULL;
    add_uses(graph, kept, uses);
    while (kept && keep_for_later_turns(graph, uses, kept)) {
        memset(uses, 0, (size_t)graph->nodes.count * sizeof *uses);
        add_uses(graph, kept, uses);
    }
    return uses;
}

Node *node_name(Node *node, const char *name) {
    if (!node->name) node->name = name;
    return node;
}

static bool defined_before(const Graph *graph, const Node *node, int id) {
    return node->id >= 0 && node->id < id && graph->nodes.items[node->id] == node;
}

static bool comes_from_weights(const Node *node) {
    bool from_weights = !is_loop(node->section);
    for (int i = 0; i < node->count; i++) {
        const Node *source = beneath_views(node->in[i]);
        from_weights &= source->op == &op_param || source->op == &op_full || source->phase == PHASE_REFRESH;
    }
    return from_weights && (node->op == &op_cast || node->op == &op_copy || node->op == &op_cat);
}

static bool verify_node(Builder *checker, const Graph *graph, int id) {
    const Node *node = graph->nodes.items[id];
    checker->origin = node->origin;
    if (node->id != id || !node->op->infer)
        return REJECT(checker, "value %d is misnumbered or has no shape rule", id);
    for (int i = 0; i < node->count; i++)
        if (!defined_before(graph, node->in[i], id))
            return REJECT(checker, "value %d uses an undefined operand", id);
    const char *fault = section_fault(graph, node);
    if (fault) return REJECT(checker, "this %s is misplaced: %s", node->op->name, fault);
    if (node->phase == PHASE_REFRESH && node->count && !comes_from_weights(node))
        return REJECT(checker, "only casts, copies and cats of parameters can last between steps");
    Node expected = *node;
    if (!node->op->infer(checker, &expected)) return false;
    return (expected.dtype == node->dtype && shape_equal(expected.shape, node->shape)) ||
           REJECT(checker, "value %d does not have the type that %s gives", id, node->op->name);
}

bool graph_verify(const Graph *graph, Error *error) {
    Builder checker = {.error = error};
    for (int id = 0; id < graph->nodes.count; id++)
        if (!verify_node(&checker, graph, id)) return false;
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        if (!defined_before(graph, root->value, graph->nodes.count))
            return FAIL(error, "result '%s' is undefined", root->name);
        if (is_loop(root->value->section) && !leaves_loop(root->value))
            return FAIL(error, "result '%s' is inside a loop", root->name);
        if (root->kind == ROOT_UPDATE && (root->target->dtype != root->value->dtype ||
                                          !shape_equal(root->target->shape, root->value->shape)))
            return FAIL(error, "the update of '%s' changes its type", root->name);
    }
    return true;
}
