// Whole numbers: rounding, signs, division that rounds, remainders and bits.
#include "ir/ops/rounding.h"

#include <math.h>

#include "ir/ops/rules.h"

static Scalar nearest(const Scalar *x, DType dtype) { return (Scalar){.f = nearbyint(x->f)}; }

static const Op op_nearest = {
    "nearest",        KIND_POINTWISE, .operands = "x", .infer = infer_float, .gradient = no_gradient,
    .scalar = nearest};

Node *ir_nearest(Builder *b, Node *x) { return ir_unary(b, &op_nearest, x); }

Node *ir_floor(Builder *b, Node *x) {
    Node *near = ir_nearest(b, x);
    return ir_where(b, ir_binary(b, &op_lt, x, near), ir_shift(b, near, -1), near);
}

// By way of the floor, so that -0.7 gives -0.
Node *ir_ceil(Builder *b, Node *x) { return ir_neg(b, ir_floor(b, ir_neg(b, x))); }

Node *ir_trunc(Builder *b, Node *x) {
    return ir_where(b, ir_with(b, &op_lt, x, 0), ir_ceil(b, x), ir_floor(b, x));
}

static Node *rounded_by(Builder *b, Node *x, Node *(*round_floats)(Builder *, Node *)) {
    return x->dtype == F32 ? round_floats(b, x) : x;
}

static Node *lower_floor(Builder *b, const Call *call) { return rounded_by(b, call->in[0], ir_floor); }
static Node *lower_ceil(Builder *b, const Call *call) { return rounded_by(b, call->in[0], ir_ceil); }
static Node *lower_trunc(Builder *b, const Call *call) { return rounded_by(b, call->in[0], ir_trunc); }

static Node *lower_round(Builder *b, const Call *call) {
    enum { MOST_DECIMALS = 38 };
    Node *x = call->in[0];
    int64_t decimals = call->attrs[0].i;
    if (!decimals) return rounded_by(b, x, ir_nearest);
    if (!require_float(b, x, "with decimals, the operand")) return &b->placeholder;
    if (decimals < -MOST_DECIMALS || decimals > MOST_DECIMALS)
        return reject(b, "decimals must be from %d to %d", -MOST_DECIMALS, MOST_DECIMALS);
    double power = pow(10, fabs((double)decimals));
    const Op *there = decimals > 0 ? &op_mul : &op_div, *back = decimals > 0 ? &op_div : &op_mul;
    return ir_with(b, back, ir_nearest(b, ir_with(b, there, x, power)), power);
}

static const Op op_floor = {"floor", .operands = "x", .lower = lower_floor};
static const Op op_ceil = {"ceil", .operands = "x", .lower = lower_ceil};
static const Op op_trunc = {"trunc", .operands = "x", .lower = lower_trunc};
static const Op op_round = {"round", TAKES({"decimals"}), .operands = "x", .lower = lower_round};

static Node *lower_sign(Builder *b, const Call *call) {
    Node *x = call->in[0];
    if (x->dtype == BOOL) return x;
    Node *above = ir_from(b, 0, &op_lt, x), *below = ir_with(b, &op_lt, x, 0);
    return ir_sub(b, ir_cast(b, above, x->dtype), ir_cast(b, below, x->dtype));
}

static const Op op_sign = {"sign", .operands = "x", .lower = lower_sign};

// Division. The primitives are C's, which round towards zero. An integer divided by 0 gives 0, and leaves 0.

static bool infer_integer(Builder *b, Node *y) {
    return require_integer(b, y->in[0], "each operand") && infer_number(b, y);
}

static Scalar quotient(const Scalar *x, DType dtype) {
    if (x[1].i == -1) return op_mul.scalar(x, dtype); // the lowest integer would overflow
    return (Scalar){.i = x[1].i ? x[0].i / x[1].i : 0};
}

static const Op op_quotient = {
    "quotient",        KIND_POINTWISE, .operands = "x, y", .infer = infer_integer, .gradient = no_gradient,
    .scalar = quotient};

static Scalar rest(const Scalar *x, DType dtype) {
    if (dtype == F32) return (Scalar){.f = fmod(x[0].f, x[1].f)};
    return (Scalar){.i = x[1].i && x[1].i != -1 ? x[0].i % x[1].i : 0};
}

static Node *fmod_gradient(Builder *b, Node *y, Node *g, int operand) {
    return operand ? ir_neg(b, ir_mul(b, g, ir_trunc(b, ir_div(b, y->in[0], y->in[1])))) : g;
}

static bool check_divisor(Builder *b, const Node *divisor) {
    return divisor->dtype == F32 || !is_full_of(divisor, 0) || REJECT(b, "an integer is divided by zero");
}

static Node *lower_fmod(Builder *b, const Call *call) {
    return check_divisor(b, call->in[1]) ? lower_pointwise(b, call) : &b->placeholder;
}

