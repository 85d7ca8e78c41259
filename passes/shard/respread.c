// The collectives that take a value from how it is spread to how its reader wants it.
#include <math.h>

#include "passes/shard/ranks.h"

static Join join_of(const Op *reduction) {
    return reduction == &op_sum ? JOIN_SUM : reduction == &op_amax ? JOIN_MAX : JOIN_MIN;
}

// Each element travels beside a mark, which wins the join if that element is NaN.
static Node *join_keeping_nan(Builder *b, Collective c, int place, Node *x) {
    x = ir_reshape(b, x, SHAPE(c.total, 1));
    Node *mark = ir_keep_if(b, ir_binary(b, &op_ne, x, x), ir_like(b, x, c.join == JOIN_MAX ? 1 : -1));
    c.total *= 2;
    c.each *= 2;
    Node *pairs = ir_collective(b, c, place, ir_cat(b, (Node *[]){x, mark}, 2, 1));
    int64_t size = node_size(pairs) / 2;
    pairs = ir_reshape(b, pairs, SHAPE(size, 2));
    Node *joined = ir_slice(b, pairs, 1, 0, 1), *had_nan = ir_with(b, &op_ne, ir_slice(b, pairs, 1, 1, 2), 0);
    return ir_reshape(b, ir_where(b, had_nan, ir_like(b, joined, NAN), joined), SHAPE(size));
}

Node *collective(Sharder *s, CollectiveKind kind, Peers over, const Op *pending, Node *x, int64_t total,
                 int64_t each) {
    int count = peers_count(s->p.mesh, over);
    if (count == 1) return ir_reshape(&s->p.r.b, x, SHAPE(total));
    Collective c = {kind,     over,  pending ? join_of(pending) : JOIN_SUM,
                    x->dtype, total, each ? each : ceil_div(total, count)};
    bool would_lose_nan = s->joins_lose_nan && c.join != JOIN_SUM && dtype_is_float(x->dtype);
    return (would_lose_nan ? join_keeping_nan : ir_collective)(&s->p.r.b, c, peers_place(s->p.mesh, over), x);
}

Node *units_first(Builder *b, Node *x, Shape around) {
    x = ir_transpose(b, ir_reshape(b, x, around), 0, 1);
    return ir_reshape(b, x, SHAPE(node_size(x)));
}

Node *units_back(Builder *b, Node *flat, Shape around, Shape shape) {
    return ir_reshape(
        b, ir_transpose(b, ir_reshape(b, flat, SHAPE(around.dims[1], around.dims[0], around.dims[2])), 0, 1),
        shape);
}

Pieces pieces_of(const Sharder *s, const Node *old, Spreads spreads, int axis) {
    Mesh mesh = s->p.mesh;
    Split split = spreads.by[axis].split;
    Pieces p = {local_shape(old->shape, whole_along(spreads, axis), mesh),
                local_shape(old->shape, spreads, mesh)};
    p.around_whole = around_factor(p.whole, spreads, axis, mesh);
    p.around_own = shape_with(p.around_whole, 1, split_share(split, mesh).count);
    p.each = shape_size(shape_with(p.around_whole, 1, ceil_div(split.units, peers_count(mesh, split.over))));
    return p;
}

bool can_scatter(Spread from, Spread to) {
    return from.pending && is_split(to) &&
           (to.split.over == from.split.over ||
            (from.split.over == PEERS_DATA && to.split.over == PEERS_FSDP));
}

// Within the shards' group first, so that the sum over replicas moves only a shard.
Node *reduce_scatter(Sharder *s, Node *flat, Spread from, Peers over, int64_t each) {
    flat = collective(s, REDUCE_SCATTER, over, from.pending, flat, node_size(flat), each);
    return over == from.split.over
               ? flat
               : collective(s, ALL_REDUCE, PEERS_DP, from.pending, flat, node_size(flat), 0);
}

// A part's [before, units, after], where it has that many units of the factor.
static Shape around_part(const Sharder *s, Shape part, Spreads spreads, int axis, int64_t units) {
    Split split = spreads.by[axis].split;
    Shape unsplit = shape_with(part, split.axis, part.dims[split.axis] / units * split.units);
    return shape_with(around_factor(unsplit, spreads, axis, s->p.mesh), 1, units);
}

static Node *with_units(Builder *b, Node *x, Shape around, int64_t units) {
    x = ir_reshape(b, x, around);
    return units < around.dims[1] ? ir_slice(b, x, 1, 0, units) : ir_pad(b, x, 1, 0, units - around.dims[1]);
}

