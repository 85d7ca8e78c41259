// Peers that take turns in one graph. The divided nodes are emitted once for each, and terms are added up as
// they come.
#include "passes/shard/turns.h"

static Spread own_spread(const Turns *m, const Node *node) {
    return spread_at(&m->p.a.by[BY_DATA][node->id], RESULT);
}

// Where the parts are joined that `reader` would need all of, through that operand; or NULL.
static const Node *joined_at(Turns *m, const Node *reader, const Node *operand, Spread wanted) {
    Division through = {0};
    if (operand->op == &op_expand && m->p.a.provenance[operand->id] == COMPUTED) {
        if (is_split(wanted) && !divide(operand, RESULT, wanted.split, m->arena, &through))
            through = (Division){0};
        return joined_at(m, reader, operand->in[0], spread_at(&through, 0));
    }
    if (m->stage[operand->id] != DURING) return m->mixer[operand->id];
    return spread_equal(own_spread(m, operand), wanted) ? NULL
           : own_spread(m, operand).pending             ? operand
                                                        : reader;
}

const Node *assign_stages(Turns *m) {
    const Analysis *a = &m->p.a;
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        const Division *d = &a->by[BY_DATA][id];
        m->mixer[id] = NULL;
        if (!a->uses[id] || is_on_demand(a, node)) continue;
        for (int i = 0; i < node->count && !m->mixer[id]; i++)
            m->mixer[id] = joined_at(m, node, node->in[i], spread_at(d, i));
        if (d->in && m->mixer[id]) return node;
        m->stage[id] = d->in ? DURING : m->mixer[id] ? AFTER : BEFORE;
    }
    return NULL;
}

static Node *join_parts(Turns *m, const Node *old) {
    Builder *b = &m->p.r.b;
    Nodes parts = m->parts[old->id];
    Spreads spreads = {.by[BY_DATA] = own_spread(m, old)};
    if (spreads.by[BY_DATA].pending) return parts.items[0];
    Shape around = around_factor(old->shape, spreads, BY_DATA, m->p.mesh);
    for (int i = 0; i < parts.count; i++)
        parts.items[i] =
            ir_reshape(b, parts.items[i],
                       shape_with(around, 1, node_size(parts.items[i]) / around.dims[0] / around.dims[2]));
    return ir_reshape(b, ir_cat(b, parts.items, parts.count, 1), old->shape);
}

static Node *supply(Partitioner *p, const Node *old, Spreads wanted) {
    Turns *m = (Turns *)p;
    const Version *known = find_version(p, old, wanted);
    if (known) return known->value;
    if (m->stage[old->id] == DURING) return remember(p, old, wanted, join_parts(m, old));
    if (!p->versions[old->id]) {
        Spreads whole;
        Node *value = emit_divided(p, old, &whole);
        remember(p, old, whole, value);
    }
    return take_share(p, p->versions[old->id]->value, (Spreads){0}, wanted);
}

// Pinning each sum keeps it from waiting, with all its terms, for the last.
static void keep_part(Turns *m, const Node *old, Node *part) {
    Builder *b = &m->p.r.b;
    const Op *pending = own_spread(m, old).pending;
    Nodes *parts = &m->parts[old->id];
    b->origin.in_chunk &= !m->p.on_input; // a sum over micro-batches is no part of a chunk
    if (pending && parts->count)
        parts->items[0] = ir_pin(b, ir_binary(b, pending->combine, parts->items[0], part), false);
    else
        VEC_PUSH(&m->p.r.scratch, *parts, part);
}

static void emit_stage(Turns *m, Stage stage) {
    Partitioner *p = &m->p;
    for (int id = 0; id < p->a.graph->nodes.count; id++) {
        const Node *old = p->a.graph->nodes.items[id];
        if (!p->a.uses[id] || is_on_demand(&p->a, old) || m->stage[id] != stage) continue;
        Spreads spreads;
        p->r.b.origin = old->origin;
        p->r.b.phase = old->phase;
        Node *value = emit_divided(p, old, &spreads);
        remember(p, old, spreads, value);
        if (stage == DURING) keep_part(m, old, value);
    }
}

void turns_start(Turns *m, const Graph *graph, Arena *arena, Error *error) {
    int count = graph->nodes.count;
    *m = (Turns){partitioner_new(graph, (Mesh){0}, error), NEW_ARRAY(arena, Stage, count),
                 NEW_ARRAY(arena, const Node *, count), NEW_ARRAY(arena, Nodes, count), arena};
    m->p.a = analyse(graph, &m->p.r.scratch);
    m->p.versions = NEW_ARRAY(arena, Version *, count);
    m->p.supply = supply;
}

Graph *take_turns(Turns *m, int turns, int64_t units) {
    Partitioner *p = &m->p;
    const Graph *graph = p->a.graph;
    p->mesh = (Mesh){.dp = turns};
    emit_stage(m, BEFORE);
    for (; !p->mesh.rank || share_of(units, ceil_div(units, max64(turns, 1)), p->mesh.rank).count;
         p->mesh.rank++) {
        for (int id = 0; id < graph->nodes.count; id++)
            if (m->stage[id] == DURING || p->a.provenance[id] <= FROM_INPUTS) p->versions[id] = NULL;
        emit_stage(m, DURING);
    }
    emit_stage(m, AFTER);
    for (int i = 0; i < graph->roots.count; i++) {
        Root root = graph->roots.items[i];
        p->r.b.origin = root.value->origin;
        p->r.b.phase = root.value->phase;
        root.value = value_of_node(p, root.value, (Spreads){0});
        if (root.target) root.target = value_of_node(p, root.target, (Spreads){0});
        graph_add_root(p->r.b.graph, root);
    }
    return rewriter_finish(&p->r);
}
