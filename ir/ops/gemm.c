// A matrix product with the epilogue that a BLAS library can add to it. Only the `epilogues` pass makes one.
#include <math.h>

#include "ir/ops/rules.h"

static const char *const activations[] = {"none", "relu", "gelu", "gelu_slope", NULL};
static const char *const summed[] = {"none", "left", "right", NULL};

static bool is_given(const Node *operand) { return operand->shape.rank; }

static bool infer_scales(Builder *b, const Node *y) {
    bool in_fp8 = dtype_is_fp8(y->in[GEMM_LEFT]->dtype);
    if (dtype_is_fp8(y->in[GEMM_RIGHT]->dtype) != in_fp8 ||
        y->count != (in_fp8 ? GEMM_RESULT : GEMM_LEFT_SCALE))
        return REJECT(b, "a gemm has both operands in FP8 and a scale for each, or neither");
    for (int i = GEMM_LEFT_SCALE; i < y->count; i++)
        if (y->in[i]->dtype != F32 || node_size(y->in[i]) != 1) return REJECT(b, "a scale is one f32");
    return true;
}

static bool infer_gemm(Builder *b, Node *y) {
    const Node *left = y->in[GEMM_LEFT], *bias = y->in[GEMM_BIAS];
    DType dtype = (DType)y->attrs[GEMM_DTYPE].i;
    if (!op_matmul.infer(b, y)) return false;
    if (!infer_scales(b, y)) return false;
    if (y->count <= GEMM_LEFT_SCALE &&
        (left->dtype != y->in[GEMM_RIGHT]->dtype || (dtype != F32 && dtype != left->dtype)))
        return REJECT(b, "a gemm's operands must share a type, and its result must have that or f32");
    if (is_given(bias) && (bias->dtype != dtype || !shape_equal(bias->shape, SHAPE(shape_last(y->shape)))))
        return REJECT(b, "the bias must be one row of the result");
    for (int i = GEMM_ADDEND; i <= GEMM_SAVED; i++)
        if (is_given(y->in[i]) && (y->in[i]->dtype != dtype || !shape_equal(y->in[i]->shape, y->shape)))
            return REJECT(b, "a gemm's further tensors must have the result's type and shape");
    if (y->attrs[GEMM_SUMMED].i &&
        (y->shape.rank != 2 || dtype != F32 || is_given(bias) || y->attrs[GEMM_ACTIVATION].i))
        return REJECT(b, "a gemm that sums an operand must give one f32 matrix, with no bias or activation");
    return set_type(y, dtype, y->shape);
}

static bool sums_left(const Node *y) { return y->attrs[GEMM_SUMMED].i == SUMS_LEFT; }

static TensorSpec further_type(const Node *y, int result) {
    bool is_sums = result == GEMM_SUMS - GEMM_RESULT && y->attrs[GEMM_SUMMED].i;
    return (TensorSpec){NULL, y->dtype, is_sums ? SHAPE(y->shape.dims[sums_left(y) ? 0 : 1]) : y->shape};
}

static double activate(Activation activation, double x, double saved) {
    const double linear = sqrt(M_2_PI), cubic = 0.044715 * linear,
                 u = activation == ACTIVATION_GELU ? x : saved, t = tanh(linear * u + cubic * u * u * u);
    switch (activation) {
    case ACTIVATION_RELU: return x < 0 ? 0 : x;
    case ACTIVATION_GELU: return x * (1 + t) / 2;
    case ACTIVATION_GELU_SLOPE: return x * (1 + t + u * (1 - t * t) * (linear + 3 * cubic * u * u)) / 2;
    default: return x;
    }
}

static void evaluate_sums(const Evaluation *e) {
    const Node *y = e->node;
    int side = sums_left(y) ? GEMM_LEFT : GEMM_RIGHT;
    int64_t columns = shape_last(y->in[side]->shape);
    for (int64_t i = 0; i < node_size(y->in[side]); i++)
        e->out[sums_left(y) ? i / columns : i % columns].f += e->in[side][i].f;
}

static void evaluate_gemm(const Evaluation *e) {
    const Node *y = e->node;
    if (e->result == GEMM_SUMS - GEMM_RESULT && y->attrs[GEMM_SUMMED].i) {
        evaluate_sums(e);
        return;
    }
    op_matmul.evaluate(e);
    for (int64_t i = 0; i < node_size(y); i++) {
        double x = e->out[i].f;
        for (int scale = GEMM_LEFT_SCALE; scale < y->count; scale++) x *= e->in[scale]->f;
        if (is_given(y->in[GEMM_BIAS])) x += e->in[GEMM_BIAS][i % shape_last(y->shape)].f;
        if (is_given(y->in[GEMM_ADDEND])) x += e->in[GEMM_ADDEND][i].f;
        if (!e->result)
            x = activate((Activation)y->attrs[GEMM_ACTIVATION].i, x,
                         e->in[GEMM_SAVED][is_given(y->in[GEMM_SAVED]) ? i : 0].f);
        e->out[i] = scalar_cast((Scalar){.f = x}, F32, y->dtype);
    }
}

// Without an epilogue, one kernel reads each element of the addend just before it writes that of the result.
static bool adds_in_place(const Node *y, int operand) {
    return operand == GEMM_ADDEND && !y->attrs[GEMM_ACTIVATION].i && !is_given(y->in[GEMM_BIAS]);
}

static Arrangement gemm_arrangement(int slot) {
    return slot == GEMM_LEFT || slot == GEMM_RIGHT ? BLAS_MATRICES : DENSE;
}

static int64_t gemm_flops(const Node *y) {
    return capped(2.0 * (double)node_size(y) * (double)shape_last(y->in[GEMM_LEFT]->shape));
}

const Op op_gemm = {"gemm",
                    KIND_LIBRARY,
                    TAKES({"dtype", ATTR_WORD, .words = element_names},
                          {"activation", ATTR_WORD, .words = activations}, {"tf32", ATTR_BOOL},
                          {"sums", ATTR_WORD, .words = summed}),
                    .operands = "left, right, bias, addend, saved, left_scale?, right_scale?",
                    .infer = infer_gemm,
                    .gradient = not_differentiable,
                    .library = {.launch = LAUNCH_AS_GEMM,
                                .flops = gemm_flops,
                                .further_results = 2,
                                .result_type = further_type,
                                .arrangement = gemm_arrangement,
                                .writes_over = adds_in_place},
                    .evaluate = evaluate_gemm};

const Op *const gemm_ops[] = {&op_gemm, NULL};
