// Products in FP8. Each operand is divided by a scale of its own, which brings its largest element near the
// top of the format, and rounded.
//
// A scale is a power of two, so it decides only which of the smallest elements lose digits. Ranks and
// micro-batches can therefore each scale their own share, and a rounded operand times its scale is exact in
// bf16.
#include "ir/ops/fp8.h"

#include <math.h>

#include "ir/ops/rounding.h"
#include "ir/ops/rules.h"

// Less would make a rounding step subnormal.
static const double SMALLEST_MAGNITUDE = 0x1p-90;

static Scalar binade(const Scalar *x, DType dtype) {
    return (Scalar){.f = !isfinite(x->f) ? INFINITY : fabs(x->f) < 0x1p-126 ? 0 : ldexp(1, ilogb(x->f))};
}

// The largest power of two that is no more than the magnitude.
static const Op op_binade = {
    "binade",        KIND_POINTWISE, .operands = "x", .infer = infer_float, .gradient = no_gradient,
    .scalar = binade};

// The format's highest binade is not whole, so the largest element goes to the one below.
static double scale_of_one(DType format) { return ldexp(1, 1 - ilogb(fp8_format(format)->largest)); }

// Along the rows first, which can ride on the kernel that makes them.
Node *ir_fp8_scale(Builder *b, Node *matrix, DType format) {
    Node *sizes = ir_unary(b, &op_abs, ir_cast(b, matrix, F32));
    Node *largest = ir_reduce(b, &op_amax, ir_reduce(b, &op_amax, sizes, axis_bit(1)), axis_bit(0));
    largest = ir_with(b, &op_maximum, ir_reshape(b, largest, SHAPE(1)), SMALLEST_MAGNITUDE);
    return ir_scale(b, ir_unary(b, &op_binade, largest), scale_of_one(format));
}

Node *ir_round_to_fp8(Builder *b, Node *matrix, DType format) {
    const Fp8Format *f = fp8_format(format);
    Node *x = ir_cast(b, matrix, F32);
    Node *least_normal = ir_scale(b, ir_fp8_scale(b, matrix, format), ldexp(1, 1 - f->bias));
    Node *unit = ir_binary(b, &op_maximum, ir_unary(b, &op_binade, x), least_normal);
    Node *step = ir_scale(b, unit, ldexp(1, -f->fraction_bits));
    return ir_cast(b, ir_mul(b, ir_nearest(b, ir_div(b, x, step)), step), matrix->dtype);
}

// fp8_matmul

static const char *const formats[] = {"e4m3", "e5m2", NULL};

static bool infer_format(Builder *b, const Node *y) {
    return (y->in[0]->dtype == BF16 && y->in[0]->shape.rank == 2) ||
           REJECT(b, "FP8 is made of a bf16 matrix");
}

DType fp8_operand_format(const Node *node, int operand) { return (DType)(E4M3 + node->attrs[operand].i); }

static Node *product_in(Builder *b, Node *x, DType x_format, Node *y, DType y_format) {
    return emit(b, (Call){&op_fp8_matmul, OPERANDS(x, y),
                          ATTRS(int_attr(x_format - E4M3), int_attr(y_format - E4M3))});
}

Node *ir_fp8_matmul(Builder *b, Node *x, Node *y) { return product_in(b, x, E4M3, y, E4M3); }

static bool infer_product(Builder *b, Node *z) {
    if (z->in[1]->dtype != BF16) return REJECT(b, "FP8 is made of a bf16 matrix");
    return infer_format(b, z) && op_matmul.infer(b, z);
}

// As matmul's. A gradient needs range more than digits.
static Node *product_gradient(Builder *b, Node *z, Node *g, int operand) {
    Node *in[2];
    DType format[2];
    in[operand] = ir_convert(b, g, BF16);
    format[operand] = E5M2;
    in[1 - operand] = ir_mt(b, z->in[1 - operand]);
    format[1 - operand] = fp8_operand_format(z, 1 - operand);
    if (!is_transpose(z->in[operand])) return product_in(b, in[0], format[0], in[1], format[1]);
    return ir_mt(b, product_in(b, ir_mt(b, in[1]), format[1], ir_mt(b, in[0]), format[0]));
}

static Scalar rounded(double x, DType format) { return scalar_cast((Scalar){.f = x}, F32, format); }

