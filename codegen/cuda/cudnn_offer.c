#include "codegen/cuda/cudnn_offer.h"

enum { HOPPER = 90, BLACKWELL = 100, ROW_BYTES = 16 };
// The repeatable backward pass stores the scores' gradient, which grows with the square of the length.
#define MOST_WORKSPACE_BYTES (INT64_C(4) << 30)

static bool is_statistics_of(const Node *node, const Node *forward) {
    return node->op == &op_result && node->in[0] == forward && forward->op == &op_flash_attention;
}

// So their form concerns nobody else.
static bool only_gradients_read_statistics(const Fusion *f, const Node *forward) {
    const Node *statistics = NULL;
    int readers = 0;
    for (int id = forward->id; id < f->graph->nodes.count; id++) {
        const Node *node = f->graph->nodes.items[id];
        if (is_statistics_of(node, forward)) statistics = node;
        readers += f->uses[id] && node->op == &op_flash_attention_grad && node->in[FLASH_STATS] == statistics;
    }
    return !statistics || readers == f->uses[statistics->id];
}

static bool statistics_are_private(const Fusion *f, const Node *node) {
    if (node->op != &op_flash_attention_grad) return only_gradients_read_statistics(f, node);
    const Node *statistics = node->in[FLASH_STATS];
    return statistics->count && is_statistics_of(statistics, statistics->in[0]) &&
           only_gradients_read_statistics(f, statistics->in[0]);
}

// These depend on nothing that a forward pass and its backward pass could see differently.
static Obstacle obstacle_to_both_passes(const Kernel *k, const Fusion *f, int sm, AttentionPolicy policy) {
    const Attention *a = &k->attention;
    const Node *node = group_anchor(k->group);
    DType dtype = node->in[FLASH_Q]->dtype;
    if (policy == ATTENTION_OWN) return OBSTACLE_POLICY;
    if (a->cached) return OBSTACLE_CACHE;
    if (!dtype_is_half(dtype) || node->in[FLASH_K]->dtype != dtype || node->in[FLASH_V]->dtype != dtype)
        return OBSTACLE_TYPE;
    if (!is_absent(node->in[FLASH_BIAS])) return OBSTACLE_MASK;
    if (a->dropout != 0) return OBSTACLE_DROPOUT;
    if (a->softcap != 0 || !is_absent(node->in[FLASH_SINKS]) || !(a->scale > 0)) return OBSTACLE_SCORES;
    if ((a->size | a->value_size) % 8 || max64(a->size, a->value_size) > (sm == HOPPER ? 256 : 128))
        return OBSTACLE_HEAD_SIZE;
    if (min64(a->queries, a->keys) == 1 || ((a->causal || a->window) && a->queries > a->keys))
        return OBSTACLE_LENGTHS;
    return statistics_are_private(f, node) ? NO_OBSTACLE : OBSTACLE_STATISTICS;
}

// -1 if that pass has no such tensor.
static int arg_of(AttentionTensor tensor, bool backward) {
    enum { FIRST = ATTENTION_FIRST_RESULT };
    static const int forwards[] = {FLASH_Q, FLASH_K, FLASH_V, FIRST, FIRST + 1, -1, -1, -1, -1};
    static const int backwards[] = {FLASH_Q,         FLASH_K,         FLASH_V,
                                    FLASH_OUT,       FLASH_STATS,     FLASH_OUT_GRAD,
                                    FIRST + FLASH_Q, FIRST + FLASH_K, FIRST + FLASH_V};
    return (backward ? backwards : forwards)[tensor];
}

// The library wants a stride even for an axis of one element, and gets that of a dense tensor.
static void take_strides(AttentionProblem *p, AttentionTensor tensor, const int64_t *ours) {
    const int64_t by_axis[] = {[AXIS_BATCH] = ours[0], [AXIS_POSITION] = ours[1], [AXIS_HEAD] = ours[2]};
    int64_t dims[ATTENTION_AXES];
    attention_dims(p, tensor, dims);
    int64_t dense = dims[AXIS_SIZE];
    for (int axis = AXIS_POSITION; axis >= 0; dense *= dims[axis--])
        p->tensors[tensor].strides[axis] =
            dims[axis] == 1 || tensor == TENSOR_LOG_SUMS ? dense : by_axis[axis];
}

static Obstacle take_tensor(AttentionProblem *p, AttentionTensor tensor, const Kernel *k, const Fusion *f) {
    int arg = arg_of(tensor, p->backward);
    const Node *node = arg < 0 ? NULL : k->args.items[arg].node;
    p->tensors[tensor].arg = node ? arg : -1;
    // An operand that is a constant has no memory.
    if (!node) return arg < 0 || is_written(p, tensor) ? NO_OBSTACLE : OBSTACLE_LAYOUT;
    const int64_t *ours = k->library_args.items[arg].strides, *strides = p->tensors[tensor].strides;
    take_strides(p, tensor, ours);
    if (tensor == TENSOR_LOG_SUMS) return NO_OBSTACLE;
    if (node->dtype != p->dtype) return OBSTACLE_TYPE;
    bool aligned = (k->args.items[arg].offset | strides[0] | strides[1] | strides[2]) *
                       dtype_bytes(node->dtype) % ROW_BYTES ==
                   0;
    bool ascends = strides[0] > 0 && strides[1] > 0 && strides[2] > 0 && ours[AXIS_SIZE] == 1;
    // The check overwrites its operands.
    return aligned && ascends && f->of[node->id].buffer->in_arena ? NO_OBSTACLE : OBSTACLE_LAYOUT;
}

static Obstacle describe_problem(AttentionProblem *p, const Kernel *k, const Fusion *f, int sm,
                                 AttentionPolicy policy) {
    const Attention *a = &k->attention;
    *p = (AttentionProblem){a->batch,
                            a->heads,
                            a->key_heads,
                            a->queries,
                            a->keys,
                            a->size,
                            a->value_size,
                            .backward = a->backward,
                            .repeatable = !a->backward || policy == ATTENTION_REPEATABLE,
                            .causal = a->causal,
                            .window = a->window < a->keys ? a->window : 0,
                            .dtype = group_anchor(k->group)->in[FLASH_Q]->dtype,
                            .scale = a->scale};
    for (AttentionTensor tensor = 0; tensor < ATTENTION_TENSORS; tensor++) {
        Obstacle obstacle = take_tensor(p, tensor, k, f);
        if (obstacle) return obstacle;
    }
    if (!p->backward || !p->repeatable) return NO_OBSTACLE;
    if (sm >= BLACKWELL) return OBSTACLE_CARD;
    return attention_workspace(p) > MOST_WORKSPACE_BYTES ? OBSTACLE_WORKSPACE : NO_OBSTACLE;
}

void offer_to_cudnn(Kernel *k, const Fusion *f, int sm, AttentionPolicy policy) {
    Obstacle obstacle = obstacle_to_both_passes(k, f, sm, policy);
    k->attention.log_sums = !obstacle;
    k->offer.obstacle = obstacle ? obstacle : describe_problem(&k->offer.problem, k, f, sm, policy);
}
