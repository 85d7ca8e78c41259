// Ordering the elements along an axis: topk and sort. NaN is the largest value, and ties go to the earlier
// position.
#include <math.h>

#include "ir/ops/rules.h"

enum { SELECT_COUNT, SELECT_LARGEST };

static bool infer_select(Builder *b, Node *y) {
    const Node *x = y->in[0];
    int64_t count = y->attrs[SELECT_COUNT].i;
    if (x->dtype != F32 || x->shape.rank != 2 || count > x->shape.dims[1])
        return REJECT(b, "select takes f32 rows that are long enough");
    return set_type(y, I32, SHAPE(x->shape.dims[0], count));
}

static bool exceeds(double x, double y) { return x > y || (isnan(x) && !isnan(y)); }

// An element's place in the result is the number of elements that beat it.
static void evaluate_select(const Evaluation *e) {
    int64_t columns = e->node->in[0]->shape.dims[1], count = e->node->shape.dims[1];
    bool largest = e->node->attrs[SELECT_LARGEST].i;
    for (int64_t i = 0; i < node_size(e->node->in[0]); i++) {
        const Scalar *row = e->in[0] + i / columns * columns;
        int64_t own = i % columns, place = 0;
        for (int64_t other = 0; other < columns && place < count; other++) {
            double x = row[largest ? other : own].f, y = row[largest ? own : other].f;
            place += exceeds(x, y) || (other < own && !exceeds(y, x));
        }
        if (place < count) e->out[i / columns * count + place].i = own;
    }
}

static int select_factor(const Node *y, int slot, int axis) { return axis == 0 ? axis : WHOLE; }

static int64_t select_flops(const Node *y) { return node_size(y->in[0]); }
static int64_t heap_bytes(const Node *y) { return y->attrs[SELECT_COUNT].i * (int64_t)sizeof(int64_t); }

// The positions in each row of a matrix.
const Op op_select = {"select",
                      KIND_LIBRARY,
                      TAKES({"count"}, {"largest", ATTR_BOOL}),
                      .operands = "rows",
                      .infer = infer_select,
                      .gradient = no_gradient,
                      .library = {.kernel = "selection", .flops = select_flops, .scratch_bytes = heap_bytes},
                      .evaluate = evaluate_select,
                      .factor = select_factor};

enum { TOPK_K, TOPK_DIM, TOPK_LARGEST };

static int64_t values_and_indices(const Call *call) { return 2; }

static Node *lower_topk(Builder *b, const Call *call) {
    Node *x = at_least_1d(b, call->in[0]);
    int axis, last = x->shape.rank - 1;
    if (!require_float(b, x, "the operand") ||
        !resolve_axis(b, call->attrs[TOPK_DIM].i, x->shape.rank, &axis))
        return &b->placeholder;
    int64_t k = call->attrs[TOPK_K].i, size = x->shape.dims[axis];
    if (k < 0 || k > size || size > INT32_MAX)
        return reject(b, "cannot take %" PRId64 " of the %" PRId64 " elements of dim %d", k, size, axis);
    Node *rows = ir_transpose(b, x, axis, last);
    Shape shape = shape_with(rows->shape, last, k);
    rows = ir_reshape(b, rows, SHAPE(shape_span(shape, 0, last), size));
    Node *index = emit(b, (Call){&op_select, OPERANDS(rows), ATTRS(int_attr(k), call->attrs[TOPK_LARGEST])});
    Node *y = ir_transpose(
        b, ir_reshape(b, call->result ? ir_cast(b, index, I64) : ir_gather(b, rows, index, 1), shape), axis,
        last);
    return call->in[0]->shape.rank || !k ? y : ir_reshape(b, y, SCALAR_SHAPE);
}

static const Op op_topk = {"topk",
                           TAKES({"k", .required = true}, {"dim", ATTR_INT, -1}, {"largest", ATTR_BOOL, true},
                                 {"sorted", ATTR_BOOL, true}),
                           .operands = "x", .lower = lower_topk, .result_count = values_and_indices};

enum { ORDER_DESCENDING };

static bool infer_order(Builder *b, Node *y) {
    const Node *x = y->in[0];
    if ((x->dtype != F32 && x->dtype != I64) || x->shape.rank != 2 || x->shape.dims[1] > INT32_MAX)
        return REJECT(b, "order takes f32 or i64 rows of under 2^31 elements");
    return set_type(y, I32, x->shape);
}

static void evaluate_order(const Evaluation *e) {
    int64_t columns = e->node->shape.dims[1];
    bool descends = e->node->attrs[ORDER_DESCENDING].i, is_float = e->node->in[0]->dtype == F32;
    for (int64_t i = 0; i < node_size(e->node); i++) {
        int64_t own = i % columns, place = 0;
        const Scalar *row = e->in[0] + i - own;
        for (int64_t other = 0; other < columns; other++) {
            Scalar x = row[descends ? other : own], y = row[descends ? own : other];
            bool precedes = is_float ? exceeds(x.f, y.f) : x.i > y.i;
            bool follows = is_float ? exceeds(y.f, x.f) : y.i > x.i;
            place += precedes || (other < own && !follows);
        }
        e->out[i - own + place].i = own;
    }
}

static int64_t order_flops(const Node *y) {
    return capped((double)node_size(y) * log2((double)y->shape.dims[1] + 1));
}

// Two copies of a row, each element as a key and a position.
static int64_t merging_bytes(const Node *y) { return 4 * y->shape.dims[1] * (int64_t)sizeof(int64_t); }

// The positions that would sort each row of a matrix.
const Op op_order = {"order",
                     KIND_LIBRARY,
                     TAKES({"descending", ATTR_BOOL}),
                     .operands = "rows",
                     .infer = infer_order,
                     .gradient = no_gradient,
                     .library = {.kernel = "order", .flops = order_flops, .scratch_bytes = merging_bytes},
                     .evaluate = evaluate_order,
                     .factor = select_factor};

enum { SORT_DIM, SORT_DESCENDING };

// The values are gathered, which gives them their gradient.
static Node *lower_sort(Builder *b, const Call *call) {
    Node *x = at_least_1d(b, call->in[0]);
    int axis, last = x->shape.rank - 1;
    if (!resolve_axis(b, call->attrs[SORT_DIM].i, x->shape.rank, &axis)) return &b->placeholder;
    Node *rows = ir_transpose(b, x, axis, last);
    Shape shape = rows->shape;
    rows = ir_reshape(b, rows, SHAPE(shape_span(shape, 0, last), shape_last(shape)));
    Node *keys = ir_cast(b, rows, dtype_is_float(rows->dtype) ? F32 : I64);
    Node *index = emit(b, (Call){&op_order, OPERANDS(keys), ATTRS(call->attrs[SORT_DESCENDING])});
    Node *y = call->result ? ir_cast(b, index, I64) : ir_gather(b, rows, index, 1);
    return ir_reshape(b, ir_transpose(b, ir_reshape(b, y, shape), axis, last), call->in[0]->shape);
}

static const Op op_sort = {
    "sort", TAKES({"dim", ATTR_INT, -1}, {"descending", ATTR_BOOL}, {"stable", ATTR_BOOL, true}),
    .operands = "x", .lower = lower_sort, .result_count = values_and_indices};

const Op *const select_ops[] = {&op_select, &op_topk, &op_order, &op_sort, NULL};
