// Reductions, and the softmax family that is built on them.
#include <math.h>

#include "ir/ops/rules.h"

#define REDUCTION_ATTRS                                                                                      \
    {"dim", ATTR_INTS}, { "keepdim", ATTR_BOOL }

Axes reduced_axes(const Node *reduction) {
    Axes axes = 0;
    for (int i = 0; i < reduction->attrs[REDUCE_DIM].count; i++)
        axes |= axis_bit((int)reduction->attrs[REDUCE_DIM].ints[i]);
    return axes;
}

static int64_t count_over(const Node *x, Axes axes) {
    int64_t count = 1;
    for (int i = 0; i < x->shape.rank; i++)
        if (axes & axis_bit(i)) count *= x->shape.dims[i];
    return count;
}

static Node *emit_over(Builder *b, const Op *op, Node *x, Axes axes, int64_t block) {
    int64_t dims[MAX_RANK];
    int count = 0;
    for (int i = 0; i < x->shape.rank; i++)
        if (axes & axis_bit(i)) dims[count++] = i;
    return emit(b, (Call){op, OPERANDS(x), ATTRS(ints_attr(dims, count), int_attr(true), int_attr(block))});
}

Node *ir_reduce(Builder *b, const Op *op, Node *x, Axes axes) {
    return count_over(x, axes) == 1 ? x : emit_over(b, op, x, axes, 0);
}
Node *ir_reduce_blocks(Builder *b, const Op *op, Node *x, int64_t block) {
    return emit_over(b, op, x, axis_bit(0), block);
}
Node *ir_mean(Builder *b, Node *x, Axes axes) {
    return ir_with(b, &op_div, ir_sum(b, x, axes), (double)count_over(x, axes));
}

Scalar reduction_neutral(const Op *op, DType dtype) {
    if (dtype == F32) return (Scalar){.f = op->neutral};
    int64_t largest = dtype == I32 ? INT32_MAX : INT64_MAX;
    return (Scalar){.i = op->neutral > 0 ? largest : op->neutral < 0 ? -largest - 1 : 0};
}

static bool infer_reduce(Builder *b, Node *y) {
    if (!infer_number(b, y)) return false;
    int64_t block = y->attrs[REDUCE_BLOCK].i;
    for (int i = 0; i < y->shape.rank; i++)
        if (reduced_axes(y) & axis_bit(i)) y->shape.dims[i] = block ? ceil_div(y->shape.dims[i], block) : 1;
    return true;
}

static Node *simplify_reduce(Builder *b, const Node *y) {
    return node_size(y->in[0]) ? NULL
                               : ir_full_scalar(b, y->shape, y->dtype, reduction_neutral(y->op, y->dtype));
}

static void evaluate_reduce(const Evaluation *e) {
    const Node *y = e->node, *x = y->in[0];
    for (int64_t i = 0; i < node_size(y); i++) e->out[i] = reduction_neutral(y->op, y->dtype);
    for (int64_t i = 0; i < node_size(x); i++) {
        int64_t rest = i, to = 0, stride = 1;
        for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
            int64_t at = rest % x->shape.dims[axis], block = y->attrs[REDUCE_BLOCK].i;
            if (reduced_axes(y) & axis_bit(axis)) at = block ? at / block : 0;
            to += at * stride;
            stride *= y->shape.dims[axis];
            rest /= x->shape.dims[axis];
        }
        e->out[to] = y->op->combine->scalar((Scalar[]){e->out[to], e->in[0][i]}, y->dtype);
    }
}

// Resolves `dim` and `keepdim` around a reduction that keeps its axes.
static Node *lower_reduction(Builder *b, const Call *call, Node *(*reduce)(Builder *, const Call *, Axes)) {
    Axes axes;
    if (!resolve_axes(b, &call->attrs[REDUCE_DIM], call->in[0]->shape.rank, &axes)) return &b->placeholder;
    Node *y = reduce(b, call, axes);
    Shape shape = y->shape;
    for (int i = shape.rank - 1; i >= 0 && !call->attrs[REDUCE_KEEPDIM].i; i--)
        if (axes & axis_bit(i)) shape = shape_remove(shape, i);
    return ir_reshape(b, y, shape);
}

