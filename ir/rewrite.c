#include "ir/builder.h"

Rewriter rewriter_new(const Graph *from, Error *error) {
    Rewriter r = {.b = builder_new(from->names, error), .from = from};
    r.b.graph->random_keys = from->random_keys;
    for (int i = 0; i < from->loop_turns.count; i++)
        VEC_PUSH(&r.b.graph->arena, r.b.graph->loop_turns, from->loop_turns.items[i]);
    r.uses = graph_count_uses(from, &r.scratch);
    r.map = NEW_ARRAY(&r.scratch, Node *, from->nodes.count);
    return r;
}

void rewrite_nodes(Rewriter *r, RewriteRule *rule) {
    for (int id = 0; id < r->from->nodes.count; id++) {
        const Node *old = r->from->nodes.items[id];
        if (!r->uses[id]) continue;
        Node **in = NEW_ARRAY(&r->scratch, Node *, old->count);
        for (int i = 0; i < old->count; i++) in[i] = r->map[old->in[i]->id];
        builder_follow(&r->b, old);
        Node *fresh = r->map[id] = node_name(rule ? rule(r, old, in) : emit_like(&r->b, old, in), old->name);
        if (!fresh->placement) fresh->placement = old->placement;
    }
    r->b.section = last_section(r->b.graph);
}

Root rewritten_root(const Rewriter *r, int index) {
    Root root = r->from->roots.items[index];
    root.value = r->map[root.value->id];
    if (root.target) root.target = r->map[root.target->id];
    return root;
}

void rewrite_roots(Rewriter *r) {
    for (int i = 0; i < r->from->roots.count; i++) graph_add_root(r->b.graph, rewritten_root(r, i));
}

Graph *rewriter_finish(Rewriter *r) {
    arena_free(&r->scratch);
    return builder_finish(&r->b);
}

static Node *decompose(Rewriter *r, const Node *old, Node **in) {
    Node moved = *old;
    moved.in = in;
    return old->op->decompose ? old->op->decompose(&r->b, &moved) : emit_like(&r->b, old, in);
}

Graph *graph_decompose(const Graph *graph, Error *error) {
    Rewriter r = rewriter_new(graph, error);
    rewrite_nodes(&r, decompose);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}
