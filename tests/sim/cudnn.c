// The stand-in for cuDNN's backend API: descriptors, and the rules for making and using them.
#include "sim/cudnn.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ENGINES = 2, MOST_ATTRIBUTES = 8, LEAST_WORKSPACE = 256, KERNEL_BYTES = 64 << 20 };

struct cudnnContext {
    cudaStream_t stream;
};

// Whatever its type, each value is widened to 64 bits.
typedef struct {
    cudnnBackendAttributeName_t name;
    int64_t count, values[MOST_OPERATIONS];
} Attribute;

// They are never freed, so that using a destroyed one is caught.
typedef struct {
    cudnnBackendDescriptorType_t kind;
    bool finalized, destroyed;
    int count;
    Attribute attributes[MOST_ATTRIBUTES];
    const OperationGraph *graph; // of a graph, and of all that derives from one
    int engine;
} Descriptor;

static Arena arena;
static int handles, alive;

// X(the descriptor, the attribute, its type, whether it must be set)
#define ATTRIBUTES(X)                                                                                        \
    X(TENSOR, TENSOR_UNIQUE_ID, INT64, true)                                                                 \
    X(TENSOR, TENSOR_DATA_TYPE, DATA_TYPE, true)                                                             \
    X(TENSOR, TENSOR_DIMENSIONS, INT64, true)                                                                \
    X(TENSOR, TENSOR_STRIDES, INT64, true)                                                                   \
    X(TENSOR, TENSOR_BYTE_ALIGNMENT, INT64, true)                                                            \
    X(TENSOR, TENSOR_IS_VIRTUAL, BOOLEAN, false)                                                             \
    X(TENSOR, TENSOR_IS_BY_VALUE, BOOLEAN, false)                                                            \
    X(POINTWISE, POINTWISE_MODE, POINTWISE_MODE, true)                                                       \
    X(POINTWISE, POINTWISE_MATH_PREC, DATA_TYPE, true)                                                       \
    X(POINTWISE, POINTWISE_AXIS, INT64, false)                                                               \
    X(MATMUL, MATMUL_COMP_TYPE, DATA_TYPE, true)                                                             \
    X(REDUCTION, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, true)                                          \
    X(REDUCTION, REDUCTION_COMP_TYPE, DATA_TYPE, true)                                                       \
    X(OPERATION_POINTWISE, OPERATION_POINTWISE_PW_DESCRIPTOR, BACKEND_DESCRIPTOR, true)                      \
    X(OPERATION_POINTWISE, OPERATION_POINTWISE_XDESC, BACKEND_DESCRIPTOR, true)                              \
    X(OPERATION_POINTWISE, OPERATION_POINTWISE_BDESC, BACKEND_DESCRIPTOR, false)                             \
    X(OPERATION_POINTWISE, OPERATION_POINTWISE_TDESC, BACKEND_DESCRIPTOR, false)                             \
    X(OPERATION_POINTWISE, OPERATION_POINTWISE_YDESC, BACKEND_DESCRIPTOR, true)                              \
    X(OPERATION_MATMUL, OPERATION_MATMUL_DESC, BACKEND_DESCRIPTOR, true)                                     \
    X(OPERATION_MATMUL, OPERATION_MATMUL_ADESC, BACKEND_DESCRIPTOR, true)                                    \
    X(OPERATION_MATMUL, OPERATION_MATMUL_BDESC, BACKEND_DESCRIPTOR, true)                                    \
    X(OPERATION_MATMUL, OPERATION_MATMUL_CDESC, BACKEND_DESCRIPTOR, true)                                    \
    X(OPERATION_REDUCTION, OPERATION_REDUCTION_DESC, BACKEND_DESCRIPTOR, true)                               \
    X(OPERATION_REDUCTION, OPERATION_REDUCTION_XDESC, BACKEND_DESCRIPTOR, true)                              \
    X(OPERATION_REDUCTION, OPERATION_REDUCTION_YDESC, BACKEND_DESCRIPTOR, true)                              \
    X(OPERATION_RESHAPE, OPERATION_RESHAPE_XDESC, BACKEND_DESCRIPTOR, true)                                  \
    X(OPERATION_RESHAPE, OPERATION_RESHAPE_YDESC, BACKEND_DESCRIPTOR, true)                                  \
    X(OPERATIONGRAPH, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, true)                                          \
    X(OPERATIONGRAPH, OPERATIONGRAPH_HANDLE, HANDLE, true)                                                   \
    X(ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH, BACKEND_DESCRIPTOR, true)                                      \
    X(ENGINEHEUR, ENGINEHEUR_MODE, HEUR_MODE, true)                                                          \
    X(EXECUTION_PLAN, EXECUTION_PLAN_ENGINE_CONFIG, BACKEND_DESCRIPTOR, true)                                \
    X(EXECUTION_PLAN, EXECUTION_PLAN_HANDLE, HANDLE, true)                                                   \
    X(VARIANT_PACK, VARIANT_PACK_UNIQUE_IDS, INT64, true)                                                    \
    X(VARIANT_PACK, VARIANT_PACK_DATA_POINTERS, VOID_PTR, true)                                              \
    X(VARIANT_PACK, VARIANT_PACK_WORKSPACE, VOID_PTR, true)

