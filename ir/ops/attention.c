// Attention. Inside the IR its tensors are [batch, positions, heads, size], which is how the linear
// layers on either side lay them out, so a model's transposes cancel against the ones added here.
#include <math.h>

#include "ir/ops/rules.h"

#define FLASH_ATTRS                                                                                          \
    {"causal", ATTR_BOOL}, {"scale", ATTR_NUMBER}, { "dropout", ATTR_NUMBER }

enum { BATCH, POSITIONS, HEADS, SIZE };
// Results of flash_attention_grad. Keys and values get one gradient for each query head.
enum { Q_GRAD, K_GRAD, V_GRAD, BIAS_GRAD };

static bool infer_result(Builder *b, Node *y) {
    const Op *op = y->in[0]->op;
    if (y->attrs[0].i < 1 || y->attrs[0].i > op->library.further_results)
        return REJECT(b, "%s has no such result", op->name);
    TensorSpec type = op->library.result_type(y->in[0], (int)y->attrs[0].i);
    return set_type(y, type.dtype, type.shape);
}

static int result_factor(const Node *y, int slot, int axis) {
    return factor_of(y->in[0], slot == RESULT ? RESULT - (int)y->attrs[0].i : RESULT, axis);
}

const Op op_result = {"result",
                      KIND_RESULT,
                      TAKES({"index"}),
                      .operands = "x",
                      .infer = infer_result,
                      .gradient = not_differentiable,
                      .factor = result_factor};

Node *ir_result(Builder *b, Node *x, int index) {
    return index ? emit(b, (Call){&op_result, OPERANDS(x), ATTRS(int_attr(index))}) : x;
}

static Shape scores_shape(const Node *q, const Node *k) {
    return SHAPE(q->shape.dims[BATCH], q->shape.dims[HEADS], q->shape.dims[POSITIONS],
                 k->shape.dims[POSITIONS]);
}

// A scalar bias stands for none.
static bool check_operands(Builder *b, const Node *node) {
    Shape q = node->in[FLASH_Q]->shape, k = node->in[FLASH_K]->shape, v = node->in[FLASH_V]->shape,
          bias = node->in[FLASH_BIAS]->shape;
    if (q.rank != 4 || k.rank != 4) return REJECT(b, "q and k must have four axes");
    if (q.dims[SIZE] != k.dims[SIZE]) return REJECT(b, "q and k must have the same last size");
    if (q.dims[BATCH] != k.dims[BATCH] || !shape_equal(k, shape_with(v, SIZE, k.dims[SIZE])))
        return REJECT(b, "k and v must agree in batch, heads and positions");
    if (!k.dims[HEADS] || q.dims[HEADS] % k.dims[HEADS])
        return REJECT(b, "q's %" PRId64 " heads are not a multiple of k's %" PRId64, q.dims[HEADS],
                      k.dims[HEADS]);
    return !bias.rank || shape_equal(bias, scores_shape(node->in[FLASH_Q], node->in[FLASH_K])) ||
           REJECT(b, "the bias does not fit the scores");
}

static bool infer_flash(Builder *b, Node *y) {
    return check_operands(b, y) &&
           set_type(y, y->in[FLASH_Q]->dtype,
                    shape_with(y->in[FLASH_Q]->shape, SIZE, shape_last(y->in[FLASH_V]->shape)));
}

// For each query, its highest score and the reciprocal of its softmax's denominator.
static TensorSpec statistics_type(const Node *y, int result) {
    return (TensorSpec){NULL, F32, shape_with(y->shape, SIZE, 2)};
}

static bool infer_flash_grad(Builder *b, Node *y) {
    return check_operands(b, y) &&
           set_type(y, (DType)y->attrs[FLASH_GRADIENT_DTYPE].i, y->in[FLASH_Q]->shape);
}

static TensorSpec gradient_type(const Node *y, int result) {
    if (result == BIAS_GRAD) return (TensorSpec){NULL, F32, scores_shape(y->in[FLASH_Q], y->in[FLASH_K])};
    return (TensorSpec){NULL, y->dtype, shape_with(y->in[result]->shape, HEADS, y->shape.dims[HEADS])};
}

