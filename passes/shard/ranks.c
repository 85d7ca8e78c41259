// One rank's graph: its part of each node, and when each value travels.
#include "passes/shard/ranks.h"

#include "ir/ops/experts.h"
#include "ir/update_rule.h"

enum {
    REGATHER_AFTER = 100, // nodes of the whole graph since a parameter's last use
    REGATHER_CHUNKS_AFTER = 400,
};

// Parameters

static const Variable *variable_behind(const Signature *signature, const Node *node) {
    return variable_of(signature, node->op == &op_convert ? node->in[0] : node);
}

static Spreads stored_spreads(const Variable *variable) {
    Spreads spreads;
    for (int axis = 0; axis < MESH_AXES; axis++) spreads.by[axis] = (Spread){variable->splits[axis]};
    return spreads;
}

// No kernel writes blocks, so they can be gathered only if each peer's are one run of the whole.
static bool gathers_as_blocks(const Sharder *s, Spread data) {
    int peers = peers_count(s->p.mesh, data.split.over);
    return !is_split(data) ||
           (data.split.axis == 0 && ceil_div(data.split.units, peers) * (peers - 1) < data.split.units);
}

static Node *stored_shard(Sharder *s, const Node *stored) {
    Shape part = variable_part(variable_of(s->signature, stored), s->p.mesh);
    return ir_stored(&s->p.r.b, stored->op, (int)stored->attrs[SOURCE_VALUE].i,
                     (TensorSpec){stored->name, stored->dtype, part});
}

// A parameter is narrowed before it is gathered, which halves the traffic.
Node *own_shard(Sharder *s, const Node *old) {
    Builder *b = &s->p.r.b;
    const Node *stored = old->op == &op_convert ? old->in[0] : old;
    Spreads spreads = stored_spreads(variable_behind(s->signature, old));
    if (s->p.versions[old->id]) return s->p.versions[old->id]->value;
    Origin origin = b->origin;
    b->origin = old->origin;
    Node *shard =
        stage_of(s, stored) == s->stage ? stored_shard(s, stored) : s->p.versions[stored->id]->value;
    shard = ir_convert(b, shard,
                       gathers_as_blocks(s, spreads.by[BY_DATA]) ? old->dtype : dtype_unpacked(old->dtype));
    b->origin = origin;
    return remember(&s->p, old, spreads, shard);
}

static bool is_read_before_updates(const Analysis *a, const Node *node) {
    for (int i = 0; i < a->users[node->id].count; i++) {
        const Node *user = a->users[node->id].items[i];
        if (narrows_a_param(user)) continue;
        if (a->provenance[user->id] == FROM_ONE_PARAM ? is_read_before_updates(a, user)
                                                      : user->phase < PHASE_CLIP)
            return true;
    }
    return false;
}

// They are gathered once, and kept.
static void post_small_params(Sharder *s) {
    const Graph *graph = s->p.a.graph;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        bool is_param = node->op == &op_param || narrows_a_param(node);
        bool may_be_experts = s->p.mesh.ep > 1 && node->shape.rank == 3;
        if (!is_param || !(s->read_in[id] >> s->stage & 1) || may_be_experts ||
            dtype_has_blocks(node->dtype) || node_size(node) > SMALL ||
            !is_read_before_updates(&s->p.a, node))
            continue;
        Spreads from = stored_spreads(variable_behind(s->signature, node));
        if (is_split(from.by[BY_DATA]))
            post(s, (Parcel){node, from, whole_along(from, BY_DATA), own_shard(s, node)});
    }
    send_waiting(s);
}

// A large one is gathered again for the backward pass, or after a long wait, so that it is freed in between.
static bool is_regathered(const Sharder *s, const Node *old) {
    return s->p.a.provenance[old->id] == FROM_ONE_PARAM && !s->keeps_gathered && node_size(old) > SMALL;
}

static bool is_stale(Sharder *s, const Node *old) {
    const Node *last = s->last_reader[old->id];
    s->last_reader[old->id] = s->current;
    if (!last || !is_regathered(s, old)) return false;
    if (last->section != s->current->section) return true;
    int wait = s->current->id - last->id;
    if (last->in_chunk && s->current->in_chunk) return wait > REGATHER_CHUNKS_AFTER;
    return last->phase != s->current->phase || wait > REGATHER_AFTER;
}

