#include "model/attention.h"

const char *const attention_policies[] = {"repeatable", "fastest", "own", NULL};

const char *const obstacle_reasons[OBSTACLE_COUNT] = {
    [NO_OBSTACLE] = "",
    [OBSTACLE_POLICY] = "--attention own asks for that",
    [OBSTACLE_CACHE] = "it reads a cache",
    [OBSTACLE_TYPE] = "it is not all in bf16 or f16",
    [OBSTACLE_MASK] = "its mask is more than causality and a window",
    [OBSTACLE_DROPOUT] = "it has dropout",
    [OBSTACLE_SCORES] = "it has a soft cap, sinks, or a scale that is not positive",
    [OBSTACLE_HEAD_SIZE] = "cuDNN does not take its head size on this card",
    [OBSTACLE_LENGTHS] = "it has one query or key, or a mask and more queries than keys",
    [OBSTACLE_LAYOUT] = "a tensor is broadcast, a weight, or not in aligned rows",
    [OBSTACLE_STATISTICS] = "its statistics do not go straight to its backward pass",
    [OBSTACLE_CARD] = "cuDNN's repeatable kernel is slow on this card; see --attention fastest",
    [OBSTACLE_WORKSPACE] = "cuDNN's workspace would be too large; see --attention fastest",
};

void attention_dims(const AttentionProblem *p, AttentionTensor tensor, int64_t dims[ATTENTION_AXES]) {
    bool is_k = tensor == TENSOR_K || tensor == TENSOR_K_GRAD,
         is_q = tensor == TENSOR_Q || tensor == TENSOR_Q_GRAD;
    bool by_key = is_k || tensor == TENSOR_V || tensor == TENSOR_V_GRAD;
    dims[AXIS_BATCH] = p->batch;
    dims[AXIS_HEAD] = by_key ? p->key_heads : p->heads;
    dims[AXIS_POSITION] = by_key ? p->keys : p->queries;
    dims[AXIS_SIZE] = tensor == TENSOR_LOG_SUMS ? 1 : is_q || is_k ? p->size : p->value_size;
}

// cuDNN documents no bound. This one follows what its plans ask for, and test_cudnn_plans holds it to them.
int64_t attention_workspace(const AttentionProblem *p) {
    enum { HALF = 2, FULL = 4, TILE = 128, SLACK = 1 << 16 };
    if (!p->backward) return SLACK;
    double queries = (double)round_up(p->queries, TILE), keys = (double)round_up(p->keys, TILE);
    double size = (double)p->size, value_size = (double)p->value_size;
    double row_sums = queries * FULL, score_gradient = queries * keys * HALF;
    // Where atomics add. Hopper needs only the first term.
    double accumulators = (queries * size + fmax(queries, keys) * fmax(size, value_size)) * FULL;
    double unsummed_heads = p->heads > p->key_heads ? keys * (size + value_size) * HALF : 0;
    double each_head = row_sums + (p->repeatable ? score_gradient : accumulators) + unsummed_heads;
    int64_t bytes = capped((double)p->batch * (double)p->heads * each_head) + SLACK;
    for (AttentionTensor unwanted = TENSOR_Q_GRAD; unwanted < ATTENTION_TENSORS; unwanted++) {
        int64_t dims[ATTENTION_AXES];
        attention_dims(p, unwanted, dims);
        if (p->tensors[unwanted].arg < 0) bytes += dims[0] * dims[1] * dims[2] * dims[3] * HALF;
    }
    return bytes;
}
