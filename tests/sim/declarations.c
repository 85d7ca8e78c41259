// Holds the runtime's own declarations against NVIDIA's headers. It has no code: a mistake fails the build.
#include <assert.h>
#include <cublasLt.h>
#include <cuda.h>

#define LT_TYPES_GIVEN
typedef cublasLtHandle_t LtHandle;
typedef cublasLtMatmulDesc_t LtOperation;
typedef cublasLtMatrixLayout_t LtLayout;
typedef cublasLtMatmulPreference_t LtPreference;
typedef cublasLtMatmulAlgo_t LtAlgorithm;
typedef cublasLtMatmulHeuristicResult_t LtChoice;

#ifdef SIM_HAS_NCCL
#include <nccl.h>
#define NCCL_TYPES_GIVEN
typedef ncclUniqueId NcclId;
#endif

#ifdef SIM_HAS_CUDNN
#include <cudnn.h>
#endif

#include "runtime/cuda/cudnn_api.h"

#define SAME_VALUE(name, header_name, value) static_assert((int)(header_name) == (value), #header_name);
DRIVER_CONSTANTS(SAME_VALUE)
LT_CONSTANTS(SAME_VALUE)

// The library exports only the names that the macros give, so loading it checks the symbols.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares
#define SAME_TYPE(name, header_name, symbol, parameters)                                                     \
    static_assert(_Generic(&(header_name), unsigned(*) parameters : 1, default : 0), #symbol);
// NOLINTEND(bugprone-macro-parentheses)
DRIVER_FUNCTIONS(SAME_TYPE)
NEWER_DRIVER_FUNCTIONS(SAME_TYPE)
LT_FUNCTIONS(SAME_TYPE)

static_assert(sizeof(struct LtAlgorithmData) == sizeof(LtAlgorithm) &&
                  sizeof(struct LtChoiceData) == sizeof(LtChoice) &&
                  offsetof(struct LtChoiceData, algorithm) == offsetof(LtChoice, algo) &&
                  offsetof(struct LtChoiceData, state) == offsetof(LtChoice, state),
              "cublasLtMatmulHeuristicResult_t");

#ifdef SIM_HAS_NCCL
NCCL_CONSTANTS(SAME_VALUE)
NCCL_FUNCTIONS(SAME_TYPE)
static_assert(sizeof(struct NcclIdData) == sizeof(NcclId), "ncclUniqueId");
#endif

#ifdef SIM_HAS_CUDNN
DNN_CONSTANTS(SAME_VALUE)
DNN_FUNCTIONS(SAME_TYPE)
static_assert(_Generic(&cudnnGetVersion, size_t (*)(void) : 1, default : 0), "cudnnGetVersion");
static_assert(_Generic(&cudnnGetLastErrorString, void (*)(char *, size_t) : 1, default : 0),
              "cudnnGetLastErrorString");
#endif
