// Attention as a graph of cuDNN's operations. The library recognises it by its form, so the order of the
// steps and the types between them are not free: they are those that NVIDIA's own front end gives it.
#include "runtime/cuda/cudnn.h"

typedef const DnnTensor *Value;

typedef struct {
    DnnGraph *g;
    const AttentionProblem *p;
    unsigned half;
} Drawing;

#define OF(...) ((const Value[]){__VA_ARGS__, NULL})

static DnnTensor by_head(const Drawing *d, unsigned type, int64_t rows, int64_t columns) {
    return (DnnTensor){type, {d->p->batch, d->p->heads, rows, columns}};
}

static DnnTensor scores(const Drawing *d, unsigned type) {
    return by_head(d, type, d->p->queries, d->p->keys);
}
static DnnTensor by_query(const Drawing *d) { return by_head(d, DNN_F32, d->p->queries, 1); }

static DnnTensor in_workspace(DnnTensor tensor) {
    tensor.residence = IN_WORKSPACE;
    return tensor;
}

// The library writes all three gradients, so one that nothing reads goes to the workspace.
static DnnTensor stored(const Drawing *d, AttentionTensor which) {
    DnnTensor t = {which == TENSOR_LOG_SUMS ? DNN_F32 : d->half, .residence = AT_ARGUMENT,
                   d->p->tensors[which].arg};
    attention_dims(d->p, which, t.dims);
    if (t.place < 0) return in_workspace(t);
    memcpy(t.strides, d->p->tensors[which].strides, sizeof d->p->tensors[which].strides);
    t.strides[AXIS_SIZE] = 1;
    return t;
}

static DnnTensor transposed(DnnTensor t) {
    DnnTensor turned = t;
    turned.dims[AXIS_POSITION] = t.dims[AXIS_SIZE];
    turned.dims[AXIS_SIZE] = t.dims[AXIS_POSITION];
    turned.strides[AXIS_POSITION] = t.strides[AXIS_SIZE];
    turned.strides[AXIS_SIZE] = t.strides[AXIS_POSITION];
    return turned;
}

static Value operand(const Drawing *d, AttentionTensor which) { return dnn_tensor(d->g, stored(d, which)); }

static Value transposed_operand(const Drawing *d, AttentionTensor which) {
    return dnn_tensor(d->g, transposed(stored(d, which)));
}

// For a product, so in half precision.
static Value transpose(const Drawing *d, Value x) {
    DnnTensor turned = transposed(*x);
    turned.type = d->half;
    turned.residence = NOWHERE;
    return dnn_reshape(d->g, x, turned);
}

static Value real(const Drawing *d, double value) {
    return dnn_tensor(d->g,
                      (DnnTensor){DNN_F32, {1, 1, 1, 1}, .residence = ON_HOST, .value.real = (float)value});
}

static Value whole(const Drawing *d, int64_t value) {
    return dnn_tensor(
        d->g, (DnnTensor){DNN_I32, {1, 1, 1, 1}, .residence = ON_HOST, .value.whole = (int32_t)value});
}

static Value on_scores(const Drawing *d, unsigned mode, const Value *in) {
    return dnn_pointwise(d->g, mode, in, scores(d, DNN_F32));
}

static Value keep_where(const Drawing *d, Value x, unsigned comparison, Value left, Value right) {
    Value seen = dnn_pointwise(d->g, comparison, OF(left, right), scores(d, DNN_BOOL));
    return on_scores(d, DNN_SELECT, OF(x, real(d, -INFINITY), seen));
}

static Value hide_later_keys(const Drawing *d, Value x) {
    Value query = dnn_index(d->g, x, AXIS_POSITION), key = dnn_index(d->g, x, AXIS_SIZE);
    if (d->p->keys != d->p->queries) {
        query = dnn_pointwise(d->g, DNN_ADD, OF(query, whole(d, d->p->keys)), scores(d, DNN_I32));
        query = dnn_pointwise(d->g, DNN_SUB, OF(query, whole(d, d->p->queries)), scores(d, DNN_I32));
    }
    return keep_where(d, x, DNN_AT_LEAST, query, key);
}

static Value hide_distant_keys(const Drawing *d, Value x) {
    Value query = dnn_index(d->g, x, AXIS_POSITION), key = dnn_index(d->g, x, AXIS_SIZE);
    Value reach = real(d, (double)(d->p->window - (d->p->keys - d->p->queries)));
    return keep_where(d, x, DNN_GREATER, on_scores(d, DNN_ADD, OF(key, reach)), query);
}

static Value masked(const Drawing *d, Value x) {
    if (d->p->causal) x = hide_later_keys(d, x);
    return d->p->window ? hide_distant_keys(d, x) : x;
}

