// Micro-batches are data-parallel peers that take turns. The nodes that the batch reaches are emitted once
// for each, and terms are added up as they come. Means stay exact, since their divisors come from the whole
// batch.
#include "passes/shard/shard.h"

typedef enum { BEFORE, DURING, AFTER } Stage;

typedef struct {
    Partitioner p;      // first, so that the callbacks can reach the rest
    Stage *stage;       // this and the next two are by old id
    const Node **mixer; // the node at which a value's examples were joined
    Nodes *parts;       // each turn's part of a value, or the sum so far
    Seeds *seeds;
    Arena *arena;
} Batcher;

static Spread own_spread(const Batcher *m, const Node *node) {
    return spread_at(&m->p.a.by[BY_DATA][node->id], RESULT);
}

static bool refuse(const Batcher *m, const Node *mixer, const Node *reader) {
    return FAIL_AT(
        m->p.r.b.error, mixer->origin.pos,
        "%s mixes the examples of a batch, and the result feeds back into each of them at %s, so the batch "
        "cannot be divided into micro-batches",
        mixer->origin.label ? mixer->origin.label : mixer->op->name,
        reader->origin.label ? reader->origin.label : reader->op->name);
}

// Where the examples are joined that `reader` would need all of, through that operand; or NULL.
static const Node *joined_at(Batcher *m, const Node *reader, const Node *operand, Spread wanted) {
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

static bool assign_stages(Batcher *m) {
    const Analysis *a = &m->p.a;
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        const Division *d = &a->by[BY_DATA][id];
        if (!a->uses[id] || is_on_demand(a, node)) continue;
        for (int i = 0; i < node->count && !m->mixer[id]; i++)
            m->mixer[id] = joined_at(m, node, node->in[i], spread_at(d, i));
        if (d->in && m->mixer[id]) return refuse(m, m->mixer[id], node);
        m->stage[id] = d->in ? DURING : m->mixer[id] ? AFTER : BEFORE;
    }
    return true;
}

static Node *join_parts(Batcher *m, const Node *old) {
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
    Batcher *m = (Batcher *)p;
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

static void note_seed(Partitioner *p, const Node *part, Split split) {
    Batcher *m = (Batcher *)p;
    split.units = split_share(split, p->mesh).count;
    if (split.units > 1) VEC_PUSH(m->arena, *m->seeds, (Seed){part, split});
}

// Pinning each sum keeps it from waiting, with all its terms, for the last.
static void keep_part(Batcher *m, const Node *old, Node *part) {
    Builder *b = &m->p.r.b;
    const Op *pending = own_spread(m, old).pending;
    Nodes *parts = &m->parts[old->id];
    if (pending && parts->count)
        parts->items[0] = ir_pin(b, ir_binary(b, pending->combine, parts->items[0], part), false);
    else
        VEC_PUSH(&m->p.r.scratch, *parts, part);
}

static void emit_stage(Batcher *m, Stage stage) {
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

Graph *split_into_micro_batches(const Graph *graph, const PassContext *context, Seeds *seeds, Arena *arena) {
    int count = graph->nodes.count,
        turns = (int)min64(context->memory.micro_batches, context->signature->batch_size);
    Batcher m = {partitioner_new(graph, (Mesh){.dp = turns}, context->error),
                 NEW_ARRAY(arena, Stage, count),
                 NEW_ARRAY(arena, const Node *, count),
                 NEW_ARRAY(arena, Nodes, count),
                 seeds,
                 arena};
    Partitioner *p = &m.p;
    p->a = analyse(graph, &p->r.scratch);
    p->versions = NEW_ARRAY(arena, Version *, count);
    p->supply = supply;
    p->on_input = note_seed;
    follow_batch(&p->a, batch_seeds(&p->a, context->signature));
    if (!assign_stages(&m)) return rewriter_finish(&p->r);

    emit_stage(&m, BEFORE);
    for (; !p->mesh.rank || share_of(context->signature->batch_size,
                                     ceil_div(context->signature->batch_size, max64(turns, 1)), p->mesh.rank)
                                .count;
         p->mesh.rank++) {
        for (int id = 0; id < count; id++)
            if (m.stage[id] == DURING || p->a.provenance[id] <= FROM_INPUTS) p->versions[id] = NULL;
        emit_stage(&m, DURING);
    }
    emit_stage(&m, AFTER);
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
