#include "ir/builder.h"

Rewriter rewriter_new(const Graph *from, Error *error) {
    Rewriter r = {.b = builder_new(from->names, error), .from = from};
    r.b.graph->random_keys = from->random_keys;
    r.b.graph->scales_loss = from->scales_loss;
    for (int i = 0; i < from->loop_turns.count; i++)
        VEC_PUSH(&r.b.graph->arena, r.b.graph->loop_turns, from->loop_turns.items[i]);
    r.uses = graph_count_uses(from, &r.scratch);
    r.map = NEW_ARRAY(&r.scratch, Node *, from->nodes.count);
    return r;
}

static void rewrite_node(Rewriter *r, const Node *old) {
    Node **in = NEW_ARRAY(&r->scratch, Node *, old->count);
    for (int i = 0; i < old->count; i++) in[i] = rewrite_early(r, old->in[i]);
    builder_follow(&r->b, old);
    Node *fresh = r->rule ? r->rule(r, old, in) : emit_like(&r->b, old, in);
    r->map[old->id] = node_name(fresh, old->name);
    if (!fresh->placement) fresh->placement = old->placement;
}

void rewrite_nodes(Rewriter *r, RewriteRule *rule) {
    r->rule = rule;
    for (int id = 0; id < r->from->nodes.count; id++)
        if (r->uses[id] && !r->map[id]) rewrite_node(r, r->from->nodes.items[id]);
    r->b.section = last_section(r->b.graph);
}

static const Node *previous_collective(const Rewriter *r, const Node *old) {
    for (int id = old->id - 1; id >= 0; id--)
        if (r->uses[id] && r->from->nodes.items[id]->op->kind == KIND_COLLECTIVE)
            return r->from->nodes.items[id];
    return NULL;
}

Node *rewrite_early(Rewriter *r, const Node *old) {
    if (r->map[old->id]) return r->map[old->id];
    const Node interrupted = {.origin = r->b.origin,
                              .phase = r->b.phase,
                              .section = r->b.section,
                              .in_chunk = r->b.in_chunk,
                              .recomputed = r->b.recomputed};
    const Node *earlier = old->op->kind == KIND_COLLECTIVE ? previous_collective(r, old) : NULL;
    if (earlier) rewrite_early(r, earlier);
    rewrite_node(r, old);
    builder_follow(&r->b, &interrupted);
    return r->map[old->id];
}

bool can_rewrite_early(const Rewriter *r, const Node *old, const Node *now) {
    enum { FARTHEST = 512 };
    if (old->id < now->id) return true;
    if (old->id - now->id >= FARTHEST) return false;
    bool needed[FARTHEST] = {false}; // from `now` on
    needed[old->id - now->id] = true;
    for (int id = old->id; id > now->id; id--) {
        const Node *node = r->from->nodes.items[id];
        if (!needed[id - now->id]) continue;
        if (node->op->kind == KIND_MATMUL || node->op->kind == KIND_COLLECTIVE ||
            node->section != now->section)
            return false;
        for (int i = 0; i < node->count; i++)
            if (node->in[i]->id >= now->id) needed[node->in[i]->id - now->id] = true;
    }
    return !needed[0];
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