static const Scalar *rounded_operand(const Evaluation *e, int operand) {
    const Scalar *x = e->in[operand];
    int64_t size = node_size(e->node->in[operand]);
    DType format = fp8_operand_format(e->node, operand);
    Scalar largest = {.f = SMALLEST_MAGNITUDE}, *result = NEW_ARRAY(e->scratch, Scalar, size);
    for (int64_t i = 0; i < size; i++) largest.f = fmax(largest.f, isnan(x[i].f) ? INFINITY : fabs(x[i].f));
    double scale = binade(&largest, F32).f * scale_of_one(format);
    for (int64_t i = 0; i < size; i++) result[i].f = rounded(x[i].f / scale, format).f * scale;
    return result;
}

static void evaluate_product(const Evaluation *e) {
    Evaluation of_rounded = *e;
    of_rounded.in = (const Scalar *[]){rounded_operand(e, 0), rounded_operand(e, 1)};
    op_matmul.evaluate(&of_rounded);
}

static Node *simplify_product(Builder *b, const Node *z) {
    return node_size(z->in[0]) ? NULL : ir_like(b, z, 0);
}
static int product_factor(const Node *z, int slot, int axis) { return op_matmul.factor(z, slot, axis); }

// The `fp8` pass emulates it, or `epilogues` makes it a gemm.
const Op op_fp8_matmul = {
    "fp8_matmul",
    KIND_MATMUL,
    TAKES({"left", ATTR_WORD, .words = formats}, {"right", ATTR_WORD, .words = formats}),
    .operands = "x, y",
    .infer = infer_product,
    .gradient = product_gradient,
    .simplify = simplify_product,
    .narrow_operands = 2,
    .evaluate = evaluate_product,
    .factor = product_factor};

// pack_fp8

static bool infer_packed(Builder *b, Node *y) {
    if (!infer_format(b, y)) return false;
    if (y->in[1]->dtype != F32 || !shape_equal(y->in[1]->shape, SHAPE(1)))
        return REJECT(b, "a scale is one f32");
    const int64_t *sides = y->in[0]->shape.dims;
    return set_type(y, fp8_operand_format(y, 0),
                    SHAPE(round_up(sides[0], FP8_MULTIPLE), round_up(sides[1], FP8_MULTIPLE)));
}

static TensorSpec transposed_type(const Node *y, int result) {
    return (TensorSpec){NULL, y->dtype, SHAPE(y->shape.dims[1], y->shape.dims[0])};
}

static void evaluate_packed(const Evaluation *e) {
    const Node *y = e->node;
    int64_t columns = y->in[0]->shape.dims[1];
    for (int64_t i = 0; i < node_size(y->in[0]); i++) {
        int64_t row = i / columns, column = i % columns;
        e->out[e->result ? column * y->shape.dims[0] + row : row * y->shape.dims[1] + column] =
            rounded(e->in[0][i].f / e->in[1]->f, y->dtype);
    }
}

static Arrangement packed_arrangement(int slot) { return slot == RESULT ? DENSE : ANY_STRIDES; }

static int64_t packed_blocks(const Node *y) {
    return ceil_div(y->shape.dims[0], FP8_TILE_ROWS) * ceil_div(y->shape.dims[1], FP8_TILE_COLUMNS);
}

// The matrix over its scale, padded with zeros; and as a further result, its transpose.
static const Op op_pack_fp8 = {"pack_fp8",
                               KIND_LIBRARY,
                               TAKES({"format", ATTR_WORD, .words = formats}),
                               .operands = "x, scale",
                               .infer = infer_packed,
                               .gradient = not_differentiable,
                               .library = {.kernel = "pack_fp8",
                                           .flops = node_size,
                                           .pieces = packed_blocks,
                                           .further_results = 1,
                                           .result_type = transposed_type,
                                           .arrangement = packed_arrangement},
                               .evaluate = evaluate_packed};

Node *ir_pack_fp8(Builder *b, Node *matrix, Node *scale, DType format) {
    return emit(b, (Call){&op_pack_fp8, OPERANDS(matrix, scale), ATTRS(int_attr(format - E4M3))});
}

const Op *const fp8_ops[] = {&op_binade, &op_fp8_matmul, &op_pack_fp8, NULL};
