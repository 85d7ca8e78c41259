// Comparisons, logic and selection.
#include "ir/ops/rules.h"

static Scalar truth(bool value) { return (Scalar){.i = value}; }
static Scalar equal(const Scalar *x, DType dtype) {
    return truth(dtype == F32 ? x[0].f == x[1].f : x[0].i == x[1].i);
}
static Scalar unequal(const Scalar *x, DType dtype) { return truth(!equal(x, dtype).i); }
static Scalar less(const Scalar *x, DType dtype) {
    return truth(dtype == F32 ? x[0].f < x[1].f : x[0].i < x[1].i);
}
static Scalar at_most(const Scalar *x, DType dtype) { return truth(less(x, dtype).i || equal(x, dtype).i); }

static Node *compare(Builder *b, const Op *op, Node *x, Node *y) {
    DType dtype = x->dtype == BOOL ? I32 : x->dtype;
    return ir_binary(b, op, ir_cast(b, x, dtype), ir_cast(b, y, dtype));
}

static Node *lower_comparison(Builder *b, const Call *call) {
    return compare(b, call->op, call->in[0], call->in[1]);
}
static Node *lower_gt(Builder *b, const Call *call) { return compare(b, &op_lt, call->in[1], call->in[0]); }
static Node *lower_ge(Builder *b, const Call *call) { return compare(b, &op_le, call->in[1], call->in[0]); }

#define COMPARISON(op_name, function)                                                                        \
    {                                                                                                        \
        op_name, KIND_POINTWISE, .operands = "x, y", .promotion = PROMOTE, .lower = lower_comparison,        \
                                 .infer = infer_comparison, .gradient = no_gradient, .scalar = (function)    \
    }

const Op op_eq = COMPARISON("eq", equal);
const Op op_ne = COMPARISON("ne", unequal);
const Op op_lt = COMPARISON("lt", less);
const Op op_le = COMPARISON("le", at_most);
static const Op op_gt = {"gt", .operands = "x, y", .promotion = PROMOTE, .lower = lower_gt};
static const Op op_ge = {"ge", .operands = "x, y", .promotion = PROMOTE, .lower = lower_ge};

static Scalar both(const Scalar *x, DType dtype) { return truth(x[0].i && x[1].i); }
static Scalar either(const Scalar *x, DType dtype) { return truth(x[0].i || x[1].i); }
static Scalar opposite(const Scalar *x, DType dtype) { return truth(!x->i); }

static Node *lower_logic(Builder *b, const Call *call) {
    Node *x = ir_cast(b, call->in[0], BOOL);
    return call->count == 1 ? ir_unary(b, call->op, x)
                            : ir_binary(b, call->op, x, ir_cast(b, call->in[1], BOOL));
}

#define LOGIC(op_name, operand_names, function)                                                              \
    {                                                                                                        \
        op_name, KIND_POINTWISE, .operands = (operand_names), .lower = lower_logic, .infer = infer_logic,    \
                                 .gradient = no_gradient, .scalar = (function)                               \
    }

const Op op_and = LOGIC("logical_and", "x, y", both);
const Op op_or = LOGIC("logical_or", "x, y", either);
const Op op_not = LOGIC("logical_not", "x", opposite);

Node *ir_where(Builder *b, Node *condition, Node *x, Node *y) {
    return lower_pointwise(b, &(Call){&op_where, OPERANDS(condition, x, y)});
}

static bool infer_where(Builder *b, Node *node) {
    const Node *condition = node->in[0], *x = node->in[1], *y = node->in[2];
    if (condition->dtype != BOOL)
        return REJECT(b, "the condition must be bool, not %s", dtype_names[condition->dtype]);
    if (x->dtype != y->dtype || !shape_equal(x->shape, y->shape) || !shape_equal(x->shape, condition->shape))
        return REJECT(b, "the operands of where differ in type");
    return set_type(node, x->dtype, x->shape);
}

static Scalar choose(const Scalar *x, DType dtype) { return x[0].i ? x[1] : x[2]; }

static Node *where_gradient(Builder *b, Node *node, Node *g, int operand) {
    return operand == 1 ? ir_keep_if(b, node->in[0], g) : ir_zero_if(b, node->in[0], g);
}

static Node *simplify_where(Builder *b, const Node *node) {
    if (is_full_of(node->in[0], 1) || node->in[1] == node->in[2]) return node->in[1];
    return is_full_of(node->in[0], 0) ? node->in[2] : NULL;
}

const Op op_where = {"where",
                     KIND_POINTWISE,
                     .operands = "condition, x, y",
                     .promotion = PROMOTE_BRANCHES,
                     .lower = lower_pointwise,
                     .infer = infer_where,
                     .gradient = where_gradient,
                     .simplify = simplify_where,
                     .scalar = choose,
                     .passes_values = true};

const Op *const logic_ops[] = {&op_eq,  &op_ne, &op_lt,  &op_le,    &op_gt, &op_ge,
                               &op_and, &op_or, &op_not, &op_where, NULL};