static Value scaled_scores(const Drawing *d, Value q, Value k_transposed, Value scale) {
    return on_scores(d, DNN_MUL, OF(dnn_matmul(d->g, q, k_transposed, scores(d, DNN_F32)), scale));
}

static void draw_forward(const Drawing *d) {
    DnnGraph *g = d->g;
    Value q = operand(d, TENSOR_Q), k_transposed = transposed_operand(d, TENSOR_K);
    Value x = masked(d, scaled_scores(d, q, k_transposed, real(d, d->p->scale)));
    Value peak = dnn_reduce(g, DNN_LARGEST, x, by_query(d));
    Value powers = on_scores(d, DNN_EXP, OF(on_scores(d, DNN_SUB, OF(x, peak))));
    Value total = dnn_reduce(g, DNN_SUM, powers, by_query(d));
    // The form includes the log sums even where nothing keeps them.
    DnnTensor log_sums = d->p->tensors[TENSOR_LOG_SUMS].arg < 0 ? by_query(d) : stored(d, TENSOR_LOG_SUMS);
    dnn_pointwise(g, DNN_ADD, OF(peak, dnn_pointwise(g, DNN_LOG, OF(total), by_query(d))), log_sums);
    Value weights = dnn_pointwise(g, DNN_DIV, OF(powers, total), scores(d, d->half));
    dnn_matmul(g, weights, operand(d, TENSOR_V), stored(d, TENSOR_OUT));
}

// Each query's slope, averaged over its keys by their weights. The factor of 1 stands where dropout's would.
static Value average_slopes(const Drawing *d, Value out_grad) {
    Value terms = dnn_pointwise(d->g, DNN_MUL, OF(out_grad, operand(d, TENSOR_OUT)),
                                by_head(d, DNN_F32, d->p->queries, d->p->value_size));
    Value sums = dnn_reduce(d->g, DNN_SUM, terms, by_query(d));
    return dnn_pointwise(d->g, DNN_MUL, OF(sums, real(d, 1)), in_workspace(by_query(d)));
}

// Sums `by_score` times `rows` over the queries, and over the heads that share a key.
static void gather_by_key(const Drawing *d, Value by_score, Value rows, AttentionTensor gradient) {
    Value by_key = transpose(d, by_score);
    if (d->p->heads == d->p->key_heads) {
        dnn_matmul(d->g, by_key, rows, stored(d, gradient));
        return;
    }
    Value each_head = dnn_matmul(d->g, by_key, rows, by_head(d, d->half, d->p->keys, rows->dims[AXIS_SIZE]));
    dnn_reduce(d->g, DNN_SUM, each_head, stored(d, gradient));
}

// An f32 tensor on the way tells the library to add to it with atomics. Without one, it stores the scores'
// gradient, and multiplies afterwards.
static void gather_by_query(const Drawing *d, Value score_grad, Value k_transposed) {
    Value k = transpose(d, k_transposed);
    if (d->p->repeatable) {
        dnn_matmul(d->g, score_grad, k, stored(d, TENSOR_Q_GRAD));
        return;
    }
    Value sums =
        dnn_matmul(d->g, score_grad, k, in_workspace(by_head(d, DNN_F32, d->p->queries, d->p->size)));
    dnn_pointwise(d->g, DNN_IDENTITY, OF(sums), stored(d, TENSOR_Q_GRAD));
}

static void draw_backward(const Drawing *d) {
    Value q = operand(d, TENSOR_Q), k_transposed = transposed_operand(d, TENSOR_K);
    Value out_grad = operand(d, TENSOR_OUT_GRAD), scale = real(d, d->p->scale);
    Value average = average_slopes(d, out_grad);
    Value x = scaled_scores(d, q, k_transposed, scale);
    x = masked(d, on_scores(d, DNN_SUB, OF(x, operand(d, TENSOR_LOG_SUMS))));
    Value weights = on_scores(d, DNN_EXP, OF(x));
    gather_by_key(d, weights, out_grad, TENSOR_V_GRAD);

    Value slopes = dnn_matmul(d->g, out_grad, transposed_operand(d, TENSOR_V), scores(d, DNN_F32));
    slopes = on_scores(d, DNN_SUB, OF(slopes, average));
    Value score_grad = on_scores(d, DNN_MUL, OF(on_scores(d, DNN_MUL, OF(slopes, weights)), scale));
    gather_by_key(d, score_grad, q, TENSOR_K_GRAD);
    gather_by_query(d, score_grad, k_transposed);
}

bool plan_attention(DnnGraph *g, const AttentionProblem *problem) {
    const Drawing drawing = {g, problem, problem->dtype == BF16 ? DNN_BF16 : DNN_F16};
    (problem->backward ? draw_backward : draw_forward)(&drawing);
    return dnn_plan(g, problem->repeatable, attention_workspace(problem));
}
