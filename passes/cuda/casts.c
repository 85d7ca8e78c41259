// For CUDA, where no matmul can take them along: moves casts across views and cats, into the kernels on the
// other side. Otherwise each would be a launch that writes or reads a whole tensor in f32.
#include "ir/build.h"
#include "passes/pipeline.h"

typedef struct {
    Rewriter r;      // first, so that the rule can reach the rest
    DType *narrowed; // by old id: the half type that its one reader rounds it to, or NO_DTYPE
} Mover;

static void find_narrowed(Mover *m) {
    const Graph *graph = m->r.from;
    m->narrowed = NEW_ARRAY(&m->r.scratch, DType, graph->nodes.count);
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        bool narrows = node->op == &op_cast && dtype_is_half(node->dtype) && node->in[0]->dtype == F32,
             only_moves = node->op->kind == KIND_VIEW || node->op->kind == KIND_CAT;
        for (int i = 0; m->r.uses[id] && (narrows || only_moves) && i < node->count; i++)
            if (m->r.uses[node->in[i]->id] == 1)
                m->narrowed[node->in[i]->id] = narrows ? node->dtype : m->narrowed[id];
    }
}

// Casting to the half that a value was widened from gives that half back.
static Node *cast_after_views(Builder *b, Node *x, DType dtype) {
    Node *half = half_behind(b, x);
    return ir_cast(b, half && (dtype == F32 || dtype == half->dtype) ? half : x, dtype);
}

static Node *move(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    DType narrowed = old->op->kind == KIND_CAT ? ((Mover *)r)->narrowed[old->id] : NO_DTYPE;
    if (old->op == &op_cast && dtype_is_half(old->dtype)) return cast_after_views(b, in[0], old->dtype);
    for (int i = 0; i < old->count; i++)
        if (in[i]->dtype == F32 && (old->op->kind == KIND_CAT || operand_is_inline(old, i)))
            in[i] = cast_after_views(b, in[i], narrowed ? narrowed : F32);
    return ir_cast(b, emit_like(b, old, in), old->dtype);
}

Graph *move_casts(const Graph *graph, const PassContext *context) {
    Mover m = {rewriter_new(graph, context->error)};
    find_narrowed(&m);
    rewrite_nodes(&m.r, move);
    rewrite_roots(&m.r);
    return rewriter_finish(&m.r);
}
