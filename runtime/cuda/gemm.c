// Matrix products through cuBLASLt. It is column-major, so it is asked for the transposed product: its A is
// our right operand, its B our left, and a bias runs down its columns as its epilogues expect.
#include "model/toolkit.h"
#include "runtime/cuda/gpu.h"

enum { LT_A, LT_B, LT_RESULT };
enum { MOST_ALGORITHMS = 8 };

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
    for (unsigned part = 0; part < COUNT_OF(gpu->lt_version); part++)
        if (!LT_CALL(gpu, get_property, part, &gpu->lt_version[part])) return false;
    return LT_CALL(gpu, create, &gpu->lt_handle);
}

static const struct {
    unsigned lt_type;
    int64_t bytes;
} types[] = {[GEMM_F32] = {LT_F32, 4},
             [GEMM_BF16] = {LT_BF16, 2},
             [GEMM_F16] = {LT_F16, 2},
             [GEMM_E4M3] = {LT_E4M3, 1},
             [GEMM_E5M2] = {LT_E5M2, 1}};

// Our `rows` by `columns` matrix, which is its `columns` by `rows` one.
static bool describe_matrix(Gpu *gpu, LtLayout *layout, const Gemm *g, GemmType type, int64_t rows,
                            int64_t columns, struct GemmOperand m) {
    return LT_CALL(gpu, create_layout, layout, types[type].lt_type, (uint64_t)(m.transposed ? rows : columns),
                   (uint64_t)(m.transposed ? columns : rows), m.leading) &&
           (g->batch == 1 || (LT_SET(gpu, set_layout, *layout, LT_BATCH_COUNT, int32_t, g->batch) &&
                              LT_SET(gpu, set_layout, *layout, LT_BATCH_STRIDE, int64_t, m.next)));
}

static struct GemmOperand result_matrix(const Gemm *g) {
    return (struct GemmOperand){false, g->columns, g->rows * g->columns};
}

static uint32_t epilogue_of(const Gemm *g, const GpuAddress *args, LtShare share) {
    uint32_t bias = args[GEMM_BIAS] && share <= LT_ADDS_BIAS ? LT_BIAS : 0;
    if (share != LT_DOES_ALL || (!g->activation && !g->sums)) return bias ? bias : LT_NO_EPILOGUE;
    if (g->sums) return g->sums == SUMS_LEFT ? LT_SUM_B : LT_SUM_A;
    if (g->activation == ACTIVATION_GELU_SLOPE) return LT_GELU_SLOPE;
    if (g->activation == ACTIVATION_RELU) return LT_RELU | bias;
    return (args[GEMM_BEFORE] ? LT_GELU_AUX : LT_GELU) | bias;
}

// Where the library, or the kernel in its place, writes.
static GpuAddress product_address(const GemmCall *call, const GpuAddress *args) {
    return args[call->share != LT_DOES_ALL && args[GEMM_BEFORE] ? GEMM_BEFORE : GEMM_RESULT];
}

// The forward pass, where both are E4M3, may keep its running sums in the tensor cores' fewer bits.
static bool describe_scales(Gpu *gpu, LtOperation o, const Gemm *g, const GpuAddress *args) {
    bool is_forward = g->operand_types[GEMM_LEFT] == g->operand_types[GEMM_RIGHT];
    return !args[GEMM_LEFT_SCALE] ||
           (LT_SET(gpu, set_operation, o, LT_SCALE_A, GpuAddress, args[GEMM_RIGHT_SCALE]) &&
            LT_SET(gpu, set_operation, o, LT_SCALE_B, GpuAddress, args[GEMM_LEFT_SCALE]) &&
            LT_SET(gpu, set_operation, o, LT_FAST_SUMS, int8_t, is_forward));
}

static bool describe_operation(Gpu *gpu, GemmCall *call, const Gemm *g, const GpuAddress *args) {
    if (call->operation) gpu->lt.destroy_operation(call->operation);
    call->operation = NULL;
    if (!LT_CALL(gpu, create_operation, &call->operation, g->tf32 ? LT_COMPUTE_TF32 : LT_COMPUTE_F32, LT_F32))
        return false;
    LtOperation o = call->operation;
    uint32_t epilogue = epilogue_of(g, args, call->share);
    GpuAddress aux = call->share == LT_DOES_ALL ? args[GEMM_BEFORE] | args[GEMM_SAVED] : 0;
    GpuAddress vector = epilogue & LT_BIAS           ? args[GEMM_BIAS]
                        : call->share == LT_DOES_ALL ? args[GEMM_SUMS]
                                                     : 0;
    return LT_SET(gpu, set_operation, o, LT_TRANSPOSE_A, int32_t,
                  g->operands[GEMM_RIGHT].transposed ? LT_TRANSPOSED : 0) &&
           LT_SET(gpu, set_operation, o, LT_TRANSPOSE_B, int32_t,
                  g->operands[GEMM_LEFT].transposed ? LT_TRANSPOSED : 0) &&
           LT_SET(gpu, set_operation, o, LT_EPILOGUE, uint32_t, epilogue) &&
           describe_scales(gpu, o, g, args) &&
           (!vector || LT_SET(gpu, set_operation, o, LT_BIAS_POINTER, GpuAddress, vector)) &&
           (!aux || (LT_SET(gpu, set_operation, o, LT_AUX_POINTER, GpuAddress, aux) &&
                     LT_SET(gpu, set_operation, o, LT_AUX_LEADING, int64_t, g->columns)));
}

