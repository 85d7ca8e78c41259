// Peers that take turns in one graph. The divided nodes are emitted once for each, or once as a loop and once
// more for a shorter last turn. Terms are added up as they come.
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

// From a loop's value to the parts of all its turns, side by side. `around` is that of the whole value.
static Node *join_turns(Builder *b, Node *part, int loop, Shape around) {
    int section = b->section;
    b->section = loop;
    Node *rows = ir_stack(b, ir_reshape(b, part, SHAPE(around.dims[0], node_size(part) / around.dims[0])));
    b->section = section;
    return ir_transpose(b, rows, 0, 1);
}

static Node *join_parts(Turns *m, const Node *old) {
    Builder *b = &m->p.r.b;
    Nodes parts = m->parts[old->id];
    Spreads spreads = {.by[BY_DATA] = own_spread(m, old)};
    if (spreads.by[BY_DATA].pending) return parts.items[0];
    if (!node_size(old)) return ir_full(b, old->shape, old->dtype, 0);
    Shape around = around_factor(old->shape, spreads, BY_DATA, m->p.mesh);
    if (m->loop) parts.items[0] = join_turns(b, parts.items[0], m->loop, around);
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

// It starts from -0, the one number that leaves every sum's bits alone.
static Node *sum_over_turns(Builder *b, const Op *reduction, Node *term) {
    Scalar neutral = reduction_neutral(reduction, term->dtype);
    if (reduction == &op_sum && term->dtype == F32) neutral.f = -0.0;
    Node *so_far = ir_carry(b, ir_full_scalar(b, term->shape, term->dtype, neutral));
    return ir_next(b, so_far, ir_binary(b, reduction->combine, so_far, term));
}

// Pinning each sum keeps it from waiting, with all its terms, for the last.
static void keep_part(Turns *m, const Node *old, Node *part) {
    Builder *b = &m->p.r.b;
    const Op *pending = own_spread(m, old).pending;
    Nodes *parts = &m->parts[old->id];
    if (m->are_micro_batches) b->in_chunk = false; // a sum over micro-batches is no part of a chunk
    if (pending && m->p.in_loop) part = sum_over_turns(b, pending, part);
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
        follow_divided(p, old);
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

static void take_turn(Turns *m) {
    Partitioner *p = &m->p;
    for (int id = 0; id < p->a.graph->nodes.count; id++)
        if (m->stage[id] == DURING || p->a.provenance[id] <= FROM_INPUTS) p->versions[id] = NULL;
    VEC_PUSH(m->arena, m->starts, p->r.b.graph->nodes.count);
    emit_stage(m, DURING);
    p->mesh.rank++;
}

// The optimizer's work that needs no gradient must still wait until the loop has read the old values.
static void take_turns_in_loop(Turns *m, int turns) {
    Partitioner *p = &m->p;
    for (int id = 0; id < p->a.graph->nodes.count; id++)
        if (m->stage[id] == BEFORE && p->a.graph->nodes.items[id]->phase == PHASE_UPDATE)
            m->stage[id] = AFTER;
    emit_stage(m, BEFORE);
    ir_open_loop(&p->r.b, turns);
    m->loop = p->r.b.section;
    p->in_loop = true;
    take_turn(m);
    p->in_loop = false;
    ir_close_loop(&p->r.b);
    p->mesh.rank = turns;
}

Graph *take_turns(Turns *m, int turns, int64_t units) {
    Partitioner *p = &m->p;
    const Graph *graph = p->a.graph;
    int64_t each = ceil_div(units, max64(turns, 1)), full_turns = units / max64(each, 1);
    p->mesh = (Mesh){.dp = turns};
    if (m->may_loop && full_turns > 1)
        take_turns_in_loop(m, (int)full_turns);
    else
        emit_stage(m, BEFORE);
    while (!p->mesh.rank || share_of(units, each, p->mesh.rank).count) take_turn(m);
    VEC_PUSH(m->arena, m->starts, p->r.b.graph->nodes.count);
    emit_stage(m, AFTER);
    for (int i = 0; i < graph->roots.count; i++) {
        Root root = graph->roots.items[i];
        follow_divided(p, root.value);
        root.value = value_of_node(p, root.value, (Spreads){0});
        if (root.target) root.target = value_of_node(p, root.target, (Spreads){0});
        graph_add_root(p->r.b.graph, root);
    }
    return rewriter_finish(&p->r);
}
