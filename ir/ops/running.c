// Products, and what runs along an axis other than sums: cumprod, cummax, cummin and logcumsumexp.
#include <math.h>

#include "ir/ops/rules.h"

// Each element moves that far along the axis, and `filler` takes the first places.
static Node *delayed(Builder *b, Node *x, int axis, int64_t by, long double filler) {
    Node *start = ir_full(b, shape_with(x->shape, axis, by), x->dtype, filler);
    return ir_cat(b, (Node *[]){start, ir_slice(b, x, axis, 0, x->shape.dims[axis] - by)}, 2, axis);
}

// A scan of the first element alone, which each later one multiplies.
static Node *decompose_cumprod(Builder *b, const Node *y) {
    Node *x = y->in[0], *is_first = ir_with(b, &op_eq, ir_coordinates(b, x->shape, node_axis(y)), 0);
    return ir_scan(b, ir_keep_if(b, is_first, x), ir_zero_if(b, is_first, x), node_axis(y));
}

// The product before an element, times what the products after it pass back. Nothing is divided, so zeros
// need no care.
static Node *cumprod_gradient(Builder *b, Node *y, Node *g, int operand) {
    int axis = node_axis(y);
    Node *next_factors = delayed(b, ir_flip(b, y->in[0], axis), axis, 1, 0);
    Node *from_later = ir_flip(b, ir_scan(b, ir_flip(b, g, axis), next_factors, axis), axis);
    return ir_mul(b, delayed(b, y, axis, 1, 1), from_later);
}

static const Op op_cumprod;

static Node *running_product(Builder *b, Node *x, int axis) {
    x = ir_cast(b, x, x->dtype == F32 ? F32 : I64);
    bool has_several = x->shape.rank && x->shape.dims[axis] > 1;
    return has_several ? emit(b, (Call){&op_cumprod, OPERANDS(x), ATTRS(int_attr(axis))}) : x;
}

static Node *lower_cumprod(Builder *b, const Call *call) {
    int axis;
    if (!resolve_axis(b, call->attrs[0].i, call->in[0]->shape.rank, &axis)) return &b->placeholder;
    return running_product(b, call->in[0], axis);
}

static const Op op_cumprod = {"cumprod",
                              TAKES({"dim", .required = true}),
                              .operands = "x",
                              .lower = lower_cumprod,
                              .infer = infer_number,
                              .gradient = cumprod_gradient,
                              .decompose = decompose_cumprod,
                              .mixes_elements = true};

static Node *product_along(Builder *b, Node *x, int axis) {
    int64_t size = x->shape.dims[axis];
    if (!size) return ir_full(b, shape_with(x->shape, axis, 1), x->dtype, 1);
    return ir_slice(b, running_product(b, x, axis), axis, size - 1, size);
}

static Node *lower_prod(Builder *b, const Call *call) {
    Node *x = ir_cast(b, call->in[0], call->in[0]->dtype == F32 ? F32 : I64);
    Shape shape = x->shape;
    Axes axes;
    if (!resolve_axes(b, &call->attrs[REDUCE_DIM], shape.rank, &axes)) return &b->placeholder;
    for (int axis = shape.rank - 1; axis >= 0 && !builder_failed(b); axis--) {
        if (!(axes & axis_bit(axis))) continue;
        x = product_along(b, x, axis);
        shape = call->attrs[REDUCE_KEEPDIM].i ? shape_with(shape, axis, 1) : shape_remove(shape, axis);
    }
    return ir_reshape(b, x, shape);
}

static const Op op_prod = {"prod", TAKES({"dim", ATTR_INTS}, {"keepdim", ATTR_BOOL}), .operands = "x",
                           .lower = lower_prod};

// The rest go by doubling: after each round an element has met twice as many of those before it.

