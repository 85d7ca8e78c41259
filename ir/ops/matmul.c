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

static Node *simplify_matmul(Builder *b, const Node *z) {
    if (!node_size(z->in[0])) return ir_like(b, z, 0);
    // The kernels widen as they pack, which is exact and saves a copy.
    Node *x = half_behind(b, z->in[0]), *y = half_behind(b, z->in[1]);
    return x || y ? ir_matmul(b, x ? x : z->in[0], y ? y : z->in[1]) : NULL;
}

static void evaluate_matmul(const Evaluation *e) {
    int64_t rows = rows_of(e->node), columns = shape_last(e->node->shape), depth = rows_of(e->node->in[1]);
    for (int64_t i = 0; i < node_size(e->node); i++) {
        const Scalar *row = e->in[0] + i / columns * depth;
        const Scalar *column = e->in[1] + i / columns / rows * depth * columns + i % columns;
        e->out[i].f = 0;
        for (int64_t k = 0; k < depth; k++) e->out[i].f += row[k].f * column[k * columns].f;
    }
}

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

const Op op_matmul = {"matmul",
                      KIND_MATMUL,
                      .operands = "x, y",
                      .promotion = PROMOTE,
                      .lower = lower_matmul,
                      .infer = infer_matmul,
                      .gradient = matmul_gradient,
                      .simplify = simplify_matmul,
                      .narrow_operands = 2,
                      .evaluate = evaluate_matmul};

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

const Op *const matmul_ops[] = {&op_matmul, &op_linear, NULL};
