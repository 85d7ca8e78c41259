// Micro-batches are data-parallel peers that take turns. Means stay exact, since their divisors come from the
// whole batch.
#include "ir/ops/recurrence.h"
#include "passes/shard/turns.h"

typedef struct {
    Turns turns; // first, so that the callback can reach the rest
    Seeds *seeds;
} Batcher;

static void note_seed(Partitioner *p, const Node *part, Split split) {
    Batcher *m = (Batcher *)p;
    split.units = split_share(split, p->mesh).count;
    if (split.units > 1) VEC_PUSH(m->turns.arena, *m->seeds, (Seed){part, split});
}

static const char *label_or_op(const Node *node) {
    return node->origin.label ? node->origin.label : node->op->name;
}

Graph *split_into_micro_batches(const Graph *graph, const PassContext *context, MicroBatches *turns,
                                Arena *arena) {
    int64_t batch = context->signature->batch_size;
    Batcher m = {.seeds = &turns->seeds};
    Partitioner *p = &m.turns.p;
    turns_start(&m.turns, graph, arena, context->error);
    p->on_input = note_seed;
    m.turns.are_micro_batches = true;
    // The stages of a pipeline interleave their turns. Loops do not nest, and a recurrence will become one.
    m.turns.may_loop = context->signature->mesh.pp < 2 && !has_recurrence(graph);
    follow_batch(&p->a, batch_seeds(&p->a, context->signature));
    const Node *reader = assign_stages(&m.turns);
    if (!reader) {
        Graph *in_turns = take_turns(&m.turns, (int)min64(context->memory.micro_batches, batch), batch);
        turns->starts = m.turns.starts;
        return in_turns;
    }
    const Node *mixer = m.turns.mixer[reader->id];
    (void)FAIL_AT(
        context->error, mixer->origin.pos,
        "%s mixes the examples of a batch, and the result feeds back into each of them at %s, so the batch "
        "cannot be divided into micro-batches",
        label_or_op(mixer), label_or_op(reader));
    return rewriter_finish(&p->r);
}