// The place of the running extreme. A later element wins a tie, and NaN beats any number.
static Node *places_of_extremes(Builder *b, Node *x, int axis, bool largest) {
    Node *best = ir_cast(b, x, x->dtype == BOOL ? I32 : x->dtype);
    Node *own = ir_cast(b, ir_coordinates(b, x->shape, axis), I32), *places = own;
    for (int64_t by = 1; by < x->shape.dims[axis] && !builder_failed(b); by *= 2) {
        Node *earlier = delayed(b, best, axis, by, 0);
        Node *holds = largest ? ir_binary(b, &op_le, earlier, best) : ir_binary(b, &op_le, best, earlier);
        holds = ir_binary(b, &op_or, holds, ir_binary(b, &op_ne, best, best));
        holds = ir_binary(b, &op_or, holds, ir_with(b, &op_lt, own, by));
        best = ir_where(b, holds, best, earlier);
        places = ir_where(b, holds, places, delayed(b, places, axis, by, 0));
    }
    return places;
}

static Node *running_extreme(Builder *b, const Call *call, bool largest) {
    Node *x = at_least_1d(b, call->in[0]);
    int axis;
    if (!resolve_axis(b, call->attrs[0].i, x->shape.rank, &axis)) return &b->placeholder;
    if (x->shape.dims[axis] > INT32_MAX) return reject(b, "dim %d is too long", axis);
    Node *places = places_of_extremes(b, x, axis, largest);
    return ir_reshape(b, call->result ? ir_cast(b, places, I64) : ir_gather(b, x, places, axis),
                      call->in[0]->shape);
}

static Node *lower_cummax(Builder *b, const Call *call) { return running_extreme(b, call, true); }
static Node *lower_cummin(Builder *b, const Call *call) { return running_extreme(b, call, false); }
static int64_t values_and_indices(const Call *call) { return 2; }

static const Op op_cummax = {"cummax", TAKES({"dim", .required = true}), .operands = "x",
                             .lower = lower_cummax, .result_count = values_and_indices};
static const Op op_cummin = {"cummin", TAKES({"dim", .required = true}), .operands = "x",
                             .lower = lower_cummin, .result_count = values_and_indices};

// exp(x - peak), which is 1 for equal infinities.
static Node *share_of_peak(Builder *b, Node *x, Node *peak) {
    Node *is_infinite_peak = ir_binary(b, &op_and, ir_binary(b, &op_eq, x, peak),
                                       ir_with(b, &op_eq, ir_unary(b, &op_abs, peak), INFINITY));
    return ir_exp(b, ir_zero_if(b, is_infinite_peak, ir_sub(b, x, peak)));
}

// Each sum is kept as a multiple of its largest term, so it neither overflows nor loses digits to that term.
static Node *lower_logcumsumexp(Builder *b, const Call *call) {
    Node *x = at_least_1d(b, call->in[0]);
    int axis;
    if (!resolve_axis(b, call->attrs[0].i, x->shape.rank, &axis)) return &b->placeholder;
    Node *peak = ir_detach(b, x), *total = share_of_peak(b, x, peak);
    for (int64_t by = 1; by < x->shape.dims[axis] && !builder_failed(b); by *= 2) {
        Node *earlier_peak = delayed(b, peak, axis, by, -INFINITY);
        Node *new_peak = ir_binary(b, &op_maximum, peak, earlier_peak);
        Node *earlier = ir_mul(b, delayed(b, total, axis, by, 0), share_of_peak(b, earlier_peak, new_peak));
        total = ir_add(b, earlier, ir_mul(b, total, share_of_peak(b, peak, new_peak)));
        peak = new_peak;
    }
    return ir_reshape(b, ir_add(b, peak, ir_log(b, total)), call->in[0]->shape);
}

static const Op op_logcumsumexp = {"logcumsumexp", TAKES({"dim", .required = true}), .operands = "x",
                                   .promotion = PROMOTE_TO_FLOAT, .lower = lower_logcumsumexp};

const Op *const running_ops[] = {&op_prod, &op_cumprod, &op_logcumsumexp, &op_cummax, &op_cummin, NULL};
