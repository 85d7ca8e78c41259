// Losses.
#include "ir/ops/rules.h"

enum { MEAN, SUM, NONE };
static const char *const reductions[] = {"mean", "sum", "none", NULL};

static Node *reduce_loss(Builder *b, const Call *call, Node *each, Node *count) {
    if (call->attrs[0].i == NONE) return each;
    return call->attrs[0].i == SUM ? ir_total(b, each) : ir_div(b, ir_total(b, each), count);
}

static Node *reduce_all(Builder *b, const Call *call, Node *each) {
    return reduce_loss(b, call, each, ir_full(b, SCALAR_SHAPE, F32, (double)node_size(each)));
}

static Node *lower_mse(Builder *b, const Call *call) {
    return reduce_all(b, call, ir_square(b, ir_sub(b, call->in[0], call->in[1])));
}
static Node *lower_l1(Builder *b, const Call *call) {
    return reduce_all(b, call, ir_unary(b, &op_abs, ir_sub(b, call->in[0], call->in[1])));
}

#define REDUCTION_ATTR                                                                                       \
    { "reduction", ATTR_WORD, MEAN, .words = reductions }

static const Op op_mse_loss = {"mse_loss", TAKES(REDUCTION_ATTR), .operands = "x, target",
                               .promotion = PROMOTE_TO_FLOAT, .lower = lower_mse};
static const Op op_l1_loss = {"l1_loss", TAKES(REDUCTION_ATTR), .operands = "x, target",
                              .promotion = PROMOTE_TO_FLOAT, .lower = lower_l1};

enum { IGNORE_INDEX = 1, LABEL_SMOOTHING };

static Node *against_probabilities(Builder *b, const Call *call, Shape rows) {
    Node *logits = call->in[0];
    double smoothing = call->attrs[LABEL_SMOOTHING].f;
    Node *target =
        ir_shift(b, ir_scale(b, call->in[1], 1 - smoothing), smoothing / (double)shape_last(logits->shape));
    LogSoftmax parts = ir_log_softmax(b, logits, last_axis(logits));
    Node *each = ir_sum(b, ir_mul(b, target, ir_sub(b, parts.log_total, parts.shifted)), last_axis(logits));
    return reduce_all(b, call, ir_reshape(b, each, rows));
}

// The label's logit is picked by a comparison, not a gather, so the loss and its gradient are one row kernel.
static Node *against_labels(Builder *b, const Call *call, Shape rows) {
    Node *logits = call->in[0], *labels = call->in[1];
    Axes classes = last_axis(logits);
    double smoothing = call->attrs[LABEL_SMOOTHING].f;
    Node *counted = ir_with(b, &op_ne, ir_cast(b, labels, I64), call->attrs[IGNORE_INDEX].i);
    VEC_PUSH(&b->graph->arena, b->graph->label_losses, (LabelLoss){logits, labels, counted});
    Node *count = ir_cast(b, ir_with(b, &op_maximum, ir_total(b, ir_cast(b, counted, I32)), 1), F32);
    Node *label = ir_check_index(b, ir_keep_if(b, counted, labels), shape_last(logits->shape));
    Node *is_label = ir_binary(b, &op_eq, ir_coordinates(b, logits->shape, rows.rank),
                               ir_reshape(b, label, shape_insert(rows, rows.rank, 1)));

    LogSoftmax parts = ir_log_softmax(b, logits, classes);
    Node *picked = ir_sum(b, ir_keep_if(b, is_label, parts.shifted), classes);
    if (smoothing > 0)
        picked = ir_add(b, ir_scale(b, picked, 1 - smoothing),
                        ir_scale(b, ir_mean(b, parts.shifted, classes), smoothing));
    return reduce_loss(
        b, call, ir_keep_if(b, counted, ir_reshape(b, ir_sub(b, parts.log_total, picked), rows)), count);
}

static Node *lower_cross_entropy(Builder *b, const Call *call) {
    const Node *logits = call->in[0], *target = call->in[1];
    if (!require_float(b, logits, "the logits") ||
        !require_probability(b, &call->attrs[LABEL_SMOOTHING], "label_smoothing"))
        return &b->placeholder;
    if (!logits->shape.rank) return reject(b, "the logits need an axis of classes");
    Shape rows = shape_remove(logits->shape, logits->shape.rank - 1);
    if (target->dtype == F32 && shape_equal(target->shape, logits->shape))
        return against_probabilities(b, call, rows);
    if (dtype_is_integer(target->dtype) && shape_equal(target->shape, rows))
        return against_labels(b, call, rows);
    return reject(b,
                  "classes are the last axis, so the target must be integer ids of shape %s or probabilities "
                  "of shape %s",
                  phrase_shape(rows).text, phrase_shape(logits->shape).text);
}

static const Op op_cross_entropy = {
    "cross_entropy",
    TAKES(REDUCTION_ATTR, {"ignore_index", ATTR_INT, -100}, {"label_smoothing", ATTR_NUMBER}),
    .operands = "logits, target", .lower = lower_cross_entropy};

const Op *const loss_ops[] = {&op_mse_loss, &op_l1_loss, &op_cross_entropy, NULL};