static bool gathers_along_tp(const Sharder *s, const Node *old, Spreads wanted) {
    return is_split(s->p.versions[old->id]->spreads.by[BY_TP]) && !wanted.by[BY_TP].split.over;
}

// A product's gradients read a value and its transpose, which then share one gather.
static bool is_transposed_after_gathering(const Sharder *s, const Node *old, Spreads wanted) {
    return old->op == &op_permute && gathers_along_tp(s, old, wanted) && s->p.versions[old->in[0]->id] &&
           !s->routing[old->id];
}

// Activations that were gathered along --tp for the forward pass are gathered again for the backward one.
static bool is_gathered_again(Sharder *s, const Node *old, Spreads wanted) {
    if (!gathers_along_tp(s, old, wanted)) return false;
    const Node *last = s->last_reader[old->id];
    s->last_reader[old->id] = s->current;
    return last && last->phase == PHASE_FORWARD && !last->in_chunk && s->current->phase == PHASE_BACKWARD;
}

static Node *supply(Partitioner *p, const Node *old, Spreads wanted) {
    Sharder *s = (Sharder *)p;
    bool is_stored = p->a.provenance[old->id] == FROM_ONE_PARAM;
    if (is_stored) own_shard(s, old);
    if (is_transposed_after_gathering(s, old, wanted)) return make_on_demand(p, old, wanted);
    if (is_stored ? is_stale(s, old) : is_gathered_again(s, old, wanted)) p->versions[old->id]->next = NULL;
    const Version *made = p->versions[old->id], *known = find_version(p, old, wanted),
                  *unsharded = find_version(p, old, whole_along(made->spreads, BY_DATA));
    if (known ? !known->value : unsharded && !unsharded->value) send_waiting(s);
    if (known) return known->value;
    if (unsharded) made = unsharded;

    // What is the same in every turn, and is kept, travels once before the loop.
    bool hoists = is_loop(s->section) && old->section != s->section && !is_regathered(s, old);
    int section = p->r.b.section;
    p->r.b.section = s->section - hoists;
    Node *value = respread(s, old, made->value, made->spreads, wanted);
    p->r.b.section = section;
    return remember(p, old, wanted, value);
}

// Gradients

static void join_early(Sharder *s, const Node *old, Spreads wanted) {
    const Version *made = s->p.versions[old->id];
    if (find_version(&s->p, old, wanted)) return;
    Parcel parcel = {old, made->spreads, wanted, made->value};
    if (fits_a_bucket(parcel))
        post(s, parcel);
    else
        supply(&s->p, old, wanted);
}

// Terms are joined as soon as they exist, so a whole gradient does not wait for the optimizer.
static void join_for_readers(Sharder *s, const Node *old) {
    const Analysis *a = &s->p.a;
    Spreads spreads = s->p.versions[old->id]->spreads;
    bool is_pending = false;
    for (int axis = 0; axis < MESH_AXES; axis++) is_pending |= spreads.by[axis].pending != NULL;
    if (!is_pending) return;
    for (int u = 0; u < a->users[old->id].count; u++) {
        const Node *user = a->users[old->id].items[u];
        for (int i = 0; i < user->count && !is_on_demand(a, user) && stage_of(s, user) == s->stage; i++)
            if (user->in[i] == old) join_early(s, old, spreads_at(a, user, i));
    }
    if (a->uses[old->id] > a->users[old->id].count && old->phase != PHASE_UPDATE)
        join_early(s, old, (Spreads){0});
}

static void begin_node(Sharder *s, const Node *old) {
    s->current = old;
    builder_follow(&s->p.r.b, old);
    s->p.r.b.section = s->section;
}

static void emit_node(Sharder *s, const Node *old) {
    Spreads spreads;
    begin_node(s, old);
    bool is_at_experts = is_routed(old) && is_by_groups(spreads_at(&s->p.a, old, ROUTED_EXPERTS));
    Node *value = is_at_experts ? emit_on_own_experts(s, old, &spreads) : emit_divided(&s->p, old, &spreads);
    // The work that led to it is then dead on this rank.
    if (old->op == &op_from_owner && old->attrs[0].i != s->p.mesh.rank % stage_size(s->p.mesh))
        value = ir_like(&s->p.r.b, value, 0);
    remember(&s->p, old, spreads, value);
    if (!leaves_loop(old)) join_for_readers(s, old);
}

