// Matrix products.
#include "ir/ops/rules.h"

static int64_t rows_of(const Node *x) { return x->shape.dims[x->shape.rank - 2]; }
static Shape batch_of(const Node *x) { return shape_from(x->shape.dims, x->shape.rank - 2); }

static Shape matrices(Shape batch, int64_t rows, int64_t columns) {
    return shape_insert(shape_insert(batch, batch.rank, rows), batch.rank + 1, columns);
}

Node *ir_matmul(Builder *b, Node *x, Node *y) { return emit(b, (Call){&op_matmul, OPERANDS(x, y)}); }

static bool infer_matmul(Builder *b, Node *z) {
    const Node *x = z->in[0], *y = z->in[1];
    if (!dtype_is_float(x->dtype) || !dtype_is_float(y->dtype) || x->shape.rank < 2 || y->shape.rank < 2 ||
        !shape_equal(batch_of(x), batch_of(y)) || shape_last(x->shape) != rows_of(y))
        return REJECT(b, "cannot multiply %s by %s", phrase_shape(x->shape).text,
                      phrase_shape(y->shape).text);
    return set_type(z, F32, matrices(batch_of(x), rows_of(x), shape_last(y->shape)));
}

static bool is_transposed(const Node *x) {
    return x->op == &op_permute && x->attrs[0].ints[x->shape.rank - 1] == x->shape.rank - 2;
}

// A transposed operand's gradient is computed transposed, so that it lands in the order it is stored in.
static Node *matmul_gradient(Builder *b, Node *z, Node *g, int operand) {
    if (z->in[0]->dtype == z->in[1]->dtype) g = ir_convert(b, g, z->in[0]->dtype);
    Node *left = operand ? ir_mt(b, z->in[0]) : g, *right = operand ? g : ir_mt(b, z->in[1]);
    if (!is_transposed(z->in[operand])) return ir_matmul(b, left, right);
    return ir_mt(b, ir_matmul(b, ir_mt(b, right), ir_mt(b, left)));
}

// The kernels widen as they pack, which is exact and saves a copy.
static Node *simplify_matmul(Builder *b, const Node *z) {
    if (!node_size(z->in[0])) return ir_like(b, z, 0);
    Node *in[2 * FUSED_ADDEND];
    bool narrower = false;
    for (int i = 0; i < z->count; i++) {
        Node *narrow = narrow_behind(b, z->in[i]);
        in[i] = narrow ? narrow : z->in[i];
        narrower |= narrow != NULL;
    }
    return narrower ? emit_like(b, z, in) : NULL;
}

// Adds the product of operand `left` and the next, each rounded to that type.
static void add_product(const Evaluation *e, int left, DType rounding) {
    int64_t rows = rows_of(e->node), columns = shape_last(e->node->shape),
            depth = rows_of(e->node->in[left + 1]);
    const Scalar *in[2] = {e->in[left], e->in[left + 1]};
    for (int side = 0; side < 2 && rounding != F32; side++) {
        int64_t size = node_size(e->node->in[left + side]);
        Scalar *rounded = NEW_ARRAY(e->scratch, Scalar, size);
        for (int64_t i = 0; i < size; i++) rounded[i] = scalar_cast(in[side][i], F32, rounding);
        in[side] = rounded;
    }
    for (int64_t i = 0; i < node_size(e->node); i++) {
        const Scalar *row = in[0] + i / columns * depth;
        const Scalar *column = in[1] + i / columns / rows * depth * columns + i % columns;
        for (int64_t k = 0; k < depth; k++) e->out[i].f += row[k].f * column[k * columns].f;
    }
}

static void evaluate_matmul(const Evaluation *e) { add_product(e, 0, F32); }

// Integer products are rare, and exact this way.
static Node *integer_product(Builder *b, Node *x, Node *y) {
    int rank = x->shape.rank;
    Shape shape = matrices(batch_of(x), rows_of(x), shape_last(y->shape));
    Node *terms = ir_mul(b, ir_reshape(b, x, shape_insert(x->shape, rank, 1)),
                         ir_reshape(b, y, shape_insert(y->shape, rank - 2, 1)));
    return ir_reshape(b, ir_sum(b, terms, axis_bit(rank - 1)), shape);
}