// From a split of one of a tensor's axes to a split of another, by an all-to-all. Every block is padded to
// the size of the first peer's.
static Node *swap_splits(Sharder *s, const Node *old, Node *x, Spreads from, Spreads to, int axis) {
    Builder *b = &s->p.r.b;
    Split before = from.by[axis].split, after = to.by[axis].split;
    Mesh mesh = s->p.mesh, first = as_peer(mesh, before.over, 0);
    int64_t peers = peers_count(mesh, before.over), full_before = split_share(before, first).count,
            full_after = split_share(after, first).count, own_after = split_share(after, mesh).count;
    Shape held = local_shape(old->shape, from, first), wanted = local_shape(old->shape, to, mesh);
    if (!shape_size(held)) return ir_full(b, wanted, x->dtype, 0);

    Shape around_held = around_part(s, held, from, axis, full_before);
    x = with_units(b, x, shape_with(around_held, 1, split_share(before, mesh).count), full_before);
    Shape around = around_factor(held, to, axis, mesh);
    x = ir_transpose(b,
                     ir_reshape(b, with_units(b, x, around, peers * full_after),
                                SHAPE(around.dims[0], peers, full_after * around.dims[2])),
                     0, 1);
    x = collective(s, ALL_TO_ALL, before.over, NULL, x, node_size(x), 0);
    if (!own_after) return ir_full(b, wanted, x->dtype, 0);

    x = with_units(b, x, SHAPE(peers * around.dims[0], full_after, around.dims[2]), own_after);
    Shape block = around_part(s, split_shape(held, after, mesh), from, axis, full_before);
    x = ir_transpose(b, ir_reshape(b, x, SHAPE(peers, block.dims[0], full_before * block.dims[2])), 0, 1);
    return ir_reshape(b, with_units(b, x, shape_with(block, 1, peers * full_before), before.units), wanted);
}

// No kernel writes blocks, so they cannot be reordered.
static bool can_swap(const Node *x, Spread from, Spread to) {
    return is_split(from) && is_split(to) && from.split.over == to.split.over &&
           from.split.axis != to.split.axis && !dtype_has_blocks(x->dtype) && !has_segments(from.split) &&
           !has_segments(to.split);
}

// Makes the value whole along one mesh axis, or goes straight to `to` where one collective will do that.
static Node *resolve(Sharder *s, const Node *old, Node *x, Spreads *spreads, int axis, Spread to) {
    Builder *b = &s->p.r.b;
    Spread from = spreads->by[axis];
    if (!from.split.over || spread_equal(from, to)) return x;
    if (can_swap(x, from, to) && !overlaps_others(to, *spreads, axis)) {
        Spreads before = *spreads;
        spreads->by[axis] = to;
        return swap_splits(s, old, x, before, *spreads, axis);
    }
    if (can_scatter(from, to) && !overlaps_others(to, *spreads, axis)) {
        spreads->by[axis] = to;
        Pieces p = pieces_of(s, old, *spreads, axis);
        x = units_first(b, order_by_units(b, x, to.split), p.around_whole);
        x = reduce_scatter(s, x, from, to.split.over, p.each);
        return order_by_segments(b, units_back(b, x, p.around_own, p.own), to.split);
    }
    Pieces p = from.pending ? (Pieces){0} : pieces_of(s, old, *spreads, axis);
    spreads->by[axis] = (Spread){0};
    if (from.pending)
        return ir_reshape(b, collective(s, ALL_REDUCE, from.split.over, from.pending, x, node_size(x), 0),
                          x->shape);
    x = units_first(b, order_by_units(b, x, from.split), p.around_own);
    x = collective(s, ALL_GATHER, from.split.over, NULL, x, shape_size(p.whole), p.each);
    return order_by_segments(b, units_back(b, x, p.around_whole, p.whole), from.split);
}

Node *respread(Sharder *s, const Node *old, Node *x, Spreads from, Spreads to) {
    bool moves_rows = !spread_equal(from.by[BY_DATA], to.by[BY_DATA]);
    if (moves_rows && is_by_groups(from))
        return respread(s, old, collect_from_experts(s, old, x, from), by_ranks(from), to);
    if (moves_rows && is_by_groups(to) && from.by[BY_DATA].split.over)
        return send_to_experts(s, old, respread(s, old, x, from, by_ranks(to)), to);
    for (int axis = MESH_AXES - 1; axis >= 0; axis--) x = resolve(s, old, x, &from, axis, to.by[axis]);
    return take_share(&s->p, x, from, to);
}
