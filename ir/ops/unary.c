// Scalar functions of one operand.
#include <math.h>

#include "ir/ops/rules.h"

#define REAL_FUNCTION(op_name, function, derivative)                                                         \
    op_name, KIND_POINTWISE, .operands = "x", .promotion = PROMOTE_TO_FLOAT, .lower = lower_pointwise,       \
                             .infer = infer_float, .gradient = (derivative), .real = (function)

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static Node *exp_gradient(Builder *b, Node *y, Node *g, int operand) { return ir_mul(b, g, y); }
static Node *log_gradient(Builder *b, Node *y, Node *g, int operand) { return ir_div(b, g, y->in[0]); }
static Node *log1p_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_div(b, g, ir_shift(b, y->in[0], 1));
}
static Node *sqrt_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_div(b, g, ir_scale(b, y, 2));
}
static Node *sin_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, g, ir_unary(b, &op_cos, y->in[0]));
}
static Node *cos_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_neg(b, ir_mul(b, g, ir_unary(b, &op_sin, y->in[0])));
}
static Node *tanh_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, g, ir_from(b, 1, &op_sub, ir_square(b, y)));
}
static Node *sigmoid_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, g, ir_mul(b, y, ir_from(b, 1, &op_sub, y)));
}

static Node *erf_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, g, ir_scale(b, ir_exp(b, ir_neg(b, ir_square(b, y->in[0]))), M_2_SQRTPI));
}

const Op op_exp = {REAL_FUNCTION("exp", exp, exp_gradient)};
const Op op_log = {REAL_FUNCTION("log", log, log_gradient), .needs_positive = true};
const Op op_log1p = {REAL_FUNCTION("log1p", log1p, log1p_gradient), .needs_positive = true};
const Op op_sqrt = {REAL_FUNCTION("sqrt", sqrt, sqrt_gradient), .needs_positive = true};
const Op op_sin = {REAL_FUNCTION("sin", sin, sin_gradient)};
const Op op_cos = {REAL_FUNCTION("cos", cos, cos_gradient)};
const Op op_tanh = {REAL_FUNCTION("tanh", tanh, tanh_gradient)};
const Op op_sigmoid = {REAL_FUNCTION("sigmoid", sigmoid, sigmoid_gradient)};
const Op op_erf = {REAL_FUNCTION("erf", erf, erf_gradient)};

static Node *decompose_rsqrt(Builder *b, const Node *y) {
    return ir_from(b, 1, &op_div, ir_sqrt(b, y->in[0]));
}

static Node *rsqrt_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, ir_scale(b, g, -0.5), ir_mul(b, y, ir_square(b, y)));
}

static const Op op_rsqrt = {"rsqrt",
                            .operands = "x",
                            .promotion = PROMOTE_TO_FLOAT,
                            .lower = lower_pointwise,
                            .infer = infer_float,
                            .gradient = rsqrt_gradient,
                            .decompose = decompose_rsqrt};

// exp(x) - 1 would cancel near 0.
static Node *decompose_expm1(Builder *b, const Node *y) {
    Node *x = y->in[0];
    return ir_mul(b, ir_unary(b, &op_tanh, ir_scale(b, x, 0.5)), ir_shift(b, ir_exp(b, x), 1));
}

static Node *expm1_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, g, ir_exp(b, y->in[0]));
}

static const Op op_expm1 = {"expm1",
                            .operands = "x",
                            .promotion = PROMOTE_TO_FLOAT,
                            .lower = lower_pointwise,
                            .infer = infer_float,
                            .gradient = expm1_gradient,
                            .decompose = decompose_expm1};

static Scalar negate(const Scalar *x, DType dtype) {
    return dtype == F32 ? (Scalar){.f = -x->f} : (Scalar){.i = (int64_t) - (uint64_t)x->i};
}
static Node *neg_gradient(Builder *b, Node *y, Node *g, int operand) { return ir_neg(b, g); }
static Node *simplify_neg(Builder *b, const Node *y) {
    return y->in[0]->op == &op_neg ? y->in[0]->in[0] : NULL;
}

const Op op_neg = {"neg",
                   KIND_POINTWISE,
                   .operands = "x",
                   .lower = lower_pointwise,
                   .infer = infer_number,
                   .gradient = neg_gradient,
                   .simplify = simplify_neg,
                   .scalar = negate};

static Scalar absolute(const Scalar *x, DType dtype) {
    if (dtype == F32) return (Scalar){.f = fabs(x->f)};
    return x->i < 0 ? negate(x, dtype) : *x;
}

static Node *abs_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *x = y->in[0];
    return ir_where(b, ir_with(b, &op_lt, x, 0), ir_neg(b, g), ir_keep_if(b, ir_from(b, 0, &op_lt, x), g));
}

const Op op_abs = {"abs",
                   KIND_POINTWISE,
                   .operands = "x",
                   .lower = lower_pointwise,
                   .infer = infer_number,
                   .gradient = abs_gradient,
                   .scalar = absolute};

static bool infer_same(Builder *b, Node *y) { return set_type(y, y->in[0]->dtype, y->in[0]->shape); }
static Scalar same(const Scalar *x, DType dtype) { return *x; }
static Node *its_operand(Builder *b, const Node *y) { return y->in[0]; }

static Node *simplify_copy(Builder *b, const Node *y) {
    const Node *base = y->in[0];
    while (base->op->kind == KIND_VIEW || base->op == &op_cast) base = base->in[0];
    return base->op->kind == KIND_STORED ? NULL : y->in[0];
}

// Puts a value in memory of its own.
const Op op_copy = {"copy",
                    KIND_POINTWISE,
                    .operands = "x",
                    .infer = infer_same,
                    .gradient = pass_gradient,
                    .simplify = simplify_copy,
                    .scalar = same,
                    .is_identity = true,
                    .owns_memory = true,
                    .passes_values = true};
const Op op_detach = {"detach",
                      .operands = "x",
                      .lower = lower_pointwise,
                      .infer = infer_same,
                      .gradient = no_gradient,
                      .decompose = its_operand};

const Op *const unary_ops[] = {&op_neg,  &op_abs,   &op_exp,    &op_expm1, &op_log,  &op_log1p,
                               &op_sqrt, &op_rsqrt, &op_sin,    &op_cos,   &op_tanh, &op_sigmoid,
                               &op_erf,  &op_copy,  &op_detach, NULL};
