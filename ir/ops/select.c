// The largest or smallest elements along an axis. NaN is the largest value, and ties go to the earlier
// position.
#include <math.h>

#include "ir/ops/rules.h"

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

// The positions in each row of a matrix.
const Op op_select = {"select",           KIND_LIBRARY,          {{"count"}, {"largest", ATTR_BOOL}},
                      .operands = "rows", .infer = infer_select, .evaluate = evaluate_select};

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
    Node *index =
        emit(b, (Call){&op_select, OPERANDS(rows), .attrs = {int_attr(k), call->attrs[TOPK_LARGEST]}});
    Node *y = ir_transpose(
        b, ir_reshape(b, call->result ? ir_cast(b, index, I64) : ir_gather(b, rows, index, 1), shape), axis,
        last);
    return call->in[0]->shape.rank || !k ? y : ir_reshape(b, y, SCALAR_SHAPE);
}

static const Op op_topk = {"topk",
                           .attrs = {{"k", .required = true},
                                     {"dim", ATTR_INT, -1},
                                     {"largest", ATTR_BOOL, true},
                                     {"sorted", ATTR_BOOL, true}},
                           .operands = "x", .lower = lower_topk, .result_count = values_and_indices};

const Op *const select_ops[] = {&op_select, &op_topk, NULL};
