// Finds out, before generating, whether the model has room for so many positions.
#include "ir/interpret.h"
#include "passes/shard/shard.h"

// Interpreting an index for each pair of many positions would take longer than generating. If one of those is
// wrong, the step that meets it says so.
static bool is_worth_checking(const Node *check) {
    enum { MANY_POSITIONS = 256 };
    Shape shape = check->shape;
    return shape.rank < 2 || shape_last(shape) <= MANY_POSITIONS ||
           shape.dims[shape.rank - 2] != shape_last(shape);
}

bool check_constant_indices(const Graph *graph, Error *error) {
    Arena scratch = {0};
    Analysis a = analyse(graph, &scratch);
    Graph checks = {.names = graph->names, .nodes = graph->nodes};
    for (int id = 0; id < graph->nodes.count; id++) {
        Node *node = graph->nodes.items[id];
        if (a.uses[id] && a.provenance[id] == FROM_CONSTANTS && node->op == &op_check_index &&
            is_worth_checking(node))
            VEC_PUSH(&scratch, checks.roots, (Root){ROOT_RESULT, "index", node});
    }
    bool ok = interpret(&checks, (Feed){0}, &scratch, error);
    arena_free(&scratch);
    return ok;
}
