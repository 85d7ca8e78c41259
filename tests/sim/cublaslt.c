// The stand-in for cuBLASLt. The real descriptor calls accept nonsense, so here every rule is enforced.
#include <cublasLt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "model/dtype.h"
#include "sim/sim.h"

#define RULE(condition, ...) REQUIRE(condition, "cuBLASLt: " __VA_ARGS__)

// Each descriptor is its attributes, by number.
enum { MOST_ATTRIBUTES = 32, WORKSPACE_NEEDED = 1024, USABLE_ALGORITHMS = 3, KERNEL_BYTES = 128 << 20 };
enum { BACKWARD_PLACE = 1 }; // that algorithm sums in another order, and so gives other bits
enum { A, B, C, D, MATRICES };

typedef struct {
    int64_t at[MOST_ATTRIBUTES];
} Attributes;

typedef struct {
    Attributes operation, layouts[MATRICES];
} Problem;

#define OPERATION(p, name) ((p)->operation.at[CUBLASLT_MATMUL_DESC_##name])
#define LAYOUT(p, matrix, name) ((p)->layouts[matrix].at[CUBLASLT_MATRIX_LAYOUT_##name])

// What the heuristic hands out: valid for one problem, at the alignments that it was promised.
typedef struct {
    uint32_t problem, alignments[MATRICES + 2]; // then the bias's and the aux's
    uint32_t place;                             // in the heuristic's list
} Algorithm;

typedef struct {
    Problem problem;
    CUdeviceptr matrices[MATRICES], workspace;
    float alpha, beta;
    uint32_t place;
} Product;

static void *new_descriptor(Attributes attributes) {
    return memcpy(must_realloc(NULL, sizeof attributes), &attributes, sizeof attributes);
}

