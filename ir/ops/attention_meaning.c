// What attention and its gradient compute, one query at a time, for the interpreter.
#include <math.h>

#include "ir/ops/attention.h"

typedef struct {
    int64_t query;   // counts [batch, positions, heads]
    int64_t score;   // its first score, counting [batch, heads, positions, keys]
    int64_t key;     // its first key, counting [batch, keys, key heads]
    int64_t own_key; // the same, as if each query head had keys of its own
    double peak, inverse_total;
    double *weight, *kept, *cap_slope; // by key: the softmax, dropout's factor and the soft cap's slope
} Query;

static double dot(const Scalar *x, const Scalar *y, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += x[i].f * y[i].f;
    return sum;
}

static void add_scaled(Scalar *to, const Scalar *x, double factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i].f += factor * x[i].f;
}

// The operand's element for the query's head and example, or `fallback` if it is absent.
static Scalar for_head(const Evaluation *e, const Query *row, int operand, Scalar fallback) {
    const int64_t *q = e->node->in[FLASH_Q]->shape.dims;
    if (is_absent(e->node->in[operand])) return fallback;
    return e->in[operand][row->query / q[HEADS] / q[POSITIONS] * q[HEADS] + row->query % q[HEADS]];
}

// Leaves the scores in `weight`. The table of blocks only says what the bias does, so it is not read.
static void score_keys(const Evaluation *e, Query *row) {
    const Node *node = e->node;
    const int64_t *q = node->in[FLASH_Q]->shape.dims, *k = node->in[FLASH_K]->shape.dims;
    int64_t head = row->query % q[HEADS], position = row->query / q[HEADS] % q[POSITIONS],
            batch = row->query / q[HEADS] / q[POSITIONS];
    row->score = ((batch * q[HEADS] + head) * q[POSITIONS] + position) * k[POSITIONS];
    row->key = batch * k[POSITIONS] * k[HEADS] + head / (q[HEADS] / k[HEADS]);
    row->own_key = batch * k[POSITIONS] * q[HEADS] + head;
    int64_t key = for_head(e, row, FLASH_KEY, (Scalar){0}).i;
    int64_t start = node->op == &op_cached_attention ? key : k[POSITIONS] - q[POSITIONS];
    double p = node->attrs[FLASH_DROPOUT].f, cap = node->attrs[FLASH_SOFTCAP].f;
    for (int64_t s = 0; s < k[POSITIONS]; s++) {
        double score =
            node->attrs[FLASH_SCALE].f * dot(e->in[FLASH_Q] + row->query * q[SIZE],
                                             e->in[FLASH_K] + (row->key + s * k[HEADS]) * k[SIZE], q[SIZE]);
        row->cap_slope[s] = cap > 0 ? 1 - pow(tanh(score / cap), 2) : 1;
        if (cap > 0) score = cap * tanh(score / cap);
        if (!is_absent(node->in[FLASH_BIAS])) score += e->in[FLASH_BIAS][row->score + s].f;
        bool is_seen =
            s < start + q[POSITIONS] &&
            is_in_band(node->attrs[FLASH_CAUSAL].i, node->attrs[FLASH_WINDOW].i, start + position - s);
        row->weight[s] = is_seen ? score : -INFINITY;
        row->kept[s] = random_uniform(key, position * k[POSITIONS] + s) >= (float)p ? 1 / (1 - p) : 0;
    }
}

// A sink is one more score, whose value is zero.
static void weigh_keys(const Evaluation *e, Query *row) {
    int64_t keys = e->node->in[FLASH_K]->shape.dims[POSITIONS];
    double sink = for_head(e, row, FLASH_SINKS, (Scalar){.f = -INFINITY}).f;
    row->peak = sink;
    for (int64_t s = 0; s < keys; s++) row->peak = fmax(row->peak, row->weight[s]);
    if (row->peak == -INFINITY) row->peak = 0;
    double total = exp(sink - row->peak);
    for (int64_t s = 0; s < keys; s++) total += row->weight[s] = exp(row->weight[s] - row->peak);
    row->inverse_total = total == 0 ? 0 : 1 / total;
    for (int64_t s = 0; s < keys; s++) row->weight[s] *= row->inverse_total;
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
    bool is_ungrouped = e->node->attrs[FLASH_UNGROUPED].i;
    double average = dot(g, e->in[FLASH_OUT] + row->query * v[SIZE], v[SIZE]);
    for (int64_t s = 0; s < v[POSITIONS]; s++) {
        int64_t key = row->key + s * v[HEADS], own_key = is_ungrouped ? row->own_key + s * q[HEADS] : key;
        double score_grad =
            row->weight[s] * (row->kept[s] * dot(g, e->in[FLASH_V] + key * v[SIZE], v[SIZE]) - average);
        double scale = e->node->attrs[FLASH_SCALE].f * row->cap_slope[s];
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

void evaluate_attention(const Evaluation *e) {
    int64_t keys = e->node->in[FLASH_K]->shape.dims[POSITIONS];
    Query row = {.weight = NEW_ARRAY(e->scratch, double, keys),
                 .kept = NEW_ARRAY(e->scratch, double, keys),
                 .cap_slope = NEW_ARRAY(e->scratch, double, keys)};
    for (; row.query < shape_span(e->node->in[FLASH_Q]->shape, 0, SIZE); row.query++) {
        score_keys(e, &row);
        weigh_keys(e, &row);
        (e->node->op == &op_flash_attention_grad ? attend_backward : attend)(e, &row);
    }
    TensorSpec type = e->result ? e->node->op->library.result_type(e->node, e->result)
                                : (TensorSpec){NULL, e->node->dtype, e->node->shape};
    for (int64_t i = 0; i < shape_size(type.shape); i++) e->out[i] = scalar_cast(e->out[i], F32, type.dtype);
}
