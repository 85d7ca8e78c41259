// The passes that divide a step, in the form that the pipeline lists.
#include "passes/shard/shard.h"

static Node *expand(Rewriter *r, const Node *old, Node **in) {
    Node moved = *old;
    moved.in = in;
    return old->op->mixes_elements ? old->op->decompose(&r->b, &moved) : emit_like(&r->b, old, in);
}

Graph *expand_mixing_ops(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    rewrite_nodes(&r, expand);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}

// One pass, because ranks divide each micro-batch, and so must be told where those begin.
Graph *shard(const Graph *graph, const PassContext *context) {
    if (context->memory.micro_batches < 2) return split_among_ranks(graph, context, NULL);
    Arena arena = {0};
    MicroBatches batches = {0};
    Graph *turns = split_into_micro_batches(graph, context, &batches, &arena), *own = turns;
    if (turns && mesh_size(context->signature->mesh) > 1) {
        own = split_among_ranks(turns, context, &batches);
        graph_free(turns);
    }
    arena_free(&arena);
    return own;
}
