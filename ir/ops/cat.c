// Joining and splitting along an axis.
#include "ir/ops/rules.h"

Node *ir_cat(Builder *b, Node *const *parts, int count, int axis) {
    return count == 1 ? parts[0] : emit(b, (Call){&op_cat, count, parts, ATTRS(int_attr(axis))});
}

Node *ir_pad(Builder *b, Node *x, int axis, int64_t before, int64_t after) {
    Node *parts[3];
    int count = 0;
    if (before) parts[count++] = ir_full(b, shape_with(x->shape, axis, before), x->dtype, 0);
    parts[count++] = x;
    if (after) parts[count++] = ir_full(b, shape_with(x->shape, axis, after), x->dtype, 0);
    return ir_cat(b, parts, count, axis);
}

static Node *lower_cat(Builder *b, const Call *call) {
    int axis;
    if (!call->in[0]->shape.rank) return reject(b, "cannot concatenate scalars; unsqueeze them first");
    if (!resolve_axis(b, call->attrs[0].i, call->in[0]->shape.rank, &axis)) return &b->placeholder;
    return ir_cat(b, call->in, call->count, axis);
}

static bool infer_cat(Builder *b, Node *y) {
    int axis = node_axis(y);
    Shape shape = shape_with(y->in[0]->shape, axis, 0);
    for (int i = 0; i < y->count; i++) {
        const Node *part = y->in[i];
        if (part->dtype != y->in[0]->dtype ||
            !shape_equal(shape_with(part->shape, axis, shape.dims[axis]), shape))
            return REJECT(b, "shapes %s and %s may differ only in dim %d", phrase_shape(y->in[0]->shape).text,
                          phrase_shape(part->shape).text, axis);
        shape.dims[axis] += part->shape.dims[axis];
    }
    return set_type(y, y->in[0]->dtype, shape);
}

static Node *cat_gradient(Builder *b, Node *y, Node *g, int operand) {
    int axis = node_axis(y);
    int64_t start = 0;
    for (int i = 0; i < operand; i++) start += y->in[i]->shape.dims[axis];
    return ir_slice(b, g, axis, start, start + y->in[operand]->shape.dims[axis]);
}

// Drops empty parts, and joins widened parts while they are narrow.
static Node *simplify_cat(Builder *b, const Node *y) {
    Nodes kept = {0}, halves = {0};
    for (int i = 0; i < y->count; i++) {
        if (node_size(y->in[i])) VEC_PUSH(&b->graph->arena, kept, y->in[i]);
        Node *half = half_behind(b, y->in[i]);
        if (half && (!halves.count || half->dtype == halves.items[0]->dtype))
            VEC_PUSH(&b->graph->arena, halves, half);
    }
    if (kept.count < y->count) return ir_cat(b, kept.items, kept.count, node_axis(y));
    return halves.count == y->count ? ir_cast(b, ir_cat(b, halves.items, halves.count, node_axis(y)), F32)
                                    : NULL;
}

// The gradients of a split's parts arrive padded with zeros; this turns their sum into one concatenation.
Node *simplify_sum_of_cats(Builder *b, Node *x, Node *y) {
    if (x->op != &op_cat || y->op != &op_cat || node_axis(x) != node_axis(y)) return NULL;
    int axis = node_axis(x);
    Nodes pieces = {0};
    int64_t x_used = 0, y_used = 0;
    for (int i = 0, j = 0; i < x->count && j < y->count;) {
        Node *left = x->in[i], *right = y->in[j];
        int64_t left_size = left->shape.dims[axis], right_size = right->shape.dims[axis];
        int64_t size = min64(left_size - x_used, right_size - y_used);
        if (!is_full_of(left, 0) && !is_full_of(right, 0)) return NULL;
        Node *kept = is_full_of(left, 0) ? right : left;
        if (kept->op != &op_full && kept->shape.dims[axis] != size) return NULL;
        VEC_PUSH(&b->graph->arena, pieces, ir_slice(b, kept, axis, 0, size));
        x_used = (x_used + size) % left_size;
        y_used = (y_used + size) % right_size;
        i += !x_used;
        j += !y_used;
    }
    return ir_cat(b, pieces.items, pieces.count, axis);
}

static void evaluate_cat(const Evaluation *e) {
    const Node *y = e->node;
    Scalar *out = e->out;
    for (int64_t outer = 0; outer < shape_span(y->shape, 0, node_axis(y)); outer++)
        for (int i = 0; i < y->count; i++) {
            int64_t run = shape_span(y->in[i]->shape, node_axis(y), y->shape.rank);
            for (int64_t j = 0; j < run; j++) *out++ = e->in[i][outer * run + j];
        }
}

// Where the last part starts.
static int64_t cat_reach(const Node *y) {
    return y->shape.dims[node_axis(y)] - y->in[y->count - 1]->shape.dims[node_axis(y)];
}

const Op op_cat = {"cat",
                   KIND_CAT,
                   TAKES({"dim"}),
                   .operands = "x, ...",
                   .promotion = PROMOTE,
                   .lower = lower_cat,
                   .infer = infer_cat,
                   .gradient = cat_gradient,
                   .simplify = simplify_cat,
                   .evaluate = evaluate_cat,
                   .factor = every_axis,
                   .linear = true,
                   .passes_values = true,
                   .reach = cat_reach};

enum { SPLIT_SIZES, SPLIT_DIM };

// A single size means parts of that size, the last one perhaps shorter.
static int64_t split_count(const Call *call) {
    const Attr *sizes = &call->attrs[SPLIT_SIZES];
    if (!sizes->single) return sizes->count;
    Shape shape = call->in[0]->shape;
    int64_t axis = call->attrs[SPLIT_DIM].i + (call->attrs[SPLIT_DIM].i < 0 ? shape.rank : 0);
    bool valid = axis >= 0 && axis < shape.rank && sizes->ints[0] > 0;
    return valid ? (shape.dims[axis] - 1) / sizes->ints[0] + 1 : 1;
}

static Node *lower_split(Builder *b, const Call *call) {
    Node *x = call->in[0];
    const Attr *sizes = &call->attrs[SPLIT_SIZES];
    int axis;
    if (!x->shape.rank) return reject(b, "cannot split a scalar");
    if (!resolve_axis(b, call->attrs[SPLIT_DIM].i, x->shape.rank, &axis)) return &b->placeholder;
    int64_t whole = x->shape.dims[axis], start = 0, total = 0;
    for (int i = 0; i < sizes->count; i++) {
        if (sizes->ints[i] < sizes->single || sizes->ints[i] > MAX_ELEMENTS)
            return reject(b, "cannot split off a part of size %" PRId64, sizes->ints[i]);
        if (i < call->result) start += sizes->ints[i];
        total += sizes->ints[i];
    }
    if (sizes->single)
        return ir_slice(b, x, axis, call->result * total, min64((call->result + 1) * total, whole));
    if (total != whole)
        return reject(b, "the sizes add up to %" PRId64 ", but dim %d has size %" PRId64, total, axis, whole);
    return ir_slice(b, x, axis, start, start + sizes->ints[call->result]);
}

static const Op op_split = {"split", TAKES({"sizes", ATTR_INTS, .required = true}, {"dim"}), .operands = "x",
                            .lower = lower_split, .result_count = split_count};

const Op *const cat_ops[] = {&op_cat, &op_split, NULL};
