// What cuDNN's operations mean. It knows nothing of attention: a graph is evaluated one operation at a time,
// with each value rounded to its tensor's type.
#include <math.h>
#include <string.h>

#include "model/dtype.h"
#include "sim/cudnn.h"

// 0 for a mode that is not simulated.
static int pointwise_operands(int64_t mode) {
    switch (mode) {
    case CUDNN_POINTWISE_EXP:
    case CUDNN_POINTWISE_LOG:
    case CUDNN_POINTWISE_IDENTITY:
    case CUDNN_POINTWISE_GEN_INDEX: return 1;
    case CUDNN_POINTWISE_ADD:
    case CUDNN_POINTWISE_SUB:
    case CUDNN_POINTWISE_MUL:
    case CUDNN_POINTWISE_DIV:
    case CUDNN_POINTWISE_CMP_GT:
    case CUDNN_POINTWISE_CMP_GE: return 2;
    case CUDNN_POINTWISE_BINARY_SELECT: return 3;
    default: return 0;
    }
}

static float apply(int64_t mode, const float *x, int64_t position) {
    switch (mode) {
    case CUDNN_POINTWISE_EXP: return expf(x[0]);
    case CUDNN_POINTWISE_LOG: return logf(x[0]);
    case CUDNN_POINTWISE_GEN_INDEX: return (float)position;
    case CUDNN_POINTWISE_ADD: return x[0] + x[1];
    case CUDNN_POINTWISE_SUB: return x[0] - x[1];
    case CUDNN_POINTWISE_MUL: return x[0] * x[1];
    case CUDNN_POINTWISE_DIV: return x[0] / x[1];
    case CUDNN_POINTWISE_CMP_GT: return x[0] > x[1] ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GE: return x[0] >= x[1] ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT: return x[2] != 0 ? x[0] : x[1];
    default: return x[0];
    }
}

static void check_pointwise(const GraphOperation *o, const GraphTensor *const *in, const GraphTensor *y) {
    RULE(o->count == pointwise_operands(o->mode),
         "pointwise mode %" PRId64 " is not simulated with %d operands", o->mode, o->count);
    RULE((o->mode == CUDNN_POINTWISE_GEN_INDEX) == (o->axis >= 0 && o->axis < RANK),
         "only an index has an axis, and it must");
    RULE(o->count < 3 || in[2]->type == CUDNN_DATA_BOOLEAN, "a selection's third operand is boolean");
    for (int axis = 0; axis < RANK; axis++) {
        RULE(in[0]->dims[axis] == y->dims[axis], "a pointwise result has the shape of its first operand");
        for (int i = 1; i < o->count; i++)
            RULE(in[i]->dims[axis] == y->dims[axis] || in[i]->dims[axis] == 1,
                 "an operand does not broadcast");
    }
}

// The right operand's heads may each serve a group of the left's.
static void check_matmul(const GraphTensor *a, const GraphTensor *b, const GraphTensor *y) {
    RULE(a->dims[3] == b->dims[2] && y->dims[2] == a->dims[2] && y->dims[3] == b->dims[3] &&
             a->dims[0] == y->dims[0] && b->dims[0] == y->dims[0] && a->dims[1] == y->dims[1] &&
             y->dims[1] % b->dims[1] == 0,
         "a matmul's shapes do not fit");
    RULE(type_bytes(b->type) == 2 && (a->type == b->type || (a->is_virtual && a->type == CUDNN_DATA_FLOAT)),
         "a fused matmul takes halves of one type");
}

