// One peer's part of each node, with its own sizes. They may be uneven, or empty.
#include "passes/shard/shard.h"

Partitioner partitioner_new(const Graph *graph, Mesh mesh, Error *error) {
    return (Partitioner){rewriter_new(graph, error), .mesh = mesh};
}

// `by` has a division for each mesh axis.
static Spreads spreads_in(const Division *by, int slot) {
    Spreads spreads;
    for (int axis = 0; axis < MESH_AXES; axis++) spreads.by[axis] = spread_at(&by[axis], slot);
    return spreads;
}

Spreads spreads_at(const Analysis *a, const Node *node, int slot) {
    Spreads spreads;
    for (int axis = 0; axis < MESH_AXES; axis++) spreads.by[axis] = spread_at(&a->by[axis][node->id], slot);
    return spreads;
}

bool spreads_equal(Spreads a, Spreads b) {
    for (int axis = 0; axis < MESH_AXES; axis++)
        if (!spread_equal(a.by[axis], b.by[axis])) return false;
    return true;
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
    Split own = spreads.by[axis].split;
    int64_t inner = own.inner;
    for (int other = 0; other < MESH_AXES; other++) {
        Split finer = spreads.by[other].split;
        if (is_split(spreads.by[other]) && finer.axis == own.axis && finer.inner < own.inner)
            inner = inner / finer.units * split_share(finer, mesh).count;
    }
    int64_t after = inner * shape_span(shape, own.axis + 1, shape.rank);
    return SHAPE(after ? shape_size(shape) / own.units / after : 0, own.units, after);
}

// How far a share of `step` has moved since the loop's first turn.
static Node *advance_by(Builder *b, int64_t step, DType dtype) {
    return ir_scale(b, ir_cast(b, ir_turn(b), dtype), (double)step);
}

// Positions are worked out, so that those of the whole batch are never stored.
static Node *share_of_turn(Builder *b, Node *x, Shape around, int64_t each) {
    int64_t turns = section_turns(b->graph, b->section), size = each * around.dims[2];
    Node *rows = ir_reshape(b, x, around);
    if (x->op->kind == KIND_IOTA)
        return ir_add(b, ir_slice(b, rows, 1, 0, each), advance_by(b, size, x->dtype));
    rows = ir_reshape(b, ir_slice(b, rows, 1, 0, turns * each), SHAPE(around.dims[0], turns, size));
    return ir_part(b, ir_transpose(b, rows, 0, 1));
}

// A whole value becomes a term by counting for the first peer alone.
static Node *as_first_term(Partitioner *p, Node *x, Peers over) {
    Builder *b = &p->r.b;
    if (p->in_loop && !is_full_of(x, 0)) return ir_keep_if(b, ir_with(b, &op_eq, ir_turn(b), 0), x);
    return peers_place(p->mesh, over) ? ir_like(b, x, 0) : x;
}

Node *take_share(Partitioner *p, Node *x, Spreads from, Spreads to) {
    Builder *b = &p->r.b;
    for (int axis = 0; axis < MESH_AXES; axis++) {
        Spread wanted = to.by[axis];
        if (spread_equal(from.by[axis], wanted)) continue;
        from.by[axis] = wanted;
        if (wanted.pending) {
            x = as_first_term(p, x, wanted.split.over);
            continue;
        }
        Span share = split_share(wanted.split, p->mesh);
        Shape shape = split_shape(x->shape, wanted.split, p->mesh);
        Shape around = around_factor(x->shape, from, axis, p->mesh);
        x = order_by_units(b, x, wanted.split);
        x = p->in_loop ? share_of_turn(b, x, around, share.count)
                       : ir_slice(b, ir_reshape(b, x, around), 1, share.first, share.first + share.count);
        x = order_by_segments(b, ir_reshape(b, x, shape), wanted.split);
    }
    return x;
}

// A peer that has some of a table's rows answers for the indices among them, and gives zeros for the rest.
static Node *index_own_rows(Partitioner *p, const Node *old, Node **in, int64_t first) {
    Builder *b = &p->r.b;
    int64_t count = in[0]->shape.dims[node_axis(old)];
    Node *index = ir_shift(b, in[1], (double)-first);
    if (p->in_loop) index = ir_sub(b, index, advance_by(b, count, index->dtype));
    Node *own = ir_binary(b, &op_and, ir_from(b, 0, &op_le, index), ir_with(b, &op_lt, index, (double)count));
    in[1] = ir_keep_if(b, own, index);
    if (old->op->kind == KIND_GATHER)
        return count ? ir_keep_if(b, own, emit_like(b, old, in)) : ir_full(b, index->shape, F32, 0);
    in[2] = ir_keep_if(b, own, in[2]);
    return emit_like(b, old, in);
}