static Node *flash_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *const *in = y->in;
    Node *all = emit(b, (Call){&op_flash_attention_grad,
                               OPERANDS(in[0], in[1], in[2], in[3], in[4], y, ir_result(b, y, 1),
                                        ir_convert(b, g, y->dtype)),
                               ATTRS(y->attrs[0], y->attrs[1], y->attrs[2], int_attr(F32))});
    Node *gradient = ir_result(b, all, operand);
    Shape shape = in[operand]->shape;
    if (shape_equal(gradient->shape, shape)) return gradient;
    Shape grouped = shape_insert(shape, SIZE, y->shape.dims[HEADS] / shape.dims[HEADS]);
    return ir_reshape(b, ir_sum(b, ir_reshape(b, gradient, grouped), axis_bit(SIZE)), shape);
}

// The meaning of both ops, one query at a time.

typedef struct {
    int64_t query;   // counts [batch, positions, heads]
    int64_t score;   // its first score, counting [batch, heads, positions, keys]
    int64_t key;     // its first key, counting [batch, keys, key heads]
    int64_t own_key; // the same, as if each query head had keys of its own
    double peak, inverse_total;
    double *weight, *kept; // by key: the softmax, and dropout's factor
} Query;

static double dot(const Scalar *x, const Scalar *y, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += x[i].f * y[i].f;
    return sum;
}

static void add_scaled(Scalar *to, const Scalar *x, double factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i].f += factor * x[i].f;
}

static void weigh_keys(const Evaluation *e, Query *row) {
    const Node *node = e->node;
    const int64_t *q = node->in[FLASH_Q]->shape.dims, *k = node->in[FLASH_K]->shape.dims;
    int64_t head = row->query % q[HEADS], position = row->query / q[HEADS] % q[POSITIONS],
            batch = row->query / q[HEADS] / q[POSITIONS];
    row->score = ((batch * q[HEADS] + head) * q[POSITIONS] + position) * k[POSITIONS];
    row->key = batch * k[POSITIONS] * k[HEADS] + head / (q[HEADS] / k[HEADS]);
    row->own_key = batch * k[POSITIONS] * q[HEADS] + head;
    int64_t key = e->in[FLASH_KEY][node->in[FLASH_KEY]->shape.rank ? batch * q[HEADS] + head : 0].i;
    int64_t start = node->op == &op_cached_attention ? key : k[POSITIONS] - q[POSITIONS];
    double total = 0, p = node->attrs[FLASH_DROPOUT].f;
    row->peak = -INFINITY;
    for (int64_t s = 0; s < k[POSITIONS]; s++) {
        double score =
            node->attrs[FLASH_SCALE].f * dot(e->in[FLASH_Q] + row->query * q[SIZE],
                                             e->in[FLASH_K] + (row->key + s * k[HEADS]) * k[SIZE], q[SIZE]);
        if (node->in[FLASH_BIAS]->shape.rank) score += e->in[FLASH_BIAS][row->score + s].f;
        row->weight[s] = node->attrs[FLASH_CAUSAL].i && s > start + position ? -INFINITY : score;
        row->peak = fmax(row->peak, row->weight[s]);
        row->kept[s] = random_uniform(key, position * k[POSITIONS] + s) >= (float)p ? 1 / (1 - p) : 0;
    }
    if (row->peak == -INFINITY) row->peak = 0;
    for (int64_t s = 0; s < k[POSITIONS]; s++) total += row->weight[s] = exp(row->weight[s] - row->peak);
    row->inverse_total = total == 0 ? 0 : 1 / total;
    for (int64_t s = 0; s < k[POSITIONS]; s++) row->weight[s] *= row->inverse_total;
}

static void attend(const Evaluation *e, const Query *row) {
    const int64_t *v = e->node->in[FLASH_V]->shape.dims;
    if (e->result) {
        e->out[2 * row->query].f = row->peak;
        e->out[2 * row->query + 1].f = row->inverse_total;
        return;
    }
    for (int64_t s = 0; s < v[POSITIONS]; s++)
        add_scaled(e->out + row->query * v[SIZE], e->in[FLASH_V] + (row->key + s * v[HEADS]) * v[SIZE],
                   row->weight[s] * row->kept[s], v[SIZE]);
}

