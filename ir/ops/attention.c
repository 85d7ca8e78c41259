// Attention. Inside the IR its tensors are [batch, positions, heads, size], which is how the linear
// layers on either side lay them out, so a model's transposes cancel against the ones added here.
#include <math.h>

#include "ir/ops/attention.h"

#define MODEL_ATTRS                                                                                          \
    {"causal", ATTR_BOOL}, {"scale", ATTR_NUMBER}, {"dropout", ATTR_NUMBER}, { "softcap", ATTR_NUMBER }
#define FLASH_ATTRS                                                                                          \
    MODEL_ATTRS, { "window" }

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
    Shape by_head = SHAPE(q.dims[BATCH], 1, q.dims[HEADS], 1),
          scores = scores_shape(node->in[FLASH_Q], node->in[FLASH_K]);
    if (!is_absent(node->in[FLASH_SINKS]) && !shape_equal(node->in[FLASH_SINKS]->shape, by_head))
        return REJECT(b, "the sinks do not fit the heads");
    if (!is_absent(node->in[FLASH_BLOCKS]) && !shape_equal(node->in[FLASH_BLOCKS]->shape, blocks_of(scores)))
        return REJECT(b, "the blocks do not fit the scores");
    return is_absent(node->in[FLASH_BIAS]) || shape_equal(bias, scores) ||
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
    Shape shape = y->in[result]->shape;
    if (y->attrs[FLASH_UNGROUPED].i) shape.dims[HEADS] = y->shape.dims[HEADS];
    return (TensorSpec){NULL, y->dtype, shape};
}

// A sink takes a share of each query's softmax, and gives nothing for it.
static Node *sinks_gradient(Builder *b, Node *y, Node *g) {
    Node *statistics = ir_result(b, y, 1);
    Node *above_peak = ir_sub(b, y->in[FLASH_SINKS], ir_slice(b, statistics, SIZE, 0, 1));
    Node *share = ir_mul(b, ir_exp(b, above_peak), ir_slice(b, statistics, SIZE, 1, 2));
    Node *gain = ir_sum(b, ir_mul(b, g, ir_convert(b, y, F32)), axis_bit(SIZE));
    return ir_neg(b, ir_sum(b, ir_mul(b, share, gain), axis_bit(POSITIONS)));
}

static Node *flash_gradient(Builder *b, Node *y, Node *g, int operand) {
    if (operand == FLASH_SINKS) return sinks_gradient(b, y, g);
    Node *in[FLASH_OUT_GRAD + 1] = {[FLASH_OUT] = y};
    for (int i = 0; i < FLASH_OPERANDS; i++) in[i] = y->in[i];
    in[FLASH_STATS] = ir_result(b, y, 1);
    in[FLASH_OUT_GRAD] = ir_convert(b, g, y->dtype);
    Node *all = emit(b, (Call){&op_flash_attention_grad, COUNT_OF(in), in, y->op->attr_count, y->attrs});
    return ir_result(b, all, operand);
}

static bool is_bias(int operand) { return operand == FLASH_BIAS; }

static bool is_by_key_head(const Node *y, int slot) {
    bool is_summed = y->op == &op_flash_attention_grad && !y->attrs[FLASH_UNGROUPED].i;
    return slot == FLASH_K || slot == FLASH_V ||
           (is_summed && (slot == RESULT - K_GRAD || slot == RESULT - V_GRAD));
}

