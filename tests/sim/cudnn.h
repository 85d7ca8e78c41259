// What the files of the stand-in for cuDNN share.
#pragma once

#include <cudnn.h>

#include "sim/sim.h"

#define RULE(condition, ...) REQUIRE(condition, "cuDNN: " __VA_ARGS__)

enum { RANK = 4, MOST_OPERANDS = 3, MOST_OPERATIONS = 48, MOST_GRAPH_TENSORS = 64 };

// What TPCC_SIM_CUDNN_FAULT chooses from.
typedef enum {
    NO_FAULT,
    WRONG_ROW,
    BITS_VARY,
    ROW_UNWRITTEN,
    NO_ENGINE_BUILDS,
    LAUNCH_FAILS,
    WANTS_MORE_WORKSPACE,
    CANNOT_START,
    FIRST_ENGINE_FAILS,
    KERNEL_CRASHES,
} CudnnFault;

static inline CudnnFault planted_fault(void) { return (CudnnFault)sim_option("CUDNN_FAULT", NO_FAULT); }

typedef struct {
    int64_t id, alignment, dims[RANK], strides[RANK];
    cudnnDataType_t type;
    bool is_virtual, by_value;
} GraphTensor;

typedef struct {
    cudnnBackendDescriptorType_t kind;
    int64_t mode, axis;
    int count, in[MOST_OPERANDS], out; // places among the graph's tensors
} GraphOperation;

// Each operation comes after those that it reads.
typedef struct {
    GraphTensor tensors[MOST_GRAPH_TENSORS];
    GraphOperation operations[MOST_OPERATIONS];
    int tensor_count, operation_count;
} OperationGraph;

typedef struct {
    OperationGraph graph;
    CUdeviceptr addresses[MOST_GRAPH_TENSORS], workspace;
    float scalars[MOST_GRAPH_TENSORS];
    int64_t workspace_bytes;
} Execution;

static inline int64_t type_bytes(cudnnDataType_t type) {
    return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 ? 2 : 4;
}

static inline int64_t element_count(const GraphTensor *t) {
    return t->dims[0] * t->dims[1] * t->dims[2] * t->dims[3];
}

// From its first element to its last.
static inline int64_t span_of(const GraphTensor *t) {
    int64_t span = 1;
    for (int axis = 0; axis < RANK; axis++) span += (t->dims[axis] - 1) * t->strides[axis];
    return span;
}

// cudnn_graph.c
void check_operation(const OperationGraph *graph, const GraphOperation *operation);
// The command's details are an Execution.
void evaluate_graph(const Command *command);
