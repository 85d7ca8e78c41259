// Arithmetic on two operands.
#include <math.h>

#include "ir/ops/rules.h"

static Scalar real(double value) { return (Scalar){.f = value}; }

// Integers wrap, as they do in kernels.
static Scalar wrapped(uint64_t value, DType dtype) {
    return (Scalar){.i = dtype == I32 ? (int32_t)value : (int64_t)value};
}

// PyTorch computes on bools as on integers, and gives a bool back.
static Node *lower_arithmetic(Builder *b, const Call *call) {
    if (call->in[0]->dtype != BOOL) return lower_pointwise(b, call);
    return ir_cast(b, ir_binary(b, call->op, ir_cast(b, call->in[0], I32), ir_cast(b, call->in[1], I32)),
                   BOOL);
}

#define ARITHMETIC(op_name)                                                                                  \
    op_name, KIND_POINTWISE, .operands = "x, y", .promotion = PROMOTE, .infer = infer_number

static Scalar add(const Scalar *x, DType dtype) {
    return dtype == F32 ? real(x[0].f + x[1].f) : wrapped((uint64_t)x[0].i + (uint64_t)x[1].i, dtype);
}

// -0 + 0 is +0, so the zero that changes nothing is -0 when it is added, and +0 when it is subtracted.
static bool changes_nothing(const Node *node, const Node *operand) {
    if (!is_full_of(operand, 0)) return false;
    if (!keeps_signs_of_zeros(node)) return true;
    bool is_negative = signbit(full_value(operand).f);
    return is_negative == (node->op == &op_add);
}

static Node *simplify_add(Builder *b, const Node *node) {
    Node *x = node->in[0], *y = node->in[1];
    if (changes_nothing(node, x)) return y;
    if (changes_nothing(node, y)) return x;
    if (keeps_signs_of_zeros(node)) return NULL;
    Node *merged = simplify_sum_of_cats(b, x, y);
    return merged ? merged : simplify_sum_with_scatter(b, x, y);
}

const Op op_add = {ARITHMETIC("add"),
                   .lower = lower_arithmetic,
                   .gradient = pass_gradient,
                   .simplify = simplify_add,
                   .scalar = add,
                   .linear = true};

static Scalar subtract(const Scalar *x, DType dtype) {
    return dtype == F32 ? real(x[0].f - x[1].f) : wrapped((uint64_t)x[0].i - (uint64_t)x[1].i, dtype);
}

static Node *sub_gradient(Builder *b, Node *node, Node *g, int operand) { return operand ? ir_neg(b, g) : g; }
static Node *simplify_sub(Builder *b, const Node *node) {
    return changes_nothing(node, node->in[1]) ? node->in[0] : NULL;
}

const Op op_sub = {ARITHMETIC("sub"), .lower = lower_pointwise, .gradient = sub_gradient,
                   .simplify = simplify_sub, .scalar = subtract};

static Scalar multiply(const Scalar *x, DType dtype) {
    return dtype == F32 ? real(x[0].f * x[1].f) : wrapped((uint64_t)x[0].i * (uint64_t)x[1].i, dtype);
}

static Node *mul_gradient(Builder *b, Node *node, Node *g, int operand) {
    return ir_mul(b, g, node->in[1 - operand]);
}

static Node *simplify_mul(Builder *b, const Node *node) {
    return is_full_of(node->in[1], 1) ? node->in[0] : is_full_of(node->in[0], 1) ? node->in[1] : NULL;
}

const Op op_mul = {ARITHMETIC("mul"), .lower = lower_arithmetic, .gradient = mul_gradient,
                   .simplify = simplify_mul, .scalar = multiply};

static Scalar divide(const Scalar *x, DType dtype) { return real(x[0].f / x[1].f); }

static Node *div_gradient(Builder *b, Node *node, Node *g, int operand) {
    Node *y = node->in[1];
    return operand ? ir_neg(b, ir_mul(b, g, ir_div(b, node, y))) : ir_div(b, g, y);
}

// Dividing by a power of two is exactly a multiplication.
static Node *simplify_div(Builder *b, const Node *node) {
    if (node->in[1]->op != &op_full) return NULL;
    int exponent;
    double divisor = full_value(node->in[1]).f;
    bool exact = fabs(frexp(divisor, &exponent)) == 0.5 && exponent > -100 && exponent < 100;
    return exact ? ir_scale(b, node->in[0], 1 / divisor) : NULL;
}