// Of every matrix in the batch. The heuristic would otherwise assume 256 bytes.
static GpuAddress alignment_of(GpuAddress address, const Gemm *g, GemmType type, struct GemmOperand m) {
    GpuAddress bits =
        address | TENSOR_ALIGNMENT | (GpuAddress)(g->batch > 1 ? m.next * types[type].bytes : 0);
    return bits & -bits;
}

// Split-K may add its parts only in f32, in the workspace: that is accurate, and the same on every run.
static bool describe_preference(Gpu *gpu, LtPreference p, const Gemm *g, const GpuAddress *args) {
    GpuAddress result = alignment_of(args[GEMM_RESULT] | args[GEMM_BEFORE] | args[GEMM_ADDEND], g,
                                     g->result_type, result_matrix(g));
    return LT_SET(gpu, set_preference, p, LT_WORKSPACE_BYTES, uint64_t, GEMM_WORKSPACE_BYTES) &&
           LT_SET(gpu, set_preference, p, LT_REDUCTION_MASK, uint32_t, LT_REDUCE_IN_F32) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_A, uint32_t,
                  alignment_of(args[GEMM_RIGHT], g, g->operand_types[GEMM_RIGHT], g->operands[GEMM_RIGHT])) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_B, uint32_t,
                  alignment_of(args[GEMM_LEFT], g, g->operand_types[GEMM_LEFT], g->operands[GEMM_LEFT])) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_C, uint32_t, result) &&
           LT_SET(gpu, set_preference, p, LT_ALIGNMENT_D, uint32_t, result);
}

static unsigned multiply(const Gpu *gpu, const GemmCall *call, const GpuAddress *args) {
    const LtLayout *m = call->layouts;
    const float alpha = 1, beta = args[GEMM_ADDEND] ? 1 : 0;
    GpuAddress product = product_address(call, args),
               addend = args[GEMM_ADDEND] ? args[GEMM_ADDEND] : product;
    return gpu->lt.multiply(gpu->lt_handle, call->operation, &alpha, as_pointer(args[GEMM_RIGHT]), m[LT_A],
                            as_pointer(args[GEMM_LEFT]), m[LT_B], &beta, as_pointer(addend), m[LT_RESULT],
                            as_pointer(product), m[LT_RESULT], &call->choice.algorithm,
                            as_pointer(gpu->shared[SPACE_SCRATCH].address), GEMM_WORKSPACE_BYTES, gpu->work);
}

// It launches into a capture that is thrown away: nothing runs, and a failure cannot spoil the step's
// capture, which all ranks must make together.
static bool try_algorithm(Gpu *gpu, GemmCall *call, const GpuAddress *args, bool *launches) {
    GpuGraph graph = NULL;
    if (!CALL(gpu, begin_capture, gpu->work, GPU_RELAXED_CAPTURE)) return false;
    unsigned status = multiply(gpu, call, args);
    unsigned ended = gpu->driver.api.end_capture(gpu->work, &graph);
    if (graph) gpu->driver.api.destroy_graph(graph);
    *launches = !status;
    if (!call->launch_failure) call->launch_failure = status;
    return status || driver_succeeded(&gpu->driver, ended, "end_capture");
}

bool gemm_choose(Gpu *gpu, const Gemm *g, GpuLaunch *launch, int first_place, int end_place, bool *found) {
    GemmCall *call = &launch->gemm;
    const GpuAddress *args = launch->args;
    LtPreference preference = NULL;
    LtChoice choices[MOST_ALGORITHMS];
    int count = 0;
    bool ok = describe_operation(gpu, call, g, args) && LT_CALL(gpu, create_preference, &preference) &&
              describe_preference(gpu, preference, g, args);
    if (ok) {
        const LtLayout *m = call->layouts;
        unsigned status = gpu->lt.choose(gpu->lt_handle, call->operation, m[LT_A], m[LT_B], m[LT_RESULT],
                                         m[LT_RESULT], preference, COUNT_OF(choices), choices, &count);
        if (status) count = 0;
        ok = status == LT_NOT_SUPPORTED || lt_succeeded(gpu, status, "choose");
    }
    *found = false;
    for (int i = first_place; ok && i < count && i < end_place && !*found; i++) {
        call->place = i;
        call->choice = choices[i];
        if (!choices[i].state) ok = try_algorithm(gpu, call, args, found);
    }
    if (preference) gpu->lt.destroy_preference(preference);
    return ok;
}

// Whether the library would be asked for anything other than with the next larger share.
static bool is_new_share(const GemmCall *call, const Gemm *g, const GpuAddress *args) {
    return call->share == call->wanted ||
           epilogue_of(g, args, call->share) != epilogue_of(g, args, call->share - 1);
}

