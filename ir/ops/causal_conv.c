// A short depthwise convolution over earlier positions. It is a sum of shifted slices, so it fuses into its
// neighbours, and each tap can be hidden where a packed document starts.
#include "ir/ops/gated.h"
#include "ir/ops/rules.h"

enum { BATCH, POSITIONS, CHANNELS };

static int64_t tap_count(const Node *weights) { return weights->shape.dims[1]; }

// Kernels read a copy in which a tap's channels are neighbours.
static Node *tap_weights(Builder *b, Node *weights, int64_t tap) {
    return ir_slice(b, ir_unary(b, &op_copy, ir_mt(b, weights)), 0, tap, tap + 1);
}

// `visible` may be longer than x, which then lines up with its positions from `start` on.
static Node *if_visible(Builder *b, Node *x, Node *visible, int64_t tap, int64_t start) {
    if (is_absent(visible)) return x;
    visible = ir_slice(b, visible, POSITIONS, start, start + x->shape.dims[POSITIONS]);
    return ir_keep_if(b, ir_slice(b, visible, CHANNELS, tap, tap + 1), x);
}

static Node *seen_by_tap(Builder *b, Node *extended, int64_t taps, Node *visible, int64_t tap) {
    int64_t length = extended->shape.dims[POSITIONS] - (taps - 1);
    return if_visible(b, ir_slice(b, extended, POSITIONS, tap, tap + length), visible, tap, 0);
}

Node *ir_sum_taps(Builder *b, Node *extended, Node *weights, Node *visible) {
    Node *sum = NULL;
    for (int64_t tap = 0; tap < tap_count(weights); tap++) {
        Node *term = ir_mul(b, seen_by_tap(b, extended, tap_count(weights), visible, tap),
                            tap_weights(b, weights, tap));
        sum = sum ? ir_add(b, sum, term) : term;
    }
    return sum;
}

static Node *after_zeros(Builder *b, const Node *y) {
    return ir_pad(b, y->in[TAPS_X], POSITIONS, tap_count(y->in[TAPS_WEIGHTS]) - 1, 0);
}

static Node *decompose_taps(Builder *b, const Node *y) {
    return ir_sum_taps(b, after_zeros(b, y), y->in[TAPS_WEIGHTS], y->in[TAPS_VISIBLE]);
}

static Node *gradient_of_x(Builder *b, Node *y, Node *g) {
    Node *weights = y->in[TAPS_WEIGHTS], *visible = y->in[TAPS_VISIBLE], *sum = NULL;
    int64_t last = tap_count(weights) - 1, length = y->shape.dims[POSITIONS];
    g = ir_pad(b, g, POSITIONS, 0, last);
    if (!is_absent(visible)) visible = ir_pad(b, visible, POSITIONS, 0, last);
    for (int64_t tap = 0; tap <= last; tap++) {
        Node *later = ir_slice(b, g, POSITIONS, last - tap, last - tap + length);
        Node *term = ir_mul(b, if_visible(b, later, visible, tap, last - tap), tap_weights(b, weights, tap));
        sum = sum ? ir_add(b, sum, term) : term;
    }
    return sum;
}

static Node *gradient_of_weights(Builder *b, Node *y, Node *g) {
    int64_t taps = tap_count(y->in[TAPS_WEIGHTS]);
    Node **sums = NEW_ARRAY(&b->graph->arena, Node *, taps), *extended = after_zeros(b, y);
    for (int64_t tap = 0; tap < taps; tap++) {
        Node *terms = ir_mul(b, g, seen_by_tap(b, extended, taps, y->in[TAPS_VISIBLE], tap));
        sums[tap] = ir_reshape(b, ir_sum(b, terms, axis_bit(BATCH) | axis_bit(POSITIONS)),
                               SHAPE(1, y->shape.dims[CHANNELS]));
    }
    return ir_mt(b, ir_cat(b, sums, (int)taps, 0));
}

