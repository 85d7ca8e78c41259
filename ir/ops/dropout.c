// Dropout. A mask is a pure function of a key and a position, so the backward pass recomputes it.
#include "ir/ops/rules.h"
#include "model/signature.h"

static uint32_t mix32(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
}

double random_uniform(int64_t key, int64_t position) {
    uint32_t low = (uint32_t)position, high = (uint32_t)(position >> 32);
    return (mix32(mix32(low + (uint32_t)key) ^ ((uint32_t)key + high * 0x9e3779b9U)) >> 8) * 0x1p-24;
}

Node *ir_random_key(Builder *b) {
    return ir_stored(b, &op_setting, SETTING_FIRST_RANDOM_KEY + b->graph->random_keys++,
                     (TensorSpec){"random_key", I32});
}

static bool infer_random(Builder *b, Node *y) {
    return require_integer(b, y->in[1], "a position") && set_type(y, F32, y->in[1]->shape);
}
static Scalar draw(const Scalar *x, DType dtype) { return (Scalar){.f = random_uniform(x[0].i, x[1].i)}; }

static const Op op_random = {"random",
                             KIND_POINTWISE,
                             .operands = "key, positions",
                             .infer = infer_random,
                             .gradient = no_gradient,
                             .scalar = draw};

Node *ir_uniform(Builder *b, Shape shape) {
    return ir_binary(b, &op_random, ir_random_key(b), ir_positions(b, shape));
}

static Node *lower_dropout(Builder *b, const Call *call) {
    Node *x = call->in[0];
    double p = call->attrs[0].f;
    if (!require_float(b, x, "the operand") || !require_probability(b, &call->attrs[0], "p"))
        return &b->placeholder;
    if (!b->training || p == 0) return x;
    Node *kept = ir_from(b, (float)p, &op_le, ir_uniform(b, x->shape));
    return ir_mul(b, x, ir_keep_if(b, kept, ir_like(b, x, p < 1 ? 1 / (1 - p) : 0)));
}

static const Op op_dropout = {"dropout", TAKES({"p", ATTR_NUMBER, 0.5}), .operands = "x",
                              .lower = lower_dropout};

const Op *const dropout_ops[] = {&op_random, &op_dropout, NULL};