static void attend_backward(const Evaluation *e, const Query *row) {
    const int64_t *q = e->node->in[FLASH_Q]->shape.dims, *v = e->node->in[FLASH_V]->shape.dims;
    const Scalar *g = e->in[FLASH_OUT_GRAD] + row->query * v[SIZE];
    double average = dot(g, e->in[FLASH_OUT] + row->query * v[SIZE], v[SIZE]),
           scale = e->node->attrs[FLASH_SCALE].f;
    for (int64_t s = 0; s < v[POSITIONS]; s++) {
        int64_t key = row->key + s * v[HEADS], own_key = row->own_key + s * q[HEADS];
        double score_grad =
            row->weight[s] * (row->kept[s] * dot(g, e->in[FLASH_V] + key * v[SIZE], v[SIZE]) - average);
        switch (e->result) {
        case Q_GRAD:
            add_scaled(e->out + row->query * q[SIZE], e->in[FLASH_K] + key * q[SIZE], scale * score_grad,
                       q[SIZE]);
            break;
        case K_GRAD:
            add_scaled(e->out + own_key * q[SIZE], e->in[FLASH_Q] + row->query * q[SIZE], scale * score_grad,
                       q[SIZE]);
            break;
        case V_GRAD: add_scaled(e->out + own_key * v[SIZE], g, row->weight[s] * row->kept[s], v[SIZE]); break;
        default: e->out[row->score + s].f = score_grad;
        }
    }
}

static void evaluate_flash(const Evaluation *e) {
    int64_t keys = e->node->in[FLASH_K]->shape.dims[POSITIONS];
    Query row = {.weight = NEW_ARRAY(e->scratch, double, keys), .kept = NEW_ARRAY(e->scratch, double, keys)};
    for (; row.query < shape_span(e->node->in[FLASH_Q]->shape, 0, SIZE); row.query++) {
        weigh_keys(e, &row);
        (e->node->op == &op_flash_attention_grad ? attend_backward : attend)(e, &row);
    }
    TensorSpec type = e->result ? e->node->op->library.result_type(e->node, e->result)
                                : (TensorSpec){NULL, e->node->dtype, e->node->shape};
    for (int64_t i = 0; i < shape_size(type.shape); i++) e->out[i] = scalar_cast(e->out[i], F32, type.dtype);
}

// A key head divides with its group of query heads, unless it is the only one.
static int attention_factor(const Node *y, int slot, int axis) {
    bool like_scores = slot == FLASH_BIAS || slot == RESULT - BIAS_GRAD;
    bool is_shared = (slot == FLASH_K || slot == FLASH_V) && y->in[slot]->shape.dims[HEADS] == 1;
    if (axis == (like_scores ? 1 : HEADS)) return is_shared ? WHOLE : HEADS;
    return axis == BATCH ? BATCH : WHOLE;
}

static int64_t attention_heads(const Node *y, int axis) {
    if (axis != HEADS) return 0;
    int64_t key_heads = y->in[FLASH_K]->shape.dims[HEADS];
    return key_heads > 1 ? key_heads : y->shape.dims[HEADS];
}

static int64_t attention_reach(const Node *y) {
    int64_t keys = y->in[FLASH_K]->shape.dims[POSITIONS], queries = y->shape.dims[POSITIONS];
    return y->attrs[FLASH_CAUSAL].i ? keys - queries : keys;
}

// Of the products: two in the forward pass and five in the backward one, over the scores that are not hidden.
static int64_t attention_flops(const Node *y) {
    const int64_t *q = y->in[FLASH_Q]->shape.dims, *v = y->in[FLASH_V]->shape.dims;
    double square = (double)min64(q[POSITIONS], v[POSITIONS]);
    double hidden = y->attrs[FLASH_CAUSAL].i ? square * (square - 1) / 2 : 0;
    double scores = (double)q[POSITIONS] * (double)v[POSITIONS] - hidden;
    int64_t depths = y->op == &op_flash_attention_grad ? 3 * q[SIZE] + 2 * v[SIZE] : q[SIZE] + v[SIZE];
    return capped(2 * (double)(q[BATCH] * q[HEADS]) * scores * (double)depths);
}

const Op op_flash_attention = {"flash_attention",
                               KIND_LIBRARY,
                               TAKES(FLASH_ATTRS),
                               .operands = "q, k, v, bias, key",
                               .infer = infer_flash,
                               .gradient = flash_gradient,
                               .narrow_operands = FLASH_V + 1,
                               .library = {.launch = LAUNCH_AS_ATTENTION,
                                           .flops = attention_flops,
                                           .further_results = 1,
                                           .result_type = statistics_type},
                               .evaluate = evaluate_flash,
                               .factor = attention_factor,
                               .heads = attention_heads,
                               .reach = attention_reach};