// A sum starts from +0, which shows when its only term is -0.
static Node *sum_over(Builder *b, const Call *call, Axes axes) {
    Node *x = ir_cast(b, call->in[0], call->in[0]->dtype == F32 ? F32 : I64);
    return count_over(x, axes) == 1 ? ir_with(b, &op_add, x, 0) : ir_sum(b, x, axes);
}

static Node *lower_sum(Builder *b, const Call *call) { return lower_reduction(b, call, sum_over); }
static Node *sum_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_broadcast(b, g, y->in[0]->shape);
}

static Node *as_number(Builder *b, Node *x) { return x->dtype == BOOL ? ir_cast(b, x, I32) : x; }

static Node *extreme_over(Builder *b, const Call *call, Axes axes) {
    Node *x = call->in[0];
    if (!count_over(x, axes)) return reject(b, "cannot take %s over no elements", call->op->name);
    return ir_cast(b, ir_reduce(b, call->op, as_number(b, x), axes), x->dtype);
}

static Node *lower_extreme(Builder *b, const Call *call) { return lower_reduction(b, call, extreme_over); }

// Ties share the gradient equally.
static Node *extreme_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *hit = ir_cast(b, ir_binary(b, &op_eq, y->in[0], y), F32);
    return ir_mul(b, ir_div(b, g, ir_sum(b, hit, reduced_axes(y))), hit);
}

static int reduction_factor(const Node *y, int slot, int axis) {
    return slot == RESULT && reduced_axes(y) & axis_bit(axis) ? WHOLE : axis;
}

#define REDUCTION(op_name, joined_by, neutral_element)                                                       \
    op_name, KIND_REDUCE, TAKES(REDUCTION_ATTRS, {"block", .internal = true}),                               \
        .operands = "x", .infer = infer_reduce, .simplify = simplify_reduce, .combine = &(joined_by),        \
        .neutral = (neutral_element), .factor = reduction_factor, .evaluate = evaluate_reduce

const Op op_sum = {REDUCTION("sum", op_add, 0), .lower = lower_sum, .gradient = sum_gradient, .linear = true};
const Op op_amax = {REDUCTION("amax", op_maximum, -INFINITY), .lower = lower_extreme,
                    .gradient = extreme_gradient};
const Op op_amin = {REDUCTION("amin", op_minimum, INFINITY), .lower = lower_extreme,
                    .gradient = extreme_gradient};

static Node *mean_over(Builder *b, const Call *call, Axes axes) {
    if (!require_float(b, call->in[0], "the operand")) return &b->placeholder;
    return ir_with(b, &op_div, sum_over(b, call, axes), (double)count_over(call->in[0], axes));
}

static Node *lower_mean(Builder *b, const Call *call) { return lower_reduction(b, call, mean_over); }
static const Op op_mean = {"mean", TAKES(REDUCTION_ATTRS), .operands = "x", .lower = lower_mean};

// The first position of the maximum, where NaN counts as the largest value.
static Node *argmax_over(Builder *b, const Call *call, Axes axes) {
    Node *x = as_number(b, call->in[0]);
    if (!count_over(x, axes)) return reject(b, "cannot take argmax over no elements");
    if (call->attrs[REDUCE_DIM].count > 1) return reject(b, "argmax takes one dim, or none");
    Node *position =
        axes == all_axes(x) ? ir_positions(b, x->shape) : ir_coordinates(b, x->shape, __builtin_ctz(axes));
    Node *hit = ir_binary(b, &op_or, ir_binary(b, &op_eq, x, ir_reduce(b, &op_amax, x, axes)),
                          ir_binary(b, &op_ne, x, x));
    Node *candidates = ir_where(b, hit, position, ir_like(b, position, (double)count_over(x, axes)));
    return ir_cast(b, ir_reduce(b, &op_amin, candidates, axes), I64);
}

static Node *lower_argmax(Builder *b, const Call *call) { return lower_reduction(b, call, argmax_over); }
static const Op op_argmax = {"argmax", TAKES(REDUCTION_ATTRS), .operands = "x", .lower = lower_argmax};

// The deviations sum to zero, so no gradient flows through the mean.
static Node *var_over(Builder *b, const Call *call, Axes axes) {
    Node *x = call->in[0];
    if (!require_float(b, x, "the operand")) return &b->placeholder;
    Node *deviation = ir_sub(b, x, ir_detach(b, ir_mean(b, x, axes)));
    return ir_with(b, &op_div, ir_sum(b, ir_square(b, deviation), axes),
                   fmax((double)count_over(x, axes) - call->attrs[2].f, 0));
}