// A value crosses as it was made. No kernel writes blocks, so those are widened.
static void cross_stages(Sharder *s, const Node *old) {
    begin_node(s, old);
    if (stage_of(s, old) == s->stage) {
        Node *part = is_variable(old) ? stored_shard(s, old) : s->p.versions[old->id]->value;
        send_to_stages(s, old, ir_convert(&s->p.r.b, part, dtype_unpacked(part->dtype)));
        return;
    }
    Spreads spreads =
        is_variable(old) ? stored_spreads(variable_of(s->signature, old)) : spreads_as_emitted(&s->p, old);
    remember(&s->p, old, spreads, receive_from_stage(s, old, spreads));
    join_for_readers(s, old);
}

// No bucket crosses the border of a loop, and sums over its turns are joined once it has ended.
static void go_to_section(Sharder *s, int section) {
    const Graph *graph = s->p.a.graph;
    while (s->section < section) {
        s->p.r.b.section = s->section;
        send_waiting(s);
        s->section++;
        for (int id = 0; id < graph->nodes.count; id++) {
            const Node *old = graph->nodes.items[id];
            if (!s->p.a.uses[id] || !leaves_loop(old) || old->section != s->section - 1) continue;
            begin_node(s, old);
            join_for_readers(s, old);
        }
    }
    s->p.r.b.section = section;
}

// The optimizer works on shards. So does whatever leads only to a large gradient, such as its
// accumulation, except over chunks, which are quicker added up first.
static bool may_hold_a_shard(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    if (a->provenance[node->id] == FROM_ONE_PARAM || node->in_chunk) return false;
    return node->phase >= PHASE_CLIP ||
           (from_reader && a->uses[node->id] == 1 && node_size(node) > SMALL &&
            (node->op->kind == KIND_POINTWISE || node->op->kind == KIND_VIEW || node->op == &op_next));
}

static Spreads spreads_of_root(const Sharder *s, const Root *root) {
    return root->kind == ROOT_UPDATE && root->target->op != &op_cache
               ? stored_spreads(variable_behind(s->signature, root->target))
               : (Spreads){0};
}

// What one rank computes for all is a sum over the mesh, whose other terms are zeros.
static void pend_owned_values(Sharder *s) {
    Analysis *a = &s->p.a;
    for (int id = 0; id < a->graph->nodes.count; id++)
        for (int axis = 0; a->graph->nodes.items[id]->op == &op_from_owner && axis < MESH_AXES; axis++)
            if (peers_count(s->p.mesh, peers_along[axis]) > 1)
                a->by[axis][id] = (Division){{{peers_along[axis]}, &op_sum}, NEW(a->arena, Spread)};
}

static bool is_not_from_a_part(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    return node->op != (from_reader ? &op_slice : &op_cat);
}

// The parameters' splits are given. Only a whole knows its segments, so going from a part to it comes last.
static void follow_param_splits(Sharder *s) {
    Analysis *a = &s->p.a;
    Seeds seeds = {0};
    Flood f = {BY_TP, is_not_from_a_part};
    for (Node **node = a->graph->nodes.items; node < END_OF(a->graph->nodes); node++) {
        if (!is_variable(*node)) continue;
        Split split = variable_of(s->signature, *node)->splits[BY_TP];
        a->by[BY_TP][(*node)->id] = (Division){{split}, NEW(a->arena, Spread)};
        if (split.over) VEC_PUSH(a->arena, seeds, (Seed){*node, split});
        f.finds_segments |= has_segments(split);
    }
    for (int i = 0; i < seeds.count; i++) flood(a, &f, seeds.items[i]);
    f.may_enter = NULL;
    flood_onwards(a, &f, 0);
    // That went on from what had been divided, which leaves out a cat that reads a parameter itself.
    for (int i = 0; i < seeds.count; i++) flood(a, &f, seeds.items[i]);
}

