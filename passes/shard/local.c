// One peer's part of each node, with its own sizes. They may be uneven, or empty.
#include "passes/shard/shard.h"

Partitioner partitioner_new(const Graph *graph, Mesh mesh, Error *error) {
    return (Partitioner){rewriter_new(graph, error), .mesh = mesh};
}

Spreads spreads_at(const Analysis *a, const Node *node, int slot) {
    return (Spreads){{spread_at(&a->by[BY_TP][node->id], slot), spread_at(&a->by[BY_DATA][node->id], slot)}};
}

bool spreads_equal(Spreads a, Spreads b) {
    return spread_equal(a.by[BY_TP], b.by[BY_TP]) && spread_equal(a.by[BY_DATA], b.by[BY_DATA]);
}

Shape local_shape(Shape whole, Spreads spreads, Mesh mesh) {
    for (int axis = 0; axis < MESH_AXES; axis++)
        if (is_split(spreads.by[axis])) whole = split_shape(whole, spreads.by[axis].split, mesh);
    return whole;
}

Version *find_version(const Partitioner *p, const Node *old, Spreads spreads) {
    Version *version = p->versions[old->id];
    while (version && !spreads_equal(version->spreads, spreads)) version = version->next;
    return version;
}

// As in "tp axis 1, data sum".
static const char *describe_spreads(Spreads spreads, Arena *names) {
    Text text = {0};
    for (const Spread *spread = spreads.by; spread < spreads.by + MESH_AXES; spread++) {
        if (spread->split.over)
            text_printf(&text, "%s%s ", text.length ? ", " : "", peers_names[spread->split.over]);
        if (spread->pending) text_put(&text, spread->pending->name);
        if (is_split(*spread)) text_printf(&text, "axis %d", spread->split.axis);
    }
    return text.length ? text_finish(&text, names).data : NULL;
}

// The first version stays first: it is how the node was computed.
Node *remember(Partitioner *p, const Node *old, Spreads spreads, Node *value) {
    Version **last = &p->versions[old->id];
    while (*last && !spreads_equal((*last)->spreads, spreads)) last = &(*last)->next;
    if (!*last) *last = arena_copy(&p->r.scratch, &(Version){spreads}, sizeof **last);
    if (value && !value->placement && p->among_ranks)
        value->placement = describe_spreads(spreads, p->r.from->names);
    return (*last)->value = value;
}

Shape around_factor(Shape shape, Spreads spreads, int axis, Mesh mesh) {
    Split own = spreads.by[axis].split, other = spreads.by[!axis].split;
    int64_t inner = own.inner;
    if (is_split(spreads.by[!axis]) && other.axis == own.axis && other.inner < own.inner)
        inner = inner / other.units * split_share(other, mesh).count;
    int64_t after = inner * shape_span(shape, own.axis + 1, shape.rank);
    return SHAPE(after ? shape_size(shape) / own.units / after : 0, own.units, after);
}

Node *take_share(Partitioner *p, Node *x, Spreads from, Spreads to) {
    Builder *b = &p->r.b;
    for (int axis = 0; axis < MESH_AXES; axis++) {
        Spread wanted = to.by[axis];
        if (spread_equal(from.by[axis], wanted)) continue;
        from.by[axis] = wanted;
        if (wanted.pending) {
            x = peers_place(p->mesh, wanted.split.over) ? ir_like(b, x, 0) : x;
            continue;
        }
        Span share = split_share(wanted.split, p->mesh);
        Shape shape = split_shape(x->shape, wanted.split, p->mesh);
        x = ir_reshape(b, x, around_factor(x->shape, from, axis, p->mesh));
        x = ir_reshape(b, ir_slice(b, x, 1, share.first, share.first + share.count), shape);
    }
    return x;
}

// A peer that has some of a table's rows answers for the indices among them, and gives zeros for the rest.
static Node *index_own_rows(Builder *b, const Node *old, Node **in, int64_t first) {
    int64_t count = in[0]->shape.dims[node_axis(old)];
    Node *index = ir_shift(b, in[1], (double)-first);
    Node *own = ir_binary(b, &op_and, ir_from(b, 0, &op_le, index), ir_with(b, &op_lt, index, (double)count));
    in[1] = ir_keep_if(b, own, index);
    if (old->op == &op_gather)
        return count ? ir_keep_if(b, own, emit_like(b, old, in)) : ir_full(b, index->shape, F32, 0);
    in[2] = ir_keep_if(b, own, in[2]);
    return emit_like(b, old, in);
}

