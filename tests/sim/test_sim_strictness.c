// Planted bugs. The simulated GPU must stop at each, and must let its corrected twin through.
#include <cublasLt.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "codegen/cuda/nvrtc.h"
#include "sim/sim.h"
#include "support/support.h"

int nvtxRangePushA(const char *name);
void nvtxMarkA(const char *text);

enum { TENSOR_BYTES = 1024 };
static CUstream stream, other_stream;
static CUevent event;
static CUdeviceptr x, y; // neighbours in one allocation; only x has been written
static const char *kernel_body;

static void set_up(void) {
    CUcontext context;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, 0);
    cuCtxSetCurrent(context);
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    cuStreamCreate(&other_stream, CU_STREAM_NON_BLOCKING);
    cuEventCreate(&event, 0);
    cuMemAlloc(&x, 2 * (size_t)TENSOR_BYTES);
    y = x + TENSOR_BYTES;
    cuMemsetD8Async(x, 0, TENSOR_BYTES, stream);
    cuStreamSynchronize(stream);
}

static void expect_caught(void (*scenario)(bool bug), const char *message) {
    for (int bug = 0; bug < 2; bug++) {
        int status;
        pid_t child = fork();
        if (!child) {
            dup2(open("printed", O_WRONLY | O_CREAT | O_TRUNC, 0600), STDERR_FILENO);
            set_up();
            scenario(bug);
            _exit(0);
        }
        assert_int_equal(waitpid(child, &status, 0), child);
        if (!WIFEXITED(status) || WEXITSTATUS(status) != (bug ? SIM_FATAL_STATUS : 0))
            fail_test(FORMAT("with%s the bug for \"%s\", the status is %#x: %s", bug ? "" : "out", message,
                             status, read_text("printed")));
    }
    expect_contains(read_text("printed"), message);
}

static CUfunction compile(const char *body, bool bug) {
    const char *source =
        FORMAT("extern \"C\" __global__ void __launch_bounds__(256) k(const float *x, float *y) {"
               "__shared__ __align__(16) float s[256]; const int t = threadIdx.x, i = blockIdx.x * 64 + t, "
               "BUG = %d; %s }",
               bug, body);
    Nvrtc nvrtc;
    void *unit;
    CUmodule module;
    CUfunction function;
    if (!nvrtc_open(&nvrtc, &(Error){0}) || nvrtc.create(&unit, source, "k.cu", 0, NULL, NULL) ||
        nvrtc.compile(unit, 1, (const char *[]){"--gpu-architecture=sm_80"}) ||
        cuModuleLoadData(&module, nvrtc_fetch(nvrtc.ptx, unit, &test_arena).data) ||
        cuModuleGetFunction(&function, module, "k"))
        _exit(1);
    return function;
}

static void launch(CUfunction function, unsigned grid_y, unsigned threads, unsigned shared_bytes,
                   const char *use_of_y) {
    nvtxRangePushA("launch");
    nvtxMarkA(FORMAT("reads %d bytes at %#llx through %#llx", TENSOR_BYTES, x, x));
    nvtxMarkA(FORMAT("%s %d bytes at %#llx through %#llx", use_of_y, TENSOR_BYTES, y, y));
    cuLaunchKernel(function, 2, grid_y, 1, threads, 1, 1, shared_bytes, stream, (void *[]){&x, &y}, NULL);
}

static void run_kernel(bool bug) { launch(compile(kernel_body, bug), 1, 64, 0, "fills"); }

#define COPY_TO_SHARED                                                                                       \
    "asm volatile(\"cp.async.cg.shared.global [%0], [%1], 16;\" :: \"r\"((int)__cvta_generic_to_shared(s + " \
    "4 * t)), \"l\"(x + 4 * t) : \"memory\");"
#define WAIT "asm volatile(\"cp.async.wait_all;\" ::: \"memory\");"

