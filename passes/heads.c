// For the CPU, where a thread takes a whole query head of attention's backward pass: gives each of them
// gradients of its own for the keys and values that it shares, and sums those afterwards. Otherwise a model
// with few key heads would leave threads idle.
#include "ir/build.h"
#include "ir/ops/attention.h"
#include "passes/pipeline.h"

static bool shares_keys(const Node *node) {
    return node->op == &op_flash_attention_grad &&
           node->in[FLASH_K]->shape.dims[HEADS] < node->shape.dims[HEADS];
}

static Node *separate(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    if (shares_keys(old)) {
        Node ungrouped = node_with_attr(old, FLASH_UNGROUPED, int_attr(true), &r->scratch);
        return emit_like(b, &ungrouped, in);
    }
    Node *value = emit_like(b, old, in);
    if (shape_equal(value->shape, old->shape)) return value;
    Shape grouped = shape_insert(old->shape, SIZE, value->shape.dims[HEADS] / old->shape.dims[HEADS]);
    return ir_reshape(b, ir_sum(b, ir_reshape(b, value, grouped), axis_bit(SIZE)), old->shape);
}

Graph *separate_heads(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    rewrite_nodes(&r, separate);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}
