// Matrix products through cuBLASLt. It is column-major, so it is asked for the transposed product: its A is
// our right operand, its B our left, and a bias runs down its columns as its epilogues expect.
#include "model/toolkit.h"
#include "runtime/cuda/gpu.h"

enum { LT_A, LT_B, LT_RESULT };

static bool lt_succeeded(const Gpu *gpu, unsigned status, const char *what) {
    return !status ||
           FAIL_ENVIRONMENT(gpu->driver.error, "cuBLASLt failed in %s, with status %u", what, status);
}

#define LT_CALL(gpu, function, ...) lt_succeeded(gpu, (gpu)->lt.function(__VA_ARGS__), #function)
// Each attribute has a type of its own, which the library checks by its size.
#define LT_SET(gpu, function, object, attribute, type, value)                                                \
    LT_CALL(gpu, function, object, attribute, &(type){(type)(value)}, sizeof(type))

static bool open_library(Gpu *gpu) {
    static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12", NULL};
    LtApi *api = &gpu->lt;
    const LibraryFunction functions[] = {LT_FUNCTIONS(AS_LIBRARY_FUNCTION)};
    void *library = open_toolkit_library(names + (gpu->driver.version < 13000));
    const char *missing =
        library ? find_functions(library, functions, COUNT_OF(functions)) : "libcublasLt.so";
    if (missing)
        return FAIL_ENVIRONMENT(gpu->driver.error, "cannot load cuBLASLt (%s); " TOOLKIT_ADVICE, missing);
    return LT_CALL(gpu, create, &gpu->lt_handle);
}

static int64_t element_bytes(GemmType type) { return type == GEMM_F32 ? 4 : 2; }

// Our `rows` by `columns` matrix, which is its `columns` by `rows` one.
static bool describe_matrix(Gpu *gpu, LtLayout *layout, const Gemm *g, GemmType type, int64_t rows,
                            int64_t columns, struct GemmOperand m) {
    static const unsigned types[] = {[GEMM_F32] = LT_F32, [GEMM_BF16] = LT_BF16, [GEMM_F16] = LT_F16};
    return LT_CALL(gpu, create_layout, layout, types[type], (uint64_t)(m.transposed ? rows : columns),
                   (uint64_t)(m.transposed ? columns : rows), m.leading) &&
           (g->batch == 1 || (LT_SET(gpu, set_layout, *layout, LT_BATCH_COUNT, int32_t, g->batch) &&
                              LT_SET(gpu, set_layout, *layout, LT_BATCH_STRIDE, int64_t, m.next)));
}

static struct GemmOperand result_matrix(const Gemm *g) {
    return (struct GemmOperand){false, g->columns, g->rows * g->columns};
}

static uint32_t epilogue_of(const Gemm *g, const GpuAddress *args) {
    uint32_t epilogue = g->activation == ACTIVATION_RELU   ? LT_RELU
                        : g->activation == ACTIVATION_GELU ? LT_GELU
                                                           : 0;
    if (args[GEMM_BEFORE]) epilogue = LT_GELU_AUX;
    if (args[GEMM_SAVED]) epilogue = LT_GELU_SLOPE;
    if (args[GEMM_BIAS]) epilogue |= LT_BIAS;
    return epilogue ? epilogue : LT_NO_EPILOGUE;
}