static void divide_graph(Sharder *s, const Seeds *seeds, const PassContext *context) {
    bool has_sequences = !context->window.length;
    Analysis *a = &s->p.a;
    const Graph *graph = a->graph;
    Flood by_fsdp = {BY_DATA, may_hold_a_shard};
    pend_owned_values(s);
    follow_param_splits(s);
    if (peers_count(s->p.mesh, PEERS_DATA) > 1)
        follow_batch(a, seeds ? *seeds : batch_seeds(a, s->signature));
    if (has_sequences && s->p.mesh.cp > 1 && !follow_context(a, s->p.mesh))
        sink_printf(context->warnings, "--cp finds no positions to split, so its ranks all do the same work");
    if (!has_sequences && s->p.mesh.cp > 1)
        sink_printf(context->warnings,
                    "generation splits no positions, so --cp's ranks all do the same work in it");
    if (has_sequences && s->p.mesh.tp > 1) {
        defer_sums(a, BY_TP); // so that a sum of several products is scattered once
        follow_sequence(a, s->p.mesh);
    }
    if (s->p.mesh.ep > 1) follow_choices(s);
    for (const Root *root = graph->roots.items; root < END_OF(graph->roots); root++) {
        Split split = spreads_of_root(s, root).by[BY_DATA].split;
        if (split.over) flood(a, &by_fsdp, (Seed){root->value, split});
    }
    for (int axis = 0; axis < MESH_AXES; axis++) {
        defer_sums(a, axis);
        settle_carries(a, axis);
    }
}

static void add_roots(Sharder *s) {
    const Graph *graph = s->p.a.graph;
    for (int i = 0; i < graph->roots.count; i++) {
        Root root = graph->roots.items[i];
        bool updates = root.kind == ROOT_UPDATE;
        if (updates && stage_of(s, root.target) != s->stage) continue;
        begin_node(s, root.value);
        s->p.r.b.phase = updates ? PHASE_UPDATE : PHASE_FORWARD;
        root.value = value_of_node(&s->p, root.value, spreads_of_root(s, &root));
        if (root.target)
            root.target = root.target->op == &op_cache ? value_of_node(&s->p, root.target, (Spreads){0})
                                                       : stored_shard(s, root.target);
        graph_add_root(s->p.r.b.graph, root);
    }
}

static void check_inputs(Sharder *s) {
    for (Node **node = s->p.a.graph->nodes.items; node < END_OF(s->p.a.graph->nodes); node++) {
        if (!s->p.a.uses[(*node)->id] || !checks_an_input(s, *node)) continue;
        begin_node(s, *node);
        value_of_node(&s->p, *node, (Spreads){0});
    }
}

static void follow_timetable(Sharder *s, Events events) {
    const Event *event = events.items;
    check_inputs(s);
    for (; event < END_OF(events) && is_variable(event->node); event++) cross_stages(s, event->node);
    post_small_params(s);
    for (; event < END_OF(events); event++) {
        go_to_section(s, event->node->section);
        (event->crosses ? cross_stages : emit_node)(s, event->node);
    }
}

static void find_division(Sharder *s, const PassContext *context, const MicroBatches *turns) {
    const Graph *graph = s->p.r.from;
    DividedStep *kept = turns ? context->divided : NULL;
    if (kept && kept->analysis.graph) {
        s->p.a = kept->analysis;
        s->routing = kept->routing;
        return;
    }
    Arena *arena = kept ? &kept->arena : &s->p.r.scratch;
    s->p.a = analyse(graph, arena);
    s->routing = NEW_ARRAY(arena, const Node *, graph->nodes.count);
    divide_graph(s, turns ? &turns->seeds : NULL, context);
    if (!kept) return;
    kept->analysis = s->p.a;
    kept->routing = s->routing;
}

Graph *split_among_ranks(const Graph *graph, const PassContext *context, const MicroBatches *turns) {
    Sharder s = {partitioner_new(graph, context->signature->mesh, context->error), context->signature,
                 context->memory.keeps_gathered, .stage = peers_place(context->signature->mesh, PEERS_PP)};
    Arena *scratch = &s.p.r.scratch;
    s.joins_lose_nan = traits_of(context)->joins_lose_nan;
    s.p.among_ranks = true;
    s.p.versions = NEW_ARRAY(scratch, Version *, graph->nodes.count);
    s.p.supply = supply;
    s.p.own_rows = context->window.length ? NULL : take_own_rows; // generation's inputs are a few numbers
    s.last_reader = NEW_ARRAY(scratch, const Node *, graph->nodes.count);
    s.read_in = NEW_ARRAY(scratch, Stages, graph->nodes.count);
    find_division(&s, context, turns);
    follow_timetable(&s, make_timetable(&s, turns ? turns->starts : (Counts){0}));
    go_to_section(&s, last_section(graph));
    add_roots(&s);
    return rewriter_finish(&s.p.r);
}