void check_operation(const OperationGraph *graph, const GraphOperation *o) {
    const GraphTensor *in[MOST_OPERANDS], *y = &graph->tensors[o->out];
    for (int i = 0; i < MOST_OPERANDS; i++) in[i] = &graph->tensors[o->in[i]];
    RULE(!y->by_value, "a result cannot be passed by value");
    if (o->kind == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR) check_pointwise(o, in, y);
    if (o->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) check_matmul(in[0], in[1], y);
    if (o->kind == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
        RULE(element_count(in[0]) == element_count(y) && span_of(in[0]) == span_of(y),
             "a reshape is a view of the same elements");
    if (o->kind != CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) return;
    RULE(o->mode == CUDNN_REDUCE_TENSOR_ADD || o->mode == CUDNN_REDUCE_TENSOR_MAX,
         "that reduction is not simulated");
    for (int axis = 0; axis < RANK; axis++)
        RULE(in[0]->dims[axis] % y->dims[axis] == 0, "a reduction's shapes do not fit");
}

// A tensor's elements, placed by its strides, so that a reshape can look at them anew.
typedef struct {
    const GraphTensor *tensor;
    float *values;
} Value;

typedef struct {
    int64_t at[RANK];
} Index;

static Index index_of(const GraphTensor *t, int64_t number) {
    Index index;
    for (int axis = RANK - 1; axis >= 0; number /= t->dims[axis--]) index.at[axis] = number % t->dims[axis];
    return index;
}

// An axis that is shorter than `whole`'s has one element for each group of those.
static int64_t offset_of(const GraphTensor *t, Index index, const GraphTensor *whole) {
    int64_t offset = 0;
    for (int axis = 0; axis < RANK; axis++)
        offset += index.at[axis] * t->dims[axis] / whole->dims[axis] * t->strides[axis];
    return offset;
}

static DType dtype_of(cudnnDataType_t type) {
    return type == CUDNN_DATA_HALF ? F16 : type == CUDNN_DATA_BFLOAT16 ? BF16 : F32;
}

static float rounded(float x, cudnnDataType_t type) {
    if (type == CUDNN_DATA_INT32) return truncf(x);
    return type == CUDNN_DATA_HALF       ? (float)from_f16(to_f16(x))
           : type == CUDNN_DATA_BFLOAT16 ? from_bf16(to_bf16(x))
                                         : x;
}

static void run_pointwise(const GraphOperation *o, const Value *in, Value y) {
    for (int64_t n = 0; n < element_count(y.tensor); n++) {
        Index index = index_of(y.tensor, n);
        float x[MOST_OPERANDS] = {0};
        for (int i = 0; i < o->count && i < MOST_OPERANDS; i++)
            x[i] = in[i].values[offset_of(in[i].tensor, index, y.tensor)];
        int64_t position = o->axis >= 0 && o->axis < RANK ? index.at[o->axis] : 0;
        y.values[offset_of(y.tensor, index, y.tensor)] = apply(o->mode, x, position);
    }
}

static void run_matmul(Value a, Value b, Value y) {
    for (int64_t n = 0; n < element_count(y.tensor); n++) {
        Index index = index_of(y.tensor, n), matrix = {{index.at[0], index.at[1]}};
        const int64_t *by_a = a.tensor->strides, *by_b = b.tensor->strides;
        const float *row = a.values + offset_of(a.tensor, matrix, y.tensor) + index.at[2] * by_a[2];
        const float *column = b.values + offset_of(b.tensor, matrix, y.tensor) + index.at[3] * by_b[3];
        float sum = 0;
        for (int64_t k = 0; k < a.tensor->dims[3]; k++)
            sum += rounded(row[k * by_a[3]], b.tensor->type) * column[k * by_b[2]];
        y.values[offset_of(y.tensor, index, y.tensor)] = sum;
    }
}

static void run_reduction(const GraphOperation *o, Value x, Value y) {
    bool sums = o->mode == CUDNN_REDUCE_TENSOR_ADD;
    for (int64_t i = 0; i < span_of(y.tensor); i++) y.values[i] = sums ? 0 : -INFINITY;
    for (int64_t n = 0; n < element_count(x.tensor); n++) {
        Index index = index_of(x.tensor, n);
        float term = x.values[offset_of(x.tensor, index, x.tensor)],
              *total = &y.values[offset_of(y.tensor, index, x.tensor)];
        *total = sums ? *total + term : fmaxf(*total, term);
    }
}

static char *element(const GraphTensor *t, CUdeviceptr address, int64_t offset, Access access) {
    return access_inside(address + (CUdeviceptr)(offset * type_bytes(t->type)), type_bytes(t->type), access);
}

static void load(Value x, CUdeviceptr address) {
    for (int64_t n = 0; n < element_count(x.tensor); n++) {
        int64_t offset = offset_of(x.tensor, index_of(x.tensor, n), x.tensor);
        x.values[offset] =
            (float)scalar_load(dtype_of(x.tensor->type), element(x.tensor, address, offset, READ), 0).f;
    }
}

// A planted fault touches only the last row.
static void store(Value y, CUdeviceptr address, CudnnFault fault) {
    static int executions;
    int64_t count = element_count(y.tensor), last_row = count - y.tensor->dims[RANK - 1];
    for (int64_t n = 0; n < (fault == ROW_UNWRITTEN ? last_row : count); n++) {
        int64_t offset = offset_of(y.tensor, index_of(y.tensor, n), y.tensor);
        char *to = element(y.tensor, address, offset, WRITE);
        scalar_store(dtype_of(y.tensor->type), to, 0,
                     (Scalar){.f = y.values[offset] * (fault == WRONG_ROW && n >= last_row ? 2.0 : 1.0)});
        if (fault == BITS_VARY && n == last_row && executions++ % 2) *to ^= 1;
    }
}

static void run_operation(const GraphOperation *o, const Value *in, Value y) {
    switch (o->kind) {
    case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: run_pointwise(o, in, y); break;
    case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: run_matmul(in[0], in[1], y); break;
    case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: run_reduction(o, in[0], y); break;
    default: memcpy(y.values, in[0].values, (size_t)span_of(y.tensor) * sizeof(float));
    }
    for (int64_t i = 0; i < span_of(y.tensor); i++) y.values[i] = rounded(y.values[i], y.tensor->type);
}

static bool is_result(const OperationGraph *graph, int place) {
    for (int i = 0; i < graph->operation_count; i++)
        if (graph->operations[i].out == place) return true;
    return false;
}

void evaluate_graph(const Command *command) {
    const Execution *e = command->details;
    const OperationGraph *graph = &e->graph;
    Arena arena = {0};
    Value values[MOST_GRAPH_TENSORS];
    context_is_lost |= planted_fault() == KERNEL_CRASHES;
    memset(access_inside(e->workspace, e->workspace_bytes, WRITE), 0xff, (size_t)e->workspace_bytes);
    for (int place = 0; place < graph->tensor_count; place++) {
        const GraphTensor *t = &graph->tensors[place];
        values[place] = (Value){t, NEW_ARRAY(&arena, float, span_of(t))};
        if (t->by_value)
            values[place].values[0] = e->scalars[place];
        else if (!is_result(graph, place))
            load(values[place], e->addresses[place]);
    }
    for (int i = 0; i < graph->operation_count; i++) {
        const GraphOperation *o = &graph->operations[i];
        const Value in[] = {values[o->in[0]], values[o->in[1]], values[o->in[2]]};
        run_operation(o, in, values[o->out]);
        if (graph->tensors[o->out].is_virtual) continue;
        store(values[o->out], e->addresses[o->out],
              i + 1 == graph->operation_count ? planted_fault() : NO_FAULT);
    }
    arena_free(&arena);
}