static void bugs_in_kernels_are_fatal(void **state) {
    static const char *const bugs[][2] = {
        {"y[i] = BUG ? __sinf(x[i]) : x[i];", "an unknown instruction: sin.approx"},
        {"if (!i) *(float4 *)(y + BUG) = {x[0], x[1], x[2], x[3]};", "a misaligned access"},
        {"y[i] = x[i + 128 + BUG];", "an access outside its tensor"},
        {"y[i - BUG] = x[i];", "an access outside its tensor"},
        {"(BUG ? (float *)x : y)[i] = 1;", "should only read"},
        {"s[t * 4 + 3 + BUG] = x[i]; __syncthreads(); y[i] = s[t / 2 * 4 + 3 + BUG];",
         "an access outside shared memory"},
        {"y[i] = BUG ? y[i] + 1 : 1;", "an uninitialised read of global memory"},
        {"s[t] = x[i]; __syncthreads(); y[i] = s[t + BUG];", "an uninitialised read of shared memory"},
        {"s[t] = x[i]; if (!BUG) __syncthreads(); y[i] = s[t ^ 1];",
         "a race in shared memory: another thread has written"},
        {"s[t] = x[i]; __syncthreads(); y[i] = s[0]; if (!BUG) __syncthreads(); if (t == 63) s[0] = 1; "
         "__syncthreads(); y[i] += s[0];",
         "a race in shared memory: another thread has read"},
        {"y[BUG ? t : i] = x[i];", "a race in global memory"},
        {"y[i] = 1; __syncthreads(); y[128 + i] = y[BUG ? t : i ^ 1];", "a race in global memory"},
        {COPY_TO_SHARED "if (!BUG)" WAIT "__syncthreads(); y[i] = s[t];" WAIT, "a missing cp.async wait"},
        {COPY_TO_SHARED "__syncthreads();" WAIT "if (!BUG) __syncthreads(); y[i] = s[t];",
         "a race in shared memory"},
        {"if (!BUG || t % 2) y[i] = __shfl_xor_sync(~0U, x[i], 1); __syncthreads();", "a warp is stuck"},
    };
    for (int i = 0; i < COUNT_OF(bugs); i++) {
        kernel_body = bugs[i][0];
        expect_caught(run_kernel, bugs[i][1]);
    }
}

static void stale_contents(bool bug) {
    cuMemsetD8Async(y, 0, TENSOR_BYTES, stream);
    launch(compile("y[i] += 1;", false), 1, 64, 0, bug ? "fills" : "writes");
}

static void tall_grid(bool bug) { launch(compile("", false), bug ? 65536 : 2, 1, 0, "fills"); }
static void large_block(bool bug) { launch(compile("", false), 1, 256 + bug, 0, "fills"); }
static void shared_unasked(bool bug) { launch(compile("", false), 1, 1, (48 << 10) + bug, "fills"); }

static void shared_beyond_the_card(bool bug) {
    setenv("TPCC_SIM_SM", "86", 1);
    cuFuncSetAttribute(compile("", false), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (99 << 10) + bug);
}

static void no_context(bool bug) {
    if (bug) cuCtxSetCurrent(NULL);
    cuMemAlloc(&y, 1);
}

static void bad_launches_are_fatal(void **state) {
    expect_caught(stale_contents, "an uninitialised read");
    expect_caught(tall_grid, "has a grid of 2 by 65536");
    expect_caught(large_block, "257 threads");
    expect_caught(shared_unasked, "has not opted into");
    expect_caught(shared_beyond_the_card, "which sm_86 lacks");
    expect_caught(no_context, "no current context");
}

static void unordered_streams(bool bug) {
    cuMemcpyDtoDAsync(y, x, 8, stream);
    cuEventRecord(event, stream);
    if (!bug) cuStreamWaitEvent(other_stream, event, 0);
    cuMemsetD8Async(x, 1, 8, other_stream);
}

static void pageable_upload_on_stream_0(bool bug) {
    cuMemcpyHtoDAsync(y, "1234567", 8, NULL);
    if (!bug) cuStreamSynchronize(NULL);
    cuMemcpyDtoDAsync(x, y, 8, stream);
}

static void host_reuses_its_buffer(bool bug) {
    char *pinned;
    cuMemHostAlloc((void **)&pinned, 8, 0);
    cuMemcpyHtoDAsync(y, pinned, 8, stream);
    if (!bug) cuStreamSynchronize(stream);
    *pinned = 1;
    cuStreamSynchronize(stream);
}

