// Keeps images channels-last from one convolution to the next. A convolution's result is a permutation of
// such a tensor, and that permutation moves down past every op that can work in any order of axes, until it
// cancels against the next convolution's.
#include <string.h>

#include "ir/ops/convolve.h"
#include "passes/pipeline.h"

// Axis i of a value is axis `place[i]` of how it is stored.
typedef struct {
    int64_t place[MAX_RANK];
} Order;

typedef struct {
    Node *stored; // or NULL
    Order order;
} Reordered;

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    bool convolves;
    Reordered *reordered; // this and the next are by old id
    bool *is_orderless;   // it reads only broadcasts and positions, so any order suits it
} Orderer;

static Order inverse(Order order, int rank) {
    Order undone = {0};
    for (int i = 0; i < rank; i++) undone.place[order.place[i]] = i;
    return undone;
}

static Shape stored_shape(Shape shape, Order order) {
    Shape stored = shape;
    for (int i = 0; i < shape.rank; i++) stored.dims[order.place[i]] = shape.dims[i];
    return stored;
}

static bool moves_elements(Shape shape, Order order) {
    for (int64_t i = 0, previous = -1; i < shape.rank; i++) {
        if (shape.dims[i] == 1) continue;
        if (order.place[i] < previous) return true;
        previous = order.place[i];
    }
    return false;
}

// Gives the value as its readers know it.
static Node *keep_stored(Orderer *o, const Node *old, Node *stored, Order order) {
    if (!moves_elements(old->shape, order)) return ir_reshape(&o->r.b, stored, old->shape);
    o->reordered[old->id] = (Reordered){node_name(stored, old->name), order};
    return ir_permute(&o->r.b, stored, order.place);
}

static Node *in_order(Orderer *o, const Node *old, Order order);

static Node **operands_in_order(Orderer *o, const Node *old, Order order) {
    Node **in = NEW_ARRAY(&o->r.scratch, Node *, old->count);
    for (int i = 0; i < old->count; i++) in[i] = in_order(o, old->in[i], order);
    builder_follow(&o->r.b, old);
    return in;
}

static Node *in_order(Orderer *o, const Node *old, Order order) {
    Reordered *known = &o->reordered[old->id];
    if (known->stored && !memcmp(&known->order, &order, sizeof order)) return known->stored;
    if (!o->is_orderless[old->id] || old->op->kind != KIND_POINTWISE)
        return ir_permute(&o->r.b, o->r.map[old->id], inverse(order, old->shape.rank).place);
    *known = (Reordered){emit_like(&o->r.b, old, operands_in_order(o, old, order)), order};
    return known->stored;
}

// Whether no axis of several elements is stored between those two.
static bool are_neighbours(Shape stored, int64_t outer, int64_t inner) {
    return outer < inner && shape_span(stored, (int)outer + 1, (int)inner) == 1;
}

// A reshape keeps an order if the axes that it merges are stored together. Each new axis then goes where the
// old one that it starts in was.
static bool order_after_reshape(Shape from, Shape to, Order *order) {
    Shape stored = stored_shape(from, *order);
    int64_t starts_in[MAX_RANK];
    for (int axis = 0, old = 0; axis < to.rank; axis++) {
        while (old + 1 < from.rank && shape_span(from, 0, old + 1) <= shape_span(to, 0, axis)) old++;
        starts_in[axis] = order->place[old];
        if (shape_span(to, 0, axis) % shape_span(from, 0, old)) return false;
        for (int last = old, next = old + 1;
             next < from.rank && shape_span(from, 0, next) < shape_span(to, 0, axis + 1); next++) {
            if (from.dims[next] == 1) continue;
            if (!are_neighbours(stored, order->place[last], order->place[next])) return false;
            last = next;
        }
    }
    *order = (Order){0};
    for (int axis = 0; axis < to.rank; axis++)
        for (int other = 0; other < to.rank; other++)
            order->place[axis] +=
                starts_in[other] < starts_in[axis] || (starts_in[other] == starts_in[axis] && other < axis);
    return true;
}

static Order order_after_permute(const Node *permute, Order before) {
    Order order = {0};
    for (int i = 0; i < permute->shape.rank; i++) order.place[i] = before.place[permute->attrs[0].ints[i]];
    return order;
}