// Where the result is 0 its gradient is too, so the square root must not see a 0.
static Node *std_over(Builder *b, const Call *call, Axes axes) {
    Node *variance = var_over(b, call, axes), *flat = ir_with(b, &op_eq, variance, 0);
    return ir_zero_if(b, flat, ir_sqrt(b, ir_where(b, flat, ir_like(b, variance, 1), variance)));
}

static Node *lower_var(Builder *b, const Call *call) { return lower_reduction(b, call, var_over); }
static Node *lower_std(Builder *b, const Call *call) { return lower_reduction(b, call, std_over); }
static const Op op_var = {"var", TAKES(REDUCTION_ATTRS, {"correction", ATTR_NUMBER, 1}), .operands = "x",
                          .lower = lower_var};
static const Op op_std = {"std", TAKES(REDUCTION_ATTRS, {"correction", ATTR_NUMBER, 1}), .operands = "x",
                          .lower = lower_std};

static Node *logsumexp_over(Builder *b, const Call *call, Axes axes) {
    Node *x = call->in[0], *peak = ir_reduce(b, &op_amax, x, axes);
    Node *shift = ir_detach(b, ir_zero_if(b, ir_with(b, &op_eq, ir_unary(b, &op_abs, peak), INFINITY), peak));
    return ir_add(b, shift, ir_log(b, ir_sum(b, ir_exp(b, ir_sub(b, x, shift)), axes)));
}

static Node *lower_logsumexp(Builder *b, const Call *call) {
    return lower_reduction(b, call, logsumexp_over);
}
static const Op op_logsumexp = {"logsumexp", TAKES(REDUCTION_ATTRS), .operands = "x",
                                .promotion = PROMOTE_TO_FLOAT, .lower = lower_logsumexp};

static Node *below_peak(Builder *b, Node *x, Axes axes) {
    return ir_sub(b, x, ir_reduce(b, &op_amax, x, axes));
}

static Node *lower_along_axis(Builder *b, const Call *call) {
    int axis;
    if (!resolve_axis(b, call->attrs[0].i, call->in[0]->shape.rank, &axis)) return &b->placeholder;
    return emit(b, (Call){call->op, 1, call->in, ATTRS(int_attr(axis))});
}

static Axes softmax_axes(const Node *y) { return axis_bit(node_axis(y)) & all_axes(y); }

static Node *decompose_softmax(Builder *b, const Node *y) {
    Node *weight = ir_exp(b, below_peak(b, y->in[0], softmax_axes(y)));
    return ir_mul(b, weight, ir_from(b, 1, &op_div, ir_sum(b, weight, softmax_axes(y))));
}

static Node *softmax_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, y, ir_sub(b, g, ir_sum(b, ir_mul(b, g, y), softmax_axes(y))));
}

static const Op op_softmax = {"softmax",
                              TAKES({"dim", .required = true}),
                              .operands = "x",
                              .lower = lower_along_axis,
                              .infer = infer_float,
                              .gradient = softmax_gradient,
                              .decompose = decompose_softmax,
                              .mixes_elements = true};

// The result does not depend on the shift, so autodiff need not follow it.
LogSoftmax ir_log_softmax(Builder *b, Node *x, Axes axes) {
    Node *shifted = ir_sub(b, x, ir_detach(b, ir_reduce(b, &op_amax, x, axes)));
    return (LogSoftmax){shifted, ir_log(b, ir_sum(b, ir_exp(b, shifted), axes))};
}

static Node *lower_log_softmax(Builder *b, const Call *call) {
    Node *x = call->in[0];
    int axis;
    if (!require_float(b, x, "the operand") || !resolve_axis(b, call->attrs[0].i, x->shape.rank, &axis))
        return &b->placeholder;
    LogSoftmax parts = ir_log_softmax(b, x, axis_bit(axis) & all_axes(x));
    return ir_sub(b, parts.shifted, parts.log_total);
}

static const Op op_log_softmax = {"log_softmax", TAKES({"dim", .required = true}), .operands = "x",
                                  .lower = lower_log_softmax};

const Op *const reduce_ops[] = {&op_sum, &op_mean,      &op_amax,    &op_amin,        &op_argmax, &op_var,
                                &op_std, &op_logsumexp, &op_softmax, &op_log_softmax, NULL};
