// Splits of an axis whose segments differ in size, as those of a fused QKV with fewer key heads do.
#include "passes/shard/shard.h"

bool cuts_or_joins(const Node *node, int axis) {
    return (node->op == &op_slice || node->op == &op_cat) && node_axis(node) == axis;
}

static int whole_slot(const Node *node) { return node->op == &op_cat ? RESULT : 0; }

// Where a slice's result, or that operand of a cat, lies in the whole.
static Span span_of_part(const Node *node, int slot) {
    int axis = node_axis(node);
    Span span = {node->op == &op_slice ? node->attrs[SLICE_START].i : 0, slot_shape(node, slot).dims[axis]};
    for (int i = 0; i < slot; i++) span.first += node->in[i]->shape.dims[axis];
    return span;
}

// False unless the part is some of the segments.
static bool split_of_part(Split whole, Span span, Split *part) {
    *part = (Split){whole.over, whole.axis, whole.units};
    int count = 0;
    int64_t at = 0;
    for (int i = 0; i < segment_count(whole); at += whole.units * whole.widths[i++]) {
        if (at < span.first || at + whole.units * whole.widths[i] > span.first + span.count) continue;
        part->widths[count++] = whole.widths[i];
        part->inner += whole.widths[i];
    }
    if (count == 1) part->widths[0] = 0;
    return count && part->units * part->inner == span.count;
}

bool divide_into_segments(const Node *node, int slot, Split split, Division *d) {
    if (slot != whole_slot(node)) return false;
    if (node->op == &op_slice) {
        d->in[0].split = split;
        return node->attrs[SLICE_STEP].i == 1 &&
               split_of_part(split, span_of_part(node, RESULT), &d->out.split);
    }
    d->out.split = split;
    for (int i = 0; i < node->count; i++)
        if (!split_of_part(split, span_of_part(node, i), &d->in[i].split)) return false;
    return true;
}

// The nearest place after `at` where a part begins or ends. A slice's fellows tell of the other parts.
static int64_t next_cut(const Analysis *a, const Node *node, int64_t at) {
    int axis = node_axis(node);
    int64_t cut = slot_shape(node, whole_slot(node)).dims[axis];
    const Nodes *fellows = &a->users[node->in[0]->id];
    for (int i = 0; i < (node->op == &op_cat ? node->count : fellows->count); i++) {
        const Node *part = node->op == &op_cat ? node : fellows->items[i];
        if (part->op != node->op || node_axis(part) != axis) continue;
        Span span = span_of_part(part, node->op == &op_cat ? i : RESULT);
        if (span.first > at) cut = min64(cut, span.first);
        if (span.first + span.count > at) cut = min64(cut, span.first + span.count);
    }
    return cut;
}

static bool find_segments(const Analysis *a, const Node *node, Split of_part, Split *whole) {
    int64_t size = slot_shape(node, whole_slot(node)).dims[of_part.axis];
    *whole = (Split){of_part.over, of_part.axis, of_part.units, size / of_part.units};
    bool are_unequal = false;
    for (int64_t at = 0, i = 0, cut; at < size; at = cut, i++) {
        cut = next_cut(a, node, at);
        if (i == MOST_SEGMENTS || cut % of_part.units || cut > INT32_MAX) return false;
        whole->widths[i] = (int32_t)((cut - at) / of_part.units);
        are_unequal |= whole->widths[i] != of_part.inner;
    }
    return are_unequal;
}

bool divide_from_segment(const Analysis *a, const Node *node, int slot, Split split, Division *d) {
    Split whole;
    return cuts_or_joins(node, split.axis) && slot != whole_slot(node) &&
           find_segments(a, node, split, &whole) && divide(node, whole_slot(node), whole, a->arena, d) &&
           split_equal(spread_at(d, slot).split, split);
}

static Node *reorder(Builder *b, Node *x, Split split, bool by_units) {
    if (!has_segments(split) || !node_size(x)) return x;
    int64_t units = x->shape.dims[split.axis] / split.inner;
    int64_t before = shape_span(x->shape, 0, split.axis),
            after = shape_span(x->shape, split.axis + 1, x->shape.rank);
    // Either each row of the result is one unit, or each row of the operand is.
    int64_t from_rows = by_units ? before : before * units, to_rows = by_units ? before * units : before;
    Node *rows = ir_reshape(b, x, SHAPE(from_rows, node_size(x) / from_rows)), *parts[MOST_SEGMENTS];
    int64_t at = 0;
    for (int i = 0; i < segment_count(split); i++) {
        int64_t size = before * units * split.widths[i] * after;
        parts[i] =
            ir_reshape(b, ir_slice(b, rows, 1, at, at + size / from_rows), SHAPE(to_rows, size / to_rows));
        at += size / from_rows;
    }
    return ir_reshape(b, ir_cat(b, parts, segment_count(split), 1), x->shape);
}

Node *order_by_units(Builder *b, Node *x, Split split) { return reorder(b, x, split, true); }

Node *order_by_segments(Builder *b, Node *x, Split split) { return reorder(b, x, split, false); }