// Without convolutions, a permutation of three axes is a transposed matrix.
static bool puts_channels_first(const Orderer *o, const Node *node) {
    int rank = node->shape.rank;
    if (node->op != &op_permute || rank < (o->convolves ? 3 : 4)) return false;
    for (int i = 0; i < rank; i++)
        if (node->attrs[0].ints[i] != (i == 0 ? 0 : i == 1 ? rank - 1 : i - 1)) return false;
    return true;
}

// A bad index is reported by its position, and a variable or a carry has an order already.
static bool takes_any_order(const Node *node) {
    if (node->op == &op_check_index || writes_cache(node) || node->phase > PHASE_BACKWARD) return false;
    for (int i = 0; i < node->count; i++)
        if (node->in[i]->op == &op_carry) return false;
    OpKind kind = node->op->kind;
    return kind == KIND_POINTWISE || kind == KIND_REDUCE || kind == KIND_CAT || kind == KIND_GATHER ||
           kind == KIND_SCATTER || node->op == &op_slice || node->op == &op_expand;
}

static Node *emit_in_order(Orderer *o, const Node *old, Order order) {
    Builder *b = &o->r.b;
    Node **in = operands_in_order(o, old, order);
    if (old->op->kind == KIND_POINTWISE) return emit_like(b, old, in);
    if (old->op == &op_expand) return ir_broadcast(b, in[0], stored_shape(old->shape, order));
    if (old->op->kind == KIND_REDUCE) {
        Axes axes = 0;
        for (int i = 0; i < old->shape.rank; i++)
            axes |= reduced_axes(old) & axis_bit(i) ? axis_bit((int)order.place[i]) : 0;
        return ir_reduce(b, old->op, in[0], axes);
    }
    Node along = node_with_attr(old, 0, int_attr(order.place[node_axis(old)]), &o->r.scratch);
    return emit_like(b, &along, in);
}

static bool is_orderless(const Orderer *o, const Node *node) {
    if (is_generated(node)) return true;
    if (node->op == &op_expand) return !o->reordered[node->in[0]->id].stored;
    bool orderless = node->op->kind == KIND_POINTWISE && !node->op->is_identity && takes_any_order(node);
    for (int i = 0; i < node->count; i++) orderless &= o->is_orderless[node->in[i]->id];
    return orderless;
}

static const Reordered *first_reordered_operand(const Orderer *o, const Node *node) {
    for (int i = 0; i < node->count; i++)
        if (o->reordered[node->in[i]->id].stored && !o->is_orderless[node->in[i]->id])
            return &o->reordered[node->in[i]->id];
    return NULL;
}

static Node *reorder_node(Rewriter *r, const Node *old, Node **in) {
    Orderer *o = (Orderer *)r;
    const Reordered *leader = first_reordered_operand(o, old);
    Order order = leader ? leader->order : (Order){0};
    o->is_orderless[old->id] = is_orderless(o, old);
    if (!node_size(old)) return emit_like(&r->b, old, in);
    if (!leader && puts_channels_first(o, old)) {
        memcpy(order.place, old->attrs[0].ints, (size_t)old->shape.rank * sizeof *order.place);
        return keep_stored(o, old, in[0], order);
    }
    if (leader && old->op == &op_permute)
        return keep_stored(o, old, leader->stored, order_after_permute(old, order));
    if (leader && old->op == &op_reshape && order_after_reshape(old->in[0]->shape, old->shape, &order))
        return keep_stored(o, old, ir_reshape(&r->b, leader->stored, stored_shape(old->shape, order)), order);
    if (leader && takes_any_order(old)) return keep_stored(o, old, emit_in_order(o, old, order), order);
    return emit_like(&r->b, old, in);
}

Graph *choose_memory_order(const Graph *graph, const PassContext *context) {
    Orderer o = {rewriter_new(graph, context->error)};
    o.reordered = NEW_ARRAY(&o.r.scratch, Reordered, graph->nodes.count);
    o.is_orderless = NEW_ARRAY(&o.r.scratch, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) o.convolves |= is_convolution(graph->nodes.items[id]);
    rewrite_nodes(&o.r, reorder_node);
    rewrite_roots(&o.r);
    return rewriter_finish(&o.r);
}
