// The parts of cuda.h, cublasLt.h and nccl.h that tpcc uses, so that it builds without the toolkit. Each
// function has the name that the headers' macros give it: the plain name would find a legacy entry point.
// tests/sim/declarations.c holds all of this against the real headers.
#pragma once

#include "base/common.h"

typedef unsigned long long GpuAddress;
typedef struct CUctx_st *GpuContext;
typedef struct CUstream_st *GpuStream;
typedef struct CUevent_st *GpuEvent;
typedef struct CUmod_st *GpuModule;
typedef struct CUfunc_st *GpuFunction;
typedef struct CUgraph_st *GpuGraph;
typedef struct CUgraphExec_st *GpuReplay;

// X(our name, the header's name, its symbol, parameters). Each returns 0 for success. Enums pass as unsigned.
#define DRIVER_FUNCTIONS(X)                                                                                  \
    X(init, cuInit, cuInit, (unsigned))                                                                      \
    X(version, cuDriverGetVersion, cuDriverGetVersion, (int *))                                              \
    X(error_string, cuGetErrorString, cuGetErrorString, (unsigned, const char **))                           \
    X(device_count, cuDeviceGetCount, cuDeviceGetCount, (int *))                                             \
    X(get_device, cuDeviceGet, cuDeviceGet, (int *, int))                                                    \
    X(device_name, cuDeviceGetName, cuDeviceGetName, (char *, int, int))                                     \
    X(device_attribute, cuDeviceGetAttribute, cuDeviceGetAttribute, (int *, unsigned, int))                  \
    X(retain_context, cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (GpuContext *, int))               \
    X(release_context, cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, (int))                       \
    X(set_context, cuCtxSetCurrent, cuCtxSetCurrent, (GpuContext))                                           \
    X(memory_info, cuMemGetInfo, cuMemGetInfo_v2, (size_t *, size_t *))                                      \
    X(allocate, cuMemAlloc, cuMemAlloc_v2, (GpuAddress *, size_t))                                           \
    X(free, cuMemFree, cuMemFree_v2, (GpuAddress))                                                           \
    X(allocate_pinned, cuMemHostAlloc, cuMemHostAlloc, (void **, size_t, unsigned))                          \
    X(free_pinned, cuMemFreeHost, cuMemFreeHost, (void *))                                                   \
    X(upload, cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, (GpuAddress, const void *, size_t, GpuStream))        \
    X(download, cuMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, (void *, GpuAddress, size_t, GpuStream))            \
    X(copy, cuMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2, (GpuAddress, GpuAddress, size_t, GpuStream))            \
    X(fill, cuMemsetD8Async, cuMemsetD8Async, (GpuAddress, unsigned char, size_t, GpuStream))                \
    X(create_stream, cuStreamCreate, cuStreamCreate, (GpuStream *, unsigned))                                \
    X(destroy_stream, cuStreamDestroy, cuStreamDestroy_v2, (GpuStream))                                      \
    X(synchronize, cuStreamSynchronize, cuStreamSynchronize, (GpuStream))                                    \
    X(query_stream, cuStreamQuery, cuStreamQuery, (GpuStream))                                               \
    X(wait, cuStreamWaitEvent, cuStreamWaitEvent, (GpuStream, GpuEvent, unsigned))                           \
    X(create_event, cuEventCreate, cuEventCreate, (GpuEvent *, unsigned))                                    \
    X(destroy_event, cuEventDestroy, cuEventDestroy_v2, (GpuEvent))                                          \
    X(record, cuEventRecord, cuEventRecord, (GpuEvent, GpuStream))                                           \
    X(begin_capture, cuStreamBeginCapture, cuStreamBeginCapture_v2, (GpuStream, unsigned))                   \
    X(end_capture, cuStreamEndCapture, cuStreamEndCapture, (GpuStream, GpuGraph *))                          \
    X(instantiate, cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags,                                 \
      (GpuReplay *, GpuGraph, unsigned long long))                                                           \
    X(destroy_graph, cuGraphDestroy, cuGraphDestroy, (GpuGraph))                                             \
    X(destroy_replay, cuGraphExecDestroy, cuGraphExecDestroy, (GpuReplay))                                   \
    X(replay, cuGraphLaunch, cuGraphLaunch, (GpuReplay, GpuStream))                                          \
    X(load_module, cuModuleLoadData, cuModuleLoadData, (GpuModule *, const void *))                          \
    X(unload_module, cuModuleUnload, cuModuleUnload, (GpuModule))                                            \
    X(get_function, cuModuleGetFunction, cuModuleGetFunction, (GpuFunction *, GpuModule, const char *))      \
    X(set_function_attribute, cuFuncSetAttribute, cuFuncSetAttribute, (GpuFunction, unsigned, int))          \
    X(launch, cuLaunchKernel, cuLaunchKernel,                                                                \
      (GpuFunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, GpuStream,         \
       void **, void **))