static const Op op_fmod = {"fmod",
                           KIND_POINTWISE,
                           .operands = "x, y",
                           .promotion = PROMOTE,
                           .lower = lower_fmod,
                           .infer = infer_number,
                           .gradient = fmod_gradient,
                           .scalar = rest};

// Where rounding the quotient down differs from rounding it towards zero.
static Node *is_of_other_sign(Builder *b, Node *left_over, Node *divisor) {
    return ir_where(b, ir_with(b, &op_lt, divisor, 0), ir_from(b, 0, &op_lt, left_over),
                    ir_with(b, &op_lt, left_over, 0));
}

static Node *lower_remainder(Builder *b, const Call *call) {
    Node *divisor = call->in[1];
    if (!check_divisor(b, divisor)) return &b->placeholder;
    Node *left_over = ir_binary(b, &op_fmod, call->in[0], divisor);
    return ir_where(b, is_of_other_sign(b, left_over, divisor), ir_add(b, left_over, divisor), left_over);
}

static const Op op_remainder = {"remainder", .operands = "x, y", .promotion = PROMOTE,
                                .lower = lower_remainder};

// The remainder comes off before floats are divided, since their rounded quotient may be a whole number that
// the exact one falls short of.
static Node *lower_floor_divide(Builder *b, const Call *call) {
    Node *x = call->in[0], *y = call->in[1];
    if (!check_divisor(b, y)) return &b->placeholder;
    Node *left_over = ir_binary(b, &op_fmod, x, y);
    Node *whole = x->dtype == F32 ? ir_nearest(b, ir_div(b, ir_sub(b, x, left_over), y))
                                  : ir_binary(b, &op_quotient, x, y);
    whole = ir_where(b, is_of_other_sign(b, left_over, y), ir_shift(b, whole, -1), whole);
    if (x->dtype != F32) return whole;
    return ir_where(b, ir_with(b, &op_eq, y, 0), ir_detach(b, ir_div(b, x, y)), whole);
}

static const Op op_floor_divide = {"floor_divide", .operands = "x, y", .promotion = PROMOTE,
                                   .lower = lower_floor_divide};

enum { TOWARDS_ZERO, DOWNWARDS };
static const char *const rounding_modes[] = {"trunc", "floor", NULL};

static Node *lower_divide(Builder *b, const Call *call) {
    Node *x = call->in[0], *y = call->in[1];
    if (call->attrs[0].i == DOWNWARDS) return lower_floor_divide(b, call);
    if (!check_divisor(b, y)) return &b->placeholder;
    return x->dtype == F32 ? ir_trunc(b, ir_div(b, x, y)) : ir_binary(b, &op_quotient, x, y);
}

static const Op op_divide = {"divide",
                             TAKES({"rounding_mode", ATTR_WORD, .required = true, .words = rounding_modes}),
                             .operands = "x, y", .promotion = PROMOTE, .lower = lower_divide};

// Bits

static Scalar shared_bits(const Scalar *x, DType dtype) { return (Scalar){.i = x[0].i & x[1].i}; }

static Node *lower_bitwise_and(Builder *b, const Call *call) {
    return call->in[0]->dtype == BOOL ? ir_binary(b, &op_and, call->in[0], call->in[1])
                                      : lower_pointwise(b, call);
}

static const Op op_bitwise_and = {"bitwise_and",
                                  KIND_POINTWISE,
                                  .operands = "x, y",
                                  .promotion = PROMOTE,
                                  .lower = lower_bitwise_and,
                                  .infer = infer_integer,
                                  .gradient = no_gradient,
                                  .scalar = shared_bits};

static Node *without_bits(Builder *b, Node *x, Node *bits) {
    return ir_sub(b, x, ir_binary(b, &op_bitwise_and, x, bits));
}

static Node *lower_bitwise_or(Builder *b, const Call *call) {
    Node *x = call->in[0], *y = call->in[1];
    return x->dtype == BOOL ? ir_binary(b, &op_or, x, y) : ir_add(b, without_bits(b, x, y), y);
}

static Node *lower_bitwise_xor(Builder *b, const Call *call) {
    Node *x = call->in[0], *y = call->in[1];
    if (x->dtype == BOOL) return ir_where(b, x, ir_unary(b, &op_not, y), y);
    return ir_add(b, without_bits(b, x, y), without_bits(b, y, x));
}

static const Op op_bitwise_or = {"bitwise_or", .operands = "x, y", .promotion = PROMOTE,
                                 .lower = lower_bitwise_or};
static const Op op_bitwise_xor = {"bitwise_xor", .operands = "x, y", .promotion = PROMOTE,
                                  .lower = lower_bitwise_xor};

const Op *const rounding_ops[] = {&op_nearest,    &op_floor,        &op_ceil,     &op_trunc,
                                  &op_sign,       &op_round,        &op_quotient, &op_fmod,
                                  &op_remainder,  &op_floor_divide, &op_divide,   &op_bitwise_and,
                                  &op_bitwise_or, &op_bitwise_xor,  NULL};
