// Mixed precision. Matmuls and attention take narrow operands and accumulate in f32; everything else stays
// f32.
//
// A product is rounded too, so that whatever the backward pass keeps of it is narrow. Since this runs before
// autodiff, the backward products follow suit, while a parameter's gradient is never rounded.
#include "ir/build.h"
#include "passes/pipeline.h"

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    DType dtype;
} Autocaster;

static Node *autocast_node(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    DType dtype = old->origin.precision ? old->origin.precision : ((Autocaster *)r)->dtype;
    if (!old->op->narrow_operands || !dtype_is_half(dtype)) return emit_like(b, old, in);
    for (int i = 0; i < old->op->narrow_operands; i++) in[i] = ir_convert(b, in[i], dtype);
    return ir_convert(b, ir_convert(b, emit_like(b, old, in), dtype), F32);
}

Graph *autocast(const Graph *graph, const PassContext *context) {
    Autocaster a = {rewriter_new(graph, context->error), context->autocast};
    rewrite_nodes(&a.r, autocast_node);
    rewrite_roots(&a.r);
    return rewriter_finish(&a.r);
}
