// The parts of cudnn.h that tpcc uses, in the form of api.h.
#pragma once

#include "runtime/cuda/api.h"

typedef struct cudnnContext *DnnHandle;
typedef void *DnnDescriptor;

#define DNN_FUNCTIONS(X)                                                                                     \
    X(create, cudnnCreate, cudnnCreate, (DnnHandle *))                                                       \
    X(destroy, cudnnDestroy, cudnnDestroy, (DnnHandle))                                                      \
    X(set_stream, cudnnSetStream, cudnnSetStream, (DnnHandle, GpuStream))                                    \
    X(create_descriptor, cudnnBackendCreateDescriptor, cudnnBackendCreateDescriptor,                         \
      (unsigned, DnnDescriptor *))                                                                           \
    X(destroy_descriptor, cudnnBackendDestroyDescriptor, cudnnBackendDestroyDescriptor, (DnnDescriptor))     \
    X(set, cudnnBackendSetAttribute, cudnnBackendSetAttribute,                                               \
      (DnnDescriptor, unsigned, unsigned, int64_t, const void *))                                            \
    X(get, cudnnBackendGetAttribute, cudnnBackendGetAttribute,                                               \
      (DnnDescriptor, unsigned, unsigned, int64_t, int64_t *, void *))                                       \
    X(finalize, cudnnBackendFinalize, cudnnBackendFinalize, (DnnDescriptor))                                 \
    X(execute, cudnnBackendExecute, cudnnBackendExecute, (DnnHandle, DnnDescriptor, DnnDescriptor))

