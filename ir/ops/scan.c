// Running sums along an axis.
#include "ir/ops/rules.h"

Node *ir_scan(Builder *b, Node *x, Node *decay, int axis) {
    return emit(b, (Call){&op_scan, OPERANDS(x, ir_broadcast(b, decay, x->shape)), ATTRS(int_attr(axis))});
}

// The decay is a constant that does not vary along the axis, so this is the same scan backwards.
static Node *scan_gradient(Builder *b, Node *y, Node *g, int operand) {
    int axis = node_axis(y);
    return operand ? NULL : ir_flip(b, ir_scan(b, ir_flip(b, g, axis), y->in[1], axis), axis);
}

static void evaluate_scan(const Evaluation *e) {
    const Node *y = e->node;
    int64_t stride = shape_span(y->shape, node_axis(y) + 1, y->shape.rank),
            length = y->shape.dims[node_axis(y)];
    for (int64_t i = 0; i < node_size(y); i++) {
        Scalar carried = {0};
        if (i / stride % length)
            carried = op_mul.scalar((Scalar[]){e->in[1][i], e->out[i - stride]}, y->dtype);
        e->out[i] = op_add.scalar((Scalar[]){carried, e->in[0][i]}, y->dtype);
    }
}

static int scan_factor(const Node *y, int slot, int axis) { return axis == node_axis(y) ? WHOLE : axis; }

const Op op_scan = {"scan",
                    KIND_SCAN,
                    TAKES({"dim"}),
                    .operands = "x, decay",
                    .infer = infer_number,
                    .gradient = scan_gradient,
                    .evaluate = evaluate_scan,
                    .factor = scan_factor};

static Node *lower_cumsum(Builder *b, const Call *call) {
    Node *x = ir_cast(b, call->in[0], call->in[0]->dtype == F32 ? F32 : I64);
    int axis;
    if (!resolve_axis(b, call->attrs[0].i, x->shape.rank, &axis)) return &b->placeholder;
    return x->shape.rank ? ir_scan(b, x, ir_like(b, x, 1), axis) : ir_with(b, &op_add, x, 0);
}

static const Op op_cumsum = {"cumsum", TAKES({"dim", .required = true}), .operands = "x",
                             .lower = lower_cumsum};

const Op *const scan_ops[] = {&op_scan, &op_cumsum, NULL};
