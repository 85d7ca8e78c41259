// Writing at computed positions. Values for one place arrive in the order of the index.
#include "ir/ops/index.h"

Node *ir_scatter(Builder *b, const Op *op, Node *base, Node *index, Node *values, int axis) {
    if (base->dtype == BOOL)
        return ir_cast(b, ir_scatter(b, op, ir_cast(b, base, I32), index, ir_cast(b, values, I32), axis),
                       BOOL);
    values = ir_broadcast(b, values, index->shape);
    return emit(b, (Call){op, OPERANDS(base, index, values), ATTRS(int_attr(axis))});
}

Node *ir_scatter_add(Builder *b, Node *base, Node *index, Node *values, int axis) {
    return ir_scatter(b, &op_scatter_add, base, index, values, axis);
}

Node *ir_source_for(Builder *b, const Node *x, Node *source) {
    if (source->shape.rank && source->dtype == F32 && x->dtype != F32)
        return reject(b, "cannot write floats into a tensor of %s; cast them first", dtype_names[x->dtype]);
    return ir_cast(b, source, x->dtype);
}

// A model's operands, cut to the size of the index in every axis but the one that it indexes.
typedef struct {
    Node *whole, *base, *index, *values;
    int axis;
} Scatter;

// The part of x that starts at its first element. The axis `spared` stays whole.
static Node *corner(Builder *b, Node *x, Shape shape, int spared, const char *what) {
    if (x->shape.rank != shape.rank) return reject(b, "the index must have as many axes as %s", what);
    for (int i = 0; i < shape.rank && !builder_failed(b); i++) {
        if (i == spared) continue;
        if (shape.dims[i] > x->shape.dims[i])
            return reject(b, "the index is larger than %s in dim %d", what, i);
        x = ir_slice(b, x, i, 0, shape.dims[i]);
    }
    return x;
}

static Node *with_corner(Builder *b, Node *x, Node *part) {
    for (int axis = 0; axis < x->shape.rank && !builder_failed(b); axis++) {
        int64_t size = part->shape.dims[axis], whole = x->shape.dims[axis];
        if (size == whole) continue;
        Node *rest = corner(b, ir_slice(b, x, axis, size, whole), part->shape, axis, "the tensor");
        part = ir_cat(b, (Node *[]){part, rest}, 2, axis);
    }
    return part;
}

static bool read_scatter(Builder *b, const Call *call, Scatter *s) {
    Node *index = at_least_1d(b, call->in[1]), *source = ir_source_for(b, call->in[0], call->in[2]);
    s->whole = at_least_1d(b, call->in[0]);
    if (!require_integer(b, index, "the index") ||
        !resolve_axis(b, call->attrs[0].i, s->whole->shape.rank, &s->axis))
        return false;
    s->base = corner(b, s->whole, index->shape, s->axis, "the tensor");
    s->values = source->shape.rank ? corner(b, source, index->shape, -1, "the source")
                                   : ir_broadcast(b, source, index->shape);
    s->index = ir_checked_places(b, index, s->whole->shape.dims[s->axis]);
    return !builder_failed(b);
}

static Node *scatter_result(Builder *b, const Call *call, const Scatter *s, Node *part) {
    return ir_reshape(b, with_corner(b, s->whole, part), call->in[0]->shape);
}

static Node *lower_scatter(Builder *b, const Call *call) {
    Scatter s;
    if (!read_scatter(b, call, &s)) return &b->placeholder;
    return scatter_result(b, call, &s, ir_scatter(b, call->op, s.base, s.index, s.values, s.axis));
}

static bool infer_scatter(Builder *b, Node *y) {
    const Node *base = y->in[0], *index = y->in[1], *values = y->in[2];
    bool is_number = base->dtype == F32 || dtype_is_integer(base->dtype);
    if (!is_number || values->dtype != base->dtype || !shape_equal(values->shape, index->shape))
        return REJECT(b, "%s needs one number of the tensor's type for each index", y->op->name);
    return check_indexes(b, base, index, node_axis(y)) && set_type(y, base->dtype, base->shape);
}

static void evaluate_scatter(const Evaluation *e) {
    const Node *y = e->node;
    const Op *combine = y->op->combine;
    for (int64_t i = 0; i < node_size(y); i++) e->out[i] = e->in[0][i];
    for (int64_t i = 0; i < node_size(y->in[1]); i++) {
        Scalar *place = &e->out[selected(y, y->in[1], e->in[1], node_axis(y), i)];
        *place = combine ? combine->scalar((Scalar[]){*place, e->in[2][i]}, y->dtype) : e->in[2][i];
    }
}

static Node *simplify_scatter(Builder *b, const Node *y) { return node_size(y->in[1]) ? NULL : y->in[0]; }
static int other_axes(const Node *y, int slot, int axis) { return axis == node_axis(y) ? WHOLE : axis; }

