// Ops that rearrange or select elements. In kernels they become strides.
#include <stdlib.h>

#include "ir/ops/rules.h"

static Shape attr_shape(const Node *node) { return shape_from(node->attrs[0].ints, node->attrs[0].count); }

Node *beneath_views(const Node *node) {
    return node->op->kind == KIND_VIEW ? node->in[0]->base : (Node *)node;
}

// reshape

Node *ir_reshape(Builder *b, Node *x, Shape shape) {
    return shape_equal(x->shape, shape)
               ? x
               : emit(b, (Call){&op_reshape, OPERANDS(x), ATTRS(shape_attr(&shape))});
}

static Node *lower_reshape(Builder *b, const Call *call) {
    Shape asked;
    if (!resolve_shape(b, &call->attrs[0], &asked)) return &b->placeholder;
    Node *x = call->in[0];
    Shape shape = asked;
    for (int i = 0; i < asked.rank; i++) {
        Shape others = shape_with(asked, i, 1);
        if (asked.dims[i] == -1 && shape_is_valid(others) && shape_size(others))
            shape.dims[i] = node_size(x) / shape_size(others);
    }
    if (!shape_is_valid(shape) || shape_size(shape) != node_size(x))
        return reject(b, "cannot reshape %s (%" PRId64 " elements) to %s", phrase_shape(x->shape).text,
                      node_size(x), phrase_shape(asked).text);
    return ir_reshape(b, x, shape);
}

static bool infer_reshape(Builder *b, Node *y) {
    if (shape_size(attr_shape(y)) != node_size(y->in[0]))
        return REJECT(b, "reshape changes the number of elements");
    return set_type(y, y->in[0]->dtype, attr_shape(y));
}

static Node *reshape_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_reshape(b, g, y->in[0]->shape);
}

static Node *simplify_reshape(Builder *b, const Node *y) {
    return y->in[0]->op == &op_reshape ? ir_reshape(b, y->in[0]->in[0], y->shape) : NULL;
}

static Node *resize_reshape(Builder *b, const Node *y, Node *const *in, Shape shape) {
    return ir_reshape(b, in[0], shape);
}

const Op op_reshape = {"reshape",
                       KIND_VIEW,
                       TAKES({"shape", ATTR_INTS, .required = true}),
                       .operands = "x",
                       .lower = lower_reshape,
                       .infer = infer_reshape,
                       .gradient = reshape_gradient,
                       .simplify = simplify_reshape,
                       .resize = resize_reshape,
                       .linear = true};

static Node *lower_squeeze(Builder *b, const Call *call) {
    Shape shape = call->in[0]->shape;
    Axes axes;
    if (!resolve_axes(b, &call->attrs[0], shape.rank, &axes)) return &b->placeholder;
    for (int i = shape.rank - 1; i >= 0; i--)
        if (axes & axis_bit(i) && shape.dims[i] == 1) shape = shape_remove(shape, i);
    return ir_reshape(b, call->in[0], shape);
}

static Node *lower_unsqueeze(Builder *b, const Call *call) {
    int axis;
    if (!resolve_axis(b, call->attrs[0].i, call->in[0]->shape.rank + 1, &axis)) return &b->placeholder;
    return ir_reshape(b, call->in[0], shape_insert(call->in[0]->shape, axis, 1));
}

static const Op op_squeeze = {"squeeze", TAKES({"dim", ATTR_INTS}), .operands = "x", .lower = lower_squeeze};
static const Op op_unsqueeze = {"unsqueeze", TAKES({"dim", .required = true}), .operands = "x",
                                .lower = lower_unsqueeze};

// expand

static bool broadcasts_to(Shape from, Shape to) {
    Shape both;
    return shape_broadcast(from, to, &both) && shape_equal(both, to);
}

Node *ir_broadcast(Builder *b, Node *x, Shape shape) {
    if (!broadcasts_to(x->shape, shape))
        return reject(b, "cannot broadcast %s to %s", phrase_shape(x->shape).text, phrase_shape(shape).text);
    if (x->op == &op_full) return ir_full_scalar(b, shape, x->dtype, full_value(x));
    Shape padded = x->shape;
    while (padded.rank < shape.rank) padded = shape_insert(padded, 0, 1);
    x = ir_reshape(b, x, padded);
    return shape_equal(padded, shape) ? x
                                      : emit(b, (Call){&op_expand, OPERANDS(x), ATTRS(shape_attr(&shape))});
}