// Types and modes; then the types of attributes; then each kind of descriptor, followed by its attributes.
#define DNN_CONSTANTS(X)                                                                                     \
    X(DNN_F32, CUDNN_DATA_FLOAT, 0)                                                                          \
    X(DNN_F16, CUDNN_DATA_HALF, 2)                                                                           \
    X(DNN_BF16, CUDNN_DATA_BFLOAT16, 9)                                                                      \
    X(DNN_I32, CUDNN_DATA_INT32, 4)                                                                          \
    X(DNN_BOOL, CUDNN_DATA_BOOLEAN, 11)                                                                      \
    X(DNN_ADD, CUDNN_POINTWISE_ADD, 0)                                                                       \
    X(DNN_SUB, CUDNN_POINTWISE_SUB, 9)                                                                       \
    X(DNN_MUL, CUDNN_POINTWISE_MUL, 1)                                                                       \
    X(DNN_DIV, CUDNN_POINTWISE_DIV, 6)                                                                       \
    X(DNN_EXP, CUDNN_POINTWISE_EXP, 13)                                                                      \
    X(DNN_LOG, CUDNN_POINTWISE_LOG, 15)                                                                      \
    X(DNN_IDENTITY, CUDNN_POINTWISE_IDENTITY, 21)                                                            \
    X(DNN_GREATER, CUDNN_POINTWISE_CMP_GT, 302)                                                              \
    X(DNN_AT_LEAST, CUDNN_POINTWISE_CMP_GE, 303)                                                             \
    X(DNN_INDEX, CUDNN_POINTWISE_GEN_INDEX, 501)                                                             \
    X(DNN_SELECT, CUDNN_POINTWISE_BINARY_SELECT, 601)                                                        \
    X(DNN_SUM, CUDNN_REDUCE_TENSOR_ADD, 0)                                                                   \
    X(DNN_LARGEST, CUDNN_REDUCE_TENSOR_MAX, 3)                                                               \
    X(DNN_HEURISTIC_A, CUDNN_HEUR_MODE_A, 3)                                                                 \
    X(DNN_NOT_REPEATABLE, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 4)                                          \
    X(DNN_KINDS_OF_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT, 10)                                                \
    X(DNN_AS_HANDLE, CUDNN_TYPE_HANDLE, 0)                                                                   \
    X(DNN_AS_TYPE, CUDNN_TYPE_DATA_TYPE, 1)                                                                  \
    X(DNN_AS_BOOL, CUDNN_TYPE_BOOLEAN, 2)                                                                    \
    X(DNN_AS_I64, CUDNN_TYPE_INT64, 3)                                                                       \
    X(DNN_AS_POINTER, CUDNN_TYPE_VOID_PTR, 6)                                                                \
    X(DNN_AS_DESCRIPTOR, CUDNN_TYPE_BACKEND_DESCRIPTOR, 15)                                                  \
    X(DNN_AS_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 14)                                                  \
    X(DNN_AS_REDUCTION_MODE, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 18)                                         \
    X(DNN_AS_HEURISTIC_MODE, CUDNN_TYPE_HEUR_MODE, 8)                                                        \
    X(DNN_AS_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, 11)                                                            \
    X(DNN_TENSOR, CUDNN_BACKEND_TENSOR_DESCRIPTOR, 17)                                                       \
    X(DNN_TENSOR_ID, CUDNN_ATTR_TENSOR_UNIQUE_ID, 906)                                                       \
    X(DNN_TENSOR_TYPE, CUDNN_ATTR_TENSOR_DATA_TYPE, 901)                                                     \
    X(DNN_TENSOR_DIMS, CUDNN_ATTR_TENSOR_DIMENSIONS, 902)                                                    \
    X(DNN_TENSOR_STRIDES, CUDNN_ATTR_TENSOR_STRIDES, 903)                                                    \
    X(DNN_TENSOR_ALIGNMENT, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 900)                                           \
    X(DNN_TENSOR_VIRTUAL, CUDNN_ATTR_TENSOR_IS_VIRTUAL, 907)                                                 \
    X(DNN_TENSOR_BY_VALUE, CUDNN_ATTR_TENSOR_IS_BY_VALUE, 908)                                               \
    X(DNN_POINTWISE, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, 0)                                                  \
    X(DNN_POINTWISE_MODE, CUDNN_ATTR_POINTWISE_MODE, 0)                                                      \
    X(DNN_POINTWISE_TYPE, CUDNN_ATTR_POINTWISE_MATH_PREC, 1)                                                 \
    X(DNN_POINTWISE_AXIS, CUDNN_ATTR_POINTWISE_AXIS, 9)                                                      \
    X(DNN_APPLY, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, 13)                                           \
    X(DNN_APPLY_HOW, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, 750)                                      \
    X(DNN_APPLY_FIRST, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, 751)                                            \
    X(DNN_APPLY_SECOND, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, 752)                                           \
    X(DNN_APPLY_THIRD, CUDNN_ATTR_OPERATION_POINTWISE_TDESC, 758)                                            \
    X(DNN_APPLY_RESULT, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, 753)                                           \
    X(DNN_MATMUL, CUDNN_BACKEND_MATMUL_DESCRIPTOR, 18)                                                       \
    X(DNN_MATMUL_TYPE, CUDNN_ATTR_MATMUL_COMP_TYPE, 1500)                                                    \
    X(DNN_MULTIPLY, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, 19)                                           \
    X(DNN_MULTIPLY_HOW, CUDNN_ATTR_OPERATION_MATMUL_DESC, 1523)                                              \
    X(DNN_MULTIPLY_LEFT, CUDNN_ATTR_OPERATION_MATMUL_ADESC, 1520)                                            \
    X(DNN_MULTIPLY_RIGHT, CUDNN_ATTR_OPERATION_MATMUL_BDESC, 1521)                                           \
    X(DNN_MULTIPLY_RESULT, CUDNN_ATTR_OPERATION_MATMUL_CDESC, 1522)                                          \
    X(DNN_REDUCTION, CUDNN_BACKEND_REDUCTION_DESCRIPTOR, 21)                                                 \
    X(DNN_REDUCTION_MODE, CUDNN_ATTR_REDUCTION_OPERATOR, 1600)                                               \
    X(DNN_REDUCTION_TYPE, CUDNN_ATTR_REDUCTION_COMP_TYPE, 1601)                                              \
    X(DNN_REDUCE, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, 22)                                          \
    X(DNN_REDUCE_HOW, CUDNN_ATTR_OPERATION_REDUCTION_DESC, 1612)                                             \
    X(DNN_REDUCE_OPERAND, CUDNN_ATTR_OPERATION_REDUCTION_XDESC, 1610)                                        \
    X(DNN_REDUCE_RESULT, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, 1611)                                         \
    X(DNN_RESHAPE, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, 31)                                           \
    X(DNN_RESHAPE_OPERAND, CUDNN_ATTR_OPERATION_RESHAPE_XDESC, 2200)                                         \
    X(DNN_RESHAPE_RESULT, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, 2201)                                          \
    X(DNN_GRAPH, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15)                                                \
    X(DNN_GRAPH_OPERATIONS, CUDNN_ATTR_OPERATIONGRAPH_OPS, 801)                                              \
    X(DNN_GRAPH_HANDLE, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, 800)                                               \
    X(DNN_HEURISTIC, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, 4)                                                 \
    X(DNN_HEURISTIC_GRAPH, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, 201)                                       \
    X(DNN_HEURISTIC_MODE, CUDNN_ATTR_ENGINEHEUR_MODE, 200)                                                   \
    X(DNN_HEURISTIC_CARD, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, 204)                                             \
    X(DNN_HEURISTIC_RESULTS, CUDNN_ATTR_ENGINEHEUR_RESULTS, 202)                                             \
    X(DNN_CONFIGURATION, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 3)                                              \
    X(DNN_CONFIGURATION_ENGINE, CUDNN_ATTR_ENGINECFG_ENGINE, 300)                                            \
    X(DNN_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 2)                                                        \
    X(DNN_ENGINE_NOTES, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, 1303)                                              \
    X(DNN_PLAN, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5)                                                  \
    X(DNN_PLAN_CONFIGURATION, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401)                                  \
    X(DNN_PLAN_HANDLE, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, 400)                                                \
    X(DNN_PLAN_CARD, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, 407)                                              \
    X(DNN_PLAN_WORKSPACE, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402)                                     \
    X(DNN_ARGUMENTS, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, 16)                                              \
    X(DNN_ARGUMENTS_IDS, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, 1000)                                           \
    X(DNN_ARGUMENTS_POINTERS, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, 1001)                                   \
    X(DNN_ARGUMENTS_WORKSPACE, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, 1003)

enum { DNN_CONSTANTS(AS_CONSTANT) };

typedef struct {
    size_t (*version)(void);
    void (*last_error)(char *message, size_t room);
    DNN_FUNCTIONS(AS_MEMBER)
} DnnApi;
