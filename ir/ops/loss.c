// Losses.
#include "ir/ops/index.h"

enum { MEAN, SUM, NONE, BATCH_MEAN };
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

// Half the square of the error up to `edge`, and from there a line that touches that parabola.
static Node *huber(Builder *b, const Call *call, double edge) {
    Node *error = ir_unary(b, &op_abs, ir_sub(b, call->in[0], call->in[1]));
    Node *line = ir_scale(b, ir_shift(b, error, -0.5 * edge), edge);
    return ir_where(b, ir_with(b, &op_lt, error, edge), ir_scale(b, ir_square(b, error), 0.5), line);
}

static Node *lower_huber(Builder *b, const Call *call) {
    double delta = call->attrs[1].f;
    return delta > 0 ? reduce_all(b, call, huber(b, call, delta)) : reject(b, "delta must be positive");
}

static Node *lower_smooth_l1(Builder *b, const Call *call) {
    double beta = call->attrs[1].f;
    if (beta < 0) return reject(b, "beta cannot be negative");
    return beta == 0 ? lower_l1(b, call)
                     : reduce_all(b, call, ir_with(b, &op_div, huber(b, call, beta), beta));
}

static const Op op_huber_loss = {"huber_loss", TAKES(REDUCTION_ATTR, {"delta", ATTR_NUMBER, 1}),
                                 .operands = "x, target", .promotion = PROMOTE_TO_FLOAT,
                                 .lower = lower_huber};
static const Op op_smooth_l1_loss = {"smooth_l1_loss", TAKES(REDUCTION_ATTR, {"beta", ATTR_NUMBER, 1}),
                                     .operands = "x, target", .promotion = PROMOTE_TO_FLOAT,
                                     .lower = lower_smooth_l1};

static Node *softplus(Builder *b, Node *x) { return ir_unary(b, op_find("softplus"), x); }

static Node *lower_soft_margin(Builder *b, const Call *call) {
    return reduce_all(b, call, softplus(b, ir_neg(b, ir_mul(b, call->in[0], call->in[1]))));
}

// On the hinge it has a slope, as PyTorch's clamp does.
static Node *lower_margin_ranking(Builder *b, const Call *call) {
    Node *shortfall =
        ir_shift(b, ir_mul(b, call->in[2], ir_sub(b, call->in[1], call->in[0])), call->attrs[1].f);
    return reduce_all(b, call, ir_zero_if(b, ir_with(b, &op_lt, shortfall, 0), shortfall));
}

static const Op op_soft_margin_loss = {"soft_margin_loss", TAKES(REDUCTION_ATTR), .operands = "x, target",
                                       .promotion = PROMOTE_TO_FLOAT, .lower = lower_soft_margin};
static const Op op_margin_ranking_loss = {
    "margin_ranking_loss", TAKES(REDUCTION_ATTR, {"margin", ATTR_NUMBER}), .operands = "x, y, target",
    .promotion = PROMOTE_TO_FLOAT, .lower = lower_margin_ranking};

// A probability of 0 adds nothing.
static Node *lower_kl_div(Builder *b, const Call *call) {
    Node *x = call->in[0], *target = call->in[1];
    bool is_logarithm = call->attrs[1].i;
    Node *p = is_logarithm ? ir_exp(b, target) : target;
    Node *log_p =
        is_logarithm ? target : ir_log(b, ir_where(b, ir_with(b, &op_eq, p, 0), ir_like(b, p, 1), p));
    Node *each = ir_mul(b, p, ir_sub(b, log_p, x));
    if (call->attrs[0].i != BATCH_MEAN) return reduce_all(b, call, each);
    return ir_with(b, &op_div, ir_total(b, each), x->shape.rank ? x->shape.dims[0] : 1);
}

static const char *const kl_reductions[] = {"mean", "sum", "none", "batchmean", NULL};

static const Op op_kl_div = {
    "kl_div", TAKES({"reduction", ATTR_WORD, MEAN, .words = kl_reductions}, {"log_target", ATTR_BOOL}),
    .operands = "x, target", .promotion = PROMOTE_TO_FLOAT, .lower = lower_kl_div};

// Two classes

enum { WEIGHT = 2, POSITIVE_WEIGHT }; // operands

static Node *weighted(Builder *b, const Call *call, Node *each) {
    return call->count > WEIGHT ? ir_mul(b, each, call->in[WEIGHT]) : each;
}

static Node *expected(Builder *b, Node *target, Node *if_one, Node *if_zero) {
    return ir_add(b, ir_mul(b, target, if_one), ir_mul(b, ir_from(b, 1, &op_sub, target), if_zero));
}

// PyTorch bounds the logarithms, and the slope's denominator.
static const double LOWEST_LOGARITHM = -100, LEAST_VARIANCE = 1e-12;

