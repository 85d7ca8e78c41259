#include "runtime/cuda/cudnn.h"

#include <stdio.h>

#include "model/toolkit.h"

enum { POINTER_ALIGNMENT = 16, WORKSPACE_ALIGNMENT = 256, MOST_ENGINES = 16 };

static bool succeeded(const Cudnn *cudnn, unsigned status, const char *what, Error *error) {
    if (!status) return true;
    char cause[256] = "";
    cudnn->api.last_error(cause, sizeof cause);
    return FAIL_ENVIRONMENT(error, "cuDNN failed in %s, with status %u%s%.*s", what, status,
                            *cause ? ": " : "", (int)strcspn(cause, "\n"), cause);
}

Phrase cudnn_version_name(int64_t version) {
    Phrase name;
    snprintf(name.text, sizeof name.text, "cuDNN %" PRId64 ".%" PRId64 ".%" PRId64, version / 10000,
             version / 100 % 100, version % 100);
    return name;
}

bool cudnn_load(Cudnn *cudnn, Error *error) {
    static const char *const names[] = {"libcudnn.so.9", NULL};
    DnnApi *api = &cudnn->api;
    const LibraryFunction functions[] = {{"cudnnGetVersion", &api->version},
                                         {"cudnnGetLastErrorString", &api->last_error},
                                         DNN_FUNCTIONS(AS_LIBRARY_FUNCTION)};
    void *library = open_toolkit_library(names);
    const char *missing = library ? find_functions(library, functions, COUNT_OF(functions)) : names[0];
    if (missing) return FAIL_ENVIRONMENT(error, "cuDNN is missing (no %s)", missing);
    cudnn->version = (int64_t)api->version();
    return cudnn->version >= OLDEST_CUDNN ||
           FAIL_ENVIRONMENT(error, "%s is too old: tpcc needs %s or later",
                            cudnn_version_name(cudnn->version).text, cudnn_version_name(OLDEST_CUDNN).text);
}

bool cudnn_start(Cudnn *cudnn, GpuStream stream, Error *error) {
    return succeeded(cudnn, cudnn->api.create(&cudnn->handle), "create", error) &&
           succeeded(cudnn, cudnn->api.set_stream(cudnn->handle, stream), "set_stream", error);
}

// One with no values is left out.
typedef struct {
    unsigned name, type;
    int64_t count;
    const void *values;
} Attribute;

static Attribute descriptor_attribute(unsigned name, const DnnDescriptor *value) {
    return (Attribute){name, DNN_AS_DESCRIPTOR, *value != NULL, value};
}

static Attribute tensor_attribute(unsigned name, const DnnTensor *tensor) {
    return tensor ? descriptor_attribute(name, &tensor->descriptor) : (Attribute){0};
}

static Attribute handle_attribute(unsigned name, const Cudnn *cudnn) {
    return (Attribute){name, DNN_AS_HANDLE, cudnn->handle != NULL, &cudnn->handle};
}

// NULL after any failure, this or an earlier one. Without attributes it is left for the library to fill.
static DnnDescriptor new_descriptor(const Cudnn *cudnn, unsigned kind, const Attribute *attributes, int count,
                                    Error *error) {
    const DnnApi *api = &cudnn->api;
    DnnDescriptor made = NULL;
    bool ok =
        !error->status && succeeded(cudnn, api->create_descriptor(kind, &made), "create_descriptor", error);
    for (int i = 0; ok && i < count; i++) {
        const Attribute *a = &attributes[i];
        if (a->count)
            ok = succeeded(cudnn, api->set(made, a->name, a->type, a->count, a->values), "set", error);
    }
    if (ok && (!count || succeeded(cudnn, api->finalize(made), "finalize", error))) return made;
    if (made) api->destroy_descriptor(made);
    return NULL;
}

static DnnDescriptor own(DnnGraph *g, DnnDescriptor descriptor) {
    if (descriptor) VEC_PUSH(&g->arena, g->owned, descriptor);
    return descriptor;
}

