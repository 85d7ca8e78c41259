#include "diagnose/reach.h"

#include "diagnose/trace.h"

// How a node leads to the loss.
typedef struct {
    bool read;           // by any node
    bool differentiable; // along some path
    const Node *cut;     // if not, the first node to stop gradients on a path that does lead there
} Path;

static Path *find_paths(const Graph *graph, const Node *loss, Arena *arena) {
    Path *paths = NEW_ARRAY(arena, Path, graph->nodes.count);
    paths[loss->id].differentiable = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        Path own = paths[id];
        for (int i = 0; i < node->count; i++) {
            Path *operand = &paths[node->in[i]->id];
            operand->read |= node->op != &op_cast || own.read; // widening a stored half type is no use yet
            if (own.differentiable && passes_gradients(node))
                operand->differentiable = true;
            else if (own.differentiable || own.cut)
                operand->cut = passes_gradients(node) ? own.cut : node;
        }
    }
    return paths;
}

static const char *explain(const Path *path, Arena *arena) {
    if (path->differentiable) return NULL;
    if (!path->cut)
        return path->read ? "the loss does not depend on the nodes that use it" : "no node uses it";
    const char *why = path->cut->op == &op_detach
                          ? "it detaches"
                          : arena_format(arena, "it goes through %s values, which have no gradient",
                                         path->cut->dtype == BOOL ? "bool" : "integer");
    return arena_format(arena, "%s cuts the path to the loss: %s", describe_origin(path->cut, arena), why);
}

const char **explain_unreachable(const Model *model, const Node *loss, Arena *arena) {
    const Path *paths = find_paths(model->builder.graph, loss, arena);
    const char **reasons = NEW_ARRAY(arena, const char *, model->params.count);
    for (int i = 0; i < model->params.count; i++)
        reasons[i] = explain(&paths[model->params.items[i]->id], arena);
    return reasons;
}
