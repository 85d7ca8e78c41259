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

static bool only_adds_up(const Node *node) {
    bool moves = node->op == &op_pin || node->op == &op_permute || node->op == &op_reshape;
    return (moves || node->op == &op_add) && node->dtype == F32 && node->phase < PHASE_CLIP;
}

// By id: how many sums over the batch the value adds up, if nothing else reads them; or 0.
static int *count_terms(const Analysis *a) {
    int *terms = NEW_ARRAY(a->arena, int, a->graph->nodes.count);
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        const Division *d = &a->by[BY_DATA][id];
        if (d->in) terms[id] = d->out.pending == &op_sum && !is_on_demand(a, node);
        if (d->in || !a->uses[id] || !only_adds_up(node)) continue;
        bool are_terms = true;
        for (int i = 0; i < node->count; i++) {
            const Node *in = node->in[i];
            are_terms &= terms[in->id] && a->uses[in->id] == 1 && in->origin.stage == node->origin.stage;
        }
        for (int i = 0; are_terms && i < node->count; i++) terms[id] += terms[node->in[i]->id];
    }
    return terms;
}

// A gradient has a term for each chunk of logits, and for each use of its weight. Added up within a turn,
// they need one running sum, and not one each. Two would save nothing, since their sum needs a place as well.
static void add_terms_within_turns(Analysis *a) {
    const int *terms = count_terms(a);
    bool *is_wanted = NEW_ARRAY(a->arena, bool, a->graph->nodes.count);
    const Spread term = {{PEERS_DATA}, &op_sum};
    for (int id = a->graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = a->graph->nodes.items[id];
        if (a->by[BY_DATA][id].in || !(is_wanted[id] || (node->op == &op_add && terms[id] > 2))) continue;
        Spread *in = NEW_ARRAY(a->arena, Spread, node->count);
        for (int i = 0; i < node->count; i++) {
            in[i] = term;
            is_wanted[node->in[i]->id] = true;
        }
        a->by[BY_DATA][id] = (Division){term, in};
    }
}

// By id: whether a gradient or a layer depends on the value. Those are what micro-batches are for.
static bool *find_needed_in_turns(const Analysis *a) {
    bool *is_needed = NEW_ARRAY(a->arena, bool, a->graph->nodes.count);
    for (int id = a->graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = a->graph->nodes.items[id];
        bool reads_param = false;
        for (int i = 0; i < node->count; i++) reads_param |= a->provenance[node->in[i]->id] == FROM_ONE_PARAM;
        is_needed[id] |=
            a->uses[id] && a->by[BY_DATA][id].in && (reads_param || node->phase == PHASE_BACKWARD);
        for (int i = 0; i < node->count; i++) is_needed[node->in[i]->id] |= is_needed[id];
    }
    return is_needed;
}

// By id: whether the value needs no product and nothing that is trained, as the total of class weights does.
static bool *find_light(const Analysis *a, const Signature *signature) {
    const bool *varies = find_varying(a->graph, signature, a->arena);
    bool *is_light = NEW_ARRAY(a->arena, bool, a->graph->nodes.count);
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        is_light[id] = !varies[id] && !node->op->narrow_operands;
        for (int i = 0; i < node->count; i++) is_light[id] &= is_light[node->in[i]->id];
    }
    return is_light;
}

static void leave_whole_up_to(Analysis *a, const Node *last) {
    bool *leads_there = NEW_ARRAY(a->arena, bool, last->id + 1);
    leads_there[last->id] = true;
    for (int id = last->id; id >= 0; id--) {
        const Node *node = a->graph->nodes.items[id];
        if (!leads_there[id]) continue;
        a->by[BY_DATA][id] = (Division){0};
        for (int i = 0; i < node->count; i++) leads_there[node->in[i]->id] = true;
    }
}

// Work that needs every example is done on the whole batch: after the turns if its result is only reported,
// or before them if it is light. Returns a node for which neither will do, or NULL.
static const Node *assign_stages_around_mixing(Turns *m, const Signature *signature) {
    Analysis *a = &m->p.a;
    const bool *is_needed = find_needed_in_turns(a), *is_light = find_light(a, signature);
    for (const Node *reader; (reader = assign_stages(m));) {
        if (!is_needed[reader->id])
            a->by[BY_DATA][reader->id] = (Division){0};
        else if (is_light[m->mixer[reader->id]->id])
            leave_whole_up_to(a, m->mixer[reader->id]);
        else
            return reader;
    }
    return NULL;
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
    add_terms_within_turns(&p->a);
    const Node *reader = assign_stages_around_mixing(&m.turns, context->signature);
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
