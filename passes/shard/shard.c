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
    DividedStep own = {0};
    if (mesh_size(context->signature->mesh) == 1) {
        Graph *in_turns = split_into_micro_batches(graph, context, &own.turns, &own.arena);
        divided_step_free(&own);
        return in_turns;
    }
    DividedStep *step = context->divided ? context->divided : &own;
    if (!step->graph) step->graph = split_into_micro_batches(graph, context, &step->turns, &step->arena);
    Graph *of_rank = step->graph ? split_among_ranks(step->graph, context, &step->turns) : NULL;
    divided_step_free(&own);
    return of_rank;
}

void divided_step_free(DividedStep *step) {
    graph_free(step->graph);
    arena_free(&step->arena);
}
