// A gradient that the model writes out itself, in ordinary ops.
#include "ir/ops/rules.h"

static bool infer_like_first(Builder *b, Node *y) {
    return require_float(b, y->in[0], "the value") && set_type(y, F32, y->in[0]->shape);
}

static Node *decompose_to_zeros(Builder *b, const Node *y) { return ir_like(b, y, 0); }

// Stands for the gradient that will arrive, until autodiff knows it.
static const Op op_incoming_gradient = {"incoming_gradient",      .operands = "y",
                                        .lower = lower_pointwise, .infer = infer_like_first,
                                        .gradient = no_gradient,  .decompose = decompose_to_zeros};

// After these come pairs: a source, and its gradient in terms of the incoming one.
enum { VALUE, INCOMING, FIRST_SOURCE };

static const Op op_custom_gradient;

static bool infer_custom_gradient(Builder *b, Node *y) {
    if (y->count % 2) return REJECT(b, "each x needs its gradient after it");
    if (y->in[INCOMING]->op != &op_incoming_gradient ||
        !shape_equal(y->in[INCOMING]->shape, y->in[VALUE]->shape))
        return REJECT(b, "the second operand must be the incoming_gradient of the first");
    for (int i = FIRST_SOURCE; i < y->count; i += 2) {
        if (!require_float(b, y->in[i], "x") || !require_float(b, y->in[i + 1], "a gradient")) return false;
        if (!shape_equal(y->in[i]->shape, y->in[i + 1]->shape))
            return REJECT(b, "a gradient has the shape %s, but its x has %s",
                          phrase_shape(y->in[i + 1]->shape).text, phrase_shape(y->in[i]->shape).text);
    }
    return infer_like_first(b, y);
}

// All but the sources are detached, so that autodiff asks for no other operand's gradient.
static Node *lower_custom_gradient(Builder *b, const Call *call) {
    Node **in = NEW_ARRAY(&b->graph->arena, Node *, call->count);
    for (int i = 0; i < call->count; i++) {
        bool is_source = i >= FIRST_SOURCE && i % 2 == 0;
        in[i] = is_source || i == INCOMING ? call->in[i] : ir_detach(b, call->in[i]);
    }
    Node *y = emit(b, (Call){call->op, call->count, in});
    return b->generating ? in[VALUE] : y;
}

// Repeats every node between `incoming` and `result`, with g in place of `incoming`.
static Node *substitute(Builder *b, Node *result, const Node *incoming, Node *g) {
    int first = incoming->id, count = result->id - first + 1;
    if (count < 1) return result;
    Arena scratch = {0};
    Node **repeated = NEW_ARRAY(&scratch, Node *, count);
    repeated[0] = g;
    for (int at = 1; at < count; at++) {
        const Node *node = b->graph->nodes.items[first + at];
        // Its value does not depend on the gradients that it lists.
        if (node->op == &op_custom_gradient && node->in[INCOMING] == incoming) continue;
        Node **in = NEW_ARRAY(&scratch, Node *, node->count);
        bool changed = false;
        for (int i = 0; i < node->count; i++) {
            Node *replacement = node->in[i]->id >= first ? repeated[node->in[i]->id - first] : NULL;
            in[i] = replacement ? replacement : node->in[i];
            changed |= replacement != NULL;
        }
        if (changed) repeated[at] = node->op == &op_custom_gradient ? in[VALUE] : emit_like(b, node, in);
    }
    if (repeated[count - 1]) result = repeated[count - 1];
    arena_free(&scratch);
    return result;
}

static Node *written_gradient(Builder *b, Node *y, Node *g, int operand) {
    return substitute(b, y->in[operand + 1], y->in[INCOMING], g);
}

static Node *its_value(Builder *b, const Node *y) { return y->in[VALUE]; }

static const Op op_custom_gradient = {"custom_gradient",
                                      .operands = "y, incoming, x, gradient, ...",
                                      .lower = lower_custom_gradient,
                                      .infer = infer_custom_gradient,
                                      .gradient = written_gradient,
                                      .decompose = its_value,
                                      .mixes_elements = true};

const Op *const custom_gradient_ops[] = {&op_incoming_gradient, &op_custom_gradient, NULL};