// Drivers before CUDA 12.8 have only the plain name, which takes the same parameters.
#define NEWER_DRIVER_FUNCTIONS(X)                                                                            \
    X(elapsed_time, cuEventElapsedTime, cuEventElapsedTime_v2, (float *, GpuEvent, GpuEvent))

// X(our name, the header's name, its value)
#define DRIVER_CONSTANTS(X)                                                                                  \
    X(GPU_OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY, 2)                                                        \
    X(GPU_NO_BINARY, CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                                      \
    X(GPU_NOT_READY, CUDA_ERROR_NOT_READY, 600)                                                              \
    X(GPU_NO_DEVICE, CUDA_ERROR_NO_DEVICE, 100)                                                              \
    X(GPU_STUB_LIBRARY, CUDA_ERROR_STUB_LIBRARY, 34)                                                         \
    X(GPU_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                           \
    X(GPU_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                           \
    X(GPU_DYNAMIC_SHARED_BYTES, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                          \
    X(GPU_NON_BLOCKING, CU_STREAM_NON_BLOCKING, 1)                                                           \
    X(GPU_UNTIMED, CU_EVENT_DISABLE_TIMING, 2)                                                               \
    X(GPU_RELAXED_CAPTURE, CU_STREAM_CAPTURE_MODE_RELAXED, 2)

// The simulated device compiles with the real types in place of these.
#ifndef LT_TYPES_GIVEN
typedef struct cublasLtContext *LtHandle;
typedef struct LtOperation *LtOperation;
typedef struct LtLayout *LtLayout;
typedef struct LtPreference *LtPreference;
typedef struct LtAlgorithmData LtAlgorithm;
typedef struct LtChoiceData LtChoice;
#endif

struct LtAlgorithmData {
    uint64_t data[8];
};

struct LtChoiceData {
    struct LtAlgorithmData algorithm;
    size_t workspace_bytes;
    unsigned state;
    float waves;
    int reserved[4];
};

#define LT_FUNCTIONS(X)                                                                                      \
    X(get_property, cublasLtGetProperty, cublasLtGetProperty, (unsigned, int *))                             \
    X(create, cublasLtCreate, cublasLtCreate, (LtHandle *))                                                  \
    X(destroy, cublasLtDestroy, cublasLtDestroy, (LtHandle))                                                 \
    X(create_operation, cublasLtMatmulDescCreate, cublasLtMatmulDescCreate,                                  \
      (LtOperation *, unsigned, unsigned))                                                                   \
    X(set_operation, cublasLtMatmulDescSetAttribute, cublasLtMatmulDescSetAttribute,                         \
      (LtOperation, unsigned, const void *, size_t))                                                         \
    X(destroy_operation, cublasLtMatmulDescDestroy, cublasLtMatmulDescDestroy, (LtOperation))                \
    X(create_layout, cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutCreate,                                 \
      (LtLayout *, unsigned, uint64_t, uint64_t, int64_t))                                                   \
    X(set_layout, cublasLtMatrixLayoutSetAttribute, cublasLtMatrixLayoutSetAttribute,                        \
      (LtLayout, unsigned, const void *, size_t))                                                            \
    X(destroy_layout, cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutDestroy, (LtLayout))                  \
    X(create_preference, cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceCreate, (LtPreference *))   \
    X(set_preference, cublasLtMatmulPreferenceSetAttribute, cublasLtMatmulPreferenceSetAttribute,            \
      (LtPreference, unsigned, const void *, size_t))                                                        \
    X(destroy_preference, cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceDestroy, (LtPreference))  \
    X(choose, cublasLtMatmulAlgoGetHeuristic, cublasLtMatmulAlgoGetHeuristic,                                \
      (LtHandle, LtOperation, LtLayout, LtLayout, LtLayout, LtLayout, LtPreference, int, LtChoice *, int *)) \
    X(multiply, cublasLtMatmul, cublasLtMatmul,                                                              \
      (LtHandle, LtOperation, const void *, const void *, LtLayout, const void *, LtLayout, const void *,    \
       const void *, LtLayout, void *, LtLayout, const LtAlgorithm *, void *, size_t, GpuStream))

#define LT_CONSTANTS(X)                                                                                      \
    X(LT_NOT_SUPPORTED, CUBLAS_STATUS_NOT_SUPPORTED, 15)                                                     \
    X(LT_F32, CUDA_R_32F, 0)                                                                                 \
    X(LT_F16, CUDA_R_16F, 2)                                                                                 \
    X(LT_BF16, CUDA_R_16BF, 14)                                                                              \
    X(LT_E4M3, CUDA_R_8F_E4M3, 28)                                                                           \
    X(LT_E5M2, CUDA_R_8F_E5M2, 29)                                                                           \
    X(LT_SCALE_A, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, 17)                                                  \
    X(LT_SCALE_B, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, 18)                                                  \
    X(LT_FAST_SUMS, CUBLASLT_MATMUL_DESC_FAST_ACCUM, 25)                                                     \
    X(LT_COMPUTE_F32, CUBLAS_COMPUTE_32F, 68)                                                                \
    X(LT_COMPUTE_TF32, CUBLAS_COMPUTE_32F_FAST_TF32, 77)                                                     \
    X(LT_TRANSPOSED, CUBLAS_OP_T, 1)                                                                         \
    X(LT_TRANSPOSE_A, CUBLASLT_MATMUL_DESC_TRANSA, 3)                                                        \
    X(LT_TRANSPOSE_B, CUBLASLT_MATMUL_DESC_TRANSB, 4)                                                        \
    X(LT_EPILOGUE, CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                                                         \
    X(LT_BIAS_POINTER, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                                                 \
    X(LT_AUX_POINTER, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, 11)                                         \
    X(LT_AUX_LEADING, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, 12)                                              \
    X(LT_NO_EPILOGUE, CUBLASLT_EPILOGUE_DEFAULT, 1)                                                          \
    X(LT_RELU, CUBLASLT_EPILOGUE_RELU, 2)                                                                    \
    X(LT_BIAS, CUBLASLT_EPILOGUE_BIAS, 4)                                                                    \
    X(LT_GELU, CUBLASLT_EPILOGUE_GELU, 32)                                                                   \
    X(LT_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX, 160)                                                          \
    X(LT_GELU_SLOPE, CUBLASLT_EPILOGUE_DGELU, 192)                                                           \
    X(LT_SUM_A, CUBLASLT_EPILOGUE_BGRADA, 256)                                                               \
    X(LT_SUM_B, CUBLASLT_EPILOGUE_BGRADB, 512)                                                               \
    X(LT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                                                 \
    X(LT_BATCH_STRIDE, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)                                       \
    X(LT_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)                                       \
    X(LT_REDUCTION_MASK, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)                                      \
    X(LT_REDUCE_IN_F32, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)                                           \
    X(LT_ALIGNMENT_A, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)                                         \
    X(LT_ALIGNMENT_B, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)                                         \
    X(LT_ALIGNMENT_C, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)                                         \
    X(LT_ALIGNMENT_D, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

typedef struct ncclComm *NcclCommunicator;

struct NcclIdData {
    char bytes[128];
};

#ifndef NCCL_TYPES_GIVEN
typedef struct NcclIdData NcclId;
#endif

#define NCCL_FUNCTIONS(X)                                                                                    \
    X(new_id, ncclGetUniqueId, ncclGetUniqueId, (NcclId *))                                                  \
    X(connect, ncclCommInitRank, ncclCommInitRank, (NcclCommunicator *, int, NcclId, int))                   \
    X(destroy, ncclCommDestroy, ncclCommDestroy, (NcclCommunicator))                                         \
    X(abort, ncclCommAbort, ncclCommAbort, (NcclCommunicator))                                               \
    X(find_failure, ncclCommGetAsyncError, ncclCommGetAsyncError, (NcclCommunicator, unsigned *))            \
    X(all_gather, ncclAllGather, ncclAllGather,                                                              \
      (const void *, void *, size_t, unsigned, NcclCommunicator, GpuStream))                                 \
    X(reduce_scatter, ncclReduceScatter, ncclReduceScatter,                                                  \
      (const void *, void *, size_t, unsigned, unsigned, NcclCommunicator, GpuStream))                       \
    X(all_reduce, ncclAllReduce, ncclAllReduce,                                                              \
      (const void *, void *, size_t, unsigned, unsigned, NcclCommunicator, GpuStream))                       \
    X(send, ncclSend, ncclSend, (const void *, size_t, unsigned, int, NcclCommunicator, GpuStream))          \
    X(receive, ncclRecv, ncclRecv, (void *, size_t, unsigned, int, NcclCommunicator, GpuStream))             \
    X(start_group, ncclGroupStart, ncclGroupStart, (void))                                                   \
    X(end_group, ncclGroupEnd, ncclGroupEnd, (void))

#define NCCL_CONSTANTS(X)                                                                                    \
    X(NCCL_U8, ncclUint8, 1)                                                                                 \
    X(NCCL_I32, ncclInt32, 2)                                                                                \
    X(NCCL_I64, ncclInt64, 4)                                                                                \
    X(NCCL_F16, ncclFloat16, 6)                                                                              \
    X(NCCL_F32, ncclFloat32, 7)                                                                              \
    X(NCCL_BF16, ncclBfloat16, 9)                                                                            \
    X(NCCL_SUM, ncclSum, 0)                                                                                  \
    X(NCCL_MAX, ncclMax, 2)                                                                                  \
    X(NCCL_MIN, ncclMin, 3)

#define AS_CONSTANT(name, header_name, value) name = (value),
enum { DRIVER_CONSTANTS(AS_CONSTANT) LT_CONSTANTS(AS_CONSTANT) NCCL_CONSTANTS(AS_CONSTANT) };

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares
#define AS_MEMBER(name, header_name, symbol, parameters) unsigned(*name) parameters;

typedef struct {
    DRIVER_FUNCTIONS(AS_MEMBER) NEWER_DRIVER_FUNCTIONS(AS_MEMBER)
} DriverApi;

typedef struct {
    LT_FUNCTIONS(AS_MEMBER)
} LtApi;

typedef struct {
    const char *(*error_string)(unsigned result);
    NCCL_FUNCTIONS(AS_MEMBER)
} NcclApi;

// NOLINTNEXTLINE(performance-no-int-to-ptr): the libraries take device addresses as pointers
static inline void *as_pointer(GpuAddress address) { return (void *)(uintptr_t)address; }

// For a list of LibraryFunctions that fills `*api`.
#define AS_LIBRARY_FUNCTION(name, header_name, symbol, parameters) {#symbol, &api->name},