// A key head divides with its group of query heads, unless it is the only one. Each share of the group then
// has a term of its gradient.
static int attention_factor(const Node *y, int slot, int axis) {
    bool like_scores = slot == FLASH_BIAS || slot == FLASH_BLOCKS || slot == RESULT - BIAS_GRAD;
    bool is_shared = is_by_key_head(y, slot) && y->in[FLASH_K]->shape.dims[HEADS] == 1;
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

// How many of the scores are at least `distance` past their key.
static double scores_past(double queries, double keys, double distance) {
    double longest_row = keys - distance, rows = fmax(fmin(queries, longest_row), 0);
    return rows * (longest_row - (rows - 1) / 2);
}

// Of the products: two in the forward pass and five in the backward one, over the scores in the band.
static int64_t attention_flops(const Node *y) {
    const int64_t *q = y->in[FLASH_Q]->shape.dims, *v = y->in[FLASH_V]->shape.dims;
    double queries = (double)q[POSITIONS], keys = (double)v[POSITIONS], window = y->attrs[FLASH_WINDOW].f;
    double scores = y->attrs[FLASH_CAUSAL].i ? scores_past(queries, keys, 0) : queries * keys;
    if (window > 0) scores -= scores_past(queries, keys, window);
    int64_t depths = y->op == &op_flash_attention_grad ? 3 * q[SIZE] + 2 * v[SIZE] : q[SIZE] + v[SIZE];
    return capped(2 * (double)(q[BATCH] * q[HEADS]) * scores * (double)depths);
}

const Op op_flash_attention = {"flash_attention",
                               KIND_LIBRARY,
                               TAKES(FLASH_ATTRS),
                               .operands = "q, k, v, bias, key, sinks, blocks",
                               .infer = infer_flash,
                               .gradient = flash_gradient,
                               .narrow_operands = FLASH_V + 1,
                               .library = {.launch = LAUNCH_AS_ATTENTION,
                                           .is_mask = is_bias,
                                           .flops = attention_flops,
                                           .further_results = 1,
                                           .result_type = statistics_type},
                               .evaluate = evaluate_attention,
                               .factor = attention_factor,
                               .heads = attention_heads,
                               .reach = attention_reach};
const Op op_flash_attention_grad = {
    "flash_attention_grad",
    KIND_LIBRARY,
    TAKES(FLASH_ATTRS, {"dtype", ATTR_WORD, F32, .words = element_names}, {"ungrouped", ATTR_BOOL}),
    .operands = "q, k, v, bias, key, sinks, blocks, out, statistics, gradient",
    .infer = infer_flash_grad,
    .gradient = not_differentiable,
    .library = {.launch = LAUNCH_AS_ATTENTION,
                .is_mask = is_bias,
                .flops = attention_flops,
                .further_results = BIAS_GRAD,
                .result_type = gradient_type},
    .evaluate = evaluate_attention,
    .factor = attention_factor,
    .heads = attention_heads};

// Attention to keys and values that are filled only as far as the queries reach. It computes in f32.
const Op op_cached_attention = {
    "cached_attention",
    KIND_LIBRARY,
    TAKES(FLASH_ATTRS),
    .operands = "q, k, v, bias, start, sinks, blocks",
    .infer = infer_flash,
    .gradient = not_differentiable,
    .library = {.launch = LAUNCH_AS_ATTENTION, .is_mask = is_bias, .flops = attention_flops},
    .evaluate = evaluate_attention,
    .factor = attention_factor};

// Whole numbers are integers however they are spelled, so where(seen, 0.0, -1e9) is one. Other integers might
// be ones for the keys that are seen.
static bool chooses_a_penalty(const Node *mask) {
    const Node *choice = beneath_views(mask);
    for (int i = 1; choice->op == &op_where && i < 3; i++) {
        const Node *branch = beneath_views(choice->in[i]);
        if (branch->op->kind == KIND_FULL && full_value(branch).i < 0) return true;
    }
    return false;
}

// The number 0 adds nothing, so it stands for no mask where sinks follow.
static Node *bias_from_mask(Builder *b, Node *mask, Shape scores) {
    if (is_absent(mask) && mask->dtype != BOOL && is_full_of(mask, 0)) return ir_absent(b, F32);
    if (dtype_is_integer(mask->dtype) && chooses_a_penalty(mask)) mask = ir_convert(b, mask, F32);
    if (dtype_is_integer(mask->dtype))
        return reject(b,
                      "the mask must be bool or floating point, not %s; cast it to bool to choose keys, or "
                      "to f32 to add it",
                      dtype_names[mask->dtype]);
    if (mask->dtype == BOOL) mask = ir_zero_if(b, mask, ir_full(b, mask->shape, F32, -INFINITY));
    return ir_broadcast(b, mask, scores);
}

static Node *sinks_by_head(Builder *b, Node *sinks, Shape scores) {
    int64_t heads = scores.dims[1];
    if (!require_float(b, sinks, "the sinks")) return &b->placeholder;
    if (!shape_equal(sinks->shape, SHAPE(heads)))
        return reject(b, "the sinks must be [%" PRId64 "], one for each head, not %s", heads,
                      phrase_shape(sinks->shape).text);
    return ir_broadcast(b, ir_reshape(b, sinks, SHAPE(1, 1, heads, 1)), SHAPE(scores.dims[0], 1, heads, 1));
}

// One for each head of each example, so that a mask does not depend on which rank has them.
static Node *dropout_keys(Builder *b, Shape scores) {
    enum { ODD_SPREAD = 0x2545f491 };
    Node *heads = ir_cast(b, ir_positions(b, SHAPE(scores.dims[0], 1, scores.dims[1], 1)), I32);
    return ir_add(b, ir_random_key(b), ir_scale(b, heads, ODD_SPREAD));
}

static Node *lower_attention(Builder *b, const Call *call) {
    Node *in[FLASH_OPERANDS];
    int64_t batch = 1;
    for (int i = FLASH_Q; i <= FLASH_V; i++) {
        if (call->in[i]->shape.rank != 4)
            return reject(b, "q, k and v must be [batch, heads, positions, size]");
        if (!require_float(b, call->in[i], "q, k and v")) return &b->placeholder;
        if (batch == 1) batch = call->in[i]->shape.dims[0];
    }
    if (!require_probability(b, &call->attrs[FLASH_DROPOUT], "dropout")) return &b->placeholder;
    if (!(call->attrs[FLASH_SOFTCAP].f >= 0 && isfinite(call->attrs[FLASH_SOFTCAP].f)))
        return reject(b, "softcap must be positive, or 0 for none");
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
    in[FLASH_BIAS] = call->count > 3 ? bias_from_mask(b, call->in[3], scores) : ir_absent(b, F32);
    in[FLASH_KEY] = dropout > 0 ? dropout_keys(b, scores) : ir_absent(b, I32);
    in[FLASH_SINKS] = call->count > 4 ? sinks_by_head(b, call->in[4], scores) : ir_absent(b, F32);
    in[FLASH_BLOCKS] = ir_absent(b, I32);
    Call flash = {
        &op_flash_attention, COUNT_OF(in), in,
        ATTRS(call->attrs[FLASH_CAUSAL],
              number_attr(scale->given ? scale->f : 1 / sqrt((double)shape_last(in[FLASH_Q]->shape))),
              number_attr(dropout), call->attrs[FLASH_SOFTCAP])};
    return ir_transpose(b, emit(b, flash), 1, 2);
}

static const Op op_attention = {"attention", TAKES(MODEL_ATTRS), .operands = "q, k, v, mask?, sinks?",
                                .lower = lower_attention};

const Op *const attention_ops[] = {&op_attention,
                                   &op_flash_attention,
                                   &op_flash_attention_grad,
                                   &op_cached_attention,
                                   &op_mask_blocks,
                                   &op_result,
                                   NULL};