static Node *emit_part(Partitioner *p, const Node *old, Node **in, Spreads first, Shape shape) {
    Builder *b = &p->r.b;
    bool sums_nothing =
        old->op->kind == KIND_RESULT && !node_size(in[0]);   // as a peer with no query heads does
    bool is_empty = !shape_size(shape) && !is_variable(old); // which stays, to be the target of its update
    if (is_empty || sums_nothing) return ir_full(b, shape, old->dtype, 0);
    if (old->op->resize) return old->op->resize(b, old, in, shape);
    if (old->op == &op_slice && old->attrs[SLICE_STEP].i == 1) {
        int axis = node_axis(old);
        int64_t start =
            local_shape(shape_with(old->shape, axis, old->attrs[SLICE_START].i), first, p->mesh).dims[axis];
        return ir_slice(b, in[0], axis, start, start + shape.dims[axis]);
    }
    bool indexes = old->op->kind == KIND_GATHER || old->op->kind == KIND_SCATTER;
    for (int axis = 0; indexes && axis < MESH_AXES; axis++) {
        Split split = first.by[axis].split;
        if (is_split(first.by[axis]) && split.axis == node_axis(old))
            return index_own_rows(p, old, in, split_share(split, p->mesh).first * split.inner);
    }
    return emit_like(b, old, in);
}

// Peers that take turns choose the section themselves.
void follow_divided(Partitioner *p, const Node *old) {
    int section = p->r.b.section;
    builder_follow(&p->r.b, old);
    if (!p->among_ranks) p->r.b.section = section;
}

static Node *emit_with(Partitioner *p, const Node *old, const Division *by) {
    Builder *b = &p->r.b;
    const Node reader = builder_place(b);
    Node **in = NEW_ARRAY(&p->r.scratch, Node *, old->count + 1);
    for (int i = 0; i < old->count; i++)
        in[i] = old->op->kind == KIND_RESULT ? p->versions[old->in[0]->id]->value
                                             : value_of_node(p, old->in[i], spreads_in(by, i));
    follow_divided(p, old);
    Spreads first = spreads_in(by, 0), out = spreads_in(by, RESULT);
    Node like = *old;
    if (old->op == &op_check_index)
        like = node_with_attr(old, CHECK_ALWAYS, int_attr(p->among_ranks), &p->r.scratch);
    Node *value = node_name(emit_part(p, &like, in, first, local_shape(old->shape, out, p->mesh)), old->name);
    builder_follow(b, &reader);
    return value;
}

// Every rank checks every index, so that all stop together.
static bool must_be_whole(const Partitioner *p, const Node *old) {
    return (old->op == &op_check_index && !p->on_input) || (!old->count && !old->op->resize);
}

// It comes from the same launch as the first result, and so divides as that did.
static Division divide_further_result(Partitioner *p, const Node *old, int axis) {
    Spread first = spread_at(&p->a.by[axis][old->in[0]->id], RESULT);
    Division division = {0};
    INVARIANT(!first.pending);
    if (is_split(first)) INVARIANT(divide(old, 0, first.split, &p->r.scratch, &division));
    return division;
}

static void divide_as_emitted(Partitioner *p, const Node *old, Division by[MESH_AXES]) {
    for (int axis = 0; axis < MESH_AXES; axis++)
        by[axis] = old->op->kind == KIND_RESULT ? divide_further_result(p, old, axis)
                   : must_be_whole(p, old)      ? (Division){0}
                                                : p->a.by[axis][old->id];
}

Spreads spreads_as_emitted(Partitioner *p, const Node *old) {
    Division by[MESH_AXES];
    divide_as_emitted(p, old, by);
    return spreads_in(by, RESULT);
}

Node *emit_divided(Partitioner *p, const Node *old, Spreads *spreads) {
    Division by[MESH_AXES];
    divide_as_emitted(p, old, by);
    *spreads = spreads_in(by, RESULT);
    return emit_with(p, old, by);
}

Node *make_on_demand(Partitioner *p, const Node *old, Spreads wanted) {
    Division by[MESH_AXES] = {0};
    Spreads made = {0};
    Spread by_data = wanted.by[BY_DATA];
    Node *rows = p->own_rows && is_split(by_data) ? p->own_rows(p, old, by_data.split) : NULL;
    if (rows) return take_share(p, rows, (Spreads){.by[BY_DATA] = by_data}, wanted);
    for (int axis = 0; axis < MESH_AXES && !must_be_whole(p, old); axis++) {
        if (!is_split(wanted.by[axis]) ||
            !divide(old, RESULT, wanted.by[axis].split, &p->r.scratch, &by[axis]))
            continue;
        for (int i = 0; i < old->count; i++)
            if (overlaps_others(spread_at(&by[axis], i), spreads_in(by, i), axis)) by[axis] = (Division){0};
        made.by[axis] = spread_at(&by[axis], RESULT);
    }
    Node *whole = emit_with(p, old, by), *part = take_share(p, whole, made, wanted);
    if (p->on_input && p->a.provenance[old->id] == FROM_INPUTS && part != whole)
        p->on_input(p, part, wanted.by[BY_DATA].split);
    return part;
}

// What comes from one parameter is made afresh each time, since the parameter may have been gathered again.
Node *value_of_node(Partitioner *p, const Node *old, Spreads wanted) {
    Provenance provenance = p->a.provenance[old->id];
    if (!is_on_demand(&p->a, old) || is_variable(old) || narrows_a_param(old))
        return p->supply(p, old, wanted);
    if (provenance > FROM_INPUTS) return make_on_demand(p, old, wanted);
    const Version *known = find_version(p, old, wanted);
    return known ? known->value : remember(p, old, wanted, make_on_demand(p, old, wanted));
}