typedef struct {
    cudnnBackendDescriptorType_t kind;
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    bool required;
} AttributeRule;

#define KIND(name) CUDNN_BACKEND_##name##_DESCRIPTOR
#define AS_RULE(kind, name, type, required)                                                                  \
    {CUDNN_BACKEND_##kind##_DESCRIPTOR, CUDNN_ATTR_##name, CUDNN_TYPE_##type, required},
static const AttributeRule rules[] = {ATTRIBUTES(AS_RULE)};

// NOLINTNEXTLINE(performance-no-int-to-ptr): attributes hold pointers as numbers
static void *as_address(int64_t value) { return (void *)(intptr_t)value; }

static Descriptor *finished(void *given, cudnnBackendDescriptorType_t kind) {
    Descriptor *d = given;
    RULE(d && d->kind == kind, "a descriptor of kind %d was expected", kind);
    RULE(d->finalized && !d->destroyed, "a descriptor of kind %d is not finalized, or was destroyed", kind);
    return d;
}

// It has no values if it was not set.
static const Attribute *attribute(const Descriptor *d, cudnnBackendAttributeName_t name) {
    static const Attribute unset;
    for (int i = 0; i < d->count; i++)
        if (d->attributes[i].name == name) return &d->attributes[i];
    return &unset;
}

#define VALUE(d, name) (attribute(d, CUDNN_ATTR_##name)->values[0])
#define PART(d, name, kind) finished(as_address(VALUE(d, name)), KIND(kind))

static GraphTensor read_tensor(const Descriptor *d) {
    const Attribute *dims = attribute(d, CUDNN_ATTR_TENSOR_DIMENSIONS),
                    *strides = attribute(d, CUDNN_ATTR_TENSOR_STRIDES);
    GraphTensor t = {VALUE(d, TENSOR_UNIQUE_ID), VALUE(d, TENSOR_BYTE_ALIGNMENT),
                     .type = (cudnnDataType_t)VALUE(d, TENSOR_DATA_TYPE), VALUE(d, TENSOR_IS_VIRTUAL),
                     VALUE(d, TENSOR_IS_BY_VALUE)};
    RULE(dims->count == RANK && strides->count == RANK, "only tensors of four axes are simulated");
    memcpy(t.dims, dims->values, sizeof t.dims);
    memcpy(t.strides, strides->values, sizeof t.strides);
    bool holds_halves = !t.is_virtual && type_bytes(t.type) == 2;
    for (int axis = 0; axis < RANK; axis++) {
        RULE(t.dims[axis] > 0 && t.strides[axis] > 0, "dims and strides must be positive");
        RULE(!holds_halves || (t.strides[axis] == 1 ? t.dims[axis] : t.strides[axis]) % 8 == 0,
             "rows of halves must be whole, aligned pieces of 16 bytes");
    }
    RULE(!holds_halves || (t.alignment >= 16 && (t.strides[2] == 1 || t.strides[3] == 1)),
         "a matrix of halves needs aligned, contiguous rows or columns");
    RULE(!t.by_value || (!t.is_virtual && element_count(&t) == 1), "only a scalar can be passed by value");
    return t;
}

static int place_of(OperationGraph *graph, int64_t descriptor) {
    GraphTensor t = read_tensor(finished(as_address(descriptor), KIND(TENSOR)));
    for (int i = 0; i < graph->tensor_count; i++) {
        const GraphTensor *known = &graph->tensors[i];
        if (known->id != t.id) continue;
        RULE(known->type == t.type && !memcmp(known->dims, t.dims, sizeof t.dims) &&
                 !memcmp(known->strides, t.strides, sizeof t.strides),
             "two tensors have the id %" PRId64, t.id);
        return i;
    }
    RULE(graph->tensor_count < MOST_GRAPH_TENSORS, "a graph has too many tensors to simulate");
    graph->tensors[graph->tensor_count] = t;
    return graph->tensor_count++;
}

static GraphOperation read_operation(OperationGraph *graph, Descriptor *d) {
    GraphOperation o = {finished(d, d->kind)->kind, .axis = -1};
    int64_t in[MOST_OPERANDS] = {0}, out;
    if (d->kind == KIND(OPERATION_POINTWISE)) {
        const Descriptor *how = PART(d, OPERATION_POINTWISE_PW_DESCRIPTOR, POINTWISE);
        o.mode = VALUE(how, POINTWISE_MODE);
        if (attribute(how, CUDNN_ATTR_POINTWISE_AXIS)->count) o.axis = VALUE(how, POINTWISE_AXIS);
        in[0] = VALUE(d, OPERATION_POINTWISE_XDESC);
        in[1] = VALUE(d, OPERATION_POINTWISE_BDESC);
        in[2] = VALUE(d, OPERATION_POINTWISE_TDESC);
        out = VALUE(d, OPERATION_POINTWISE_YDESC);
    } else if (d->kind == KIND(OPERATION_MATMUL)) {
        RULE(VALUE(PART(d, OPERATION_MATMUL_DESC, MATMUL), MATMUL_COMP_TYPE) == CUDNN_DATA_FLOAT,
             "a fused matmul sums in f32");
        in[0] = VALUE(d, OPERATION_MATMUL_ADESC);
        in[1] = VALUE(d, OPERATION_MATMUL_BDESC);
        out = VALUE(d, OPERATION_MATMUL_CDESC);
    } else if (d->kind == KIND(OPERATION_REDUCTION)) {
        o.mode = VALUE(PART(d, OPERATION_REDUCTION_DESC, REDUCTION), REDUCTION_OPERATOR);
        in[0] = VALUE(d, OPERATION_REDUCTION_XDESC);
        out = VALUE(d, OPERATION_REDUCTION_YDESC);
    } else {
        in[0] = VALUE(finished(d, KIND(OPERATION_RESHAPE)), OPERATION_RESHAPE_XDESC);
        out = VALUE(d, OPERATION_RESHAPE_YDESC);
    }
    for (; o.count < MOST_OPERANDS && in[o.count]; o.count++) o.in[o.count] = place_of(graph, in[o.count]);
    o.out = place_of(graph, out);
    return o;
}

static const OperationGraph *read_graph(const Descriptor *d) {
    OperationGraph *graph = NEW(&arena, OperationGraph);
    const Attribute *operations = attribute(d, CUDNN_ATTR_OPERATIONGRAPH_OPS);
    bool written[MOST_GRAPH_TENSORS] = {0}, read[MOST_GRAPH_TENSORS] = {0};
    for (int i = 0; i < operations->count; i++) {
        GraphOperation o = read_operation(graph, as_address(operations->values[i]));
        check_operation(graph, &o);
        for (int k = 0; k < o.count; k++) read[o.in[k]] = true;
        RULE(!written[o.out] && !read[o.out], "a tensor is written twice, or after it is read");
        written[o.out] = true;
        graph->operations[graph->operation_count++] = o;
    }
    for (int i = 0; i < graph->tensor_count; i++)
        RULE(!graph->tensors[i].is_virtual || written[i], "nothing writes a virtual tensor");
    return graph;
}

// As in the real library, a product that goes to f32 memory is added up there with atomics.
static bool uses_atomics(const OperationGraph *graph) {
    for (const GraphOperation *o = graph->operations; o < graph->operations + graph->operation_count; o++) {
        const GraphTensor *y = &graph->tensors[o->out];
        if (o->kind == KIND(OPERATION_MATMUL) && !y->is_virtual && y->type == CUDNN_DATA_FLOAT) return true;
    }
    return false;
}

// Halves that are reduced wait there.
static int64_t workspace_bytes(const OperationGraph *graph) {
    int64_t bytes = planted_fault() == WANTS_MORE_WORKSPACE ? INT64_C(1) << 30 : LEAST_WORKSPACE;
    for (const GraphOperation *o = graph->operations; o < graph->operations + graph->operation_count; o++) {
        const GraphTensor *x = &graph->tensors[o->in[0]];
        if (o->kind == KIND(OPERATION_REDUCTION) && type_bytes(x->type) == 2) bytes += 2 * element_count(x);
    }
    return bytes;
}

static cudnnStatus_t build_plan(Descriptor *plan) {
    enter_call_outside_capture("building a cuDNN plan");
    const Descriptor *configuration = PART(plan, EXECUTION_PLAN_ENGINE_CONFIG, ENGINECFG);
    plan->graph = configuration->graph;
    bool fails = planted_fault() == NO_ENGINE_BUILDS ||
                 (planted_fault() == FIRST_ENGINE_FAILS && !configuration->engine);
    return fails ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

static void derive(void *blank, cudnnBackendDescriptorType_t kind, const Descriptor *from, int engine) {
    Descriptor *d = blank;
    RULE(d && d->kind == kind && !d->destroyed, "the caller must create the descriptors that it asks for");
    *d = (Descriptor){kind, .finalized = true, .graph = from->graph, engine};
}

static void bind_tensor(Execution *e, int place, const Descriptor *pack) {
    const Attribute *ids = attribute(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const GraphTensor *t = &e->graph.tensors[place];
    int64_t pointer = 0;
    for (int i = 0; i < ids->count; i++)
        if (ids->values[i] == t->id)
            pointer = attribute(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)->values[i];
    RULE(!pointer == t->is_virtual, "each tensor but the virtual ones needs a pointer");
    RULE(t->by_value || pointer % t->alignment == 0, "a tensor is less aligned than it was said to be");
    e->addresses[place] = (CUdeviceptr)pointer;
    if (!t->by_value) return;
    e->scalars[place] = t->type == CUDNN_DATA_INT32 ? (float)*(const int32_t *)as_address(pointer)
                                                    : *(const float *)as_address(pointer);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's names are not in our style
size_t cudnnGetVersion(void) { return (size_t)sim_option("CUDNN", 91900); }

void cudnnGetLastErrorString(char *message, size_t room) { snprintf(message, room, "a planted fault"); }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    enter_call_outside_capture(__func__);
    if (planted_fault() == CANNOT_START || !take_library_memory(KERNEL_BYTES))
        return CUDNN_STATUS_NOT_INITIALIZED;
    *handle = NEW(&arena, struct cudnnContext);
    handles++;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
    enter_call_outside_capture(__func__);
    take_library_memory(-KERNEL_BYTES);
    handles--;
    RULE(handles || !alive, "a leak of %d descriptors", alive);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t *made) {
    *made = arena_copy(&arena, &(Descriptor){kind}, sizeof(Descriptor));
    alive++;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    Descriptor *d = descriptor;
    RULE(!d->destroyed, "a descriptor is destroyed twice");
    d->destroyed = true;
    alive--;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    Descriptor *d = descriptor;
    const AttributeRule *rule = rules;
    while (rule < rules + COUNT_OF(rules) && (rule->name != name || rule->kind != d->kind)) rule++;
    RULE(rule < rules + COUNT_OF(rules), "attribute %d is not simulated for descriptors of kind %d", name,
         d->kind);
    RULE(type == rule->type, "attribute %d has type %d, not %d", name, rule->type, type);
    RULE(!d->finalized && !d->destroyed, "a finalized descriptor cannot be changed");
    RULE(count > 0 && count <= MOST_OPERATIONS && !attribute(d, name)->count,
         "attribute %d is set twice, or to %" PRId64 " values", name, count);
    bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE ||
                   type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
    size_t bytes = is_wide ? sizeof(int64_t) : type == CUDNN_TYPE_BOOLEAN ? sizeof(bool) : sizeof(int);
    Attribute *a = &d->attributes[d->count++];
    *a = (Attribute){name, count};
    for (int64_t i = 0; i < count; i++)
        memcpy(&a->values[i], (const char *)values + (size_t)i * bytes, bytes);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    Descriptor *d = descriptor;
    RULE(!d->finalized && !d->destroyed, "a descriptor is finalized twice");
    for (const AttributeRule *rule = rules; rule < rules + COUNT_OF(rules); rule++)
        RULE(rule->kind != d->kind || !rule->required || attribute(d, rule->name)->count,
             "attribute %d must be set", rule->name);
    if (d->kind == KIND(TENSOR)) read_tensor(d);
    if (d->kind == KIND(OPERATIONGRAPH)) d->graph = read_graph(d);
    if (d->kind == KIND(ENGINEHEUR)) d->graph = PART(d, ENGINEHEUR_OPERATION_GRAPH, OPERATIONGRAPH)->graph;
    RULE(attribute(d, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS)->count ==
             attribute(d, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)->count,
         "each id needs one pointer");
    cudnnStatus_t status = d->kind == KIND(EXECUTION_PLAN) ? build_plan(d) : CUDNN_STATUS_SUCCESS;
    d->finalized = !status;
    return status;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t *count,
                                       void *values) {
    RULE(room > 0, "asking only for a count is not simulated");
    *count = 1;
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS && type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        *count = min64(ENGINES, room);
        for (int i = 0; i < *count; i++)
            derive(((void **)values)[i], KIND(ENGINECFG), finished(descriptor, KIND(ENGINEHEUR)), i);
    } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE && type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        const Descriptor *configuration = finished(descriptor, KIND(ENGINECFG));
        derive(*(void **)values, KIND(ENGINE), configuration, configuration->engine);
    } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE && type == CUDNN_TYPE_NUMERICAL_NOTE) {
        *(cudnnBackendNumericalNote_t *)values = uses_atomics(finished(descriptor, KIND(ENGINE))->graph)
                                                     ? CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
                                                     : CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    } else {
        RULE(name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && type == CUDNN_TYPE_INT64,
             "getting attribute %d as type %d is not simulated", name, type);
        *(int64_t *)values = workspace_bytes(finished(descriptor, KIND(EXECUTION_PLAN))->graph);
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t arguments) {
    enter_call(__func__);
    const Descriptor *pack = finished(arguments, KIND(VARIANT_PACK));
    Execution e = {*finished(plan, KIND(EXECUTION_PLAN))->graph,
                   .workspace = (CUdeviceptr)VALUE(pack, VARIANT_PACK_WORKSPACE)};
    e.workspace_bytes = workspace_bytes(&e.graph);
    RULE(e.workspace && e.workspace % 16 == 0, "the workspace is missing, or not aligned to 16 bytes");
    for (int place = 0; place < e.graph.tensor_count; place++) bind_tensor(&e, place, pack);
    if (planted_fault() == LAUNCH_FAILS) {
        invalidate_capture(handle->stream);
        return CUDNN_STATUS_EXECUTION_FAILED;
    }
    submit((Command){evaluate_graph, handle->stream, marked_tensors, &e, sizeof e});
    return CUDNN_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