// `sizes` gives each simulated attribute's bytes, as the header documents them.
static cublasStatus_t set_attribute(void *descriptor, const size_t *sizes, unsigned attribute,
                                    const void *value, size_t bytes) {
    RULE(attribute < MOST_ATTRIBUTES && sizes[attribute], "attribute %u is not simulated", attribute);
    RULE(bytes == sizes[attribute], "attribute %u takes %zu bytes, not %zu", attribute, sizes[attribute],
         bytes);
    ((Attributes *)descriptor)->at[attribute] = bytes == sizeof(int64_t) ? *(const int64_t *)value
                                                : bytes == 1             ? *(const uint8_t *)value
                                                                         : *(const int32_t *)value;
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t destroy(void *descriptor) {
    free(descriptor);
    return CUBLAS_STATUS_SUCCESS;
}

static DType type_of(const Problem *p, int matrix) {
    switch (LAYOUT(p, matrix, TYPE)) {
    case CUDA_R_32F: return F32;
    case CUDA_R_16BF: return BF16;
    case CUDA_R_16F: return F16;
    case CUDA_R_8F_E4M3: return E4M3;
    case CUDA_R_8F_E5M2: return E5M2;
    default: fatal("cuBLASLt: type %" PRId64 " is not simulated", LAYOUT(p, matrix, TYPE));
    }
}

static bool is_fp8(const Problem *p) { return dtype_is_fp8(type_of(p, A)) || dtype_is_fp8(type_of(p, B)); }

static bool is_transposed(const Problem *p, int matrix) {
    int64_t operation = matrix == A ? OPERATION(p, TRANSA) : matrix == B ? OPERATION(p, TRANSB) : CUBLAS_OP_N;
    RULE(operation == CUBLAS_OP_N || operation == CUBLAS_OP_T, "a matrix's operation is neither N nor T");
    return operation == CUBLAS_OP_T;
}

static int64_t rows_of(const Problem *p, int m) {
    return is_transposed(p, m) ? LAYOUT(p, m, COLS) : LAYOUT(p, m, ROWS);
}
static int64_t columns_of(const Problem *p, int m) {
    return is_transposed(p, m) ? LAYOUT(p, m, ROWS) : LAYOUT(p, m, COLS);
}
static bool has(const Problem *p, int epilogue) { return (OPERATION(p, EPILOGUE) & epilogue) == epilogue; }
static bool has_aux(const Problem *p) {
    return has(p, CUBLASLT_EPILOGUE_GELU_AUX) || has(p, CUBLASLT_EPILOGUE_DGELU);
}

static bool sums(const Problem *p, int matrix) {
    return has(p, matrix == A ? CUBLASLT_EPILOGUE_BGRADA : CUBLASLT_EPILOGUE_BGRADB);
}

static void check_epilogue(const Problem *p) {
    static const int64_t simulated[] = {
        CUBLASLT_EPILOGUE_DEFAULT,   CUBLASLT_EPILOGUE_BIAS,          CUBLASLT_EPILOGUE_RELU,
        CUBLASLT_EPILOGUE_RELU_BIAS, CUBLASLT_EPILOGUE_GELU,          CUBLASLT_EPILOGUE_GELU_BIAS,
        CUBLASLT_EPILOGUE_GELU_AUX,  CUBLASLT_EPILOGUE_GELU_AUX_BIAS, CUBLASLT_EPILOGUE_DGELU,
        CUBLASLT_EPILOGUE_BGRADA,    CUBLASLT_EPILOGUE_BGRADB};
    bool known = false;
    for (int i = 0; i < COUNT_OF(simulated); i++) known |= simulated[i] == OPERATION(p, EPILOGUE);
    RULE(known, "epilogue %" PRId64 " is not simulated", OPERATION(p, EPILOGUE));
    RULE(!(has(p, CUBLASLT_EPILOGUE_BIAS) || sums(p, A) || sums(p, B)) || OPERATION(p, BIAS_POINTER),
         "the bias pointer is not set");
    RULE(!(sums(p, A) && is_transposed(p, A)) && !(sums(p, B) && !is_transposed(p, B)),
         "a bias gradient needs an operand whose depth is not contiguous");
    if (!has_aux(p)) return;
    RULE(OPERATION(p, EPILOGUE_AUX_POINTER), "the aux pointer is not set");
    RULE(OPERATION(p, EPILOGUE_AUX_LD) % 8 == 0 && OPERATION(p, EPILOGUE_AUX_LD) >= rows_of(p, D),
         "the aux leading dimension must be a multiple of 8, and at least the rows");
    RULE(LAYOUT(p, D, BATCH_COUNT) == 1, "a batch would share one aux matrix");
}

static void check_fp8(const Problem *p) {
    RULE(card_sm() >= 89, "FP8 needs sm_89 or later");
    RULE(dtype_is_fp8(type_of(p, A)) && dtype_is_fp8(type_of(p, B)) &&
             (type_of(p, A) == E4M3 || type_of(p, B) == E4M3),
         "in FP8, one of A and B is E4M3, and the other E4M3 or E5M2");
    RULE(!dtype_is_fp8(type_of(p, D)) && type_of(p, C) == type_of(p, D),
         "an FP8 product's C and D are both f32 or a half");
    RULE(is_transposed(p, A) && !is_transposed(p, B), "FP8 takes only TN");
    for (int m = A; m <= D; m++)
        RULE((LAYOUT(p, m, ROWS) | LAYOUT(p, m, COLS) | LAYOUT(p, m, LD)) % 16 == 0,
             "in FP8, each size and leading dimension must be a multiple of 16");
    RULE(OPERATION(p, EPILOGUE) == CUBLASLT_EPILOGUE_DEFAULT ||
             OPERATION(p, EPILOGUE) == CUBLASLT_EPILOGUE_BIAS,
         "in FP8, only a bias is simulated as an epilogue");
    RULE(!OPERATION(p, FAST_ACCUM) || (type_of(p, A) == E4M3 && type_of(p, B) == E4M3),
         "fast accumulation would spoil a gradient");
}

static void check_wider_types(const Problem *p) {
    RULE(type_of(p, A) == type_of(p, B) && type_of(p, C) == type_of(p, D),
         "A and B must share a type, as must C and D");
    RULE(type_of(p, D) == F32 || type_of(p, D) == type_of(p, A), "D must be f32, or have A's type");
    RULE(!OPERATION(p, A_SCALE_POINTER) && !OPERATION(p, B_SCALE_POINTER) && !OPERATION(p, FAST_ACCUM),
         "only FP8 takes scales and fast accumulation");
}

static Problem checked_problem(const void *operation, const void *const layouts[MATRICES]) {
    Problem problem = {*(const Attributes *)operation}, *p = &problem;
    for (int m = A; m <= D; m++) p->layouts[m] = *(const Attributes *)layouts[m];
    for (int m = A; m <= D; m++) {
        RULE(LAYOUT(p, m, ORDER) == CUBLASLT_ORDER_COL,
             "row-major matrices do not work with epilogues, and are not simulated");
        RULE(LAYOUT(p, m, ROWS) > 0 && LAYOUT(p, m, COLS) > 0 && LAYOUT(p, m, LD) >= LAYOUT(p, m, ROWS),
             "a leading dimension is less than the rows");
        RULE(LAYOUT(p, m, BATCH_COUNT) == LAYOUT(p, D, BATCH_COUNT), "the batch counts differ");
    }
    if (is_fp8(p))
        check_fp8(p);
    else
        check_wider_types(p);
    RULE(OPERATION(p, SCALE_TYPE) == CUDA_R_32F &&
             (OPERATION(p, COMPUTE_TYPE) == CUBLAS_COMPUTE_32F ||
              (OPERATION(p, COMPUTE_TYPE) == CUBLAS_COMPUTE_32F_FAST_TF32 && type_of(p, A) == F32)),
         "these types take 32F compute, with float alpha and beta");
    RULE(rows_of(p, A) == rows_of(p, D) && columns_of(p, B) == columns_of(p, D) &&
             columns_of(p, A) == rows_of(p, B) && rows_of(p, C) == rows_of(p, D) &&
             columns_of(p, C) == columns_of(p, D),
         "the sizes do not agree");
    check_epilogue(p);
    return problem;
}

static uint32_t alignment_of(int64_t address) { return (uint32_t)((address | 256) & -(address | 256)); }

// The heuristic cares for the alignment of the bias and the aux, not for their addresses.
static uint32_t fingerprint(Problem p) {
    OPERATION(&p, BIAS_POINTER) = OPERATION(&p, EPILOGUE_AUX_POINTER) = 0;
    OPERATION(&p, A_SCALE_POINTER) = OPERATION(&p, B_SCALE_POINTER) = 0;
    uint64_t hash = 0;
    for (int i = 0; i < MOST_ATTRIBUTES; i++) {
        hash = hash_combine(hash, (uint64_t)p.operation.at[i]);
        for (int m = A; m <= D; m++) hash = hash_combine(hash, (uint64_t)p.layouts[m].at[i]);
    }
    return (uint32_t)hash;
}

// A column-major matrix, as rows of floats.
static float *read_matrix(Arena *arena, CUdeviceptr address, DType type, int64_t rows, int64_t columns,
                          int64_t leading, bool transposed) {
    float *values = NEW_ARRAY(arena, float, rows *columns);
    for (int64_t j = 0; j < columns; j++) {
        const char *column = access_global(address + (uint64_t)(j * leading * dtype_bytes(type)),
                                           rows * dtype_bytes(type), READ, 0);
        for (int64_t i = 0; i < rows; i++)
            values[transposed ? j * rows + i : i * columns + j] = (float)scalar_load(type, column, i).f;
    }
    return values;
}

static CUdeviceptr matrix_address(const Product *g, int m, int64_t batch) {
    return with_provenance(g->matrices[m]) + (uint64_t)(batch * LAYOUT(&g->problem, m, STRIDED_BATCH_OFFSET) *
                                                        dtype_bytes(type_of(&g->problem, m)));
}

// B comes transposed, so that both operands' depth is contiguous. TF32 keeps ten bits of each mantissa.
static float *read_operand(Arena *arena, const Product *g, int m, int64_t batch) {
    const Problem *p = &g->problem;
    float *values = read_matrix(arena, matrix_address(g, m, batch), type_of(p, m), LAYOUT(p, m, ROWS),
                                LAYOUT(p, m, COLS), LAYOUT(p, m, LD), is_transposed(p, m) != (m == B));
    for (int64_t i = 0;
         m != C && OPERATION(p, COMPUTE_TYPE) != CUBLAS_COMPUTE_32F && i < rows_of(p, m) * columns_of(p, m);
         i++) {
        int exponent;
        float mantissa = frexpf(values[i], &exponent);
        values[i] = ldexpf(roundf(ldexpf(mantissa, 11)), exponent - 11);
    }
    return values;
}

// It is read on the device, when the product runs.
static float read_scale(int64_t address) {
    return address ? *(const float *)access_global(with_provenance((uint64_t)address), sizeof(float), READ, 0)
                   : 1;
}

static double gelu(double x) { return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

// As thread 1, so that writing over what thread 0 read, A or B, is a race.
static void write_element(CUdeviceptr matrix, DType type, int64_t index, double value, int thread) {
    scalar_store(
        type, access_global(matrix + (uint64_t)(index * dtype_bytes(type)), dtype_bytes(type), WRITE, thread),
        0, (Scalar){.f = (float)value});
}

// The operand is rows of its depth.
static void write_sums(const Problem *p, const float *operand, int64_t count) {
    CUdeviceptr vector = with_provenance((uint64_t)OPERATION(p, BIAS_POINTER));
    for (int64_t i = 0; i < count; i++) {
        float sum = 0;
        for (int64_t k = 0; k < columns_of(p, A); k++) sum += *operand++;
        write_element(vector, type_of(p, D), i, sum, 2);
    }
}

static void multiply_one(const Product *g, int64_t batch) {
    const Problem *p = &g->problem;
    Arena arena = {0};
    DType type = type_of(p, D);
    int64_t rows = rows_of(p, D), columns = columns_of(p, D), depth = columns_of(p, A),
            aux_leading = OPERATION(p, EPILOGUE_AUX_LD);
    CUdeviceptr aux = with_provenance((uint64_t)OPERATION(p, EPILOGUE_AUX_POINTER)),
                d = matrix_address(g, D, batch);
    const float *a = read_operand(&arena, g, A, batch), *b = read_operand(&arena, g, B, batch),
                *c = g->beta != 0 ? read_operand(&arena, g, C, batch) : NULL;
    const float *bias = has(p, CUBLASLT_EPILOGUE_BIAS)
                            ? read_matrix(&arena, with_provenance((uint64_t)OPERATION(p, BIAS_POINTER)),
                                          is_fp8(p) && type == F32 ? BF16 : type, rows, 1, rows, false)
                            : NULL;
    const float *saved = has(p, CUBLASLT_EPILOGUE_DGELU)
                             ? read_matrix(&arena, aux, type, rows, columns, aux_leading, false)
                             : NULL;
    if (sums(p, A)) write_sums(p, a, rows);
    if (sums(p, B)) write_sums(p, b, columns);
    float factor =
        g->alpha * read_scale(OPERATION(p, A_SCALE_POINTER)) * read_scale(OPERATION(p, B_SCALE_POINTER));
    int writer = g->matrices[C] != g->matrices[D] || !c; // C may be D
    for (int64_t j = 0; j < columns; j++)
        for (int64_t i = 0; i < rows; i++) {
            float sum = 0;
            for (int64_t step = 0; step < depth; step++) {
                int64_t k = g->place == BACKWARD_PLACE ? depth - 1 - step : step;
                sum += a[i * depth + k] * b[j * depth + k];
            }
            double x = factor * sum + (c ? g->beta * c[i * columns + j] : 0) + (bias ? bias[i] : 0);
            if (has(p, CUBLASLT_EPILOGUE_GELU_AUX)) write_element(aux, type, j * aux_leading + i, x, 2);
            if (has(p, CUBLASLT_EPILOGUE_GELU)) x = gelu(x);
            if (has(p, CUBLASLT_EPILOGUE_RELU)) x = fmax(x, 0); // which loses a NaN, as the real one may
            if (saved)
                x *= (gelu(saved[i * columns + j] + 1e-5) - gelu(saved[i * columns + j] - 1e-5)) / 2e-5;
            write_element(d, type, j * LAYOUT(p, D, LD) + i, x, writer);
        }
    arena_free(&arena);
}

// TPCC_SIM_LT_GAIN is the percentage of its time that the second algorithm saves, and
// TPCC_SIM_LT_EPILOGUE_COST that which an epilogue other than a bias adds.
static double modelled_seconds(const Product *g) {
    const Problem *p = &g->problem;
    int64_t percent = 100;
    if (g->place == BACKWARD_PLACE) percent -= sim_option("LT_GAIN", 0);
    if (OPERATION(p, EPILOGUE) & ~(CUBLASLT_EPILOGUE_DEFAULT | CUBLASLT_EPILOGUE_BIAS))
        percent += sim_option("LT_EPILOGUE_COST", 0);
    return 1e-11 * (double)(percent * LAYOUT(p, D, BATCH_COUNT) * rows_of(p, D) * columns_of(p, D) *
                            columns_of(p, A));
}

// The workspace is no tensor of the launch's, and is left holding NaNs.
static void multiply(const Command *command) {
    const Product *g = command->details;
    for (int64_t batch = 0; batch < LAYOUT(&g->problem, D, BATCH_COUNT); batch++) multiply_one(g, batch);
    device_seconds += modelled_seconds(g);
    end_work();
    begin_work(&(Tensors){0});
    if (g->workspace) memset(access_global(g->workspace, WORKSPACE_NEEDED, WRITE, 0), 0xff, WORKSPACE_NEEDED);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's names are not in our style
cublasStatus_t cublasLtGetProperty(libraryPropertyType property, int *value) {
    int64_t version = sim_option("LT_VERSION", 130000);
    *value = (int)(property == MAJOR_VERSION   ? version / 10000
                   : property == MINOR_VERSION ? version / 100 % 100
                                               : version % 100);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    enter_call_outside_capture(__func__);
    *handle = new_descriptor((Attributes){0});
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    *operation = new_descriptor((Attributes){{[CUBLASLT_MATMUL_DESC_COMPUTE_TYPE] = compute,
                                              [CUBLASLT_MATMUL_DESC_SCALE_TYPE] = scale,
                                              [CUBLASLT_MATMUL_DESC_EPILOGUE] = CUBLASLT_EPILOGUE_DEFAULT}});
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
    *layout = new_descriptor((Attributes){{[CUBLASLT_MATRIX_LAYOUT_TYPE] = type,
                                           [CUBLASLT_MATRIX_LAYOUT_ROWS] = (int64_t)rows,
                                           [CUBLASLT_MATRIX_LAYOUT_COLS] = (int64_t)columns,
                                           [CUBLASLT_MATRIX_LAYOUT_LD] = leading,
                                           [CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] = 1}});
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference) {
    Attributes defaults = {{[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] = CUBLASLT_REDUCTION_SCHEME_MASK}};
    for (int m = A; m <= D; m++) defaults.at[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + m] = 256;
    *preference = new_descriptor(defaults);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute, const void *value,
                                              size_t bytes) {
    static const size_t sizes[MOST_ATTRIBUTES] = {[CUBLASLT_MATMUL_DESC_TRANSA] = 4,
                                                  [CUBLASLT_MATMUL_DESC_TRANSB] = 4,
                                                  [CUBLASLT_MATMUL_DESC_EPILOGUE] = 4,
                                                  [CUBLASLT_MATMUL_DESC_BIAS_POINTER] = 8,
                                                  [CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER] = 8,
                                                  [CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD] = 8,
                                                  [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER] = 8,
                                                  [CUBLASLT_MATMUL_DESC_B_SCALE_POINTER] = 8,
                                                  [CUBLASLT_MATMUL_DESC_FAST_ACCUM] = 1};
    return set_attribute(operation, sizes, attribute, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, const void *value,
                                                size_t bytes) {
    static const size_t sizes[MOST_ATTRIBUTES] = {[CUBLASLT_MATRIX_LAYOUT_ORDER] = 4,
                                                  [CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] = 4,
                                                  [CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] = 8};
    return set_attribute(layout, sizes, attribute, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
    static const size_t sizes[MOST_ATTRIBUTES] = {[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] = 8,
                                                  [CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] = 4,
                                                  [CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES] = 4,
                                                  4,
                                                  4,
                                                  4};
    return set_attribute(preference, sizes, attribute, value, bytes);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy(operation); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy(layout); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
    return destroy(preference);
}

// Where there is room for two results the first is unusable, as a real one may be. TPCC_SIM_LT is 1 for a
// library that has no algorithm with an epilogue, and 0 for one that has none at all.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int room,
                                              cublasLtMatmulHeuristicResult_t results[], int *count) {
    enter_call(__func__);
    const Problem p = checked_problem(operation, (const void *const[]){a, b, c, d});
    const int64_t *preferred = ((const Attributes *)preference)->at, ability = sim_option("LT", 2);
    RULE(type_of(&p, D) == F32 || !(preferred[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] &
                                    ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
         "split-K could reduce in the output type");
    *count = 0;
    if (ability < (OPERATION(&p, EPILOGUE) == CUBLASLT_EPILOGUE_DEFAULT ? 1 : 2))
        return ability ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
    if (room > 1)
        results[(*count)++] = (cublasLtMatmulHeuristicResult_t){.state = CUBLAS_STATUS_NOT_SUPPORTED};
    Algorithm algorithm = {fingerprint(p),
                           {[MATRICES] = alignment_of(OPERATION(&p, BIAS_POINTER)),
                            alignment_of(OPERATION(&p, EPILOGUE_AUX_POINTER))}};
    for (int m = A; m <= D; m++)
        algorithm.alignments[m] = (uint32_t)preferred[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + m];
    for (; algorithm.place < USABLE_ALGORITHMS && *count < room; algorithm.place++) {
        cublasLtMatmulHeuristicResult_t *result = &results[(*count)++];
        *result = (cublasLtMatmulHeuristicResult_t){
            .workspaceSize = preferred[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] >= WORKSPACE_NEEDED
                                 ? WORKSPACE_NEEDED
                                 : 0};
        memcpy(&result->algo, &algorithm, sizeof algorithm);
        result->algo.data[7] = result->workspaceSize;
    }
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *chosen, void *workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    enter_call(__func__);
    RULE(chosen, "running with no algorithm is not simulated");
    Product g = {checked_problem(operation, (const void *const[]){a_layout, b_layout, c_layout, d_layout}),
                 {(uintptr_t)a, (uintptr_t)b, (uintptr_t)c, (uintptr_t)d},
                 chosen->data[7] ? (uintptr_t)workspace : 0,
                 *(const float *)alpha,
                 *(const float *)beta};
    const Problem *p = &g.problem;
    Algorithm algorithm;
    memcpy(&algorithm, chosen, sizeof algorithm);
    g.place = algorithm.place;
    RULE(algorithm.problem == fingerprint(*p),
         "the algorithm is not one that the heuristic gave for this problem");
    RULE(workspace_bytes >= chosen->data[7] && (uintptr_t)workspace % 256 == 0,
         "the workspace is too small, or not aligned to 256 bytes");
    for (int m = A; m <= D; m++) {
        int64_t step = LAYOUT(p, m, BATCH_COUNT) > 1
                           ? LAYOUT(p, m, STRIDED_BATCH_OFFSET) * dtype_bytes(type_of(p, m))
                           : 0;
        RULE(alignment_of((int64_t)g.matrices[m] | step) >= algorithm.alignments[m],
             "%c is less aligned than the heuristic assumed", "ABCD"[m]);
        RULE(!is_fp8(p) || g.matrices[m] % 16 == 0, "in FP8, each matrix must be aligned to 16 bytes");
    }
    RULE(alignment_of(OPERATION(p, BIAS_POINTER)) >= algorithm.alignments[MATRICES] &&
             alignment_of(OPERATION(p, EPILOGUE_AUX_POINTER)) >= algorithm.alignments[MATRICES + 1],
         "the bias or the aux is less aligned than the heuristic assumed");
    // The kernels are loaded when first launched. TPCC_SIM_LT_BROKEN is how many of each list cannot be.
    static bool loaded;
    if (!loaded) loaded = take_library_memory(KERNEL_BYTES);
    if (!loaded || algorithm.place < sim_option("LT_BROKEN", 0)) {
        invalidate_capture(stream);
        return CUBLAS_STATUS_EXECUTION_FAILED;
    }
    submit((Command){multiply, stream, marked_tensors, &g, sizeof g});
    return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