#define SCATTER(op_name)                                                                                     \
    op_name, KIND_SCATTER, TAKES({"dim", .required = true}),                                                 \
        .operands = "x, index, source", .infer = infer_scatter, .evaluate = evaluate_scatter

static Node *zeroed_at(Builder *b, Node *x, Node *index, int axis) {
    return ir_scatter(b, &op_scatter, x, index, ir_full(b, index->shape, x->dtype, 0), axis);
}

// As in PyTorch, a value that a later one replaces has a gradient too.
static Node *scatter_gradient(Builder *b, Node *y, Node *g, int operand) {
    return operand ? ir_gather(b, g, y->in[1], node_axis(y)) : zeroed_at(b, g, y->in[1], node_axis(y));
}

const Op op_scatter = {SCATTER("scatter"), .lower = lower_scatter, .gradient = scatter_gradient,
                       .simplify = simplify_scatter, .factor = other_axes};

#define JOINING_SCATTER(op_name, joined_by)                                                                  \
    {                                                                                                        \
        SCATTER(op_name), .gradient = not_differentiable, .simplify = simplify_scatter,                      \
                          .factor = other_axes, .combine = &(joined_by)                                      \
    }

const Op op_scatter_max = JOINING_SCATTER("scatter_max", op_maximum);
const Op op_scatter_min = JOINING_SCATTER("scatter_min", op_minimum);
const Op op_scatter_mul = JOINING_SCATTER("scatter_mul", op_mul);

// scatter_add

static Node *scatter_add_gradient(Builder *b, Node *y, Node *g, int operand) {
    return operand ? ir_gather(b, g, y->in[1], node_axis(y)) : g;
}

// Adding into the start of a padded tensor spares copying that start out first.
static Node *simplify_scatter_add(Builder *b, const Node *y) {
    Node *base = y->in[0];
    if (!node_size(y->in[1])) return base;
    if (base->op != &op_slice || node_axis(base) != node_axis(y) || base->attrs[SLICE_START].i ||
        base->attrs[SLICE_STEP].i != 1 || base->in[0]->op != &op_gemm)
        return NULL;
    Node *whole = emit_like(b, y, (Node *[]){base->in[0], y->in[1], y->in[2]});
    return emit_like(b, base, &whole);
}

// A tied embedding's gradient then accumulates straight into the head's.
Node *simplify_sum_with_scatter(Builder *b, Node *x, Node *y) {
    for (int turn = 0; turn < 2; turn++) {
        Node *scatter = turn ? x : y, *other = turn ? y : x;
        if (scatter->op == &op_scatter_add && is_full_of(scatter->in[0], 0))
            return emit_like(b, scatter, (Node *[]){other, scatter->in[1], scatter->in[2]});
    }
    return NULL;
}

// Only sums of floats can be finished among ranks.
static int scatter_add_factor(const Node *y, int slot, int axis) {
    if (y->dtype != F32) return other_axes(y, slot, axis);
    return slot > 0 && axis == node_axis(y) ? REDUCED : axis;
}

const Op op_scatter_add = {SCATTER("scatter_add"),
                           .lower = lower_scatter,
                           .gradient = scatter_add_gradient,
                           .simplify = simplify_scatter_add,
                           .factor = scatter_add_factor,
                           .allows_split = table_allows,
                           .combine = &op_add};

// scatter_reduce

enum { REDUCE_HOW = 1, INCLUDE_SELF };
enum { SUM, PROD, MEAN, AMAX, AMIN };
static const char *const reductions[] = {"sum", "prod", "mean", "amax", "amin", NULL};

// What the values are joined to. Without x's own elements, a place that gets any value starts afresh.
static Node *starting_point(Builder *b, const Node *y) {
    Node *x = y->in[0], *index = y->in[1];
    int64_t how = y->attrs[REDUCE_HOW].i;
    if (y->attrs[INCLUDE_SELF].i) return x;
    Node *neutral = how == AMAX || how == AMIN
                        ? ir_full_scalar(b, index->shape, x->dtype,
                                         reduction_neutral(how == AMAX ? &op_amax : &op_amin, x->dtype))
                        : ir_full(b, index->shape, x->dtype, how == PROD);
    return ir_scatter(b, &op_scatter, x, index, neutral, node_axis(y));
}

// For each place, how many of its own element and its values are marked.
static Node *count_marked(Builder *b, const Node *y, Node *own, Node *values) {
    return ir_scatter_add(b, ir_cast(b, own, F32), y->in[1], ir_cast(b, values, F32), node_axis(y));
}

static Node *terms_of_mean(Builder *b, const Node *y) {
    Node *own = ir_full(b, y->shape, F32, (double)y->attrs[INCLUDE_SELF].i);
    Node *terms = count_marked(b, y, own, ir_full(b, y->in[1]->shape, F32, 1));
    return ir_cast(b, ir_with(b, &op_maximum, terms, 1), y->dtype);
}