const Op op_div = {"div",
                   KIND_POINTWISE,
                   .operands = "x, y",
                   .promotion = PROMOTE_TO_FLOAT,
                   .lower = lower_pointwise,
                   .infer = infer_float,
                   .gradient = div_gradient,
                   .simplify = simplify_div,
                   .scalar = divide};

static Scalar power(const Scalar *x, DType dtype) {
    if (dtype == F32) return real(pow(x[0].f, x[1].f));
    if (x[1].i < 0 && x[0].i != 1 && x[0].i != -1) return (Scalar){.i = 0};
    uint64_t result = 1, base = (uint64_t)x[0].i;
    for (uint64_t exponent = (uint64_t)x[1].i; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) result *= base;
    return wrapped(result, dtype);
}

static Node *pow_gradient(Builder *b, Node *node, Node *g, int operand) {
    Node *x = node->in[0], *y = node->in[1];
    if (operand == 0) {
        Node *slope = ir_mul(b, y, ir_binary(b, &op_pow, x, ir_shift(b, y, -1)));
        return ir_zero_if(b, ir_with(b, &op_eq, y, 0), ir_mul(b, g, slope));
    }
    Node *flat = ir_binary(b, &op_and, ir_with(b, &op_eq, x, 0), ir_from(b, 0, &op_le, y));
    return ir_mul(b, g, ir_zero_if(b, flat, ir_mul(b, node, ir_log(b, x))));
}

// The exponents that PyTorch also treats specially.
static Node *simplify_pow(Builder *b, const Node *node) {
    Node *x = node->in[0], *y = node->in[1];
    if (is_full_of(y, 0)) return ir_like(b, x, 1);
    if (is_full_of(y, 1)) return x;
    if (is_full_of(y, 2)) return ir_square(b, x);
    if (is_full_of(y, 3)) return ir_mul(b, ir_square(b, x), x);
    if (x->dtype != F32) return NULL;
    bool may_take_roots = !keeps_signs_of_zeros(node);
    if (may_take_roots && is_full_of(y, 0.5)) return ir_sqrt(b, x);
    if ((may_take_roots && is_full_of(y, -0.5)) || is_full_of(y, -1) || is_full_of(y, -2))
        return ir_from(b, 1, &op_div, ir_binary(b, &op_pow, x, ir_neg(b, y)));
    return NULL;
}

// PyTorch takes a square root if the exponent is the number 0.5 or -0.5, and that differs from a power at -0
// and at minus infinity.
static Node *lower_pow(Builder *b, const Call *call) {
    Node *x = call->in[0], *y = call->in[1];
    if (!y->shape.rank && is_full_of(y, 0.5)) return ir_sqrt(b, x);
    if (!y->shape.rank && is_full_of(y, -0.5)) return ir_unary(b, op_find("rsqrt"), x);
    return lower_pointwise(b, call);
}

const Op op_pow = {ARITHMETIC("pow"),        .lower = lower_pow, .gradient = pow_gradient,
                   .simplify = simplify_pow, .scalar = power,    .needs_positive = true};

static Scalar larger(const Scalar *x, DType dtype) {
    return x[dtype == F32 ? x[1].f > x[0].f || isnan(x[1].f) : x[1].i > x[0].i];
}

static Scalar smaller(const Scalar *x, DType dtype) {
    return x[dtype == F32 ? x[1].f < x[0].f || isnan(x[1].f) : x[1].i < x[0].i];
}

// A tie shares the gradient.
static Node *extreme_gradient(Builder *b, Node *node, Node *g, int operand) {
    Node *own = node->in[operand], *other = node->in[1 - operand];
    Node *lost =
        node->op == &op_maximum ? ir_binary(b, &op_lt, own, other) : ir_binary(b, &op_lt, other, own);
    return ir_zero_if(b, lost, ir_where(b, ir_binary(b, &op_eq, own, other), ir_scale(b, g, 0.5), g));
}

const Op op_maximum = {ARITHMETIC("maximum"), .lower = lower_arithmetic, .gradient = extreme_gradient,
                       .scalar = larger};
const Op op_minimum = {ARITHMETIC("minimum"), .lower = lower_arithmetic, .gradient = extreme_gradient,
                       .scalar = smaller};

const Op *const binary_ops[] = {&op_add, &op_sub, &op_mul, &op_div, &op_pow, &op_maximum, &op_minimum, NULL};