static Node *lower_expand(Builder *b, const Call *call) {
    Shape from = call->in[0]->shape, shape;
    if (!resolve_shape(b, &call->attrs[0], &shape)) return &b->placeholder;
    for (int i = 0, old = from.rank - shape.rank; i < shape.rank; i++, old++) {
        if (shape.dims[i] == -1 && old >= 0) shape.dims[i] = from.dims[old];
        if (shape.dims[i] < 0) return reject(b, "cannot expand to the size %" PRId64, shape.dims[i]);
    }
    return ir_broadcast(b, call->in[0], shape);
}

static bool infer_expand(Builder *b, Node *y) {
    Shape from = y->in[0]->shape, to = attr_shape(y);
    if (from.rank != to.rank || !broadcasts_to(from, to))
        return REJECT(b, "expand only repeats axes of size 1");
    return set_type(y, y->in[0]->dtype, to);
}

static AxisSource expand_source(const Node *y, int axis) {
    return (AxisSource){axis, 0, y->shape.dims[axis] == y->in[0]->shape.dims[axis]};
}

static Node *expand_gradient(Builder *b, Node *y, Node *g, int operand) {
    Axes repeated = 0;
    for (int i = 0; i < y->shape.rank; i++)
        if (!expand_source(y, i).step) repeated |= axis_bit(i);
    return ir_sum(b, g, repeated);
}

static int expand_factor(const Node *y, int slot, int axis) {
    bool is_repeated = !expand_source(y, axis).step;
    return slot != RESULT && is_repeated ? WHOLE : axis;
}

static Node *resize_expand(Builder *b, const Node *y, Node *const *in, Shape shape) {
    return ir_broadcast(b, in[0], shape);
}

const Op op_expand = {"expand",
                      KIND_VIEW,
                      TAKES({"shape", ATTR_INTS, .required = true}),
                      .operands = "x",
                      .lower = lower_expand,
                      .infer = infer_expand,
                      .gradient = expand_gradient,
                      .axis_source = expand_source,
                      .factor = expand_factor,
                      .resize = resize_expand};

// permute

Node *ir_permute(Builder *b, Node *x, const int64_t *order) {
    return emit(b, (Call){&op_permute, OPERANDS(x), ATTRS(ints_attr(order, x->shape.rank))});
}

Node *ir_transpose(Builder *b, Node *x, int axis0, int axis1) {
    if (axis0 == axis1) return x;
    int64_t order[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++) order[i] = i == axis0 ? axis1 : i == axis1 ? axis0 : i;
    return ir_permute(b, x, order);
}

static Node *lower_permute(Builder *b, const Call *call) {
    const Attr *dims = &call->attrs[0];
    int rank = call->in[0]->shape.rank;
    if (dims->count != rank) return reject(b, "dims must list all %d axes, not %d", rank, dims->count);
    int64_t order[MAX_RANK];
    for (int i = 0, axis; i < rank; i++) {
        if (!resolve_axis(b, dims->ints[i], rank, &axis)) return &b->placeholder;
        order[i] = axis;
    }
    return ir_permute(b, call->in[0], order);
}

static Node *lower_transpose(Builder *b, const Call *call) {
    int rank = call->in[0]->shape.rank, axis0, axis1;
    if (!resolve_axis(b, call->attrs[0].i, rank, &axis0) || !resolve_axis(b, call->attrs[1].i, rank, &axis1))
        return &b->placeholder;
    return ir_transpose(b, call->in[0], axis0, axis1);
}

static AxisSource permute_source(const Node *y, int axis) {
    return (AxisSource){(int)y->attrs[0].ints[axis], 0, 1};
}

static bool infer_permute(Builder *b, Node *y) {
    Shape shape = y->in[0]->shape;
    Axes axes;
    if (y->attrs[0].count != shape.rank) return REJECT(b, "dims must list all %d axes", shape.rank);
    if (!resolve_axes(b, &y->attrs[0], shape.rank, &axes)) return false;
    for (int i = 0; i < shape.rank; i++) shape.dims[i] = y->in[0]->shape.dims[permute_source(y, i).from];
    return set_type(y, y->in[0]->dtype, shape);
}

static Node *permute_gradient(Builder *b, Node *y, Node *g, int operand) {
    int64_t inverse[MAX_RANK];
    for (int i = 0; i < y->shape.rank; i++) inverse[permute_source(y, i).from] = i;
    return ir_permute(b, g, inverse);
}