static Node *decompose_scatter_reduce(Builder *b, const Node *y) {
    static const Op *const scatters[] = {[SUM] = &op_scatter_add,
                                         [PROD] = &op_scatter_mul,
                                         [MEAN] = &op_scatter_add,
                                         [AMAX] = &op_scatter_max,
                                         [AMIN] = &op_scatter_min};
    int64_t how = y->attrs[REDUCE_HOW].i;
    Node *joined = ir_scatter(b, scatters[how], starting_point(b, y), y->in[1], y->in[2], node_axis(y));
    if (how != MEAN) return joined;
    const Op *divide = y->dtype == F32 ? &op_div : op_find("floor_divide");
    return divide->lower(b, &(Call){divide, OPERANDS(joined, terms_of_mean(b, y))});
}

// A value of each place, as that operand's elements meet it.
static Node *seen_from(Builder *b, const Node *y, int operand, Node *by_place) {
    return operand ? ir_gather(b, by_place, y->in[1], node_axis(y)) : by_place;
}

// Ties share it. PyTorch counts x's element among them even where it is not included.
static Node *extreme_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *own = ir_binary(b, &op_eq, y->in[0], y),
         *values = ir_binary(b, &op_eq, y->in[2], seen_from(b, y, 2, y));
    Node *share = ir_div(b, g, count_marked(b, y, own, values));
    return ir_keep_if(b, operand ? values : own, seen_from(b, y, operand, share));
}

static Node *one_if(Builder *b, Node *condition, Node *x) {
    return ir_where(b, condition, ir_like(b, x, 1), x);
}

// The product of a factor's companions. Zeros are counted apart, since they cannot be divided out.
static Node *product_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *start = starting_point(b, y), *values = y->in[2];
    Node *start_is_zero = ir_with(b, &op_eq, start, 0), *value_is_zero = ir_with(b, &op_eq, values, 0);
    start = one_if(b, start_is_zero, start);
    values = one_if(b, value_is_zero, values);
    Node *product = ir_scatter(b, &op_scatter_mul, start, y->in[1], values, node_axis(y));
    Node *zeros = seen_from(b, y, operand, count_marked(b, y, start_is_zero, value_is_zero));
    Node *has_no_other_zero =
        ir_binary(b, &op_eq, zeros, ir_cast(b, operand ? value_is_zero : start_is_zero, F32));
    Node *slope = ir_div(b, seen_from(b, y, operand, ir_mul(b, g, product)), operand ? values : start);
    return ir_keep_if(b, has_no_other_zero, slope);
}

static Node *scatter_reduce_gradient(Builder *b, Node *y, Node *g, int operand) {
    switch (y->attrs[REDUCE_HOW].i) {
    case SUM: g = seen_from(b, y, operand, g); break;
    case MEAN: g = seen_from(b, y, operand, ir_div(b, g, terms_of_mean(b, y))); break;
    case PROD: g = product_gradient(b, y, g, operand); break;
    default: g = extreme_gradient(b, y, g, operand);
    }
    return operand || y->attrs[INCLUDE_SELF].i ? g : zeroed_at(b, g, y->in[1], node_axis(y));
}

static Node *lower_scatter_reduce(Builder *b, const Call *call) {
    Scatter s;
    if (!read_scatter(b, call, &s)) return &b->placeholder;
    DType dtype = s.base->dtype, working = dtype == BOOL ? I32 : dtype;
    Node *y = emit(b, (Call){call->op,
                             OPERANDS(ir_cast(b, s.base, working), s.index, ir_cast(b, s.values, working)),
                             ATTRS(int_attr(s.axis), call->attrs[REDUCE_HOW], call->attrs[INCLUDE_SELF])});
    return scatter_result(b, call, &s, ir_cast(b, y, dtype));
}

static int64_t values_for_a_place(const Node *y) { return y->in[1]->shape.dims[node_axis(y)]; }

static const Op op_scatter_reduce = {"scatter_reduce",
                                     TAKES({"dim", .required = true},
                                           {"reduce", ATTR_WORD, .required = true, .words = reductions},
                                           {"include_self", ATTR_BOOL, true}),
                                     .operands = "x, index, source",
                                     .lower = lower_scatter_reduce,
                                     .infer = infer_scatter,
                                     .gradient = scatter_reduce_gradient,
                                     .decompose = decompose_scatter_reduce,
                                     .factor = other_axes,
                                     .mixes_elements = true,
                                     .reach = values_for_a_place};

const Op *const scatter_ops[] = {
    &op_scatter, &op_scatter_add, &op_scatter_max, &op_scatter_min, &op_scatter_mul, &op_scatter_reduce,
    NULL};
