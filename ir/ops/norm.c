// Normalisation over some axes, and the layers that do it over the last.
#include "ir/ops/rules.h"

enum { NORM_EPS, NORM_CENTERED, NORM_AXES };

static Axes normalized_axes(const Node *y) { return (Axes)y->attrs[NORM_AXES].i; }

static Node *deviation(Builder *b, const Node *y) {
    Node *x = y->in[0];
    return y->attrs[NORM_CENTERED].i ? ir_sub(b, x, ir_mean(b, x, normalized_axes(y))) : x;
}

static Node *inverse_spread(Builder *b, const Node *y) {
    Node *variance = ir_mean(b, ir_square(b, deviation(b, y)), normalized_axes(y));
    return ir_from(b, 1, &op_div, ir_sqrt(b, ir_shift(b, variance, y->attrs[NORM_EPS].f)));
}

static Node *decompose_normalize(Builder *b, const Node *y) {
    return ir_mul(b, deviation(b, y), inverse_spread(b, y));
}

static bool is_constant_along(const Node *x, Axes axes) {
    bool is_constant = x->op == &op_expand;
    for (int i = 0; is_constant && i < x->shape.rank; i++)
        is_constant = !(axes & axis_bit(i)) || x->in[0]->shape.dims[i] == 1;
    return is_constant;
}

// The row statistics built here merge with the forward pass's, once that is decomposed. A batch norm's weight
// stays outside the sums, which are then those of its own gradient and the bias's.
static Node *normalize_gradient(Builder *b, Node *y, Node *g, int operand) {
    if (g->op == &op_mul && is_constant_along(g->in[1], normalized_axes(y)))
        return ir_mul(b, normalize_gradient(b, y, g->in[0], operand), g->in[1]);
    Node *along_y = ir_mul(b, y, ir_mean(b, ir_mul(b, g, y), normalized_axes(y)));
    if (y->attrs[NORM_CENTERED].i) g = ir_sub(b, g, ir_mean(b, g, normalized_axes(y)));
    return ir_mul(b, ir_sub(b, g, along_y), inverse_spread(b, y));
}

static bool infer_normalize(Builder *b, Node *y) {
    return infer_float(b, y) &&
           (!(y->attrs[NORM_AXES].i & ~(int64_t)all_axes(y)) || REJECT(b, "there is no such axis"));
}

// `axes` has bit i for axis i.
static const Op op_normalize = {"normalize",
                                TAKES({"eps", ATTR_NUMBER}, {"centered", ATTR_BOOL}, {"axes"}),
                                .operands = "x",
                                .infer = infer_normalize,
                                .gradient = normalize_gradient,
                                .decompose = decompose_normalize,
                                .mixes_elements = true};

Node *ir_normalize(Builder *b, Node *x, Axes axes, double eps) {
    return emit(b,
                (Call){&op_normalize, OPERANDS(x), ATTRS(number_attr(eps), int_attr(true), int_attr(axes))});
}

static Node *lower_norm(Builder *b, const Call *call, bool centered) {
    Node *x = call->in[0];
    if (!x->shape.rank) return reject(b, "cannot normalise a scalar");
    if (!require_float(b, x, "the input")) return &b->placeholder;
    if (call->attrs[NORM_EPS].f < 0) return reject(b, "eps must not be negative");
    for (int i = 1; i < call->count; i++)
        if (!shape_equal(call->in[i]->shape, SHAPE(shape_last(x->shape))))
            return reject(b, "the %s must have the shape [%" PRId64 "]", i == 1 ? "weight" : "bias",
                          shape_last(x->shape));
    Node *y = emit(b, (Call){&op_normalize, OPERANDS(x),
                             ATTRS(call->attrs[NORM_EPS], int_attr(centered), int_attr(last_axis(x)))});
    if (call->count > 1) y = ir_mul(b, y, call->in[1]);
    return call->count > 2 ? ir_add(b, y, call->in[2]) : y;
}

static Node *lower_layer_norm(Builder *b, const Call *call) { return lower_norm(b, call, true); }
static Node *lower_rms_norm(Builder *b, const Call *call) { return lower_norm(b, call, false); }

static const Op op_layer_norm = {"layer_norm", TAKES({"eps", ATTR_NUMBER, 1e-5}),
                                 .operands = "x, weight?, bias?", .promotion = PROMOTE,
                                 .lower = lower_layer_norm};
static const Op op_rms_norm = {"rms_norm", TAKES({"eps", ATTR_NUMBER, 1e-6}), .operands = "x, weight?",
                               .promotion = PROMOTE, .lower = lower_rms_norm};

const Op *const norm_ops[] = {&op_normalize, &op_layer_norm, &op_rms_norm, NULL};