static bool describe_operation(Gpu *gpu, GemmCall *call, const Gemm *g, const GpuAddress *args,
                               uint32_t epilogue) {
    if (call->operation) gpu->lt.destroy_operation(call->operation);
    call->operation = NULL;
    if (!LT_CALL(gpu, create_operation, &call->operation, g->tf32 ? LT_COMPUTE_TF32 : LT_COMPUTE_F32, LT_F32))
        return false;
    LtOperation o = call->operation;
    GpuAddress aux = epilogue == LT_NO_EPILOGUE ? 0 : args[GEMM_BEFORE] | args[GEMM_SAVED];
    return LT_SET(gpu, set_operation, o, LT_TRANSPOSE_A, int32_t,
                  g->operands[GEMM_RIGHT].transposed ? LT_TRANSPOSED : 0) &&
           LT_SET(gpu, set_operation, o, LT_TRANSPOSE_B, int32_t,
                  g->operands[GEMM_LEFT].transposed ? LT_TRANSPOSED : 0) &&
           LT_SET(gpu, set_operation, o, LT_EPILOGUE, uint32_t, epilogue) &&
           (!(epilogue & LT_BIAS) ||
            LT_SET(gpu, set_operation, o, LT_BIAS_POINTER, GpuAddress, args[GEMM_BIAS])) &&
           (!aux || (LT_SET(gpu, set_operation, o, LT_AUX_POINTER, GpuAddress, aux) &&
                     LT_SET(gpu, set_operation, o, LT_AUX_LEADING, int64_t, g->columns)));
}

// Of every matrix in the batch. The heuristic would otherwise assume 256 bytes.
static GpuAddress alignment_of(GpuAddress address, const Gemm *g, GemmType type, struct GemmOperand m) {
    GpuAddress bits =
        address | TENSOR_ALIGNMENT | (GpuAddress)(g->batch > 1 ? m.next * element_bytes(type) : 0);
    return bits & -bits;
}

// Split-K may add its parts only in f32, in the workspace: that is accurate, and the same on every run.
static bool describe_preference(Gpu *gpu, LtPreference p, const Gemm *g, const GpuAddress *args) {
    GpuAddress result =
        alignment_of(args[GEMM_RESULT] | args[GEMM_ADDEND], g, g->result_type, result_matrix(g));
    return LT_SET(gpu, set_preference, p, LT_WORKSPACE_BYTES, uint64_t, GEMM_WORKSPACE_BYTES) &&
           LT_SET(gpu, set_preference, p, LT_REDUCTION_MASK, uint32_t, LT_REDUCE_IN_F32) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_A, uint32_t,
                  alignment_of(args[GEMM_RIGHT], g, g->operand_type, g->operands[GEMM_RIGHT])) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_B, uint32_t,
                  alignment_of(args[GEMM_LEFT], g, g->operand_type, g->operands[GEMM_LEFT])) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_C, uint32_t, result) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_D, uint32_t, result);
}

static unsigned multiply(const Gpu *gpu, const GemmCall *call, const GpuAddress *args) {
    const LtLayout *m = call->layouts;
    const float alpha = 1, beta = args[GEMM_ADDEND] ? 1 : 0;
    GpuAddress addend = args[args[GEMM_ADDEND] ? GEMM_ADDEND : GEMM_RESULT];
    return gpu->lt.multiply(gpu->lt_handle, call->operation, &alpha, as_pointer(args[GEMM_RIGHT]), m[LT_A],
                            as_pointer(args[GEMM_LEFT]), m[LT_B], &beta, as_pointer(addend), m[LT_RESULT],
                            as_pointer(args[GEMM_RESULT]), m[LT_RESULT], &call->choice.algorithm,
                            as_pointer(gpu->shared[SPACE_SCRATCH].address), GEMM_WORKSPACE_BYTES, gpu->work);
}

// Sets `multiplies` if the call's algorithm launches. It does so into a capture that is thrown away: nothing
// runs, and a failure cannot spoil the step's capture, which all ranks must make together.
static bool try_algorithm(Gpu *gpu, GemmCall *call, const GpuAddress *args) {
    GpuGraph graph = NULL;
    if (!CALL(gpu, begin_capture, gpu->work, GPU_RELAXED_CAPTURE)) return false;
    unsigned status = multiply(gpu, call, args);
    unsigned ended = gpu->driver.api.end_capture(gpu->work, &graph);
    if (graph) gpu->driver.api.destroy_graph(graph);
    call->multiplies = !status;
    if (!call->launch_failure) call->launch_failure = status;
    return status || driver_succeeded(&gpu->driver, ended, "end_capture");
}