bool gemm_describe(Gpu *gpu, const Gemm *g, GemmCall *call) {
    gemm_release(gpu, call);
    LtLayout *m = call->layouts;
    return (gpu->lt_handle || open_library(gpu)) &&
           describe_matrix(gpu, &m[LT_A], g, g->operand_types[GEMM_RIGHT], g->depth, g->columns,
                           g->operands[GEMM_RIGHT]) &&
           describe_matrix(gpu, &m[LT_B], g, g->operand_types[GEMM_LEFT], g->rows, g->depth,
                           g->operands[GEMM_LEFT]) &&
           describe_matrix(gpu, &m[LT_RESULT], g, g->result_type, g->rows, g->columns, result_matrix(g));
}

bool gemm_prepare(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch) {
    const Gemm *g = &kernel->cuda.gemm;
    GemmCall *call = &launch->gemm;
    if (!gemm_describe(gpu, g, call)) return false;
    call->wanted = g->sums && !sums_across_lines(g) ? LT_ONLY_MULTIPLIES : LT_DOES_ALL;
    for (call->share = call->wanted; call->share < LT_DOES_NOTHING; call->share++) {
        bool found = false;
        if (is_new_share(call, g, launch->args) && !gemm_choose(gpu, g, launch, 0, MOST_ALGORITHMS, &found))
            return false;
        if (found) break;
    }
    return true;
}

static bool launch_blocks(Gpu *gpu, GpuFunction function, int64_t blocks, int64_t threads, void **arguments) {
    return CALL(gpu, launch, function, (unsigned)min64(blocks, UINT32_MAX), 1, 1, (unsigned)threads, 1, 1, 0,
                gpu->work, arguments, NULL);
}

static bool multiply_plainly(Gpu *gpu, const Gemm *g, GpuLaunch *launch, GpuFunction plain) {
    GpuAddress *args = launch->args, product = product_address(&launch->gemm, args);
    int64_t blocks = g->batch * ceil_div(g->rows, PLAIN_GEMM_TILE) * ceil_div(g->columns, PLAIN_GEMM_TILE);
    return launch_blocks(gpu, plain, blocks, (int64_t)PLAIN_GEMM_TILE * PLAIN_GEMM_TILE,
                         (void *[]){(void *)g, &args[GEMM_LEFT], &args[GEMM_RIGHT], &args[GEMM_LEFT_SCALE],
                                    &args[GEMM_RIGHT_SCALE], &args[GEMM_ADDEND], &product});
}

static bool launch_epilogue(Gpu *gpu, const KernelInfo *kernel, const GpuLaunch *launch, int64_t packs,
                            void **arguments) {
    int64_t threads = kernel->cuda.block_threads;
    return launch_blocks(gpu, launch->function, ceil_div(packs, threads), threads, arguments);
}

static bool sum_operand(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch) {
    const Gemm *g = &kernel->cuda.gemm;
    GpuAddress *terms = &launch->args[g->sums == SUMS_LEFT ? GEMM_LEFT : GEMM_RIGHT];
    GpuAddress *sums = &launch->args[GEMM_SUMS], *workspace = &gpu->shared[SPACE_SCRATCH].address;
    int64_t packs = ceil_div(g->sums == SUMS_LEFT ? g->rows : g->columns, EPILOGUE_LANES);
    if (g->sum_stretches == 1)
        return launch_epilogue(gpu, kernel, launch, packs, (void *[]){terms, sums, &(int){0}});
    return launch_epilogue(gpu, kernel, launch, packs * g->sum_stretches,
                           (void *[]){terms, workspace, &(int){0}}) &&
           launch_epilogue(gpu, kernel, launch, packs, (void *[]){workspace, sums, &(int){1}});
}

bool gemm_launch(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch, GpuFunction plain) {
    const Gemm *g = &kernel->cuda.gemm;
    LtShare share = launch->gemm.share;
    GpuAddress *args = launch->args;
    bool multiplied = share == LT_DOES_NOTHING
                          ? multiply_plainly(gpu, g, launch, plain)
                          : lt_succeeded(gpu, multiply(gpu, &launch->gemm, args), "multiply");
    if (!multiplied || share == LT_DOES_ALL || !launch->function) return multiplied;
    if (g->sums) return sum_operand(gpu, kernel, launch);
    GpuAddress bias = share == LT_ADDS_BIAS ? 0 : args[GEMM_BIAS];
    return launch_epilogue(gpu, kernel, launch, ceil_div(g->batch * g->rows * g->columns, EPILOGUE_LANES),
                           (void *[]){&bias, &args[GEMM_SAVED], &args[GEMM_RESULT], &args[GEMM_BEFORE]});
}

void gemm_release(const Gpu *gpu, GemmCall *call) {
    if (call->operation) gpu->lt.destroy_operation(call->operation);
    for (int i = 0; i < COUNT_OF(call->layouts); i++)
        if (call->layouts[i]) gpu->lt.destroy_layout(call->layouts[i]);
    *call = (GemmCall){0};
}
