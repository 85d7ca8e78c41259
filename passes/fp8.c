// For a target that cannot multiply FP8: rounds each such product's operands as a card that can would, and
// multiplies them in bf16, which holds them exactly.
#include "ir/ops/fp8.h"
#include "passes/pipeline.h"

// A matrix is rounded as it is stored, so that the backward products share the forward one's copy.
static Node *emulate(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    if (old->op != &op_fp8_matmul) return emit_like(b, old, in);
    for (int i = 0; i < 2 && node_size(in[0]) && node_size(in[1]); i++) {
        Node *rounded = ir_round_to_fp8(b, without_transposes(in[i]), fp8_operand_format(old, i));
        in[i] = is_transpose(in[i]) ? ir_mt(b, rounded) : rounded;
    }
    return ir_matmul(b, in[0], in[1]);
}

Graph *emulate_fp8(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    rewrite_nodes(&r, emulate);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}