// torch.matmul: a vector counts as one row or one column, and batch axes broadcast.
static Node *general_product(Builder *b, Node *x, Node *y) {
    if (!x->shape.rank || !y->shape.rank) return reject(b, "cannot multiply scalars as matrices; use mul");
    bool row = x->shape.rank == 1, column = y->shape.rank == 1;
    if (row) x = ir_reshape(b, x, shape_insert(x->shape, 0, 1));
    if (column) y = ir_reshape(b, y, shape_insert(y->shape, 1, 1));
    if (builder_failed(b)) return x;
    int64_t rows = rows_of(x), depth = shape_last(x->shape), columns = shape_last(y->shape);
    if (depth != rows_of(y))
        return reject(b, "the inner sizes %" PRId64 " and %" PRId64 " differ", depth, rows_of(y));
    Shape batch;
    if (!shape_broadcast(batch_of(x), batch_of(y), &batch))
        return reject(b, "the batch axes %s and %s do not broadcast", phrase_shape(batch_of(x)).text,
                      phrase_shape(batch_of(y)).text);

    if (shape_size(batch_of(y)) == 1) { // one tall product
        x = ir_reshape(b, x, SHAPE(shape_size(batch) * rows, depth));
        y = ir_reshape(b, y, SHAPE(depth, columns));
    } else {
        x = ir_broadcast(b, x, matrices(batch, rows, depth));
        y = ir_broadcast(b, y, matrices(batch, depth, columns));
    }
    if (builder_failed(b)) return x;
    Shape shape = matrices(batch, rows, columns);
    if (column) shape = shape_remove(shape, batch.rank + 1);
    if (row) shape = shape_remove(shape, batch.rank);
    return ir_reshape(b, x->dtype == F32 ? ir_matmul(b, x, y) : integer_product(b, x, y), shape);
}

static Node *lower_matmul(Builder *b, const Call *call) {
    return general_product(b, call->in[0], call->in[1]);
}

static int matmul_factor(const Node *z, int slot, int axis) {
    int depth_axis = z->shape.rank - 1 - slot;
    return slot != RESULT && axis == depth_axis ? REDUCED : axis;
}

// Batched products are where retention, or attention that is written out, has its heads.
static int64_t matmul_heads(const Node *z, int axis) {
    return axis > 0 && axis < z->shape.rank - 2 ? z->shape.dims[axis] : 0;
}

const Op op_matmul = {"matmul",
                      KIND_MATMUL,
                      .operands = "x, y",
                      .promotion = PROMOTE,
                      .lower = lower_matmul,
                      .infer = infer_matmul,
                      .gradient = matmul_gradient,
                      .simplify = simplify_matmul,
                      .narrow_operands = 2,
                      .evaluate = evaluate_matmul,
                      .factor = matmul_factor,
                      .heads = matmul_heads};

static bool infer_fused(Builder *b, Node *z) {
    Node addend = {.in = z->in + FUSED_ADDEND};
    if (!dtype_is_float((DType)z->attrs[FUSED_ROUNDING].i) || z->count % 2)
        return REJECT(b, "fused_matmul needs pairs of operands, and a floating type to round them to");
    if (!infer_matmul(b, z)) return false;
    if (z->count == FUSED_ADDEND) return true;
    return infer_matmul(b, &addend) &&
           ((shape_equal(addend.shape, z->shape) && node_size(addend.in[0]) &&
             rows_of(addend.in[1]) <= DEEPEST_FUSED_ADDEND) ||
            REJECT(b, "the second product must be shallow, and have the first one's shape"));
}

static void evaluate_fused(const Evaluation *e) {
    for (int left = 0; left < e->node->count; left += 2)
        add_product(e, left, (DType)e->node->attrs[FUSED_ROUNDING].i);
}

// x y + u v, with the operands rounded as a CPU packs them. If it is coarse, a kernel may also round x to
// the precision of y: to bf16, or for blocks to eight bits.
const Op op_fused_matmul = {
    "fused_matmul",
    KIND_MATMUL,
    TAKES({"rounding", ATTR_WORD, F32, .words = element_names}, {"coarse", ATTR_BOOL}),
    .operands = "x, y, u?, v?",
    .infer = infer_fused,
    .gradient = not_differentiable,
    .simplify = simplify_matmul,
    .evaluate = evaluate_fused};

static Node *lower_linear(Builder *b, const Call *call) {
    Node *x = call->in[0], *weight = call->in[1];
    if (weight->shape.rank != 1 && weight->shape.rank != 2)
        return reject(b, "the weight must have the shape [out, in]");
    if (x->shape.rank && shape_last(x->shape) != shape_last(weight->shape))
        return reject(
            b, "the input has %" PRId64 " features, but the weight, which is [out, in], takes %" PRId64,
            shape_last(x->shape), shape_last(weight->shape));
    Node *y = general_product(b, x, weight->shape.rank == 2 ? ir_mt(b, weight) : weight);
    return call->count > 2 ? ir_add(b, y, ir_broadcast(b, call->in[2], y->shape)) : y;
}

static const Op op_linear = {"linear", .operands = "x, weight, bias?", .promotion = PROMOTE,
                             .lower = lower_linear};

const Op *const matmul_ops[] = {&op_matmul, &op_fused_matmul, &op_linear, NULL};