static bool swaps_axes(const Node *x) { return x->op == &op_permute && x->attrs[0].ints[0]; }

bool is_transpose(const Node *x) { return swaps_axes(x) && !is_transpose(x->in[0]); }

Node *without_transposes(Node *x) {
    while (swaps_axes(x)) x = x->in[0];
    return x;
}

static Node *simplify_permute(Builder *b, const Node *y) {
    Node *x = y->in[0];
    if (x->op == &op_permute) {
        int64_t order[MAX_RANK];
        for (int i = 0; i < y->shape.rank; i++) order[i] = permute_source(x, permute_source(y, i).from).from;
        return ir_permute(b, x->in[0], order);
    }
    // Moving axes of size 1 moves no element.
    for (int i = 0, previous = -1; i < y->shape.rank; i++) {
        if (y->shape.dims[i] == 1) continue;
        if (permute_source(y, i).from < previous) return NULL;
        previous = permute_source(y, i).from;
    }
    return ir_reshape(b, x, y->shape);
}

static int permute_factor(const Node *y, int slot, int axis) {
    return slot == RESULT ? permute_source(y, axis).from : axis;
}

const Op op_permute = {"permute",
                       KIND_VIEW,
                       TAKES({"dims", ATTR_INTS, .required = true}),
                       .operands = "x",
                       .lower = lower_permute,
                       .infer = infer_permute,
                       .gradient = permute_gradient,
                       .simplify = simplify_permute,
                       .axis_source = permute_source,
                       .factor = permute_factor,
                       .linear = true};
static const Op op_transpose = {"transpose", TAKES({"dim0", .required = true}, {"dim1", .required = true}),
                                .operands = "x", .lower = lower_transpose};

// slice

Node *ir_strided_slice(Builder *b, Node *x, int axis, int64_t start, int64_t end, int64_t step) {
    if (!start && end == x->shape.dims[axis] && step == 1) return x;
    return emit(b, (Call){&op_slice, OPERANDS(x),
                          ATTRS(int_attr(axis), int_attr(start), int_attr(end), int_attr(step))});
}

Node *ir_slice(Builder *b, Node *x, int axis, int64_t start, int64_t end) {
    return ir_strided_slice(b, x, axis, start, end, 1);
}
Node *ir_flip(Builder *b, Node *x, int axis) {
    return ir_strided_slice(b, x, axis, x->shape.dims[axis] - 1, -1, -1);
}

// As Python reads a slice's bound.
static int64_t clamp_bound(int64_t bound, int64_t size) {
    return bound < 0 ? max64(bound + size, 0) : min64(bound, size);
}

static Node *lower_slice(Builder *b, const Call *call) {
    Node *x = call->in[0];
    const Attr *attrs = call->attrs;
    int axis;
    if (!x->shape.rank) return reject(b, "cannot slice a scalar");
    if (!resolve_axis(b, attrs[SLICE_DIM].i, x->shape.rank, &axis)) return &b->placeholder;
    if (attrs[SLICE_STEP].i < 1)
        return reject(b, "step must be at least 1, not %" PRId64, attrs[SLICE_STEP].i);
    int64_t size = x->shape.dims[axis], start = clamp_bound(attrs[SLICE_START].i, size);
    int64_t end = attrs[SLICE_END].given ? max64(clamp_bound(attrs[SLICE_END].i, size), start) : size;
    return ir_strided_slice(b, x, axis, start, end, min64(attrs[SLICE_STEP].i, max64(end - start, 1)));
}

static bool infer_slice(Builder *b, Node *y) {
    const Node *x = y->in[0];
    int64_t start = y->attrs[SLICE_START].i, end = y->attrs[SLICE_END].i, step = y->attrs[SLICE_STEP].i;
    int64_t low = step > 0 ? start : end + 1, high = step > 0 ? end : start + 1;
    if (!step || low < 0 || low > high || high > x->shape.dims[node_axis(y)])
        return REJECT(b, "the slice is out of range");
    return set_type(y, x->dtype, shape_with(x->shape, node_axis(y), ceil_div(high - low, llabs(step))));
}

static AxisSource slice_source(const Node *y, int axis) {
    return axis == node_axis(y) ? (AxisSource){axis, y->attrs[SLICE_START].i, y->attrs[SLICE_STEP].i}
                                : (AxisSource){axis, 0, 1};
}

