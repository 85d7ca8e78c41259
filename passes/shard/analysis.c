// Decides how each node divides.
#include "passes/shard/shard.h"

static Provenance provenance_of(const Node *node, const Provenance *known) {
    if (node->op == &op_input) return FROM_INPUTS;
    if (is_variable(node)) return FROM_ONE_PARAM;
    if (node->op == &op_carry || leaves_loop(node)) return COMPUTED;
    if (node->op->kind == KIND_LIBRARY || node->op == &op_pin || node->op == &op_cache ||
        node->phase == PHASE_CLIP)
        return COMPUTED;
    Provenance most = FROM_CONSTANTS;
    for (int i = 0; i < node->count; i++)
        if (known[node->in[i]->id] > most) most = known[node->in[i]->id];
    bool widens_or_converts = node->op == &op_convert || is_widening(node);
    return most == FROM_ONE_PARAM && node->op->kind != KIND_VIEW && !widens_or_converts ? COMPUTED : most;
}

Analysis analyse(const Graph *graph, Arena *arena) {
    int count = graph->nodes.count;
    Analysis a = {graph, arena, graph_count_uses(graph, arena), NEW_ARRAY(arena, Nodes, count),
                  NEW_ARRAY(arena, Provenance, count)};
    for (int axis = 0; axis < MESH_AXES; axis++) a.by[axis] = NEW_ARRAY(arena, Division, count);
    for (int id = 0; id < count; id++) {
        Node *node = graph->nodes.items[id];
        a.provenance[id] =
            node->count || node->op->kind == KIND_STORED ? provenance_of(node, a.provenance) : FROM_CONSTANTS;
        for (int i = 0; a.uses[id] && i < node->count; i++) VEC_PUSH(arena, a.users[node->in[i]->id], node);
    }
    return a;
}

static bool collides(const Analysis *a, const Node *node, int axis, const Division *d) {
    for (int slot = RESULT; slot < node->count; slot++)
        if (overlaps_others(spread_at(d, slot), spreads_at(a, node, slot), axis)) return true;
    return false;
}

// Constants and broadcasts are shared by unrelated values of one shape, so a factor never spreads through
// them.
static void enter(Analysis *a, Flood *f, const Node *node, int slot, Split split) {
    Division *own = &a->by[f->axis][node->id], d;
    Provenance provenance = a->provenance[node->id];
    if (provenance == FROM_CONSTANTS || (provenance == FROM_INPUTS && f->axis == BY_TP) || f->obstacle)
        return;
    // Every rank keeps the whole cache, since the programs that share it must agree on its layout.
    bool allowed = !writes_cache(node) && (!f->may_enter || f->may_enter(a, f, node, slot == RESULT));
    if (!f->strict && (own->in || !allowed)) return;
    bool divides = ((f->finds_segments && divide_from_segment(a, node, slot, split, &d)) ||
                    divide(node, slot, split, a->arena, &d)) &&
                   !collides(a, node, f->axis, &d);
    if (divides && node->op == &op_expand && !is_split(d.in[0])) return;
    if (own->in || !divides || !allowed) {
        if (f->strict && !(own->in && spread_equal(spread_at(own, slot), (Spread){split})))
            f->obstacle = node;
        return;
    }
    *own = d;
    VEC_PUSH(a->arena, f->divided, (Node *)node);
}

static void enter_readers(Analysis *a, Flood *f, const Node *node, Split split) {
    for (int u = 0; u < a->users[node->id].count; u++) {
        const Node *user = a->users[node->id].items[u];
        for (int i = 0; i < user->count; i++)
            if (user->in[i] == node) enter(a, f, user, i, split);
    }
}

void flood_onwards(Analysis *a, Flood *f, int next) {
    for (; next < f->divided.count && !f->obstacle; next++) {
        const Node *node = f->divided.items[next];
        const Division *d = &a->by[f->axis][node->id];
        if (is_split(d->out)) enter_readers(a, f, node, d->out.split);
        for (int i = 0; i < node->count; i++)
            if (is_split(d->in[i])) enter(a, f, node->in[i], RESULT, d->in[i].split);
    }
}

void flood(Analysis *a, Flood *f, Seed seed) {
    int next = f->divided.count;
    enter(a, f, seed.node, RESULT, seed.split);
    if (!f->strict) enter_readers(a, f, seed.node, seed.split);
    flood_onwards(a, f, next);
}

// One example is not divided: every peer computes it, which takes no longer.
Seeds batch_seeds(const Analysis *a, const Signature *signature) {
    Seeds seeds = {0};
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        if (node->op == &op_input && signature->inputs.items[node->attrs[SOURCE_VALUE].i].batched &&
            node->shape.dims[0] > 1)
            VEC_PUSH(a->arena, seeds, (Seed){node, {PEERS_DATA, 0, node->shape.dims[0], 1}});
    }
    return seeds;
}

bool may_hold_examples(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    return node->phase < PHASE_CLIP && a->provenance[node->id] != FROM_ONE_PARAM;
}

void follow_batch(Analysis *a, Seeds seeds) {
    Flood f = {BY_DATA, may_hold_examples};
    for (int i = 0; i < seeds.count; i++) flood(a, &f, seeds.items[i]);
}

// Terms are added up in their own stage of a pipeline, so that a tied weight's gradient crosses only once.
static bool is_lone_sum(const Analysis *a, int axis, const Node *reader, int slot) {
    const Node *node = reader->in[slot];
    return a->by[axis][node->id].out.pending == &op_sum && a->uses[node->id] == 1 && !is_on_demand(a, node) &&
           node->origin.stage == reader->origin.stage;
}

// A whole operand of a sum or a cat counts on the first peer only. In the forward pass a bias waits for the
// sum.
static bool is_linear_in_all(const Node *node) {
    if (!node->op->linear || stands_apart(node)) return false;
    bool joins_values = node->count > 1 && node->op->kind != KIND_LOOP;
    return !joins_values || (node->phase != PHASE_FORWARD && node->phase != PHASE_UPDATE);
}

void defer_sums(Analysis *a, int axis) {
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        Division *d = &a->by[axis][id];
        int term = 0;
        while (term < node->count && !is_lone_sum(a, axis, node, term)) term++;
        if (d->in || term == node->count || node->dtype != F32) continue;
        bool scales = node->op == &op_mul && a->provenance[node->in[!term]->id] == FROM_CONSTANTS,
             adds_terms = node->op == &op_add &&
                          (is_lone_sum(a, axis, node, !term) || node->in[!term]->op == &op_carry);
        if (!scales && !adds_terms && !is_linear_in_all(node)) continue;
        Spread pending = a->by[axis][node->in[term]->id].out, *in = NEW_ARRAY(a->arena, Spread, node->count);
        for (int i = 0; i < node->count; i++)
            if (i == term || !scales) in[i] = pending;
        *d = (Division){pending, in};
    }
}

void settle_carries(Analysis *a, int axis) {
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *next = a->graph->nodes.items[id];
        if (next->op != &op_next) continue;
        Division *own = &a->by[axis][id];
        a->by[axis][next->in[NEXT_CARRY]->id] = own->in ? (Division){own->out, &own->out} : (Division){0};
    }
}