static Node *emit_part(Partitioner *p, const Node *old, Node **in, Spreads first, Shape shape) {
    Builder *b = &p->r.b;
    if (!shape_size(shape)) return ir_full(b, shape, old->dtype, 0);
    if (old->op == &op_full) return ir_full_scalar(b, shape, old->dtype, full_value(old));
    if (old->op == &op_reshape) return ir_reshape(b, in[0], shape);
    if (old->op == &op_expand) return ir_broadcast(b, in[0], shape);
    if (old->op == &op_slice && old->attrs[SLICE_STEP].i == 1) {
        int axis = node_axis(old);
        int64_t start =
            local_shape(shape_with(old->shape, axis, old->attrs[SLICE_START].i), first, p->mesh).dims[axis];
        return ir_slice(b, in[0], axis, start, start + shape.dims[axis]);
    }
    for (int axis = 0; axis < MESH_AXES && (old->op == &op_gather || old->op == &op_scatter_add); axis++) {
        Split split = first.by[axis].split;
        if (is_split(first.by[axis]) && split.axis == node_axis(old))
            return index_own_rows(b, old, in, split_share(split, p->mesh).first * split.inner);
    }
    return emit_like(b, old, in);
}

static Node *emit_with(Partitioner *p, const Node *old, const Division *const *by) {
    Builder *b = &p->r.b;
    Origin origin = b->origin;
    Phase phase = b->phase;
    Node **in = NEW_ARRAY(&p->r.scratch, Node *, old->count + 1);
    for (int i = 0; i < old->count; i++)
        in[i] = old->op == &op_result
                    ? p->versions[old->in[0]->id]->value
                    : value_of_node(p, old->in[i],
                                    (Spreads){{spread_at(by[BY_TP], i), spread_at(by[BY_DATA], i)}});
    b->origin = old->origin;
    b->phase = old->phase;
    Spreads first = {{spread_at(by[BY_TP], 0), spread_at(by[BY_DATA], 0)}},
            out = {{spread_at(by[BY_TP], RESULT), spread_at(by[BY_DATA], RESULT)}};
    Node like = *old;
    if (old->op == &op_check_index) like.attrs[CHECK_ALWAYS] = int_attr(p->among_ranks);
    Node *value = node_name(emit_part(p, &like, in, first, local_shape(old->shape, out, p->mesh)), old->name);
    b->origin = origin;
    b->phase = phase;
    return value;
}

// Every rank checks every index, so that all stop together.
static bool must_be_whole(const Partitioner *p, const Node *old) {
    return (old->op == &op_check_index && !p->on_input) || (!old->count && old->op != &op_full);
}

Node *emit_divided(Partitioner *p, const Node *old, Spreads *spreads) {
    Division by[MESH_AXES] = {0};
    for (int axis = 0; axis < MESH_AXES; axis++) {
        Spread parent = old->op == &op_result ? p->versions[old->in[0]->id]->spreads.by[axis] : (Spread){0};
        if (is_split(parent)) INVARIANT(divide(old, 0, parent.split, &p->r.scratch, &by[axis]));
        if (old->op != &op_result && !must_be_whole(p, old)) by[axis] = p->a.by[axis][old->id];
        spreads->by[axis] = spread_at(&by[axis], RESULT);
    }
    return emit_with(p, old, (const Division *[]){&by[BY_TP], &by[BY_DATA]});
}

static bool is_stored_form(const Node *node) {
    return node->op == &op_param || node->op == &op_state ||
           (node->op == &op_convert && node->in[0]->op == &op_param);
}

// Divides the node as its reader wants where its rule allows, and otherwise takes a share of the whole.
static Node *make_on_demand(Partitioner *p, const Node *old, Spreads wanted) {
    Division by[MESH_AXES] = {0};
    Spreads made = {0};
    for (int axis = 0; axis < MESH_AXES && !must_be_whole(p, old); axis++) {
        if (!is_split(wanted.by[axis]) ||
            !divide(old, RESULT, wanted.by[axis].split, &p->r.scratch, &by[axis]))
            continue;
        for (int i = 0; i < old->count; i++)
            if (splits_overlap(spread_at(&by[axis], i), spread_at(&by[!axis], i))) by[axis] = (Division){0};
        made.by[axis] = spread_at(&by[axis], RESULT);
    }
    Node *whole = emit_with(p, old, (const Division *[]){&by[BY_TP], &by[BY_DATA]}),
         *part = take_share(p, whole, made, wanted);
    if (p->on_input && p->a.provenance[old->id] == FROM_INPUTS && part != whole)
        p->on_input(p, part, wanted.by[BY_DATA].split);
    return part;
}

// What comes from one parameter is made afresh each time, since the parameter may have been gathered again.
Node *value_of_node(Partitioner *p, const Node *old, Spreads wanted) {
    Provenance provenance = p->a.provenance[old->id];
    if (!is_on_demand(&p->a, old) || is_stored_form(old)) return p->supply(p, old, wanted);
    if (provenance > FROM_INPUTS) return make_on_demand(p, old, wanted);
    const Version *known = find_version(p, old, wanted);
    return known ? known->value : remember(p, old, wanted, make_on_demand(p, old, wanted));
}
