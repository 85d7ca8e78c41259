// Attention that cuDNN may compute in place of tpcc's own kernels. It is plain data, which plans keep.
#pragma once

#include "model/dtype.h"

// What --attention chooses from, in the order of `attention_policies`.
typedef enum { ATTENTION_REPEATABLE, ATTENTION_FASTEST, ATTENTION_OWN } AttentionPolicy;

// Why tpcc's own kernels must run.
typedef enum {
    NO_OBSTACLE,
    OBSTACLE_POLICY,
    OBSTACLE_CACHE,
    OBSTACLE_TYPE,
    OBSTACLE_MASK,
    OBSTACLE_DROPOUT,
    OBSTACLE_SCORES,
    OBSTACLE_HEAD_SIZE,
    OBSTACLE_LENGTHS,
    OBSTACLE_LAYOUT,
    OBSTACLE_STATISTICS,
    OBSTACLE_CARD,
    OBSTACLE_WORKSPACE,
    OBSTACLE_COUNT,
} Obstacle;

extern const char *const attention_policies[]; // NULL-terminated
extern const char *const obstacle_reasons[OBSTACLE_COUNT];

// A query's log sum is the logarithm of its softmax's denominator. They are f32, and dense.
typedef enum {
    TENSOR_Q,
    TENSOR_K,
    TENSOR_V,
    TENSOR_OUT,
    TENSOR_LOG_SUMS,
    TENSOR_OUT_GRAD,
    TENSOR_Q_GRAD,
    TENSOR_K_GRAD,
    TENSOR_V_GRAD,
    ATTENTION_TENSORS,
} AttentionTensor;

enum { AXIS_BATCH, AXIS_HEAD, AXIS_POSITION, AXIS_SIZE, ATTENTION_AXES };

typedef struct {
    int64_t batch, heads, key_heads, queries, keys, size, value_size;
    int64_t backward, repeatable;
    int64_t causal, window; // the last query lines up with the last key
    int64_t dtype;
    double scale;
    struct {
        int64_t arg; // its place among the launch's, or -1 if there is no such tensor or nothing reads it
        int64_t strides[AXIS_SIZE]; // in elements; the last axis is contiguous
    } tensors[ATTENTION_TENSORS];
} AttentionProblem;

// One of the launches of tpcc's own kernels for some attention. A call to cuDNN replaces them all.
typedef struct {
    int64_t launches, place; // both 0 for any other kernel
    int64_t obstacle;
    AttentionProblem problem;
} AttentionLaunch;

static inline bool is_written(const AttentionProblem *problem, AttentionTensor tensor) {
    return problem->backward ? tensor >= TENSOR_Q_GRAD : tensor == TENSOR_OUT || tensor == TENSOR_LOG_SUMS;
}

void attention_dims(const AttentionProblem *problem, AttentionTensor tensor, int64_t dims[ATTENTION_AXES]);
// What is set aside for cuDNN. A plan of its that wants more is passed over.
int64_t attention_workspace(const AttentionProblem *problem);