// Sets `multiplies` if there is an algorithm. The heuristic's first that launches is taken, never the winner
// of a race, which could differ from run to run and change the bits.
static bool choose_algorithm(Gpu *gpu, GemmCall *call, const Gemm *g, const GpuAddress *args,
                             uint32_t epilogue) {
    LtPreference preference = NULL;
    LtChoice choices[8];
    int count = 0;
    bool ok = describe_operation(gpu, call, g, args, epilogue) &&
              LT_CALL(gpu, create_preference, &preference) && describe_preference(gpu, preference, g, args);
    if (ok) {
        const LtLayout *m = call->layouts;
        unsigned status = gpu->lt.choose(gpu->lt_handle, call->operation, m[LT_A], m[LT_B], m[LT_RESULT],
                                         m[LT_RESULT], preference, COUNT_OF(choices), choices, &count);
        if (status) count = 0;
        ok = status == LT_NOT_SUPPORTED || lt_succeeded(gpu, status, "choose");
    }
    for (int i = 0; ok && i < count && !call->multiplies; i++) {
        call->choice = choices[i];
        if (!choices[i].state) ok = try_algorithm(gpu, call, args);
    }
    if (preference) gpu->lt.destroy_preference(preference);
    return ok;
}

bool gemm_prepare(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch) {
    const Gemm *g = &kernel->cuda.gemm;
    GemmCall *call = &launch->gemm;
    uint32_t epilogue = epilogue_of(g, launch->args);
    gemm_release(gpu, call);
    if ((!gpu->lt_handle && !open_library(gpu)) ||
        !describe_matrix(gpu, &call->layouts[LT_A], g, g->operand_type, g->depth, g->columns,
                         g->operands[GEMM_RIGHT]) ||
        !describe_matrix(gpu, &call->layouts[LT_B], g, g->operand_type, g->rows, g->depth,
                         g->operands[GEMM_LEFT]) ||
        !describe_matrix(gpu, &call->layouts[LT_RESULT], g, g->result_type, g->rows, g->columns,
                         result_matrix(g)) ||
        !choose_algorithm(gpu, call, g, launch->args, epilogue))
        return false;
    call->finishes = call->multiplies;
    return call->multiplies || epilogue == LT_NO_EPILOGUE ||
           choose_algorithm(gpu, call, g, launch->args, LT_NO_EPILOGUE);
}

bool gemm_launch(Gpu *gpu, const Gemm *g, GpuLaunch *launch, GpuFunction plain) {
    const GemmCall *call = &launch->gemm;
    GpuAddress *args = launch->args;
    if (call->multiplies && !lt_succeeded(gpu, multiply(gpu, call, args), "multiply")) return false;
    if (call->finishes) return true;
    int must_multiply = !call->multiplies;
    void *pointers[2 + GEMM_ARGS] = {(void *)g, &must_multiply};
    for (int i = 0; i < GEMM_ARGS; i++) pointers[2 + i] = &args[i];
    int64_t blocks = g->batch * ceil_div(g->rows, PLAIN_GEMM_TILE) * ceil_div(g->columns, PLAIN_GEMM_TILE);
    return CALL(gpu, launch, plain, (unsigned)min64(blocks, UINT32_MAX), 1, 1,
                PLAIN_GEMM_TILE * PLAIN_GEMM_TILE, 1, 1, 0, gpu->work, pointers, NULL);
}

void gemm_release(const Gpu *gpu, GemmCall *call) {
    if (call->operation) gpu->lt.destroy_operation(call->operation);
    for (int i = 0; i < COUNT_OF(call->layouts); i++)
        if (call->layouts[i]) gpu->lt.destroy_layout(call->layouts[i]);
    *call = (GemmCall){0};
}
