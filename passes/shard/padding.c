// A batch may be padded if it could be divided among ranks with no communication at all.
#include "ir/calls.h"
#include "passes/shard/shard.h"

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
    bool may = expanded && check_same_model(smaller, larger, "the batch size", ANY_AXES, &error) &&
               keeps_examples_apart(expanded, of_larger, &arena);
    graph_free(expanded);
    arena_free(&arena);
    return may;
}
