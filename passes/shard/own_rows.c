// A rank takes its share of a batched input as an input of its own, so that it need not hold the rest.
// The whole input stays only if something else reads it, as an index check or a mean's divisor does.
#include "ir/sections.h"
#include "passes/shard/ranks.h"

// A value that is neighbouring elements of an input, as a micro-batch is.
typedef struct {
    const Node *input; // NULL for any other value
    int64_t first;
    int64_t stride; // from one turn of the value's loop to the next, or 0
} Stretch;

static bool keeps_order(const Node *permute) {
    int64_t last = -1;
    for (int i = 0; i < permute->shape.rank; i++) {
        if (permute->shape.dims[i] == 1) continue;
        if (permute->attrs[0].ints[i] < last) return false;
        last = permute->attrs[0].ints[i];
    }
    return true;
}

static Stretch stretch_of(const Node *node) {
    if (node->op == &op_input) return (Stretch){node};
    if (node->op == &op_reshape || (node->op == &op_permute && keeps_order(node)))
        return stretch_of(node->in[0]);
    if (node->op == &op_part && row_in_turn(node, 0) == 0) {
        Stretch turns = stretch_of(node->in[0]);
        return (Stretch){turns.input, turns.first, node_size(node)};
    }
    if (node->op != &op_slice || node->attrs[SLICE_STEP].i != 1 ||
        shape_span(node->shape, 0, node_axis(node)) != 1)
        return (Stretch){0};
    Stretch stretch = stretch_of(node->in[0]);
    stretch.first +=
        node->attrs[SLICE_START].i * shape_span(node->shape, node_axis(node) + 1, node->shape.rank);
    return stretch;
}

// Zeroed unless the share is whole rows of the input.
static BatchRows rows_of_share(const Sharder *s, const Node *old, Stretch stretch, Split split) {
    if (!stretch.input || !node_size(old) ||
        !s->signature->inputs.items[stretch.input->attrs[SOURCE_VALUE].i].batched)
        return (BatchRows){0};
    Span share = split_share(split, s->p.mesh);
    int64_t batch = stretch.input->shape.dims[0], row = node_size(stretch.input) / batch;
    int64_t unit = split.inner * shape_span(old->shape, split.axis + 1, old->shape.rank);
    int64_t first = stretch.first + share.first * unit, run = share.count * unit;
    if (unit * split.units != node_size(old) || !run || first % row || run % row || stretch.stride % row)
        return (BatchRows){0};
    return (BatchRows){batch, first / row, run / row, stretch.stride / row};
}

Node *take_own_rows(Partitioner *p, const Node *old, Split split) {
    Builder *b = &p->r.b;
    Stretch stretch = stretch_of(old);
    BatchRows rows = rows_of_share((Sharder *)p, old, stretch, split);
    if (!rows.batch) return NULL;
    const Node reader = builder_place(b);
    int64_t turns = rows.stride ? section_turns(b->graph, old->section) : 1;
    builder_follow(b, stretch.input);
    Node *own = ir_input_rows(b, stretch.input, rows, turns);
    if (rows.stride) own = ir_reshape(b, own, SHAPE(turns, node_size(own) / turns));
    builder_follow(b, old);
    own = ir_reshape(b, rows.stride ? ir_part(b, own) : own, split_shape(old->shape, split, p->mesh));
    builder_follow(b, &reader);
    return own;
}
