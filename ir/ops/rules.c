#include "ir/ops/rules.h"

bool resolve_axis(Builder *b, int64_t given, int rank, int *axis) {
    int choices = rank ? rank : 1;
    if (given < -choices || given >= choices)
        return REJECT(b, "dim %" PRId64 " is out of range: it must be from %d to %d", given, -choices,
                      choices - 1);
    *axis = (int)(given < 0 ? given + choices : given);
    return true;
}

bool resolve_axes(Builder *b, const Attr *dim, int rank, Axes *axes) {
    Axes every = axis_bit(rank) - 1, listed = 0;
    for (int i = 0; i < dim->count; i++) {
        int axis;
        if (!resolve_axis(b, dim->ints[i], rank, &axis)) return false;
        if (listed & axis_bit(axis)) return REJECT(b, "dim %d is listed twice", axis);
        listed |= axis_bit(axis);
    }
    *axes = dim->count ? listed & every : every;
    return true;
}

bool resolve_shape(Builder *b, const Attr *attr, Shape *shape) {
    if (attr->count > MAX_USER_RANK)
        return REJECT(b, "a shape has at most %d axes, not %d", MAX_USER_RANK, attr->count);
    *shape = shape_from(attr->ints, attr->count);
    return true;
}

bool require_float(Builder *b, const Node *x, const char *what) {
    return dtype_is_float(x->dtype) ||
           REJECT(b, "%s must be floating point, not %s", what, dtype_names[x->dtype]);
}

bool require_integer(Builder *b, const Node *x, const char *what) {
    return dtype_is_integer(x->dtype) ||
           REJECT(b, "%s must be i32 or i64, not %s", what, dtype_names[x->dtype]);
}

bool require_probability(Builder *b, const Attr *attr, const char *what) {
    return (attr->f >= 0 && attr->f <= 1) || REJECT(b, "%s must be from 0 to 1, not %g", what, attr->f);
}

bool set_type(Node *node, DType dtype, Shape shape) {
    node->dtype = dtype;
    node->shape = shape;
    return true;
}

Node *at_least_1d(Builder *b, Node *x) { return x->shape.rank ? x : ir_reshape(b, x, SHAPE(1)); }

static bool infer_uniform(Builder *b, Node *node, bool takes_type) {
    const Node *x = node->in[0];
    if (!takes_type) return REJECT(b, "%s does not take %s operands", node->op->name, dtype_names[x->dtype]);
    for (int i = 1; i < node->count; i++)
        if (node->in[i]->dtype != x->dtype || !shape_equal(node->in[i]->shape, x->shape))
            return REJECT(b, "the operands of %s differ in type", node->op->name);
    return set_type(node, x->dtype, x->shape);
}

bool infer_float(Builder *b, Node *node) { return infer_uniform(b, node, node->in[0]->dtype == F32); }
bool infer_logic(Builder *b, Node *node) { return infer_uniform(b, node, node->in[0]->dtype == BOOL); }

bool infer_number(Builder *b, Node *node) {
    return infer_uniform(b, node, node->in[0]->dtype == F32 || dtype_is_integer(node->in[0]->dtype));
}

bool infer_comparison(Builder *b, Node *node) {
    return infer_number(b, node) && set_type(node, BOOL, node->shape);
}

Node *lower_pointwise(Builder *b, const Call *call) {
    Shape shape = SCALAR_SHAPE;
    for (int i = 0; i < call->count; i++)
        if (!shape_broadcast(shape, call->in[i]->shape, &shape))
            return reject(b, "shapes %s and %s do not broadcast", phrase_shape(shape).text,
                          phrase_shape(call->in[i]->shape).text);
    Node *in[3];
    for (int i = 0; i < call->count; i++) in[i] = ir_broadcast(b, call->in[i], shape);
    Call broadcast = *call;
    broadcast.in = in;
    return emit(b, broadcast);
}

Node *ir_unary(Builder *b, const Op *op, Node *x) { return emit(b, (Call){op, OPERANDS(x)}); }
Node *ir_binary(Builder *b, const Op *op, Node *x, Node *y) {
    return lower_pointwise(b, &(Call){op, OPERANDS(x, y)});
}

Scalar pointwise_apply(const Node *node, const Scalar *operands) {
    if (node->op == &op_cast) return scalar_cast(operands[0], node->in[0]->dtype, node->dtype);
    if (node->op->real) return (Scalar){.f = node->op->real(operands[0].f)};
    return node->op->scalar(operands, pointwise_dtype(node));
}

// Folded constants round, overflow and underflow as they would if they were data.
static Scalar as_in_kernels(Scalar value, DType dtype) {
    return dtype == F32 ? (Scalar){.f = (float)value.f} : value;
}

Node *fold_constants(Builder *b, const Node *node) {
    if (node->op == &op_copy || node->op->evaluate) return NULL;
    Scalar values[3] = {{0}};
    for (int i = 0; i < node->count; i++) {
        if (node->in[i]->op != &op_full) return NULL;
        values[i] = as_in_kernels(full_value(node->in[i]), node->in[i]->dtype);
    }
    return ir_full_scalar(b, node->shape, node->dtype,
                          as_in_kernels(pointwise_apply(node, values), node->dtype));
}

Node *pass_gradient(Builder *b, Node *node, Node *g, int operand) { return g; }
Node *not_differentiable(Builder *b, Node *node, Node *g, int operand) { return NULL; }
Node *no_gradient(Builder *b, Node *node, Node *g, int operand) {
    return ir_full(b, node->in[operand]->shape, F32, 0);
}

int every_axis(const Node *node, int slot, int axis) { return axis; }
