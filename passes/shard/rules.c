// Each op's factors, as in einsum: axes that have the same label divide together. A label that the result
// lacks is reduced over, and leaves the result pending.
#include "passes/shard/shard.h"

enum { WHOLE = -1, REDUCED = MAX_RANK, BATCH = 0, HEADS = 2 };

static Shape shape_at(const Node *node, int slot) {
    return slot == RESULT ? node->shape : node->in[slot]->shape;
}

static int attention_label(const Node *node, int slot, int axis) {
    bool is_result = node->op == &op_result;
    bool like_scores = is_result ? slot == RESULT && node->in[0]->op == &op_flash_attention_grad &&
                                       node->attrs[0].i == FLASH_BIAS
                                 : slot == FLASH_BIAS;
    if (axis == (like_scores ? 1 : HEADS))
        return !is_result && (slot == FLASH_K || slot == FLASH_V) && shape_at(node, slot).dims[HEADS] == 1
                   ? WHOLE
                   : HEADS;
    return axis == BATCH ? BATCH : WHOLE;
}

static int label_of(const Node *node, int slot, int axis) {
    int rank = shape_at(node, slot).rank;
    switch (node->op->kind) {
    case KIND_VIEW:
        if (slot == RESULT) return node->op->axis_source(node, axis).from;
        return node->op == &op_expand && node->shape.dims[axis] != node->in[0]->shape.dims[axis] ? WHOLE
                                                                                                 : axis;
    case KIND_REDUCE: return slot == RESULT && reduced_axes(node) & axis_bit(axis) ? WHOLE : axis;
    case KIND_MATMUL: return slot != RESULT && axis == rank - 1 - slot ? REDUCED : axis;
    case KIND_SCAN: return axis == node_axis(node) ? WHOLE : axis;
    case KIND_GATHER: return !slot && axis == node_axis(node) ? REDUCED : axis;
    case KIND_SCATTER: return slot > 0 && axis == node_axis(node) ? REDUCED : axis;
    case KIND_LIBRARY:
    case KIND_RESULT:
        return node->op == &op_select ? (axis ? WHOLE : BATCH) : attention_label(node, slot, axis);
    default: return axis; // pointwise ops, cats and sources
    }
}

// Finds the axis of `to` that holds the same factor of the elements' order.
static bool through_reshape(Shape from, Shape to, Split *split) {
    int64_t inner = split->inner * shape_span(from, split->axis + 1, from.rank);
    for (int axis = 0; inner && axis < to.rank; axis++) {
        int64_t after = shape_span(to, axis + 1, to.rank);
        if (!after || inner % after || to.dims[axis] % (inner / after * split->units)) continue;
        *split = (Split){split->over, axis, split->units, inner / after};
        return true;
    }
    return false;
}

static bool carry(const Node *node, int from, int to, Split split, Spread *spread) {
    Shape source = shape_at(node, from), target = shape_at(node, to);
    int label = label_of(node, from, split.axis), axis = 0;
    while (axis < target.rank && label_of(node, to, axis) != label) axis++;
    *spread = (Spread){0};
    if (axis == target.rank) {
        // A scatter adds to its base, which must count once.
        if (to == RESULT || (node->op == &op_scatter_add && !to))
            *spread = (Spread){{split.over}, node->op->kind == KIND_REDUCE ? node->op : &op_sum};
        return true;
    }
    int64_t inner = split.inner;
    if (node->op->kind == KIND_LIBRARY) { // a key head serves a group of query heads
        if (inner * target.dims[axis] % source.dims[split.axis]) return false;
        inner = inner * target.dims[axis] / source.dims[split.axis];
    }
    spread->split = (Split){split.over, axis, split.units, inner};
    return target.dims[axis] % (split.units * inner) == 0;
}

// What the labels cannot say.
static bool allows(const Node *node, const Division *d) {
    Split split = d->in[0].split;
    if (!is_split(d->in[0])) return true;
    if (node->op == &op_slice && split.axis == node_axis(node))
        return node->attrs[SLICE_STEP].i == 1 &&
               node->attrs[SLICE_START].i % (split.units * split.inner) == 0;
    bool indexes = node->op->kind == KIND_GATHER || node->op->kind == KIND_SCATTER;
    return !indexes || split.axis != node_axis(node) ||
           (node->dtype == F32 && split.units * split.inner == node->in[0]->shape.dims[split.axis]);
}

bool divide(const Node *node, int slot, Split split, Arena *arena, Division *division) {
    Division d = {{split}, NEW_ARRAY(arena, Spread, node->count + 1)};
    if (!shape_size(shape_at(node, slot))) return false;
    if (node->op == &op_reshape) {
        d.in[0].split = split;
        if (!through_reshape(shape_at(node, slot), shape_at(node, RESULT - slot),
                             slot == RESULT ? &d.in[0].split : &d.out.split))
            return false;
    } else {
        if (label_of(node, slot, split.axis) == WHOLE) return false;
        for (int to = RESULT; to < node->count; to++)
            if (!carry(node, slot, to, split, to == RESULT ? &d.out : &d.in[to])) return false;
    }
    if (!allows(node, &d)) return false;
    *division = d;
    return true;
}

bool spread_equal(Spread a, Spread b) {
    return a.pending == b.pending &&
           (a.pending ? a.split.over == b.split.over : split_equal(a.split, b.split));
}

bool splits_overlap(Spread a, Spread b) {
    if (!is_split(a) || !is_split(b) || a.split.axis != b.split.axis) return false;
    return a.split.inner % (b.split.units * b.split.inner) && b.split.inner % (a.split.units * a.split.inner);
}
