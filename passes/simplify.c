// Rebuilds the graph with each op's simplify rule on. That also folds constants and merges duplicates.
#include "ir/builder.h"
#include "passes/pipeline.h"

Graph *simplify(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    r.b.simplifies = true;
    rewrite_nodes(&r, NULL);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}
