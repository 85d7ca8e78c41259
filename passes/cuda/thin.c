// For CUDA: a product of a few rows takes as long as reading its weights does. Where cuBLASLt could read
// those only once they were widened or converted, a kernel of tpcc's own reads them as they lie.
#include "ir/build.h"
#include "ir/ops/generation.h"
#include "passes/cuda/operands.h"

static bool changes_type(const Node *x) { return x->op == &op_cast || x->op == &op_convert; }

// What the matrix was made from: blocks, or a half-precision weight that is a rank's own or gathered. Or
// NULL.
static Node *narrow_source(Node *matrix) {
    Node *source = beneath_reshapes(matrix);
    if (!changes_type(source)) return NULL;
    source = beneath_reshapes(source->in[0]);
    if (is_widening(source) || is_unpacking(source)) source = beneath_reshapes(source->in[0]);
    bool is_weight = source->op == &op_param || source->op->kind == KIND_COLLECTIVE;
    if (dtype_has_blocks(source->dtype))
        return is_weight && shape_last(matrix->shape) % BLOCK_ELEMENTS == 0 ? source : NULL;
    return is_weight && dtype_is_half(source->dtype) ? source : NULL;
}

static Node *read_in_place(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    bool is_thin = old->op == &op_matmul && old->shape.rank == 2 && old->shape.dims[0] <= MOST_THIN_ROWS &&
                   node_size(old) && node_size(in[0]) && in[0]->dtype == in[1]->dtype;
    if (!is_thin) return emit_like(b, old, in);
    Node *matrix = in[1];
    bool transposed = false;
    for (; matrix->op == &op_permute; matrix = matrix->in[0]) transposed ^= matrix->attrs[0].ints[0] != 0;
    Node *source = narrow_source(matrix);
    return source ? ir_thin_product(b, in[0], ir_reshape(b, source, matrix->shape), transposed)
                  : emit_like(b, old, in);
}

Graph *make_thin_products(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    rewrite_nodes(&r, read_in_place);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}