const Op op_flash_attention_grad = {"flash_attention_grad",
                                    KIND_LIBRARY,
                                    TAKES(FLASH_ATTRS, {"dtype", ATTR_WORD, .words = element_names}),
                                    .operands = "q, k, v, bias, key, out, statistics, gradient",
                                    .infer = infer_flash_grad,
                                    .gradient = not_differentiable,
                                    .library = {.launch = LAUNCH_AS_ATTENTION,
                                                .flops = attention_flops,
                                                .further_results = BIAS_GRAD,
                                                .result_type = gradient_type},
                                    .evaluate = evaluate_flash,
                                    .factor = attention_factor};

// Causal attention to keys and values that are filled only as far as the queries reach. It computes in f32.
const Op op_cached_attention = {"cached_attention",
                                KIND_LIBRARY,
                                TAKES(FLASH_ATTRS),
                                .operands = "q, k, v, bias, start",
                                .infer = infer_flash,
                                .gradient = not_differentiable,
                                .library = {.launch = LAUNCH_AS_ATTENTION, .flops = attention_flops},
                                .evaluate = evaluate_flash,
                                .factor = attention_factor};

static Node *bias_from_mask(Builder *b, Node *mask, Shape scores) {
    if (dtype_is_integer(mask->dtype))
        return reject(b, "the mask must be bool or floating point, not %s", dtype_names[mask->dtype]);
    if (mask->dtype == BOOL) mask = ir_zero_if(b, mask, ir_full(b, mask->shape, F32, -INFINITY));
    return ir_broadcast(b, mask, scores);
}

// One for each head of each example, so that a mask does not depend on which rank has them.
static Node *dropout_keys(Builder *b, Shape scores) {
    enum { ODD_SPREAD = 0x2545f491 };
    Node *heads = ir_cast(b, ir_positions(b, SHAPE(scores.dims[0], 1, scores.dims[1], 1)), I32);
    return ir_add(b, ir_random_key(b), ir_scale(b, heads, ODD_SPREAD));
}

static Node *lower_attention(Builder *b, const Call *call) {
    Node *in[FLASH_KEY + 1];
    int64_t batch = 1;
    for (int i = FLASH_Q; i <= FLASH_V; i++) {
        if (call->in[i]->shape.rank != 4)
            return reject(b, "q, k and v must be [batch, heads, positions, size]");
        if (!require_float(b, call->in[i], "q, k and v")) return &b->placeholder;
        if (batch == 1) batch = call->in[i]->shape.dims[0];
    }
    if (!require_probability(b, &call->attrs[FLASH_DROPOUT], "dropout")) return &b->placeholder;
    for (int i = FLASH_Q; i <= FLASH_V; i++) {
        in[i] = ir_transpose(b, call->in[i], 1, 2);
        in[i] = ir_broadcast(b, in[i], shape_with(in[i]->shape, BATCH, batch));
    }
    if (builder_failed(b)) return &b->placeholder;
    Shape scores = scores_shape(in[FLASH_Q], in[FLASH_K]);
    if (!node_size(in[FLASH_Q]) || !node_size(in[FLASH_V]))
        return ir_full(b, shape_with(scores, 3, shape_last(in[FLASH_V]->shape)), F32, 0);

    const Attr *scale = &call->attrs[FLASH_SCALE];
    double dropout = b->training ? call->attrs[FLASH_DROPOUT].f : 0;
    in[FLASH_BIAS] =
        call->count > 3 ? bias_from_mask(b, call->in[3], scores) : ir_full(b, SCALAR_SHAPE, F32, 0);
    in[FLASH_KEY] = dropout > 0 ? dropout_keys(b, scores) : ir_full(b, SCALAR_SHAPE, I32, 0);
    Call flash = {
        &op_flash_attention, COUNT_OF(in), in,
        ATTRS(call->attrs[FLASH_CAUSAL],
              number_attr(scale->given ? scale->f : 1 / sqrt((double)shape_last(in[FLASH_Q]->shape))),
              number_attr(dropout))};
    return ir_transpose(b, emit(b, flash), 1, 2);
}

static const Op op_attention = {"attention", TAKES(FLASH_ATTRS), .operands = "q, k, v, mask?",
                                .lower = lower_attention};

const Op *const attention_ops[] = {&op_attention,        &op_flash_attention, &op_flash_attention_grad,
                                   &op_cached_attention, &op_result,          NULL};