static Node *log_of_rest(Builder *b, Node *p) { return ir_unary(b, &op_log1p, ir_neg(b, p)); }

static Node *decompose_binary_cross_entropy(Builder *b, const Node *y) {
    Node *if_one = ir_with(b, &op_maximum, ir_log(b, y->in[0]), LOWEST_LOGARITHM);
    Node *if_zero = ir_with(b, &op_maximum, log_of_rest(b, y->in[0]), LOWEST_LOGARITHM);
    return ir_neg(b, expected(b, y->in[1], if_one, if_zero));
}

static Node *binary_cross_entropy_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *p = y->in[0];
    if (operand) return ir_mul(b, g, ir_sub(b, log_of_rest(b, p), ir_log(b, p)));
    Node *variance = ir_with(b, &op_maximum, ir_mul(b, p, ir_from(b, 1, &op_sub, p)), LEAST_VARIANCE);
    return ir_mul(b, g, ir_div(b, ir_sub(b, p, y->in[1]), variance));
}

// The node is the loss of each element, before weights and reduction.
static Node *lower_binary_cross_entropy(Builder *b, const Call *call) {
    return reduce_all(b, call, weighted(b, call, ir_binary(b, call->op, call->in[0], call->in[1])));
}

static const Op op_binary_cross_entropy = {"binary_cross_entropy",
                                           TAKES(REDUCTION_ATTR),
                                           .operands = "x, target, weight?",
                                           .promotion = PROMOTE_TO_FLOAT,
                                           .lower = lower_binary_cross_entropy,
                                           .infer = infer_float,
                                           .gradient = binary_cross_entropy_gradient,
                                           .decompose = decompose_binary_cross_entropy};

static Node *lower_with_logits(Builder *b, const Call *call) {
    Node *if_one = softplus(b, ir_neg(b, call->in[0]));
    if (call->count > POSITIVE_WEIGHT) if_one = ir_mul(b, if_one, call->in[POSITIVE_WEIGHT]);
    return reduce_all(b, call, weighted(b, call, expected(b, call->in[1], if_one, softplus(b, call->in[0]))));
}

static const Op op_with_logits = {"binary_cross_entropy_with_logits", TAKES(REDUCTION_ATTR),
                                  .operands = "logits, target, weight?, pos_weight?",
                                  .promotion = PROMOTE_TO_FLOAT, .lower = lower_with_logits};

// Many classes, along the last axis

enum { IGNORE_INDEX = 1, LABEL_SMOOTHING };

static Node *against_probabilities(Builder *b, const Call *call, Shape rows) {
    Node *logits = call->in[0];
    double smoothing = call->attrs[LABEL_SMOOTHING].f;
    Node *target =
        ir_shift(b, ir_scale(b, call->in[1], 1 - smoothing), smoothing / (double)shape_last(logits->shape));
    LogSoftmax parts = ir_log_softmax(b, logits, last_axis(logits));
    Node *terms = ir_mul(b, weighted(b, call, target), ir_sub(b, parts.log_total, parts.shifted));
    return reduce_all(b, call, ir_reshape(b, ir_sum(b, terms, last_axis(logits)), rows));
}

typedef struct {
    Node *counted;  // by row: whether its label is not ignored
    Node *is_label; // by row and class
    Node *weights;  // by row, or NULL: its label's
    Node *total;    // what a mean divides by
} Labels;

static Labels read_labels(Builder *b, const Call *call) {
    Node *scores = call->in[0], *ids = call->in[1];
    Shape rows = ids->shape;
    Labels labels = {ir_with(b, &op_ne, ir_cast(b, ids, I64), call->attrs[IGNORE_INDEX].i)};
    labels.total = ir_cast(b, ir_with(b, &op_maximum, ir_total(b, ir_cast(b, labels.counted, I32)), 1), F32);
    Node *label = ir_check_index(b, ir_keep_if(b, labels.counted, ids), shape_last(scores->shape));
    labels.is_label = ir_binary(b, &op_eq, ir_coordinates(b, scores->shape, rows.rank),
                                ir_reshape(b, label, shape_insert(rows, rows.rank, 1)));
    if (call->count <= WEIGHT) return labels;
    labels.weights = ir_reshape(b, ir_take_slices(b, call->in[WEIGHT], label, 0), rows);
    Node *total = ir_total(b, ir_keep_if(b, labels.counted, labels.weights));
    labels.total = ir_where(b, ir_with(b, &op_eq, total, 0), ir_like(b, total, 1), total);
    return labels;
}

// By a comparison, not a gather, so that the loss and its gradient are one row kernel.
static Node *at_label(Builder *b, const Labels *labels, Node *scores) {
    return ir_sum(b, ir_keep_if(b, labels->is_label, scores), last_axis(scores));
}

