// When each stage of a pipeline computes its nodes, and sends them to the others.
//
// Time passes in ticks. Stage s of P takes micro-batch m forward at tick s + 2m and backward at 2P - 1 - s +
// 2m, which is one forward, one backward. A node also waits for its operands, so any graph has a timetable.
// Values cross at the end of a tick. All stages follow that one order, so none can wait for another that
// waits for it.
#include <stdlib.h>

#include "passes/shard/ranks.h"

static Stages only(int stage) { return (Stages)1 << stage; }

int stage_of(const Sharder *s, const Node *node) {
    if (is_variable(node)) return variable_of(s->signature, node)->stage;
    if (node->op->kind == KIND_RESULT) return stage_of(s, node->in[0]);
    return (int)min64(node->origin.stage, peers_count(s->p.mesh, PEERS_PP) - 1); // a dump may name any
}

// Every stage checks the inputs, so that all stop together.
bool checks_an_input(const Sharder *s, const Node *node) {
    return s->p.mesh.pp > 1 && node->op == &op_check_index && s->p.a.provenance[node->id] <= FROM_INPUTS;
}

// What is made on demand is made by each stage that wants it. Every stage has every result.
static void find_readers(Sharder *s) {
    const Analysis *a = &s->p.a;
    Stages all = ~(Stages)0 >> (MOST_STAGES - peers_count(s->p.mesh, PEERS_PP));
    for (const Root *root = a->graph->roots.items; root < END_OF(a->graph->roots); root++)
        s->read_in[root->value->id] |= root->kind == ROOT_UPDATE ? only(stage_of(s, root->target)) : all;
    for (int id = a->graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = a->graph->nodes.items[id], *choices = a->uses[id] ? choices_behind(s, node) : NULL;
        if (choices) s->read_in[choices->id] |= s->read_in[id];
        for (int i = 0; a->uses[id] && i < node->count; i++)
            s->read_in[node->in[i]->id] |= is_on_demand(a, node) ? s->read_in[id] : only(stage_of(s, node));
    }
}

// The first tick at which that stage has the value. Variables cross before the first.
static int64_t arrival(const Sharder *s, const int64_t *ticks, const Node *value, int stage) {
    if (s->p.a.provenance[value->id] != COMPUTED) return 0;
    if (is_on_demand(&s->p.a, value)) return arrival(s, ticks, value->in[0], stage);
    return ticks[value->id] + (stage_of(s, value) != stage);
}

static int64_t earliest_tick(const Sharder *s, const Node *node, Counts turn_starts, int turn) {
    int64_t stage = stage_of(s, node), stages = peers_count(s->p.mesh, PEERS_PP);
    // No chain of crossings is longer than this.
    int64_t long_after = 2 * (stages + turn_starts.count) + s->p.a.graph->nodes.count;
    if (node->phase == PHASE_UPDATE) return 2 * long_after;
    if (node->phase == PHASE_CLIP || turn == turn_starts.count - 1) return long_after;
    if (turn < 0) return 0;
    // A chunk of logits is made just before its gradient, or all the chunks would be alive at once.
    bool goes_forward = node->phase == PHASE_FORWARD && !node->in_chunk;
    return 2 * (int64_t)turn + (goes_forward ? stage : 2 * stages - 1 - stage);
}

static int by_time(const void *left, const void *right) {
    const Event *a = left, *b = right;
    if (a->tick != b->tick) return a->tick < b->tick ? -1 : 1;
    return a->crosses != b->crosses ? a->crosses - b->crosses : a->node->id - b->node->id;
}

Events make_timetable(Sharder *s, Counts turn_starts) {
    const Analysis *a = &s->p.a;
    int64_t *ticks = NEW_ARRAY(a->arena, int64_t, a->graph->nodes.count),
            all_in_one[] = {0, a->graph->nodes.count};
    if (!turn_starts.count) turn_starts = (Counts){.items = all_in_one, .count = COUNT_OF(all_in_one)};
    find_readers(s);
    Events events = {0};
    for (int id = 0, turn = -1; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        while (turn + 1 < turn_starts.count && id >= turn_starts.items[turn + 1]) turn++;
        if (!a->uses[id] || (is_on_demand(a, node) && !is_variable(node))) continue;
        int stage = stage_of(s, node);
        if (s->p.mesh.pp > 1) ticks[id] = is_variable(node) ? -1 : earliest_tick(s, node, turn_starts, turn);
        for (int i = 0; i < node->count; i++)
            ticks[id] = max64(ticks[id], arrival(s, ticks, node->in[i], stage));
        if (stage == s->stage && !is_variable(node)) VEC_PUSH(a->arena, events, (Event){node, ticks[id]});
        Stages others = s->read_in[id] & ~only(stage);
        if (stage == s->stage ? others : others & only(s->stage))
            VEC_PUSH(a->arena, events, (Event){node, ticks[id], .crosses = true});
    }
    if (events.count) qsort(events.items, (size_t)events.count, sizeof(Event), by_time);
    return events;
}

// Each rank deals with the one in its own place of the other stage, which has the same part of the value.
static Node *transfer(Sharder *s, CollectiveKind kind, int other, Node *x, int64_t size) {
    return ir_collective(&s->p.r.b, (Collective){kind, PEERS_PP, JOIN_SUM, x->dtype, size, size, other},
                         s->stage, x);
}

void send_to_stages(Sharder *s, const Node *old, Node *part) {
    for (int other = 0; other < s->p.mesh.pp; other++)
        if (other != s->stage && s->read_in[old->id] & only(other))
            transfer(s, SEND, other, part, node_size(part));
}

Node *receive_from_stage(Sharder *s, const Node *old, Spreads spreads) {
    Builder *b = &s->p.r.b;
    Shape shape = local_shape(old->shape, spreads, s->p.mesh);
    Node *nothing = ir_full(b, SHAPE(0), dtype_unpacked(old->dtype), 0);
    return node_name(ir_reshape(b, transfer(s, RECEIVE, stage_of(s, old), nothing, shape_size(shape)), shape),
                     old->name);
}