#define NEW_DESCRIPTOR(cudnn, kind, error, ...)                                                              \
    new_descriptor(cudnn, kind, (const Attribute[]){__VA_ARGS__},                                            \
                   COUNT_OF(((const Attribute[]){__VA_ARGS__})), error)
#define DESCRIBE(g, kind, ...) own(g, NEW_DESCRIPTOR((g)->cudnn, kind, (g)->error, __VA_ARGS__))

static DnnDescriptor blank(DnnGraph *g, unsigned kind) {
    return own(g, new_descriptor(g->cudnn, kind, NULL, 0, g->error));
}

const DnnTensor *dnn_tensor(DnnGraph *g, DnnTensor tensor) {
    DnnTensor *t = arena_copy(&g->arena, &tensor, sizeof tensor);
    int64_t elements = 1;
    for (int axis = ATTENTION_AXES - 1; axis >= 0; elements *= t->dims[axis--])
        if (!tensor.strides[0]) t->strides[axis] = elements;
    if (t->residence == IN_WORKSPACE) {
        t->place = g->tensor_bytes;
        g->tensor_bytes += round_up(elements * (t->type == DNN_F32 ? 4 : 2), WORKSPACE_ALIGNMENT);
    }
    VEC_PUSH(&g->arena, g->tensors, t);
    t->id = g->tensors.count;
    const int64_t alignment = POINTER_ALIGNMENT;
    const bool is_virtual = t->residence == NOWHERE, by_value = t->residence == ON_HOST;
    t->descriptor = DESCRIBE(
        g, DNN_TENSOR, {DNN_TENSOR_ID, DNN_AS_I64, 1, &t->id}, {DNN_TENSOR_TYPE, DNN_AS_TYPE, 1, &t->type},
        {DNN_TENSOR_DIMS, DNN_AS_I64, ATTENTION_AXES, t->dims},
        {DNN_TENSOR_STRIDES, DNN_AS_I64, ATTENTION_AXES, t->strides},
        {DNN_TENSOR_ALIGNMENT, DNN_AS_I64, 1, &alignment}, {DNN_TENSOR_VIRTUAL, DNN_AS_BOOL, 1, &is_virtual},
        {DNN_TENSOR_BY_VALUE, DNN_AS_BOOL, 1, &by_value});
    return t;
}

static void add_operation(DnnGraph *g, DnnDescriptor operation) {
    VEC_PUSH(&g->arena, g->operations, operation);
}

static const DnnTensor *apply(DnnGraph *g, DnnDescriptor how, const DnnTensor *const *in, DnnTensor result) {
    const DnnTensor *y = dnn_tensor(g, result);
    add_operation(g, DESCRIBE(g, DNN_APPLY, descriptor_attribute(DNN_APPLY_HOW, &how),
                              tensor_attribute(DNN_APPLY_FIRST, in[0]),
                              tensor_attribute(DNN_APPLY_SECOND, in[1]),
                              tensor_attribute(DNN_APPLY_THIRD, in[1] ? in[2] : NULL),
                              tensor_attribute(DNN_APPLY_RESULT, y)));
    return y;
}

static const unsigned in_f32 = DNN_F32;

const DnnTensor *dnn_pointwise(DnnGraph *g, unsigned mode, const DnnTensor *const *in, DnnTensor result) {
    bool is_real = result.type != DNN_I32 && result.type != DNN_BOOL;
    DnnDescriptor how = DESCRIBE(g, DNN_POINTWISE, {DNN_POINTWISE_MODE, DNN_AS_POINTWISE_MODE, 1, &mode},
                                 {DNN_POINTWISE_TYPE, DNN_AS_TYPE, 1, is_real ? &in_f32 : &result.type});
    return apply(g, how, in, result);
}