static void host_reads_too_soon(bool bug) {
    char *pinned;
    cuMemHostAlloc((void **)&pinned, 8, 0);
    cuMemcpyDtoHAsync(pinned, x, 8, stream);
    if (!bug) cuStreamSynchronize(stream);
    cuMemcpyDtoDAsync(y, x + (*pinned ? 2 * TENSOR_BYTES : 0), 8, stream);
}

static void unordered_work_is_fatal(void **state) {
    expect_caught(unordered_streams, "no event between them");
    expect_caught(pageable_upload_on_stream_0, "no event between them");
    expect_caught(host_reuses_its_buffer, "changed pinned memory");
    expect_caught(host_reads_too_soon, "outside any allocation");
}

static int capture_bug;

static void capture_with_a_fork(bool bug) {
    CUgraph graph;
    CUgraphExec replay;
    int planted = bug ? capture_bug : -1;
    cuStreamBeginCapture(planted == 0 ? NULL : stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    if (planted == 1) cuMemAlloc(&y, 8);
    if (planted == 2) cuStreamSynchronize(stream);
    if (planted == 3) cuMemcpyHtoDAsync(y, "1234567", 8, stream);
    cuEventRecord(event, stream);
    cuStreamWaitEvent(other_stream, event, 0);
    cuMemsetD8Async(y, 0, 8, other_stream);
    if (planted == 4) cuMemcpyDtoDAsync(x, y, 8, stream);
    cuEventRecord(event, other_stream);
    if (planted != 5) cuStreamWaitEvent(stream, event, 0);
    cuStreamEndCapture(planted == 6 ? other_stream : stream, &graph);
    cuGraphInstantiateWithFlags(&replay, graph, 0);
    cuGraphLaunch(replay, stream);
}

static void illegal_captures_are_fatal(void **state) {
    static const char *const messages[] = {"the legacy stream cannot be captured",
                                           "capture: cuMemAlloc",
                                           "capture: cuStreamSynchronize",
                                           "capture: cuMemcpyHtoD",
                                           "no event between them",
                                           "not rejoined",
                                           "another stream"};
    for (capture_bug = 0; capture_bug < COUNT_OF(messages); capture_bug++)
        expect_caught(capture_with_a_fork, messages[capture_bug]);
}

typedef enum {
    MIXED_TYPES,
    HALF_COMPUTE,
    SHORT_LEADING,
    WRONG_SIZE,
    ROW_MAJOR,
    WIDE_ATTRIBUTE,
    NO_BIAS,
    ODD_AUX,
    NARROW_SPLIT_K,
    UNCHECKED_STATE,
    ASSUMED_ALIGNMENT,
    NO_WORKSPACE,
    LONG_LEADING,
    LT_BUGS
} LtBug;
static LtBug lt_bug;

// NOLINTNEXTLINE(performance-no-int-to-ptr): cuBLASLt takes device addresses as pointers
static void *as_pointer(CUdeviceptr address) { return (void *)(uintptr_t)address; }

// y = gelu(x x + bias), all 8 by 8.
static void multiply(bool bug) {
#define WITH(planted) (bug && lt_bug == (planted))
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, rest;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t results[2];
    CUdeviceptr workspace, aux = y + 256, bias = WITH(NO_BIAS) ? 0 : x;
    int count;
    cuMemAlloc(&workspace, 4096);
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&operation, WITH(HALF_COMPUTE) ? CUBLAS_COMPUTE_16F : CUBLAS_COMPUTE_32F,
                             CUDA_R_32F);
    cublasLtMatrixLayoutCreate(&a, WITH(MIXED_TYPES) ? CUDA_R_32F : CUDA_R_16BF, 8, WITH(WRONG_SIZE) ? 9 : 8,
                               WITH(LONG_LEADING) ? 400 : 8 - WITH(SHORT_LEADING));
    cublasLtMatrixLayoutCreate(&rest, CUDA_R_16BF, 8, 8, 8);
    cublasLtMatrixLayoutSetAttribute(rest, CUBLASLT_MATRIX_LAYOUT_ORDER,
                                     &(int32_t){WITH(ROW_MAJOR) ? CUBLASLT_ORDER_ROW : CUBLASLT_ORDER_COL},
                                     4);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE,
                                   &(int64_t){CUBLASLT_EPILOGUE_GELU_AUX_BIAS}, WITH(WIDE_ATTRIBUTE) ? 8 : 4);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias, 8);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, &aux, 8);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                                   &(int64_t){8 + WITH(ODD_AUX)}, 8);
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                         &(uint64_t){4096}, 8);
    if (!WITH(NARROW_SPLIT_K))
        cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                             &(uint32_t){0}, 4);
    cublasLtMatmulAlgoGetHeuristic(handle, operation, a, rest, rest, rest, preference, 2, results, &count);
    cublasLtMatmul(handle, operation, &(float){1}, as_pointer(WITH(ASSUMED_ALIGNMENT) ? x + 16 : x), a,
                   as_pointer(x), rest, &(float){0}, as_pointer(y), rest, as_pointer(y), rest,
                   &results[!WITH(UNCHECKED_STATE)].algo, as_pointer(workspace),
                   WITH(NO_WORKSPACE) ? 0 : 4096, stream);
}

