// From the factors in an op's record to the spreads of a node's tensors.
#include "passes/shard/shard.h"

// Finds the axis of `to` that holds the same factor of the elements' order.
static bool through_reshape(Shape from, Shape to, Split *split) {
    int64_t inner = split->inner * shape_span(from, split->axis + 1, from.rank);
    for (int axis = 0; inner && axis < to.rank; axis++) {
        int64_t after = shape_span(to, axis + 1, to.rank);
        if (!after || inner % after || to.dims[axis] % (inner / after * split->units)) continue;
        if (has_segments(*split) &&
            (to.dims[axis] != from.dims[split->axis] || inner / after != split->inner))
            return false;
        split->axis = axis;
        split->inner = inner / after;
        return true;
    }
    return false;
}

static bool carry(const Node *node, int from, int to, Split split, Spread *spread) {
    Shape source = slot_shape(node, from), target = slot_shape(node, to);
    int factor = factor_of(node, from, split.axis), axis = 0;
    while (axis < target.rank && factor_of(node, to, axis) != factor) axis++;
    *spread = (Spread){0};
    if (axis == target.rank) {
        // A scatter adds to its base, which must count once.
        if (to == RESULT || (node->op->kind == KIND_SCATTER && to == 0))
            *spread = (Spread){{split.over}, node->op->kind == KIND_REDUCE ? node->op : &op_sum};
        return true;
    }
    if (has_segments(split)) {
        spread->split = split;
        spread->split.axis = axis;
        return target.dims[axis] == source.dims[split.axis];
    }
    int64_t inner = split.inner;
    // As a key head serves a group of query heads.
    if (node->op->kind == KIND_LIBRARY || node->op->kind == KIND_RESULT) {
        if (inner * target.dims[axis] % source.dims[split.axis]) return false;
        inner = inner * target.dims[axis] / source.dims[split.axis];
    }
    spread->split = (Split){split.over, axis, split.units, inner};
    return target.dims[axis] % (split.units * inner) == 0;
}

bool divide(const Node *node, int slot, Split split, Arena *arena, Division *division) {
    Division d = {{split}, NEW_ARRAY(arena, Spread, node->count + 1)};
    if (!shape_size(slot_shape(node, slot))) return false;
    bool meets_segments = has_segments(split) && cuts_or_joins(node, split.axis);
    if (meets_segments) {
        if (!divide_into_segments(node, slot, split, &d)) return false;
    } else if (node->op == &op_reshape) {
        d.in[0].split = split;
        if (!through_reshape(slot_shape(node, slot), slot_shape(node, RESULT - slot),
                             slot == RESULT ? &d.in[0].split : &d.out.split))
            return false;
    } else {
        if (factor_of(node, slot, split.axis) == WHOLE) return false;
        for (int to = RESULT; to < node->count; to++)
            if (!carry(node, slot, to, split, to == RESULT ? &d.out : &d.in[to])) return false;
    }
    bool is_restricted = !meets_segments && node->op->allows_split && is_split(d.in[0]);
    if (is_restricted && !node->op->allows_split(node, d.in[0].split)) return false;
    *division = d;
    return true;
}

bool spread_equal(Spread a, Spread b) {
    return a.pending == b.pending &&
           (a.pending ? a.split.over == b.split.over : split_equal(a.split, b.split));
}

bool splits_overlap(Spread a, Spread b) {
    if (!is_split(a) || !is_split(b) || a.split.axis != b.split.axis) return false;
    if (has_segments(a.split) || has_segments(b.split)) return true;
    return a.split.inner % (b.split.units * b.split.inner) && b.split.inner % (a.split.units * a.split.inner);
}

bool overlaps_others(Spread spread, Spreads spreads, int axis) {
    for (int other = 0; other < MESH_AXES; other++)
        if (other != axis && splits_overlap(spread, spreads.by[other])) return true;
    return false;
}
