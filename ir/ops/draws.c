// Random draws. Each is a function of the seed, the step, the node and the element's index, as a dropout mask
// is, so it does not depend on the mesh.
#include <math.h>

#include "ir/ops/rules.h"

// Box and Muller's transform. One minus a uniform draw is never 0.
static Node *normal(Builder *b, Shape shape) {
    Node *rest = ir_from(b, 1, &op_sub, ir_uniform(b, shape));
    Node *radius = ir_sqrt(b, ir_scale(b, ir_log(b, rest), -2));
    Node *angle = ir_scale(b, ir_uniform(b, shape), 2 * M_PI);
    return ir_mul(b, radius, ir_unary(b, &op_cos, angle));
}

static Node *draw_of_shape(Builder *b, const Call *call, Node *(*draw)(Builder *, Shape)) {
    Shape shape;
    if (!resolve_shape(b, &call->attrs[0], &shape)) return &b->placeholder;
    if (!shape_is_valid(shape))
        return reject(b, "the shape %s has a negative size or is too large", phrase_shape(shape).text);
    return draw(b, shape);
}

static Node *lower_rand(Builder *b, const Call *call) { return draw_of_shape(b, call, ir_uniform); }
static Node *lower_randn(Builder *b, const Call *call) { return draw_of_shape(b, call, normal); }
static Node *lower_rand_like(Builder *b, const Call *call) { return ir_uniform(b, call->in[0]->shape); }
static Node *lower_randn_like(Builder *b, const Call *call) { return normal(b, call->in[0]->shape); }

static Node *lower_bernoulli(Builder *b, const Call *call) {
    Node *p = call->in[0];
    const Node *constant = beneath_views(p);
    if (constant->op == &op_full && !require_probability(b, &constant->attrs[SOURCE_VALUE], "a probability"))
        return &b->placeholder;
    return ir_cast(b, ir_binary(b, &op_lt, ir_uniform(b, p->shape), p), F32);
}

static const Op op_rand = {"rand", TAKES({"shape", ATTR_INTS, .required = true}), .operands = "",
                           .lower = lower_rand};
static const Op op_randn = {"randn", TAKES({"shape", ATTR_INTS, .required = true}), .operands = "",
                            .lower = lower_randn};
static const Op op_rand_like = {"rand_like", .operands = "x", .lower = lower_rand_like};
static const Op op_randn_like = {"randn_like", .operands = "x", .lower = lower_randn_like};
static const Op op_bernoulli = {"bernoulli", .operands = "x", .promotion = PROMOTE_TO_FLOAT,
                                .lower = lower_bernoulli};

const Op *const draws_ops[] = {&op_rand, &op_randn, &op_rand_like, &op_randn_like, &op_bernoulli, NULL};