static Node *reduce_rows(Builder *b, const Call *call, const Labels *labels, Node *each) {
    each = ir_reshape(b, each, labels->counted->shape);
    return reduce_loss(b, call, ir_keep_if(b, labels->counted, each), labels->total);
}

static Node *times_label_weight(Builder *b, const Labels *labels, Node *each) {
    return labels->weights ? ir_mul(b, each, ir_reshape(b, labels->weights, each->shape)) : each;
}

static Node *smoothed(Builder *b, Node *at_labels, Node *by_class, double smoothing) {
    if (smoothing == 0) return at_labels;
    Node *own = ir_scale(b, at_labels, 1 - smoothing);
    return ir_add(b, own, ir_scale(b, ir_mean(b, by_class, last_axis(by_class)), smoothing));
}

static Node *against_labels(Builder *b, const Call *call) {
    Node *logits = call->in[0];
    double smoothing = call->attrs[LABEL_SMOOTHING].f;
    Labels labels = read_labels(b, call);
    VEC_PUSH(&b->graph->arena, b->graph->label_losses, (LabelLoss){logits, call->in[1], labels.counted});
    LogSoftmax parts = ir_log_softmax(b, logits, last_axis(logits));
    Node *picked = at_label(b, &labels, parts.shifted);
    if (!labels.weights)
        return reduce_rows(b, call, &labels,
                           ir_sub(b, parts.log_total, smoothed(b, picked, parts.shifted, smoothing)));
    Node *own = times_label_weight(b, &labels, ir_sub(b, parts.log_total, picked));
    Node *by_class = weighted(b, call, ir_sub(b, parts.log_total, parts.shifted));
    return reduce_rows(b, call, &labels, smoothed(b, own, by_class, smoothing));
}

// Sets the shape that is left without the classes.
static bool check_classes(Builder *b, const Call *call, Shape *rows) {
    const Node *scores = call->in[0];
    if (!require_float(b, scores, "the logits")) return false;
    if (!scores->shape.rank) return REJECT(b, "the logits need an axis of classes");
    *rows = shape_remove(scores->shape, scores->shape.rank - 1);
    if (call->count <= WEIGHT) return true;
    int64_t classes = shape_last(scores->shape);
    return (call->in[WEIGHT]->dtype == F32 && shape_equal(call->in[WEIGHT]->shape, SHAPE(classes))) ||
           REJECT(b, "the weight must have a float for each of the %" PRId64 " classes", classes);
}

static bool are_labels(const Node *target, Shape rows) {
    return dtype_is_integer(target->dtype) && shape_equal(target->shape, rows);
}

static Node *lower_cross_entropy(Builder *b, const Call *call) {
    const Node *logits = call->in[0], *target = call->in[1];
    Shape rows;
    if (!check_classes(b, call, &rows) ||
        !require_probability(b, &call->attrs[LABEL_SMOOTHING], "label_smoothing"))
        return &b->placeholder;
    if (target->dtype == F32 && shape_equal(target->shape, logits->shape))
        return against_probabilities(b, call, rows);
    if (are_labels(target, rows)) return against_labels(b, call);
    return reject(b,
                  "classes are the last axis, so the target must be integer ids of shape %s or probabilities "
                  "of shape %s",
                  phrase_shape(rows).text, phrase_shape(logits->shape).text);
}

static const Op op_cross_entropy = {
    "cross_entropy",
    TAKES(REDUCTION_ATTR, {"ignore_index", ATTR_INT, -100}, {"label_smoothing", ATTR_NUMBER}),
    .operands = "logits, target, weight?", .lower = lower_cross_entropy};

static Node *lower_nll(Builder *b, const Call *call) {
    Shape rows;
    if (!check_classes(b, call, &rows)) return &b->placeholder;
    if (!are_labels(call->in[1], rows))
        return reject(b, "classes are the last axis, so the target must be integer ids of shape %s",
                      phrase_shape(rows).text);
    Labels labels = read_labels(b, call);
    return reduce_rows(b, call, &labels,
                       times_label_weight(b, &labels, ir_neg(b, at_label(b, &labels, call->in[0]))));
}

static const Op op_nll_loss = {"nll_loss", TAKES(REDUCTION_ATTR, {"ignore_index", ATTR_INT, -100}),
                               .operands = "x, target, weight?", .lower = lower_nll};

const Op *const loss_ops[] = {&op_mse_loss,         &op_l1_loss,
                              &op_soft_margin_loss, &op_huber_loss,
                              &op_smooth_l1_loss,   &op_margin_ranking_loss,
                              &op_kl_div,           &op_binary_cross_entropy,
                              &op_with_logits,      &op_cross_entropy,
                              &op_nll_loss,         NULL};