static void cublaslt_rules_are_enforced(void **state) {
    static const char *const messages[LT_BUGS] = {"must share a type",
                                                  "take 32F compute",
                                                  "less than the rows",
                                                  "sizes do not agree",
                                                  "row-major",
                                                  "takes 4 bytes",
                                                  "bias pointer",
                                                  "multiple of 8",
                                                  "split-K",
                                                  "not one that the heuristic gave",
                                                  "A is less aligned",
                                                  "workspace",
                                                  "an uninitialised read"};
    for (lt_bug = 0; lt_bug < LT_BUGS; lt_bug++) expect_caught(multiply, messages[lt_bug]);
}

typedef enum {
    OLD_CARD,
    BOTH_E5M2,
    NOT_TN,
    ODD_DEPTH,
    WIDE_FLAG,
    FAST_GRADIENT,
    UNWRITTEN_SCALE,
    FP8_BUGS
} Fp8Bug;
static Fp8Bug fp8_bug;

// A gradient in E5M2 times a weight in E4M3, all 16 by 16.
static void multiply_fp8(bool bug) {
#define PLANTED(which) (bug && fp8_bug == (which))
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, d;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t result;
    CUdeviceptr scale = PLANTED(UNWRITTEN_SCALE) ? y : x;
    uint64_t depth = PLANTED(ODD_DEPTH) ? 8 : 16;
    int count;
    if (PLANTED(OLD_CARD)) setenv("TPCC_SIM_SM", "86", 1);
    cublasLtCreate(&handle);
    cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatrixLayoutCreate(&a, PLANTED(BOTH_E5M2) ? CUDA_R_8F_E5M2 : CUDA_R_8F_E4M3, depth, 16, 16);
    cublasLtMatrixLayoutCreate(&b, CUDA_R_8F_E5M2, depth, 16, 16);
    cublasLtMatrixLayoutCreate(&d, CUDA_R_32F, 16, 16, 16);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                   &(int32_t){PLANTED(NOT_TN) ? CUBLAS_OP_N : CUBLAS_OP_T}, 4);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &scale, 8);
    cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                                   &(int32_t){PLANTED(FAST_GRADIENT)}, PLANTED(WIDE_FLAG) ? 4 : 1);
    cublasLtMatmulPreferenceCreate(&preference);
    cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, d, d, preference, 1, &result, &count);
    cublasLtMatmul(handle, operation, &(float){1}, as_pointer(x), a, as_pointer(x), b, &(float){0},
                   as_pointer(y), d, as_pointer(y), d, &result.algo, NULL, 0, stream);
}

static void fp8_rules_are_enforced(void **state) {
    static const char *const messages[FP8_BUGS] = {
        "needs sm_89",          "one of A and B is E4M3", "only TN",
        "a multiple of 16",     "takes 1 bytes",          "would spoil a gradient",
        "an uninitialised read"};
    for (fp8_bug = 0; fp8_bug < FP8_BUGS; fp8_bug++) expect_caught(multiply_fp8, messages[fp8_bug]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bugs_in_kernels_are_fatal),   cmocka_unit_test(bad_launches_are_fatal),
        cmocka_unit_test(unordered_work_is_fatal),     cmocka_unit_test(illegal_captures_are_fatal),
        cmocka_unit_test(cublaslt_rules_are_enforced), cmocka_unit_test(fp8_rules_are_enforced),
    };
    return RUN_TESTS(tests);
}