const DnnTensor *dnn_index(DnnGraph *g, const DnnTensor *like, int64_t axis) {
    const unsigned mode = DNN_INDEX;
    DnnDescriptor how =
        DESCRIBE(g, DNN_POINTWISE, {DNN_POINTWISE_MODE, DNN_AS_POINTWISE_MODE, 1, &mode},
                 {DNN_POINTWISE_TYPE, DNN_AS_TYPE, 1, &in_f32}, {DNN_POINTWISE_AXIS, DNN_AS_I64, 1, &axis});
    DnnTensor result = {DNN_I32};
    memcpy(result.dims, like->dims, sizeof result.dims);
    return apply(g, how, (const DnnTensor *const[]){like, NULL}, result);
}

const DnnTensor *dnn_matmul(DnnGraph *g, const DnnTensor *left, const DnnTensor *right, DnnTensor result) {
    const DnnTensor *y = dnn_tensor(g, result);
    DnnDescriptor how = DESCRIBE(g, DNN_MATMUL, {DNN_MATMUL_TYPE, DNN_AS_TYPE, 1, &in_f32});
    add_operation(g, DESCRIBE(g, DNN_MULTIPLY, descriptor_attribute(DNN_MULTIPLY_HOW, &how),
                              tensor_attribute(DNN_MULTIPLY_LEFT, left),
                              tensor_attribute(DNN_MULTIPLY_RIGHT, right),
                              tensor_attribute(DNN_MULTIPLY_RESULT, y)));
    return y;
}

const DnnTensor *dnn_reduce(DnnGraph *g, unsigned mode, const DnnTensor *x, DnnTensor result) {
    const DnnTensor *y = dnn_tensor(g, result);
    DnnDescriptor how = DESCRIBE(g, DNN_REDUCTION, {DNN_REDUCTION_MODE, DNN_AS_REDUCTION_MODE, 1, &mode},
                                 {DNN_REDUCTION_TYPE, DNN_AS_TYPE, 1, &in_f32});
    add_operation(g,
                  DESCRIBE(g, DNN_REDUCE, descriptor_attribute(DNN_REDUCE_HOW, &how),
                           tensor_attribute(DNN_REDUCE_OPERAND, x), tensor_attribute(DNN_REDUCE_RESULT, y)));
    return y;
}

const DnnTensor *dnn_reshape(DnnGraph *g, const DnnTensor *x, DnnTensor result) {
    const DnnTensor *y = dnn_tensor(g, result);
    add_operation(g, DESCRIBE(g, DNN_RESHAPE, tensor_attribute(DNN_RESHAPE_OPERAND, x),
                              tensor_attribute(DNN_RESHAPE_RESULT, y)));
    return y;
}

// Returns how many values there were, or 0 after any failure.
static int64_t get(const DnnGraph *g, DnnDescriptor from, unsigned name, unsigned type, int64_t room,
                   void *values) {
    int64_t count = 0;
    bool ok = !g->error->status &&
              succeeded(g->cudnn, g->cudnn->api.get(from, name, type, room, &count, values), "get", g->error);
    return ok ? min64(count, room) : 0;
}

static bool is_repeatable(DnnGraph *g, DnnDescriptor configuration) {
    DnnDescriptor engine = blank(g, DNN_ENGINE);
    unsigned notes[DNN_KINDS_OF_NOTE];
    get(g, configuration, DNN_CONFIGURATION_ENGINE, DNN_AS_DESCRIPTOR, 1, &engine);
    int64_t count = get(g, engine, DNN_ENGINE_NOTES, DNN_AS_NOTE, COUNT_OF(notes), notes);
    for (int64_t i = 0; i < count; i++)
        if (notes[i] == DNN_NOT_REPEATABLE) return false;
    return true;
}

