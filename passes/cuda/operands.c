#include "passes/cuda/operands.h"

#include "ir/build.h"

Readers find_readers(Rewriter *r) {
    const Nodes nodes = r->from->nodes;
    Readers found = {r->uses, NEW_ARRAY(&r->scratch, Nodes, nodes.count)};
    for (int id = 0; id < nodes.count; id++)
        for (int i = 0; r->uses[id] && i < nodes.items[id]->count; i++)
            VEC_PUSH(&r->scratch, found.readers[nodes.items[id]->in[i]->id], nodes.items[id]);
    return found;
}

static const Node *sole_reader(const Readers *readers, const Node *node) {
    Nodes all = readers_of(readers, node);
    return readers->uses[node->id] == 1 && all.count ? all.items[0] : NULL;
}

const Node *last_shape_of(const Readers *readers, const Node *node) {
    for (const Node *reader; (reader = sole_reader(readers, node)) && reader->op == &op_reshape;)
        node = reader;
    return node;
}

const Node *only_reader(const Readers *readers, const Node *node, const Op *op) {
    const Node *reader = sole_reader(readers, last_shape_of(readers, node));
    return reader && reader->op == op ? reader : NULL;
}

Node *beneath_reshapes(const Node *x) {
    while (x->op == &op_reshape) x = x->in[0];
    return (Node *)x;
}

static bool sums_columns(const Node *node, int64_t columns) {
    if (node->op != &op_sum || node_size(node) != columns) return false;
    const Node *x = node->in[0];
    return shape_last(x->shape) == columns && !(reduced_axes(node) & last_axis(x));
}

static const Node *sums_of_any_shape(const Readers *readers, const Node *node, int64_t columns) {
    Nodes all = readers_of(readers, node);
    for (int i = 0; i < all.count; i++) {
        const Node *reader = all.items[i];
        const Node *sums = reader->op == &op_reshape ? sums_of_any_shape(readers, reader, columns) : reader;
        if (sums && sums_columns(sums, columns)) return sums;
    }
    return NULL;
}

// Autocast rounds beneath the views, so the sum reads the same views of the unrounded value.
static const Node *unrounded_view(const Readers *readers, const Node *view, const Node *unrounded) {
    if (view->op->kind != KIND_VIEW) return unrounded;
    const Node *operand = unrounded_view(readers, view->in[0], unrounded);
    if (!operand) return NULL;
    Nodes all = readers_of(readers, operand);
    for (int i = 0; i < all.count; i++)
        if (all.items[i]->op == view->op && have_same_attrs(all.items[i], view)) return all.items[i];
    return NULL;
}

const Node *find_column_sums(const Readers *readers, const Node *matrix) {
    const Node *rounded = beneath_views(matrix);
    if (rounded->op != &op_convert) return NULL;
    const Node *unrounded = unrounded_view(readers, beneath_reshapes(matrix), rounded->in[0]);
    return unrounded ? sums_of_any_shape(readers, unrounded, shape_last(matrix->shape)) : NULL;
}

bool is_bias(const Node *term, const Node *product) {
    return product->shape.rank == 2 && term->op == &op_expand &&
           shape_last(term->shape) == shape_last(product->shape) &&
           shape_last(term->in[0]->shape) == shape_last(term->shape) &&
           node_size(term->in[0]) == shape_last(term->shape);
}
