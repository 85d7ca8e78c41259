// A batch may be padded if it could be divided among ranks with no communication at all.
#include "passes/shard/shard.h"

// The batch size may enter the graph as a number, and not only as a shape.
static bool differ_only_in_shapes(const Graph *a, const Graph *b) {
    Arena arena = {0};
    const Graph *const graphs[] = {a, b};
    VEC(double) numbers[2] = {0};
    for (int side = 0; side < 2; side++) {
        const int *uses = graph_count_uses(graphs[side], &arena);
        for (int id = 0; id < graphs[side]->nodes.count; id++) {
            const Node *node = graphs[side]->nodes.items[id];
            for (int i = 0; uses[id] && i < node->count; i++)
                if (node->in[i]->op == &op_full)
                    VEC_PUSH(&arena, numbers[side], node->in[i]->attrs[SOURCE_VALUE].f);
            for (int i = 0; uses[id] && node->count && i < op_attr_count(node->op); i++)
                if (node->op->attrs[i].kind == ATTR_NUMBER) VEC_PUSH(&arena, numbers[side], node->attrs[i].f);
        }
    }
    bool same = numbers[0].count == numbers[1].count;
    for (int i = 0; same && i < numbers[0].count; i++) same = numbers[0].items[i] == numbers[1].items[i];
    arena_free(&arena);
    return same;
}

static bool keeps_examples_apart(const Graph *graph, const Signature *signature, Arena *arena) {
    Analysis a = analyse(graph, arena);
    Seeds seeds = batch_seeds(&a, signature);
    Flood f = {BY_DATA, .strict = true};
    for (int i = 0; i < seeds.count; i++) flood(&a, &f, seeds.items[i]);
    bool apart = !f.obstacle;
    for (int i = 0; i < f.divided.count; i++) apart &= !a.by[BY_DATA][f.divided.items[i]->id].out.pending;
    for (int i = 0; apart && i < graph->roots.count; i++) {
        const Node *result = graph->roots.items[i].value;
        Spread spread = a.by[BY_DATA][result->id].out;
        apart = is_split(spread) && !spread.split.axis &&
                spread.split.units * spread.split.inner == result->shape.dims[0];
    }
    return apart;
}

bool may_pad_batch(const Graph *smaller, const Graph *larger, const Signature *of_larger) {
    Arena arena = {0};
    Error error = {0};
    Graph *expanded = expand_mixing_ops(larger, &(PassContext){.error = &error});
    bool may = expanded && differ_only_in_shapes(smaller, larger) &&
               keeps_examples_apart(expanded, of_larger, &arena);
    graph_free(expanded);
    arena_free(&arena);
    return may;
}