static bool plan_with(DnnGraph *g, DnnDescriptor configuration, bool repeatable, int64_t room) {
    if (repeatable && !is_repeatable(g, configuration))
        return FAIL_ENVIRONMENT(g->error, "its engine is not repeatable");
    g->plan = DESCRIBE(g, DNN_PLAN, descriptor_attribute(DNN_PLAN_CONFIGURATION, &configuration),
                       handle_attribute(DNN_PLAN_HANDLE, g->cudnn),
                       descriptor_attribute(DNN_PLAN_CARD, &g->cudnn->card));
    int64_t bytes = 0;
    get(g, g->plan, DNN_PLAN_WORKSPACE, DNN_AS_I64, 1, &bytes);
    g->workspace_bytes = g->tensor_bytes + bytes;
    return !g->error->status &&
           (g->workspace_bytes <= room ||
            FAIL_ENVIRONMENT(g->error, "it wants %s of workspace, and %s was planned",
                             phrase_bytes(g->workspace_bytes).text, phrase_bytes(room).text));
}

bool dnn_plan(DnnGraph *g, bool repeatable, int64_t room) {
    const unsigned mode = DNN_HEURISTIC_A;
    DnnDescriptor graph = DESCRIBE(
        g, DNN_GRAPH, {DNN_GRAPH_OPERATIONS, DNN_AS_DESCRIPTOR, g->operations.count, g->operations.items},
        handle_attribute(DNN_GRAPH_HANDLE, g->cudnn));
    DnnDescriptor heuristic = DESCRIBE(g, DNN_HEURISTIC, descriptor_attribute(DNN_HEURISTIC_GRAPH, &graph),
                                       {DNN_HEURISTIC_MODE, DNN_AS_HEURISTIC_MODE, 1, &mode},
                                       descriptor_attribute(DNN_HEURISTIC_CARD, &g->cudnn->card));
    DnnDescriptor configurations[MOST_ENGINES];
    for (int i = 0; i < MOST_ENGINES; i++) configurations[i] = blank(g, DNN_CONFIGURATION);
    int64_t count = get(g, heuristic, DNN_HEURISTIC_RESULTS, DNN_AS_DESCRIPTOR, MOST_ENGINES, configurations);
    if (!count) return FAIL_ENVIRONMENT(g->error, "it has no engine for the graph");
    for (int64_t i = 0; i < count; i++) {
        *g->error = (Error){0};
        if (plan_with(g, configurations[i], repeatable, room)) return true;
    }
    return false;
}

static void *pointer_to(DnnTensor *tensor, const GpuAddress *args, GpuAddress workspace) {
    if (tensor->residence == ON_HOST) return &tensor->value;
    return as_pointer(tensor->residence == AT_ARGUMENT ? args[tensor->place]
                                                       : workspace + (GpuAddress)tensor->place);
}

bool dnn_execute(const DnnGraph *g, const GpuAddress *args, GpuAddress workspace, Error *error) {
    enum { MOST_ARGUMENTS = 32 };
    const Cudnn *cudnn = g->cudnn;
    int64_t ids[MOST_ARGUMENTS], count = 0;
    void *pointers[MOST_ARGUMENTS], *plans_own = as_pointer(workspace + (GpuAddress)g->tensor_bytes);
    for (int i = 0; i < g->tensors.count; i++) {
        DnnTensor *tensor = g->tensors.items[i];
        if (tensor->residence == NOWHERE) continue;
        INVARIANT(count < MOST_ARGUMENTS);
        ids[count] = tensor->id;
        pointers[count++] = pointer_to(tensor, args, workspace);
    }
    DnnDescriptor arguments =
        NEW_DESCRIPTOR(cudnn, DNN_ARGUMENTS, error, {DNN_ARGUMENTS_IDS, DNN_AS_I64, count, ids},
                       {DNN_ARGUMENTS_POINTERS, DNN_AS_POINTER, count, pointers},
                       {DNN_ARGUMENTS_WORKSPACE, DNN_AS_POINTER, 1, &plans_own});
    if (!arguments) return false;
    bool ok = succeeded(cudnn, cudnn->api.execute(cudnn->handle, g->plan, arguments), "execute", error);
    cudnn->api.destroy_descriptor(arguments);
    return ok;
}

void dnn_free(DnnGraph *g) {
    for (int i = g->owned.count - 1; i >= 0; i--) g->cudnn->api.destroy_descriptor(g->owned.items[i]);
    arena_free(&g->arena);
    *g = (DnnGraph){0};
}