static Node *slice_gradient(Builder *b, Node *y, Node *g, int operand) {
    int axis = node_axis(y);
    int64_t start = y->attrs[SLICE_START].i, step = y->attrs[SLICE_STEP].i;
    int64_t count = y->shape.dims[axis], room = y->in[0]->shape.dims[axis] - start;
    if (step < 0) {
        g = ir_flip(b, g, axis);
        start += (count - 1) * step;
        room = y->in[0]->shape.dims[axis] - start;
        step = -step;
    }
    if (step > 1) {
        Node *spaced =
            ir_pad(b, ir_reshape(b, g, shape_insert(y->shape, axis + 1, 1)), axis + 1, 0, step - 1);
        g = ir_slice(b, ir_reshape(b, spaced, shape_with(y->shape, axis, count * step)), axis, 0,
                     min64(count * step, room));
    }
    return ir_pad(b, g, axis, start, room - g->shape.dims[axis]);
}

// A slice that lies within one part of a concatenation.
static Node *simplify_slice(Builder *b, const Node *y) {
    const Node *x = y->in[0];
    int axis = node_axis(y);
    if (x->op != &op_cat || node_axis(x) != axis || y->attrs[SLICE_STEP].i != 1) return NULL;
    int64_t start = y->attrs[SLICE_START].i, end = y->attrs[SLICE_END].i;
    for (int i = 0; i < x->count; i++) {
        int64_t size = x->in[i]->shape.dims[axis];
        if (start >= 0 && end <= size) return ir_slice(b, x->in[i], axis, start, end);
        start -= size;
        end -= size;
    }
    return NULL;
}

// Along its own axis, it must take whole runs of the factor.
static bool slice_allows(const Node *y, Split split) {
    if (split.axis != node_axis(y)) return true;
    return y->attrs[SLICE_STEP].i == 1 && y->attrs[SLICE_START].i % (split.units * split.inner) == 0;
}

static int64_t slice_reach(const Node *y) { return y->attrs[SLICE_START].i; }

const Op op_slice = {"slice",
                     KIND_VIEW,
                     TAKES({"dim"}, {"start"}, {"end"}, {"step", ATTR_INT, 1}),
                     .operands = "x",
                     .lower = lower_slice,
                     .infer = infer_slice,
                     .gradient = slice_gradient,
                     .simplify = simplify_slice,
                     .axis_source = slice_source,
                     .factor = every_axis,
                     .allows_split = slice_allows,
                     .reach = slice_reach};

// strided

Node *ir_strided(Builder *b, Node *x, Shape shape, const int64_t *strides, int64_t offset) {
    return emit(b, (Call){&op_strided, OPERANDS(x),
                          ATTRS(shape_attr(&shape), ints_attr(strides, shape.rank), int_attr(offset))});
}

static bool infer_strided(Builder *b, Node *y) {
    Shape shape = attr_shape(y);
    const Attr *strides = &y->attrs[STRIDED_STRIDES];
    if (strides->count != shape.rank) return REJECT(b, "a strided view needs a stride for each axis");
    double lowest = y->attrs[STRIDED_OFFSET].f, highest = lowest;
    for (int i = 0; i < shape.rank; i++) {
        double reach = (double)strides->ints[i] * (double)(shape.dims[i] - 1);
        *(reach < 0 ? &lowest : &highest) += reach;
    }
    if (lowest < 0 || highest >= (double)node_size(y->in[0])) return REJECT(b, "the view is out of range");
    return set_type(y, y->in[0]->dtype, shape);
}

static void evaluate_strided(const Evaluation *e) {
    const Node *y = e->node;
    for (int64_t i = 0; i < node_size(y); i++) {
        int64_t element = y->attrs[STRIDED_OFFSET].i, rest = i;
        for (int axis = y->shape.rank - 1; axis >= 0; axis--) {
            element += rest % y->shape.dims[axis] * y->attrs[STRIDED_STRIDES].ints[axis];
            rest /= y->shape.dims[axis];
        }
        e->out[i] = e->in[0][element];
    }
}

const Op op_strided = {
    "strided",
    KIND_VIEW,
    TAKES({"shape", ATTR_INTS, .required = true}, {"strides", ATTR_INTS, .required = true}, {"offset"}),
    .operands = "x",
    .infer = infer_strided,
    .gradient = not_differentiable,
    .evaluate = evaluate_strided};

const Op *const view_ops[] = {&op_reshape,   &op_squeeze, &op_unsqueeze, &op_expand, &op_permute,
                              &op_transpose, &op_slice,   &op_strided,   NULL};
