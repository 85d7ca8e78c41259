// Activations. Each has its own gradient, which needs only the input or only the output.
#include <math.h>

#include "ir/ops/rules.h"

#define ACTIVATION(op_name)                                                                                  \
    op_name, .operands = "x", .promotion = PROMOTE_TO_FLOAT, .lower = lower_pointwise, .infer = infer_float

static Node *sigmoid(Builder *b, Node *x) { return ir_unary(b, &op_sigmoid, x); }

static Node *decompose_relu(Builder *b, const Node *y) { return ir_with(b, &op_maximum, y->in[0], 0); }
static Node *relu_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_zero_if(b, ir_with(b, &op_le, y, 0), g);
}

const Op op_relu = {"relu",
                    .operands = "x",
                    .lower = lower_pointwise,
                    .infer = infer_number,
                    .gradient = relu_gradient,
                    .decompose = decompose_relu};

// The slope of x * s, where s = sigmoid(u) and u has the slope `inner`.
static Node *gated_slope(Builder *b, Node *x, Node *s, Node *inner) {
    return ir_mul(b, s, ir_shift(b, ir_mul(b, ir_mul(b, x, ir_from(b, 1, &op_sub, s)), inner), 1));
}

static Node *decompose_silu(Builder *b, const Node *y) { return ir_mul(b, y->in[0], sigmoid(b, y->in[0])); }

static Node *silu_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *x = y->in[0];
    return ir_mul(b, g, gated_slope(b, x, sigmoid(b, x), ir_like(b, x, 1)));
}

static const Op op_silu = {ACTIVATION("silu"), .gradient = silu_gradient, .decompose = decompose_silu};

static Node *decompose_softplus(Builder *b, const Node *y) {
    Node *x = y->in[0];
    return ir_where(b, ir_from(b, 20, &op_lt, x), x, ir_unary(b, &op_log1p, ir_exp(b, x)));
}

static Node *softplus_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_mul(b, g, sigmoid(b, y->in[0]));
}

static const Op op_softplus = {ACTIVATION("softplus"), .gradient = softplus_gradient,
                               .decompose = decompose_softplus};

// The tanh form, through (1 + tanh u) / 2 = sigmoid(2u), where 2u = LINEAR x + CUBIC x^3.
static const double GELU_LINEAR = 2 * M_2_SQRTPI * M_SQRT1_2,
                    GELU_CUBIC = 2 * M_2_SQRTPI * M_SQRT1_2 * 0.044715;
static const char *const gelu_forms[] = {"none", "tanh", NULL};

// The factor that gelu multiplies x by.
static Node *gelu_gate(Builder *b, const Node *y) {
    Node *x = y->in[0];
    if (y->attrs[0].i)
        return sigmoid(b, ir_mul(b, x, ir_shift(b, ir_scale(b, ir_square(b, x), GELU_CUBIC), GELU_LINEAR)));
    return ir_shift(b, ir_scale(b, ir_unary(b, &op_erf, ir_scale(b, x, M_SQRT1_2)), 0.5), 0.5);
}

static Node *decompose_gelu(Builder *b, const Node *y) { return ir_mul(b, y->in[0], gelu_gate(b, y)); }

static Node *decompose_gelu_backward(Builder *b, const Node *y) {
    Node *x = y->in[0], *g = y->in[1], *gate = gelu_gate(b, y), *square = ir_square(b, x);
    if (y->attrs[0].i)
        return ir_mul(b, g,
                      gated_slope(b, x, gate, ir_shift(b, ir_scale(b, square, 3 * GELU_CUBIC), GELU_LINEAR)));
    Node *density = ir_scale(b, ir_exp(b, ir_scale(b, square, -0.5)), M_2_SQRTPI * M_SQRT1_2 / 2);
    return ir_mul(b, g, ir_add(b, gate, ir_mul(b, x, density)));
}

// Its operands are gelu's, and the gradient of its result. It stays whole so that a gemm can take it.
const Op op_gelu_backward = {"gelu_backward",
                             TAKES({"approximate", ATTR_WORD, .words = gelu_forms}),
                             .operands = "x, gradient",
                             .infer = infer_float,
                             .gradient = not_differentiable,
                             .decompose = decompose_gelu_backward};

static Node *gelu_gradient(Builder *b, Node *y, Node *g, int operand) {
    return emit(b, (Call){&op_gelu_backward, OPERANDS(y->in[0], g), ATTRS(y->attrs[0])});
}

const Op op_gelu = {ACTIVATION("gelu"), TAKES({"approximate", ATTR_WORD, .words = gelu_forms}),
                    .gradient = gelu_gradient, .decompose = decompose_gelu};

enum { CLAMP_MIN, CLAMP_MAX };

static Node *lower_clamp(Builder *b, const Call *call) {
    const Attr *low = &call->attrs[CLAMP_MIN], *high = &call->attrs[CLAMP_MAX];
    if (!low->given && !high->given) return reject(b, "clamp needs 'min' or 'max'");
    Node *x = call->in[0];
    if ((low->given && !low->whole) || (high->given && !high->whole)) x = ir_cast(b, x, F32);
    return emit(b, (Call){call->op, OPERANDS(x->dtype == BOOL ? ir_cast(b, x, I64) : x), ATTRS(*low, *high)});
}

static Node *decompose_clamp(Builder *b, const Node *y) {
    Node *x = y->in[0];
    double limit = x->dtype == I32 ? 0x1p31 : INFINITY; // a bound beyond the type's range must not wrap
    if (y->attrs[CLAMP_MIN].given)
        x = ir_with(b, &op_maximum, x, fmaxl(attr_number(&y->attrs[CLAMP_MIN]), -limit));
    if (y->attrs[CLAMP_MAX].given)
        x = ir_with(b, &op_minimum, x, fminl(attr_number(&y->attrs[CLAMP_MAX]), limit - 1));
    return x;
}

static Node *clamp_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *above_min = ir_from(b, y->attrs[CLAMP_MIN].f, &op_le, y->in[0]);
    return ir_keep_if(
        b, ir_binary(b, &op_and, above_min, ir_with(b, &op_le, y->in[0], y->attrs[CLAMP_MAX].f)), g);
}

static const Op op_clamp = {"clamp",
                            TAKES({"min", ATTR_NUMBER, -INFINITY}, {"max", ATTR_NUMBER, INFINITY}),
                            .operands = "x",
                            .lower = lower_clamp,
                            .infer = infer_number,
                            .gradient = clamp_gradient,
                            .decompose = decompose_clamp};

const Op *const activation_ops[] = {&op_relu,          &op_silu,  &op_softplus, &op_gelu,
                                    &op_gelu_backward, &op_clamp, NULL};
