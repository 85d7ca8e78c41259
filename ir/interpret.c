#include "ir/interpret.h"

#include "ir/builder.h"

static void evaluate_pointwise(const Evaluation *e) {
    for (int64_t i = 0; i < node_size(e->node); i++) {
        Scalar operands[3];
        for (int k = 0; k < e->node->count; k++) operands[k] = e->in[k][i];
        e->out[i] = pointwise_apply(e->node, operands);
    }
}

static int64_t viewed_element(const Node *view, int64_t i) {
    if (!view->op->axis_source) return i;
    Shape from = view->in[0]->shape;
    int64_t element = 0;
    for (int axis = view->shape.rank - 1; axis >= 0; axis--) {
        AxisSource source = view->op->axis_source(view, axis);
        element += (source.start + i % view->shape.dims[axis] * source.step) *
                   shape_span(from, source.from + 1, from.rank);
        i /= view->shape.dims[axis];
    }
    return element;
}

static const Scalar *evaluate(const Node *node, const Scalar **values, Feed feed, Arena *arena,
                              Error *error) {
    if (node->op->kind == KIND_STORED && !node->op->evaluate) return feed.values(feed.context, node);
    bool further = node->op == &op_result;
    const Node *computed = further ? node->in[0] : node;
    const Scalar **in = NEW_ARRAY(arena, const Scalar *, computed->count);
    for (int i = 0; i < computed->count; i++) in[i] = values[computed->in[i]->id];
    Evaluation e = {
        computed, in,   NEW_ARRAY(arena, Scalar, node_size(node)), further ? (int)node->attrs[0].i : 0,
        arena,    error};
    if (computed->op->evaluate)
        computed->op->evaluate(&e);
    else if (node->op->kind == KIND_POINTWISE)
        evaluate_pointwise(&e);
    else
        for (int64_t i = 0; i < node_size(node); i++) e.out[i] = in[0][viewed_element(node, i)];
    return e.out;
}

Scalar **interpret(const Graph *graph, Feed feed, Arena *arena, Error *error) {
    Graph *primitives = graph_decompose(graph, error);
    if (!primitives) return NULL;
    Arena scratch = {0};
    const int *uses = graph_count_uses(primitives, &scratch);
    const Scalar **values = NEW_ARRAY(&scratch, const Scalar *, primitives->nodes.count);
    for (int id = 0; id < primitives->nodes.count && !error->status; id++)
        if (uses[id]) values[id] = evaluate(primitives->nodes.items[id], values, feed, &scratch, error);

    Scalar **results = error->status ? NULL : NEW_ARRAY(arena, Scalar *, primitives->roots.count);
    for (int i = 0; results && i < primitives->roots.count; i++) {
        const Node *value = primitives->roots.items[i].value;
        results[i] = arena_copy(arena, values[value->id], (size_t)node_size(value) * sizeof(Scalar));
    }
    arena_free(&scratch);
    graph_free(primitives);
    return results;
}
