// cuDNN's backend API: a graph of operations is described to it, and it plans kernels for the whole.
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "model/attention.h"
#include "runtime/cuda/cudnn_api.h"

// Before it, the backward pass is wrong unless the keys are a multiple of 128. PyTorch draws the same line.
enum { OLDEST_CUDNN = 91501 };

typedef struct {
    DnnApi api;
    int64_t version;    // 91900 for 9.19.0
    DnnHandle handle;   // for the GPU in use,
    DnnDescriptor card; // or else the description of one, which is enough to plan
} Cudnn;

// Needs no GPU. Fails if the library is missing or too old.
MUST_USE bool cudnn_load(Cudnn *cudnn, Error *error);
MUST_USE bool cudnn_start(Cudnn *cudnn, GpuStream stream, Error *error);
Phrase cudnn_version_name(int64_t version);

// Where a tensor lies.
typedef enum {
    NOWHERE,      // only inside the kernels
    AT_ARGUMENT,  // `place` says which of the caller's addresses
    IN_WORKSPACE, // the graph gives it a place
    ON_HOST,      // a scalar, in `value`
} Residence;

typedef struct {
    unsigned type;
    int64_t dims[ATTENTION_AXES];
    int64_t strides[ATTENTION_AXES]; // zeros for a dense one
    Residence residence;
    int64_t place;
    union {
        float real;
        int32_t whole;
    } value;
    int64_t id;
    DnnDescriptor descriptor;
} DnnTensor;

// Set the first two, and zero the rest. The first failure stays in `error`, so building needs no checks.
typedef struct DnnGraph {
    const Cudnn *cudnn;
    Error *error;
    Arena arena;
    VEC(DnnTensor *) tensors;
    VEC(DnnDescriptor) operations, owned;
    int64_t tensor_bytes; // of those in the workspace, which the plan's own bytes follow
    int64_t workspace_bytes;
    DnnDescriptor plan;
} DnnGraph;

// Each of these takes the description of its result, and returns that tensor.
const DnnTensor *dnn_tensor(DnnGraph *g, DnnTensor tensor);
// `in` ends with NULL.
const DnnTensor *dnn_pointwise(DnnGraph *g, unsigned mode, const DnnTensor *const *in, DnnTensor result);
// Each element's position along that axis, as an i32.
const DnnTensor *dnn_index(DnnGraph *g, const DnnTensor *like, int64_t axis);
const DnnTensor *dnn_matmul(DnnGraph *g, const DnnTensor *left, const DnnTensor *right, DnnTensor result);
const DnnTensor *dnn_reduce(DnnGraph *g, unsigned mode, const DnnTensor *x, DnnTensor result);
const DnnTensor *dnn_reshape(DnnGraph *g, const DnnTensor *x, DnnTensor result);

// Takes the first of the heuristic's engines that builds and fits in `room` bytes of workspace.
MUST_USE bool dnn_plan(DnnGraph *g, bool repeatable, int64_t room);
// On the stream that the library was started with.
MUST_USE bool dnn_execute(const DnnGraph *g, const GpuAddress *args, GpuAddress workspace, Error *error);
void dnn_free(DnnGraph *g);

// Describes the problem to an empty graph, and plans it.
MUST_USE bool plan_attention(DnnGraph *g, const AttentionProblem *problem);
