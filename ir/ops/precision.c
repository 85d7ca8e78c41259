// Changes of type. Gradients are always f32; a cast that the model wrote rounds them on the way back.
#include <math.h>
#include <string.h>

#include "ir/ops/rules.h"

#define DTYPE_ATTR TAKES({"dtype", ATTR_WORD, .required = true, .words = element_names})

Node *ir_cast(Builder *b, Node *x, DType dtype) {
    return x->dtype == dtype ? x : emit(b, (Call){&op_cast, OPERANDS(x), ATTRS(int_attr(dtype))});
}

static Node *lower_cast(Builder *b, const Call *call) {
    return ir_cast(b, call->in[0], (DType)call->attrs[0].i);
}
static bool infer_cast(Builder *b, Node *y) { return set_type(y, (DType)y->attrs[0].i, y->in[0]->shape); }
static Node *cast_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_cast(b, ir_cast(b, g, y->dtype), F32);
}

// Widening is exact, so narrowing again gives back what it started from.
static Node *simplify_cast(Builder *b, const Node *y) {
    Node *half = dtype_is_half(y->dtype) ? half_behind(b, y->in[0]) : NULL;
    return half && half->dtype == y->dtype ? half : NULL;
}

const Op op_cast = {"cast",
                    KIND_POINTWISE,
                    DTYPE_ATTR,
                    .operands = "x",
                    .lower = lower_cast,
                    .infer = infer_cast,
                    .gradient = cast_gradient,
                    .simplify = simplify_cast,
                    .passes_values = true};

bool is_widening(const Node *x) {
    return (x->op == &op_cast || x->op == &op_convert) && x->dtype == F32 && dtype_is_half(x->in[0]->dtype);
}

Node *viewed_like(Builder *b, const Node *x, Node *base) {
    Nodes views = {0};
    for (; x->op->kind == KIND_VIEW; x = x->in[0]) VEC_PUSH(&b->graph->arena, views, (Node *)x);
    for (int i = views.count - 1; i >= 0; i--) base = emit_like(b, views.items[i], &base);
    return base;
}

Node *half_behind(Builder *b, Node *x) {
    Node *base = beneath_views(x);
    return is_widening(base) ? viewed_like(b, x, base->in[0]) : NULL;
}

bool is_unpacking(const Node *x) {
    return (x->op == &op_cast || x->op == &op_convert) && x->dtype == F32 &&
           dtype_has_blocks(x->in[0]->dtype);
}

Node *narrow_behind(Builder *b, Node *x) {
    Node *base = beneath_views(x);
    return is_unpacking(base) ? viewed_like(b, x, base->in[0]) : half_behind(b, x);
}

// Converting beneath the views gives a weight one low-precision copy, however many ways it is used.
Node *ir_convert(Builder *b, Node *x, DType dtype) {
    if (x->dtype == dtype) return x;
    Node *base = beneath_views(x), *converted;
    if (is_widening(base) && base->in[0]->dtype == dtype) {
        converted = base->in[0];
    } else if (base->op == &op_cat && base->phase == PHASE_FORWARD) {
        Node **parts = NEW_ARRAY(&b->graph->arena, Node *, base->count);
        for (int i = 0; i < base->count; i++) parts[i] = ir_convert(b, base->in[i], dtype);
        converted = emit_like(b, base, parts);
    } else {
        Node *source = is_unpacking(base) ? base->in[0] : base;
        converted = emit(b, (Call){&op_convert, OPERANDS(source), ATTRS(int_attr(dtype))});
    }
    return viewed_like(b, x, converted);
}

static Node *decompose_convert(Builder *b, const Node *y) { return ir_cast(b, y->in[0], y->dtype); }

const Op op_convert = {"convert",
                       DTYPE_ATTR,
                       .operands = "x",
                       .infer = infer_cast,
                       .gradient = pass_gradient,
                       .decompose = decompose_convert};

// Its operands are the value and a uniform draw.
static Scalar round_randomly(const Scalar *x, DType dtype) {
    float value = (float)x[0].f;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (!isnan(value)) bits = (bits + (uint32_t)(x[1].f * 65536)) & 0xffff0000;
    memcpy(&value, &bits, sizeof value);
    return (Scalar){.f = value};
}

static bool infer_round_randomly(Builder *b, Node *y) {
    return infer_float(b, y) && set_type(y, BF16, y->shape);
}

const Op op_round_randomly = {"round_randomly",
                              KIND_POINTWISE,
                              .operands = "x, uniform",
                              .infer = infer_round_randomly,
                              .gradient = not_differentiable,
                              .scalar = round_randomly};

Node *ir_round_for_storage(Builder *b, Node *x, DType dtype) {
    return dtype == BF16 ? ir_binary(b, &op_round_randomly, x, ir_uniform(b, x->shape))
                         : ir_cast(b, x, dtype);
}

const Op *const precision_ops[] = {&op_cast, &op_convert, &op_round_randomly, NULL};