// Autodiff through the slices would pad each tap's gradient by itself.
static Node *taps_gradient(Builder *b, Node *y, Node *g, int operand) {
    return operand == TAPS_X ? gradient_of_x(b, y, g) : gradient_of_weights(b, y, g);
}

static bool infer_taps(Builder *b, Node *y) {
    enum { MOST_TAPS = 64 };
    const Node *x = y->in[TAPS_X], *weights = y->in[TAPS_WEIGHTS], *visible = y->in[TAPS_VISIBLE];
    if (x->dtype != F32 || weights->dtype != F32 || x->shape.rank != 3 || weights->shape.rank != 2 ||
        weights->shape.dims[0] != x->shape.dims[CHANNELS])
        return REJECT(b,
                      "x must be floats of the shape [batch, positions, channels], and the weight [channels, "
                      "taps] or [channels, 1, taps]");
    if (tap_count(weights) < 1 || tap_count(weights) > MOST_TAPS)
        return REJECT(b, "there must be from 1 to %d taps", MOST_TAPS);
    if (!is_absent(visible) &&
        (visible->dtype != BOOL ||
         !shape_equal(visible->shape, shape_with(x->shape, CHANNELS, tap_count(weights)))))
        return REJECT(b, "each tap must be visible or not at each position");
    return set_type(y, F32, x->shape);
}

static int taps_factor(const Node *y, int slot, int axis) {
    if (slot == TAPS_WEIGHTS) return axis ? WHOLE : CHANNELS;
    return axis == POSITIONS || (slot == TAPS_VISIBLE && axis == CHANNELS) ? WHOLE : axis;
}

static int64_t taps_reach(const Node *y) { return tap_count(y->in[TAPS_WEIGHTS]); }

const Op op_causal_taps = {"causal_taps",
                           .operands = "x, weights, visible",
                           .infer = infer_taps,
                           .gradient = taps_gradient,
                           .decompose = decompose_taps,
                           .factor = taps_factor,
                           .reach = taps_reach};

// A tap is visible if it meets a position of the same document.
static Node *visible_taps(Builder *b, Node *positions, Shape x, int64_t taps) {
    Node *starts = ir_broadcast(b, ir_with(b, &op_eq, positions, 0), shape_remove(x, CHANNELS));
    starts = ir_cast(b, ir_reshape(b, starts, shape_with(x, CHANNELS, 1)), I32);
    Node *documents = ir_scan(b, starts, ir_like(b, starts, 1), POSITIONS);
    Node *extended = ir_pad(b, documents, POSITIONS, taps - 1, 0);
    Node **same = NEW_ARRAY(&b->graph->arena, Node *, taps);
    for (int64_t tap = 0; tap < taps; tap++)
        same[tap] = ir_binary(b, &op_eq, documents, seen_by_tap(b, extended, taps, ir_absent(b, BOOL), tap));
    return ir_cat(b, same, (int)taps, CHANNELS);
}

static Node *lower_causal_conv(Builder *b, const Call *call) {
    enum { CALL_POSITIONS = TAPS_VISIBLE };
    Node *x = call->in[TAPS_X], *weights = call->in[TAPS_WEIGHTS];
    if (weights->shape.rank == 3 && weights->shape.dims[1] == 1)
        weights = ir_reshape(b, weights, shape_remove(weights->shape, 1));
    Node *y = emit(b, (Call){&op_causal_taps, OPERANDS(x, weights, ir_absent(b, BOOL))});
    if (call->count == CALL_POSITIONS || builder_failed(b) ||
        !require_integer(b, call->in[CALL_POSITIONS], "the positions"))
        return y;
    Node *visible = visible_taps(b, call->in[CALL_POSITIONS], x->shape, tap_count(weights));
    return emit(b, (Call){&op_causal_taps, OPERANDS(x, weights, visible)});
}

static const Op op_causal_conv1d = {"causal_conv1d", .operands = "x, weight, positions?",
                                    .lower = lower_causal_conv};

const Op *const causal_conv_ops[] = {&op_causal_conv1d, &op_causal_taps, NULL};
